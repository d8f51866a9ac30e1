"""The `eval defects` command."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from fewsight.cli.evaluate import ReportOptions, SeedOption
from fewsight.cli.options import AnomalyThresholdOption, ModelOptions, parse_numbers
from fewsight.cli.output import print_report
from fewsight.core.anomaly import DEFAULT_ANOMALY_THRESHOLD, check_anomaly_threshold

_DEFAULT_SHOT_COUNT = 8


@dataclass(kw_only=True)
class DefectsCommand(ReportOptions, ModelOptions):
    """Evaluate inspection on one part: image and pixel AUROC, and the rates at the automatic threshold."""

    directory: Annotated[Path, typer.Argument(help="A directory with good/ and defect/, and optionally masks/.")]
    shots: Annotated[
        str | None,
        typer.Option(
            "--shots",
            help="Good images in the gallery, as a comma-separated list.",
            show_default=f"{_DEFAULT_SHOT_COUNT}, or half of them if that is less",
        ),
    ] = None
    trial_count: Annotated[int, typer.Option("--draws", min=1, help="Trials, each with a new gallery.")] = 5
    anomaly_threshold: AnomalyThresholdOption = DEFAULT_ANOMALY_THRESHOLD
    seed: SeedOption = 0

    def run(self) -> None:
        from fewsight.evaluation.defect_report import create_defects_report
        from fewsight.evaluation.defects import evaluate_defects, list_part_images
        from fewsight.inference.embedder import Embedder
        from fewsight.inspection.inspector import Inspector

        check_anomaly_threshold(self.anomaly_threshold)
        images = list_part_images(self.directory)
        half_count = max(1, sum(not image.is_defective for image in images) // 2)
        shot_counts = parse_numbers(self.shots or str(min(_DEFAULT_SHOT_COUNT, half_count)), "--shots", int)
        inspector = Inspector(Embedder(self.create_model_config()))
        trials = evaluate_defects(inspector, images, shot_counts, self.trial_count, self.seed)
        report = create_defects_report(str(self.directory), trials, self.anomaly_threshold, inspector)
        print_report(report, self.as_json, self.html_path)
