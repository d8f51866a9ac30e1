"""SIGKILL, full and read-only disks, corrupt caches, and an unreachable model hub."""

import contextlib
import gc
import hashlib
import importlib.util
import multiprocessing
import os
import re
import shutil
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from random import Random
from types import SimpleNamespace

import numpy as np
import pytest

from fewsight import FewsightError, Strangers
from fewsight.config.model import ModelConfig
from fewsight.datasets.archives import open_files
from fewsight.datasets.image_dataset import group_images_by_class, load_image_dataset
from fewsight.gallery.editor import GalleryEditor
from fewsight.gallery.embedding_cache import EmbeddingCache
from fewsight.gallery.loader import load_gallery
from fewsight.gallery.scanner import list_classes
from fewsight.inference.embedder import Embedder
from fewsight.inference.model_store import get_or_build_model
from fewsight.server.subprocess import reserve_ports
from fewsight.utils.cache_paths import get_cache_directory
from fewsight.utils.filesystem import STALE_FILE_AGE_S, delete_stale_files
from tests.helpers.color_model import create_color_settings
from tests.helpers.peers import wait_until
from tests.helpers.service import start_service

KILL_COUNT = 34  # For each workload.
WEIGHTS = Random(0).randbytes(2**20)
WEIGHTS_SHA256, REVISION = hashlib.sha256(WEIGHTS).hexdigest(), "a" * 40
MODEL = SimpleNamespace(SerializeToString=lambda: WEIGHTS)
MOUNT_NAMESPACE_COMMAND = ("unshare", "--map-root-user", "--mount")
KERNEL_SOURCE = "from fewsight.classification.kernels.jit import Kernel\n\n@Kernel\ndef double(x):\n    return 2 * x\n"


def run_in_subprocess(function, *paths, prefix=(), **env):
    """Call one of this file's functions in a new process, and return its standard error."""
    call = f"import sys, pathlib, {__name__}; {__name__}.{function.__name__}(*map(pathlib.Path, sys.argv[1:]))"
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | {key: str(value) for key, value in env.items()}
    command = [*prefix, sys.executable, "-c", call, *paths]
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stderr
    return result.stderr


def kill_at_random_times(prepare, work, check):
    """Run `work` in forked processes, and kill each at a random time, until KILL_COUNT of them were interrupted."""
    rng, kill_count, duration_s = Random(0), 0, None
    while kill_count < KILL_COUNT:
        prepare()
        child = multiprocessing.get_context("fork").Process(target=work)
        child.start()
        start_time = time.perf_counter()
        if duration_s:
            time.sleep(rng.uniform(0, duration_s))
            child.kill()
        child.join()
        assert child.exitcode in (0, -signal.SIGKILL)
        if child.exitcode == 0:
            duration_s = time.perf_counter() - start_time
        kill_count += child.exitcode != 0
        check()


def clear_directory(directory):
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()


def age_files(directory):
    """Make all files stale, and reset the record of scanned directories, as in a later process."""
    delete_stale_files.cache_clear()
    for path in directory.rglob("*"):
        os.utime(path, (0, time.time() - 2 * STALE_FILE_AGE_S), follow_symlinks=False)


def corrupt_file(path, rng):
    content = bytearray(path.read_bytes())
    start = rng.randrange(min(len(content), rng.choice([120, 4200, len(content), len(content)])))
    fault = rng.choice(["bit", "bit", "block", "truncation"])
    if fault == "bit":
        content[start] ^= 1 << rng.randrange(8)
    else:
        content[start : start + 512 if fault == "block" else None] = rng.randbytes(512) if fault == "block" else b""
    path.write_bytes(content)


def read_class_images(root):
    return {label: {Path(path).read_bytes() for path in paths} for label, paths in list_classes(root).items()}


