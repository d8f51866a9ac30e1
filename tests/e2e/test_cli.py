import json
import re
import shutil
import subprocess
import sys

import cv2
import pytest

from fewsight import FewsightError
from fewsight.cli.extras import require_extra
from fewsight.demo.runner import FRAME_LABELS
from fewsight.demo.synthetic_images import KNOWN_OBJECTS, render_object
from fewsight.imaging.io import write_image
from fewsight.imaging.video import VideoReader
from tests.helpers.datasets import get_split
from tests.helpers.videos import create_moving_frames, write_video


def parse_json_lines(process):
    return [json.loads(line) for line in process.stdout.splitlines()]


@pytest.fixture
def image_directory(tmp_path, rng):
    for name in ("gear", "star", "nested/die"):
        write_image(tmp_path / f"images/{name}.jpg", render_object(name.rpartition("/")[2], rng))
    return tmp_path / "images"


def test_cli_import_loads_no_heavy_module():
    heavy_modules = {"av", "cv2", "numba", "numpy", "onnxruntime", "pydantic", "zmq"}
    script = f"import sys, fewsight.cli; print(sorted({heavy_modules} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


@pytest.mark.parametrize(("extra", "module_name"), [("cluster", "ray"), ("export", "torch")])
def test_require_extra_missing_module_suggests_install_from_checkout(monkeypatch, extra, module_name):
    monkeypatch.setitem(sys.modules, module_name, None)
    with pytest.raises(FewsightError, match=f"needs {module_name}.*" + re.escape(f'pip install ".[{extra}]"')):
        require_extra(extra)


def test_demo_default_options_classifies_frames_and_writes_image(tmp_path, cli):
    labels = re.findall(r"-> (\w+)", cli("demo", cwd=tmp_path).stdout)
    assert labels == [label if label in KNOWN_OBJECTS else "unknown" for label in FRAME_LABELS]
    assert cv2.imread(tmp_path / "fewsight-demo.png").shape == (480, 1280, 3)


def test_scan_json_prints_one_line_per_file_with_unmodified_path(gallery, image_directory, cli):
    for name in ("broken.mp4", "broken.png", "notes.txt"):
        (image_directory / name).write_text("no")
    paths = ["./images", "missing.jpg", "missing.mp4"]
    process = cli("scan", "--json", "--gallery", gallery, *paths, cwd=image_directory.parent, status=1)
    actual = [
        (message["path"], "error" if message.keys() == {"path", "error"} else message["objects"][0]["label"])
        for message in parse_json_lines(process)
    ]
    assert actual == [
        ("./images/broken.mp4", "error"),
        ("./images/broken.png", "error"),
        ("./images/gear.jpg", "gear"),
        ("./images/nested/die.jpg", "die"),
        ("./images/star.jpg", None),
        ("missing.jpg", "error"),
        ("missing.mp4", "error"),
    ]
    assert "notes.txt" in process.stderr


def test_scan_stills_are_independent_unless_together(gallery, image_directory, cli):
    single, independent, transductive = (
        parse_json_lines(cli("scan", "--json", "--gallery", gallery, *arguments))[-1]["objects"][0]
        for arguments in ([image_directory / "star.jpg"], [image_directory], ["--together", image_directory])
    )
    assert independent["unknown_score"] == pytest.approx(single["unknown_score"], abs=1e-4)
    assert transductive["unknown_score"] != pytest.approx(single["unknown_score"], abs=1e-4)
    assert transductive["unknown"]


def test_scan_video_yields_events_counts_and_annotated_copy(gallery, image_directory, tmp_path, cli, rng):
    video_writer = cv2.VideoWriter(str(image_directory / "clip.avi"), cv2.VideoWriter.fourcc(*"MJPG"), 10, (320, 240))
    for frame in [render_object("bolt", rng)] * 8 + [render_object("star", rng)] * 8:
        video_writer.write(frame)
    video_writer.release()
    messages = parse_json_lines(cli("scan", "--json", "--gallery", gallery, image_directory / "clip.avi"))
    assert [message["frame"] for message in messages] == list(range(16))
    assert [message["time"] for message in messages] == pytest.approx([index / 10 for index in range(16)])
    events = [event for message in messages for event in message.get("events", [])]
    assert [event["label"] for event in events] == ["bolt", "bolt", None, None]

    output = cli("scan", "--gallery", gallery, image_directory, "--annotate", tmp_path / "annotated").stdout
    count_rows = [line.split()[-2:] for line in output.split("Objects in videos")[1].splitlines() if "clip" in line]
    assert count_rows == [["bolt", "1"], ["unknown", "1"]]
    assert len(list(VideoReader(str(tmp_path / "annotated/images-clip.mp4")))) == 16
    assert cv2.imread(tmp_path / "annotated/images-star.jpg")[120, 0].argmax() == 2  # The box is red.


