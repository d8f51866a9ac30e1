"""The `scan` command."""

import json
import logging
import sys
from collections import Counter
from collections.abc import Generator, Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fewsight.cli.extras import require_extra
from fewsight.cli.options import GalleryOption, JsonOption, PipelineOptions
from fewsight.cli.output import format_message, print_table
from fewsight.config.runtime_config import apply_saved_settings
from fewsight.config.settings import Settings
from fewsight.core.errors import BadFrame, FewsightError
from fewsight.utils.local_time import parse_time

if TYPE_CHECKING:
    from fewsight.pipeline.offline import ScanMessage

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class ScanCommand(PipelineOptions):
    """Recognize the objects in images and videos. The exit status is 1 if a file is unreadable or damaged."""

    paths: Annotated[list[str], typer.Argument(help="Images, videos and directories.")]
    gallery_directory: GalleryOption
    camera: Annotated[
        str | None, typer.Option("--camera", help="Apply this camera's settings, from --config or --state.")
    ] = None
    as_json: JsonOption = False
    annotation_directory: Annotated[
        Path | None, typer.Option("--annotate", help="Write copies with the predictions drawn on to this directory.")
    ] = None
    is_transductive: Annotated[
        bool, typer.Option("--together", help="Classify the images as one set, instead of independently.")
    ] = False
    ray_address: Annotated[
        str | None, typer.Option("--ray", help="Distribute the files over a Ray cluster: its address, or `local`.")
    ] = None

    start_time_text: Annotated[
        str | None,
        typer.Option(
            "--start-time",
            help="With --state: when the first video starts, such as '2027-01-07 06:00'. Further videos follow it.",
            show_default="from each file",
        ),
    ] = None

    def run(self) -> None:
        settings = self.create_settings(self.gallery_directory)
        start_time = self._parse_start_time()
        import cv2

        from fewsight.imaging.file_discovery import is_video_file
        from fewsight.pipeline.offline import list_media_files
        from fewsight.pipeline.pipeline import MOTION_STILL_HINT
        from fewsight.utils.progress import track_progress

        cv2.setNumThreads(1)  # Files are processed in parallel instead.
        files = list_media_files(self.paths)
        if self.is_transductive and any(map(is_video_file, files)):
            raise FewsightError("--together takes only images; a video is already classified as one stream")
        if self.ray_address and (self.is_transductive or self.annotation_directory or self.state_directory):
            raise FewsightError("--together, --annotate and --state cannot be combined with --ray")
        settings, camera = apply_saved_settings(settings, self.camera)
        camera_settings = settings.get_camera(camera)
        find = None if camera_settings.regions else camera_settings.find or settings.find
        if find == "motion" and not all(map(is_video_file, files)):
            log.warning("%s", MOTION_STILL_HINT)
        if find == "frame" and camera_settings.lines:
            log.warning("the camera's lines count nothing without a detector; use --find objects")
        messages = (
            _scan_with_ray(self.ray_address, settings, files, camera)
            if self.ray_address
            else self._scan_locally(settings, files, camera, start_time)
        )
        print_messages = _print_json_lines if self.as_json else _print_tables
        frame_count = sum(map(_estimate_frame_count, files))
        with closing(messages):
            error_count = print_messages(track_progress(messages, "Scanning", frame_count))
        raise typer.Exit(1 if error_count else 0)

    def _parse_start_time(self) -> float | None:
        if self.start_time_text is None:
            return None
        if not self.state_directory:
            raise FewsightError("--start-time sets the time of stored events, so it needs --state")
        try:
            return parse_time(self.start_time_text)
        except FewsightError as error:
            raise FewsightError(f"--start-time: {error}") from error

    def _scan_locally(
        self, settings: Settings, files: list[str], camera: str, start_time: float | None
    ) -> Generator["ScanMessage", None, None]:
        from fewsight.pipeline.annotation_writer import AnnotationWriter
        from fewsight.pipeline.offline import scan_files, scan_stills_together
        from fewsight.pipeline.pipeline import Pipeline
        from fewsight.pipeline.scan_recorder import ScanRecorder

        pipeline, directory = Pipeline(settings), self.annotation_directory
        scan = scan_stills_together if self.is_transductive else scan_files
        with ExitStack() as stack:
            recorder = (
                stack.enter_context(closing(ScanRecorder(pipeline, camera, start_time))) if settings.state else None
            )
            lines = settings.get_camera(camera).lines
            annotation_writer = directory and stack.enter_context(closing(AnnotationWriter(directory, lines)))
            for result in scan(pipeline, files, camera, recorder=recorder):
                if annotation_writer:
                    annotation_writer.write_result(result)
                yield result.serialize()


def _scan_with_ray(
    address: str, settings: Settings, files: list[str], camera: str
) -> Generator["ScanMessage", None, None]:
    require_extra("cluster")
    from fewsight.distributed.bundle import WorkerBundle
    from fewsight.distributed.ray_session import open_ray_session

    bundle = WorkerBundle.from_settings(settings, camera)
    with open_ray_session(address):
        from fewsight.distributed.scheduler import scan_on_cluster

        yield from scan_on_cluster(bundle, files)


def _estimate_frame_count(path: str) -> int:
    from fewsight.imaging.file_discovery import is_video_file
    from fewsight.imaging.video import VideoReader

    try:
        return VideoReader(path).estimated_frame_count if is_video_file(path) else 1
    except BadFrame:  # The scan reports it in one error message, and continues.
        return 1


def _print_json_lines(messages: Iterable["ScanMessage"]) -> int:
    """Return the number of errors."""
    error_count, stdout = 0, sys.stdout  # Ray's session and the progress bar redirect it once iteration starts.
    for message in messages:
        error_count += "error" in message
        print(json.dumps(message), file=stdout)
    return error_count


def _print_tables(messages: Iterable["ScanMessage"]) -> int:
    """Print a row for each image, error and event, then each video's counts. Return the number of errors."""
    rows: list[tuple[str, Any]] = []
    object_counts: Counter[tuple[str, str]] = Counter()
    crossing_counts: Counter[tuple[str, str, str, str]] = Counter()
    error_count = 0
    for message in messages:
        path = message["path"]
        error_count += "error" in message
        if "frame" not in message or "error" in message:
            rows.append((path, format_message(message)))
        for event in message.get("events", []):
            rows.append((f"{path} at {event['time']:.2f} s", format_message(event)))
            if event["event"] == "left":
                object_counts[path, event["label"] or "unknown"] += 1
            elif event["event"] == "crossed":
                crossing_counts[path, event["line"], event["direction"], event["label"] or "unknown"] += 1
    print_table(None, ("file", "result"), rows)
    if count_rows := [(*key, count) for key, count in object_counts.items()]:
        print_table("Objects in videos", ("file", "label", "count"), count_rows)
    if crossing_rows := [(*key, count) for key, count in sorted(crossing_counts.items())]:
        print_table("Line crossings", ("file", "line", "direction", "label", "count"), crossing_rows)
    return error_count