def interrupt_enrollment(tmp_path):
    home, root, state = tmp_path / "home", tmp_path / "home/gallery", tmp_path / "home/state"
    gear, bolt, nut, star = (
        {f"{name}{index}".encode() * 5000 for index in range(3)} for name in ("gear", "bolt", "nut", "star")
    )
    (original := tmp_path / "original/gallery").mkdir(parents=True)
    for label, images in {"gear": gear, "bolt": bolt}.items():
        GalleryEditor(original, state).add(label, list(images))
    store = Strangers(original, original.with_name("state")).store
    store.count_observation(group_id := store.create_group(now=0), now=0, camera="door", nearest=None)
    for jpeg in star:
        store.add_crop(group_id, quality=1, model="", embedding=np.zeros(1, np.float32), jpeg=jpeg)
    del store
    gc.collect()  # Closes its connection, which must not cross a fork.

    def prepare():
        shutil.rmtree(home, ignore_errors=True)
        shutil.copytree(original.parent, home)

    def work():
        editor = GalleryEditor(root, state)
        Strangers(root, state).name(group_id, "star")
        editor.add("nut", list(nut))
        editor.rename("gear", "cog")
        editor.undo(editor.remove("bolt").id)
        editor.undo(editor.remove("cog", editor.get_relative_path(list_classes(root)["cog"][0])).id)

    def check():
        editor, unknowns, actual = GalleryEditor(root, state), Strangers(root, state), read_class_images(root)
        assert set().union(*actual.values()) <= gear | bolt | nut | star  # No partial image is visible.
        assert actual.get("bolt", bolt) == bolt
        assert len({"gear", "cog"} & actual.keys()) == 1
        assert len(editor.list_removals()) == ("bolt" not in actual) + (gear not in actual.values())
        for group in unknowns.groups():
            unknowns.name(group.id, "star")
        for removal in editor.list_removals():
            editor.undo(removal.id)
        editor.add("nut", list(nut))
        editor.rename("gear" if "gear" in actual else "cog", "wheel")
        assert read_class_images(root) == {"wheel": gear, "bolt": bolt, "nut": nut, "star": star}
        with contextlib.closing(sqlite3.connect(state / "unknowns.sqlite")) as database:
            assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        del unknowns
        gc.collect()  # Closes its connection, which must not cross a fork.

    kill_at_random_times(prepare, work, check)


def test_gallery_kill_during_enrollment_loses_no_image(tmp_path):
    run_in_subprocess(interrupt_enrollment, tmp_path)


def interrupt_cache_writes(cache):
    batches = np.random.default_rng(0).random((2, 8, 1, 1280), np.float32)

    def work():
        assert get_or_build_model("m", "recipe", lambda: MODEL).path.read_bytes() == WEIGHTS
        embedding_cache = EmbeddingCache("m", 1280)
        for batch_index, batch in enumerate(batches):
            entries = [(f"{batch_index} {row}", embedding) for row, embedding in enumerate(batch)]
            assert all(
                embedding_cache.get(key) is None or np.array_equal(embedding_cache.get(key), embedding)
                for key, embedding in entries
            )
            embedding_cache.put(entries)
            assert all(np.array_equal(embedding_cache.get(key), embedding) for key, embedding in entries)
        embedding_cache.close()

    def check():
        age_files(cache)
        work()
        assert sorted(path.suffix for path in cache.glob("*/*")) == [".onnx", ".sqlite"]

    kill_at_random_times(lambda: clear_directory(cache), work, check)


def test_cache_kill_during_write_leaves_it_usable(tmp_path):
    stderr = run_in_subprocess(interrupt_cache_writes, tmp_path, FEWSIGHT_CACHE=tmp_path)
    assert not re.search("damaged|corrupt", stderr)


