"""Describe what each command prints with `--json`. `watch` needs a daemon, so the scenario covers it."""

import json

from .images import (
    BGR_COLORS,
    draw_image,
    write_detection_dataset,
    write_gallery,
    write_image,
    write_omniglot_dataset,
    write_video,
)
from .processes import parse_json_lines, run_commands
from .snapshot import describe_values
from .stored_data import DETECTOR_PATH, EMBEDDER_PATH, HEAD_MODEL_PATHS, copy_state


def describe_json_outputs(directory):
    gallery, dataset = write_gallery(directory / "gallery"), write_gallery(directory / "dataset", BGR_COLORS, 8)
    images = [write_image(directory / f"{label}.png", draw_image(label)) for label in ("red", "cyan")]
    video = write_video(directory / "video.avi", ["red", "cyan"])
    (corrupt_image := directory / "corrupt.jpg").write_bytes(b"not a JPEG")
    # A class of one image, which is also in another class, gives each kind of finding.
    flawed_gallery = write_gallery(directory / "flawed")
    write_image(flawed_gallery / "crimson" / "0.png", draw_image("red"))
    model, head_model = (["--model", path, "--device", "cpu"] for path in (EMBEDDER_PATH, HEAD_MODEL_PATHS["triplet"]))
    ports = ["--http", "127.0.0.1:0", "--frames", "sub+bind:tcp://127.0.0.1:*", "--results", f"ipc://{directory}/pub"]
    load = ["--size", "64x48", "--fps", 5000, "--seconds", 0.2, "--html", directory / "bench.html"]
    commands = {
        "scan": ["--gallery", gallery, *images, corrupt_image, video, *model],
        "scan --together": ["--gallery", gallery, "--find", DETECTOR_PATH, *images, *model],
        "verify": [*images, *head_model],
        "unknowns list": ["--gallery", gallery, "--state", copy_state(directory / "state")],
        "doctor": ["--gallery", directory / "missing", "--find", DETECTOR_PATH, *ports, *model],
        "eval gallery": [flawed_gallery, *model],
        "eval episodes": [dataset, "--shots", 1, "--queries", 2, "--tasks", 2, *model],
        "eval streams": [dataset, "--shots", 1, "--draws", 2, "--kinds", "mixed,rare,flood,runs,dwell,alone", *model],
        "eval omniglot": [write_omniglot_dataset(directory / "omniglot"), *head_model],
        "bench": ["--gallery", gallery, *load, *model],
    }
    arguments = [[*name.split(), "--json", *options] for name, options in commands.items()]
    # `scan` and `doctor` exit with status 1 because of their bad inputs.
    outputs = dict(zip(commands, run_commands(*arguments, allowed_statuses=(0, 1)), strict=True))
    lines = set().union(*(describe_values(name, parse_json_lines(output)) for name, output in outputs.items()))
    # Which checks run for the installation, and their statuses, depend on the machine.
    lines -= {'doctor $.checks[].status = "warning"', "doctor $.checks[].fix: string"}
    return lines | {f"doctor check = {check['check']}" for check in json.loads(outputs["doctor"])["checks"]}


def create_detector_evaluation_command(base_path, dataset_directory):
    """The data set is larger than the base detector's, so one of its test images was a training image."""
    write_detection_dataset(dataset_directory, image_count=10)
    return ["eval", "detector", dataset_directory, "--base", base_path, "--by-looks", "--draws", 1, "--json"]


def describe_detector_evaluation(output):
    """The count of test images is pinned too: it excludes those whose digests the base detector lists."""
    report = json.loads(output)
    return describe_values("eval detector", [report]) | {f"eval detector $.test_photos = {report['test_photos']}"}