def test_scan_damaged_video_continues_and_exits_with_error(gallery, tmp_path, cli):
    path = write_video(tmp_path / "clip.mp4", create_moving_frames(50))
    content = bytearray(path.read_bytes())
    offset, length = len(content) // 3, len(content) // 20
    content[offset : offset + length] = bytes(length)
    path.write_bytes(content)
    *frames, last_message = parse_json_lines(cli("scan", "--json", "--gallery", gallery, path, status=1))
    assert 25 <= len(frames) < 50
    assert frames[-1]["time"] == pytest.approx(49 / 25)
    assert "damaged" in last_message["error"]


def test_eval_gallery_flawed_gallery_reports_each_kind_of_warning(mutable_gallery, tmp_path, cli, rng):
    for label, image_count in {"gear": 3, "<b>$star": 6, "also star": 6, "pencil": 1}.items():
        for index in range(image_count):
            image = render_object("star" if "star" in label else label, rng)
            write_image(mutable_gallery / f"{label}/more{index}.jpg", image)
    write_image(mutable_gallery / "gear/wrong.jpg", render_object("die", rng))
    shutil.copy(mutable_gallery / "bolt/0.jpg", mutable_gallery / "chip/copy.jpg")
    (report,) = parse_json_lines(cli("eval", "gallery", mutable_gallery, "--json", "--html", tmp_path / "report.html"))
    assert {
        ("misfiled", "gear", "die"),
        ("misfiled", "chip", "bolt"),
        ("confused", "<b>$star", "also star"),
        ("more photos", "pencil"),
    } <= {(warning["kind"], *warning["labels"]) for warning in report["findings"]}
    html = (tmp_path / "report.html").read_text()
    assert html.count("<img") == 3
    assert "&lt;b&gt;$star" in html


def test_eval_gallery_single_image_asks_for_more(tmp_path, cli, rng):
    write_image(tmp_path / "gear/0.jpg", render_object("gear", rng))
    assert "Fewer than 3 images: gear" in cli("eval", "gallery", tmp_path).stdout


def test_eval_episodes_real_images_oslo_has_highest_auroc(data, cli):
    dataset = get_split("eth", "report")
    (report,) = parse_json_lines(cli("eval", "episodes", dataset, "--shots", "1", "--tasks", "100", "--json"))
    rows_by_method = {row["method"]: row for row in report["results"]}
    assert list(rows_by_method) == ["OSLO", "standard likelihood", "prototypes", "k-NN"]
    assert rows_by_method["OSLO"]["auroc"]["mean"] > max(row["auroc"]["mean"] for row in report["results"][1:])
    assert 0 < rows_by_method["OSLO"]["precision_at_90_recall"]["interval"] < 5
    assert "needs 60 classes" in cli("eval", "episodes", dataset, "--ways", "30", status=1).stderr


def test_eval_streams_real_images_reports_every_scenario(data, tmp_path, cli):
    for class_directory in sorted((data / "grocery").iterdir())[1::14]:
        (tmp_path / class_directory.name).symlink_to(class_directory)
    html_path = tmp_path / ".report.html"
    options = ["--ways", "3", "--strangers", "3", "--shots", "5", "--draws", "5", "--html", html_path]
    (report,) = parse_json_lines(cli("eval", "streams", tmp_path, "--json", *options))
    accuracies = {
        row["stream"]: row["balanced_accuracy"]["mean"] for row in report["results"] if row["method"] == "fewsight"
    }
    assert list(accuracies) == ["mixed", "rare", "flood", "runs", "dwell"]
    assert min(accuracies.values()) > 75
    assert html_path.read_text().count("<img") == 3


def test_bench_json_reports_load_levels_and_stages(tmp_path, cli):
    (report,) = parse_json_lines(cli("bench", "--size", "320x240", "--seconds", "0.3", "--json", cwd=tmp_path))
    assert report["loads"][-1]["cameras"] > report["loads"][0]["cameras"]
    assert [stage["stage"] for stage in report["stages"]] == ["decode", "find and cut", "embed", "judge and track"]
    assert "<img" in (tmp_path / "fewsight-bench.html").read_text()
