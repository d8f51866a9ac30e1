import os
import shutil
import unicodedata

import cv2
import numpy as np
import pytest

import fewsight
from fewsight.demo.synthetic_images import render_object
from fewsight.gallery.embedding import VIEW_COUNT
from fewsight.gallery.loader import load_gallery
from fewsight.imaging.io import write_image


@pytest.fixture
def embedded_counts(embedder, monkeypatch):
    """The number of crops in each call of the embedder."""
    counts, embed = [], embedder.embed

    def count_and_embed(crops):
        counts.append(len(crops))
        return embed(crops)

    monkeypatch.setattr(embedder, "embed", count_and_embed)
    return counts


def test_load_gallery_reload_embeds_only_new_content(mutable_gallery, embedder, embedded_counts):
    original = load_gallery(mutable_gallery, embedder).embeddings["gear"]
    embedded_counts.clear()
    (mutable_gallery / "gear").rename(mutable_gallery / "cog")
    assert np.array_equal(load_gallery(mutable_gallery, embedder).embeddings["cog"], original)
    assert embedded_counts == []

    image_path = mutable_gallery / "cog/0.jpg"
    status = image_path.stat()
    write_image(image_path, render_object("star", np.random.default_rng(404)))
    os.utime(image_path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert not np.allclose(load_gallery(mutable_gallery, embedder).embeddings["cog"][0], original[0])
    assert embedded_counts == [1 + VIEW_COUNT]


def test_embedding_cache_different_models_share_no_entries(gallery, embedder):
    image = cv2.imread(gallery / "die/0.jpg")
    for model in ("default", "fast"):
        recognizer = fewsight.Recognizer(gallery, model)
        assert recognizer.recognize_still(image)[0].confidence > 0.9
    default_embedding = load_gallery(gallery, embedder).embeddings["die"][0]
    assert not np.allclose(recognizer.embed([image])[0], default_embedding, atol=0.01)


def test_load_gallery_embedding_matches_frame_embedding(gallery, embedder, recognizer):
    frame_embeddings = recognizer.embed([cv2.imread(gallery / "bolt/1.jpg")])
    assert (frame_embeddings.shape, frame_embeddings.dtype) == ((1, 1280), np.float32)
    np.testing.assert_allclose(frame_embeddings[0], load_gallery(gallery, embedder).embeddings["bolt"][1], atol=1e-4)


def test_load_gallery_system_and_invalid_files_are_skipped(mutable_gallery, embedder, caplog):
    (mutable_gallery / "die").rename(mutable_gallery / unicodedata.normalize("NFD", "dé à jouer"))
    (mutable_gallery / "gear/more").mkdir()
    (mutable_gallery / "gear/2.jpg").rename(mutable_gallery / "gear/more/IMG 2.JPG")
    (mutable_gallery / "gear/loop").symlink_to(mutable_gallery / "gear")
    (mutable_gallery / "empty class").mkdir()
    shutil.copytree(mutable_gallery / "bolt", mutable_gallery / "__MACOSX")
    for name in (".DS_Store", "gear/._0.jpg", "gear/Thumbs.db", "gear/notes.txt", "loose.jpg", "bolt/broken.jpg"):
        (mutable_gallery / name).write_text("not an image")

    class_sizes = {label: len(rows) for label, rows in load_gallery(mutable_gallery, embedder).embeddings.items()}
    assert class_sizes == dict.fromkeys(["bolt", "chip", "dé à jouer", "gear"], 3)
    logged_names = sorted(os.path.basename(record.args[0]) for record in caplog.records)
    assert logged_names == ["broken.jpg", "empty class", "loop", "loose.jpg", "notes.txt"]


def test_load_gallery_follows_only_acyclic_links(mutable_gallery, tmp_path, embedder, caplog):
    (mutable_gallery / "ねじ").symlink_to((mutable_gallery / "bolt").rename(tmp_path / "external"))
    (mutable_gallery / "chip/0.jpg").symlink_to((mutable_gallery / "chip/0.jpg").rename(tmp_path / "0.jpg"))
    (mutable_gallery / "lost+found").mkdir()
    os.mkfifo(mutable_gallery / "gear/pipe.jpg")
    invalid_links = {
        "gear/up": "..",
        "ねじ/back": mutable_gallery,
        "gear/self": "self",
        "all": "..",
        "unmounted": "missing",
    }
    for name, target in invalid_links.items():
        (mutable_gallery / name).symlink_to(target)

    class_sizes = {label: len(paths) for label, paths in load_gallery(mutable_gallery, embedder).paths.items()}
    assert class_sizes == dict.fromkeys(["chip", "die", "gear", "ねじ"], 3)
    logged_paths = {os.path.relpath(record.args[0], mutable_gallery) for record in caplog.records}
    assert logged_paths == {*invalid_links, "gear/pipe.jpg"}


def test_gallery_image_in_two_classes_does_not_affect_other_images(mutable_gallery):
    shutil.copy(mutable_gallery / "gear/0.jpg", mutable_gallery / "die/copy.jpg")
    recognizer = fewsight.Recognizer(mutable_gallery)
    for label in ("gear", "die", "bolt"):
        assert recognizer.recognize_still(cv2.imread(mutable_gallery / label / "1.jpg"))[0].nearest == label


def test_load_gallery_class_without_readable_image_raises(mutable_gallery, embedder):
    for path in (mutable_gallery / "chip").iterdir():
        path.write_bytes(path.read_bytes()[:900])
    with pytest.raises(fewsight.FewsightError, match="no image of chip"):
        load_gallery(mutable_gallery, embedder)


def test_gallery_empty_class_suppresses_background_but_not_unknown_objects(mutable_gallery):
    rng = np.random.default_rng(1)

    def render_background(brightness):
        return (np.array([205, 212, 216]) * brightness + rng.normal(0, 2, (240, 320, 3))).astype(np.uint8)

    for index, brightness in enumerate((0.9, 1.0)):
        write_image(mutable_gallery / f"_empty/{index}.jpg", render_background(brightness))
    recognizer = fewsight.Recognizer(mutable_gallery)
    assert recognizer.recognize(render_background(0.95)) == []
    assert [tracked_object.label for tracked_object in recognizer.recognize(render_object("gear", rng))] == ["gear"]
    (unknown_object,) = recognizer.recognize(render_object("pencil", rng))
    assert unknown_object.unknown
    assert "_empty" not in dict(unknown_object.candidates)