class MockHub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(200 if self.path == f"/maker/net/resolve/{REVISION}/model.safetensors" else 404)
        for name, value in {"X-Repo-Commit": REVISION, "ETag": WEIGHTS_SHA256, "Content-Length": len(WEIGHTS)}.items():
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        for start in range(0, len(WEIGHTS), 2**17):
            self.wfile.write(WEIGHTS[start : start + 2**17])
            time.sleep(0.002)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    """The environment for a client of the mock, whose cache is `tmp_path / "hub"`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHub) as server:
        server.handle_error = lambda *_: None  # Killed clients reset their connections.
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield create_hub_environment(server.server_port, tmp_path / "hub")
        server.shutdown()


def create_hub_environment(port, cache):
    return {
        "HF_ENDPOINT": f"http://127.0.0.1:{port}",
        "HF_HOME": cache,
        "HF_HUB_CACHE": cache,
        "HF_HUB_OFFLINE": 0,
        "HF_HUB_ETAG_TIMEOUT": 10,  # The default. The host may set a value that overflows the socket timeout.
        "HF_HUB_DISABLE_PROGRESS_BARS": 1,
        "no_proxy": "127.0.0.1",
    }


def download_weights(sha256=WEIGHTS_SHA256):
    from fewsight.inference.hub import read_weights  # The hub's client reads its settings at import.

    assert read_weights("maker/net", REVISION, sha256) == WEIGHTS


def interrupt_downloads(cache):
    def check():
        age_files(cache)
        download_weights()
        assert not list(cache.rglob("*.incomplete"))

    download_weights()
    kill_at_random_times(lambda: clear_directory(cache), download_weights, check)


def test_download_after_kill_succeeds(tmp_path, hub):
    run_in_subprocess(interrupt_downloads, tmp_path / "hub", **hub)


def corrupt_downloads(cache):
    download_weights()
    for seed in range(4):
        corrupt_file(next(cache.rglob(WEIGHTS_SHA256)), Random(seed))
        download_weights()
    with pytest.raises(FewsightError, match="wrong checksum"):
        download_weights("0" * 64)


def test_download_is_repeated_only_for_corrupt_weights(tmp_path, hub):
    run_in_subprocess(corrupt_downloads, tmp_path / "hub", **hub)
    run_in_subprocess(download_weights, **create_hub_environment(reserve_ports(1)[0], tmp_path / "hub"))


def test_download_unreachable_hub_fails_without_retries(tmp_path, gallery, cli):
    env = {key: str(value) for key, value in create_hub_environment(reserve_ports(1)[0], tmp_path / "hub").items()}
    stderr = cli("scan", "--gallery", gallery, gallery, status=1, env=env | {"FEWSIGHT_CACHE": tmp_path}).stderr
    assert "could not download" in stderr
    assert "Retrying" not in stderr


def test_model_cache_corrupt_file_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("FEWSIGHT_CACHE", str(tmp_path))
    original = get_or_build_model("m", "recipe", lambda: MODEL)
    for seed in range(8):
        corrupt_file(original.path, Random(seed))
        assert get_or_build_model("m", "recipe", lambda: MODEL) == original
        assert original.path.read_bytes() == WEIGHTS
    assert get_or_build_model("m", "recipe", pytest.fail) == original


def test_embedding_cache_corrupt_file_is_ignored_and_rebuilt(gallery, embedder, tmp_path, monkeypatch):
    monkeypatch.setenv("FEWSIGHT_CACHE", str(tmp_path))
    embed_calls, rng = [], Random(0)
    # A cheap deterministic function of the pixels replaces the model.
    monkeypatch.setattr(
        embedder, "embed", lambda crops: embed_calls.append(1) or crops[:, 90:, 96].astype("f")[:, :80, 0]
    )
    monkeypatch.setattr(embedder, "embedding_dim", 80)
    monkeypatch.setattr(
        "fewsight.imaging.reference_images.create_reference_images", lambda _: embedder.allocate_batch(2) * 0
    )

    def load():
        return np.concatenate(list(load_gallery(gallery, embedder).embeddings.values()))

    expected = load()
    (database,) = tmp_path.glob("embeddings/*")
    intact_content = database.read_bytes()
    for _ in range(60):
        database.write_bytes(intact_content)
        corrupt_file(database, rng)
        assert np.array_equal(load(), expected)
        assert np.array_equal(load(), expected)
        embed_calls.clear()
        assert np.array_equal(load(), expected)
        assert not embed_calls


def import_kernel(directory):
    """Return the dispatcher of `double`, as a new process would have it."""
    spec = importlib.util.spec_from_file_location("doubling", directory / "doubling.py")
    module = sys.modules["doubling"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    assert module.double(21) == 42
    return module.double.dispatcher


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc", "sha256"])
def test_kernel_cache_corrupt_file_is_recompiled(tmp_path, pattern):
    (tmp_path / "doubling.py").write_text(KERNEL_SOURCE)
    cache_directory = Path(import_kernel(tmp_path).stats.cache_path)
    for seed in range(5):
        (path,) = cache_directory.glob(pattern)
        corrupt_file(path, Random(seed))
        assert not import_kernel(tmp_path).stats.cache_hits
        assert import_kernel(tmp_path).stats.cache_hits


@pytest.fixture(scope="module")
def mount_namespace(tmp_path_factory):
    mount = ["mount", "-t", "tmpfs", "tmpfs", tmp_path_factory.mktemp("mount")]
    if (
        not shutil.which("unshare")
        or subprocess.run([*MOUNT_NAMESPACE_COMMAND, *mount], capture_output=True).returncode
    ):
        pytest.skip("mounting a file system is not allowed here")
    return MOUNT_NAMESPACE_COMMAND


def run_on_full_disk(disk, gallery, model):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", disk], check=True)
    root, embedder = shutil.copytree(gallery, disk / "gallery"), Embedder(ModelConfig(model, device="cpu"))
    (disk / "doubling.py").write_text(KERNEL_SOURCE)
    original_images, editor = read_class_images(root), GalleryEditor(root, disk / "state")

    def fill_disk():
        with pytest.raises(OSError, match="No space"):
            (disk / "filler").write_bytes(bytes(2**22))

    fill_disk()
    expected = load_gallery(root, embedder).embeddings
    import_kernel(disk)
    for change in (lambda: editor.add("gear", [WEIGHTS]), lambda: editor.remove("gear")):
        with pytest.raises(OSError, match="No space"):
            change()
    with pytest.raises(OSError, match=r"No space.*\.onnx"):
        get_or_build_model("m", "recipe", lambda: MODEL)
    with open_files(root) as files, pytest.raises(FewsightError, match="free disk space"):
        load_image_dataset(files, group_images_by_class(files), (64, 64))
    assert read_class_images(root) == original_images
    assert not list(disk.rglob(".fewsight-*"))

    (disk / "filler").unlink()
    load_gallery(root, embedder)
    editor.undo(editor.remove("gear").id)
    fill_disk()
    embedder.embed = pytest.fail  # Every embedding must come from the cache.
    actual = load_gallery(root, embedder).embeddings
    assert all(np.allclose(actual[label], expected[label], atol=1e-5) for label in original_images)

    # Permanent deletion needs no free space, and releases some.
    (disk / "filler").unlink()
    removal = editor.remove("chip")
    for delete in (lambda: editor.purge_removal(removal.id), lambda: editor.delete_permanently("die")):
        fill_disk()
        delete()
        assert shutil.disk_usage(disk).free > 0
    assert list(read_class_images(root)) == ["bolt", "gear"]
    assert editor.list_removals() == []


def test_full_disk_blocks_writes_but_not_recognition_or_deletion(tmp_path, mount_namespace, gallery, embedder):
    stderr = run_in_subprocess(
        run_on_full_disk, tmp_path, gallery, embedder.path, prefix=mount_namespace, FEWSIGHT_CACHE=tmp_path
    )
    assert "continuing without the embedding cache: database or disk is full" in stderr


def run_service_on_full_disk(disk, gallery):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", disk], check=True)
    settings, events = create_color_settings(gallery, state=disk), []
    with start_service(settings) as driver:
        driver.send_objects(["red"])
    events += driver.take_events(2)
    for is_space_freed in (False, True):
        del driver
        gc.collect()  # Closes the databases, which deletes their write-ahead logs.
        with open(disk / "filler", "ab", buffering=0) as filler:
            with contextlib.suppress(OSError):
                filler.write(bytes(2**23))
            with start_service(settings) as driver:
                for label in ["green", "yellow"] * 5:
                    assert driver.send_objects([label])[0]["objects"]
                    events += driver.take_events(1)
                events += driver.take_events(9)
                wait_until(lambda: not driver.service.events.describe_store()["is_up"])
                if is_space_freed:
                    filler.truncate(0)
                    wait_until(lambda: driver.service.events.describe_store()["queued"] == 0)
            events += driver.take_events(1)
    numbers = [event["number"] for event in events]
    assert numbers == sorted(set(numbers))
    assert driver.service.events.describe_store()["is_up"]
    stored_numbers = [event["number"] for _, event in driver.service.events.history.read_daemon_events(0, 100)]
    assert (stored_numbers[:2], stored_numbers[-20:]) == ([1, 2], numbers[-20:])


def test_service_on_full_disk_starts_publishes_and_stores_once_space_is_freed(tmp_path, mount_namespace, color_gallery):
    stderr = run_in_subprocess(run_service_on_full_disk, tmp_path, color_gallery, prefix=mount_namespace)
    assert re.search("cannot write the event store in .*(full|No space)", stderr)


def run_on_read_only_disk(disk, gallery):
    subprocess.run(["mount", "--bind", "-o", "ro", disk, disk], check=True)
    embedder = Embedder(ModelConfig(device="cpu"))
    assert embedder.path.is_relative_to(disk)
    assert load_gallery(gallery, embedder).labels == ["bolt", "chip", "die", "gear"]
    download_weights()
    import_kernel(disk)
    assert import_kernel(disk).stats.cache_hits
    assert not get_cache_directory("models").is_relative_to(disk)


def test_cache_read_only_home_uses_temporary_directory(tmp_path, mount_namespace, gallery, embedder, hub):
    (models := tmp_path / "home/.cache/fewsight/models").mkdir(parents=True)
    (tmp_path / "tmp").mkdir()
    shutil.copy(embedder.path, models)
    (home := tmp_path / "home").joinpath("doubling.py").write_text(KERNEL_SOURCE)
    env = hub | {"HOME": home, "HF_HUB_CACHE": home / "hub", "TMPDIR": tmp_path / "tmp", "FEWSIGHT_CACHE": ""}
    env |= {"XDG_CACHE_HOME": home / ".cache", "NUMBA_CACHE_DIR": ""}
    assert "set FEWSIGHT_CACHE" in run_in_subprocess(
        run_on_read_only_disk, home, gallery, prefix=mount_namespace, **env
    )
