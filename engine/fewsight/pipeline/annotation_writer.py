"""Save scanned images and videos with their predictions drawn on them."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from fewsight.core.geometry import Line
from fewsight.core.messages import serialize_object
from fewsight.imaging.heat_maps import draw_heat_map
from fewsight.imaging.io import read_image, write_image
from fewsight.imaging.video import VideoWriter
from fewsight.imaging.visualization import draw_counting_line, draw_predictions
from fewsight.pipeline.offline import ScanResult

_MAX_STEM_LENGTH = 120


class AnnotationWriter:
    """It never overwrites a file, so the output directory may be the scanned one."""

    def __init__(self, output_directory: Path, lines: Mapping[str, Line]) -> None:
        output_directory.mkdir(parents=True, exist_ok=True)
        self._output_directory, self._lines = output_directory, lines
        self._crossing_counts: Counter[tuple[str | None, str | None]] = Counter()  # By line and direction.
        self._video: VideoWriter | None = None
        self._video_source: str | None = None

    def write_result(self, result: ScanResult) -> None:
        if result.error:
            return
        frame = result.video_frame
        image = frame.decode(None, None) if frame else read_image(result.path)
        bgr = image.to_bgr()
        for anomaly in (tracked.anomaly for tracked in result.objects):
            if anomaly and anomaly.heat_map is not None:
                draw_heat_map(bgr, anomaly.heat_map, anomaly.heat_map_box)
        draw_predictions(bgr, map(serialize_object, result.objects))
        if frame is None:
            write_image(self._create_output_path(result.path, ".jpg"), bgr)
            return
        if self._video is None or frame.seq == 0 or result.path != self._video_source:
            self.close()
            self._video_source = result.path
            self._video = VideoWriter(self._create_output_path(result.path, ".mp4"), result.frame_rate)
            self._crossing_counts.clear()
        counts = self._crossing_counts
        counts.update((event.line, event.direction) for event in result.events)
        for name, line in self._lines.items():
            draw_counting_line(
                bgr, line, f"{name}: {counts[name, 'forward']} forward, {counts[name, 'backward']} backward"
            )
        self._video.write(bgr)

    def close(self) -> None:
        if self._video:
            self._video.close()

    def _create_output_path(self, source: str, suffix: str) -> Path:
        """Include the source's directory name, because `00.jpg` is in every class."""
        stem = f"{Path(source).absolute().parent.name}-{Path(source).stem}"[-_MAX_STEM_LENGTH:]
        path, copy_number = self._output_directory / f"{stem}{suffix}", 1
        while path.exists():
            copy_number += 1
            path = self._output_directory / f"{stem}-{copy_number}{suffix}"
        return path
