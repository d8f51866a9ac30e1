"""The `eval` commands."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fewsight.cli.detector_options import FewShotDetectorOptions, ShotCountOption, split_comma_list
from fewsight.cli.extras import require_extra
from fewsight.cli.options import ClassifierOptions, JsonOption, ModelOptions, TrainingSeedOption, parse_numbers
from fewsight.cli.output import print_report
from fewsight.config.model import ModelConfig
from fewsight.config.settings import compute_unknown_threshold
from fewsight.core.errors import FewsightError

if TYPE_CHECKING:
    from fewsight.evaluation.operating_point import ErrorTarget

DatasetArgument = Annotated[Path, typer.Argument(help="A directory with a subdirectory of images for each class.")]
SeedOption = Annotated[int, typer.Option("--seed", min=0, help="Random seed.")]

app = typer.Typer(help="Measure classification accuracy and unknown-object detection.", no_args_is_help=True)


@dataclass(kw_only=True)
class ReportOptions:
    as_json: JsonOption = False
    html_path: Annotated[Path | None, typer.Option("--html", help="Also write a report with plots to this file.")] = (
        None
    )


@dataclass(kw_only=True)
class SamplingOptions:
    directory: DatasetArgument
    way_count: Annotated[int, typer.Option("--ways", min=1, help="Number of known classes.")] = 5
    shots: Annotated[str, typer.Option("--shots", help="Gallery images per class, as a comma-separated list.")] = "1,5"
    seed: SeedOption = 0

    def parse_shot_counts(self) -> tuple[int, ...]:
        shot_counts = parse_numbers(self.shots, "--shots", int)
        if min(shot_counts) < 1:
            raise FewsightError(f"--shots must be at least 1, got {self.shots}")
        return shot_counts


@app.command("gallery")
@dataclass(kw_only=True)
class GalleryCommand(ReportOptions, ClassifierOptions):
    """Cross-validate a gallery: find its weak classes and images, compare models, and choose a miss cost."""

    directory: DatasetArgument
    model_name: Annotated[
        list[str] | None,
        typer.Option(
            "--model",
            help="A preset or an ONNX file. Repeat it to compare models.",
            show_default="default",
            rich_help_panel="Model",
        ),
    ] = None  # type: ignore[assignment]
    max_missed_rate: Annotated[
        str | None,
        typer.Option(
            "--max-missed",
            metavar="PERCENT",
            help="Find the --miss-cost at which at most this share of unknown objects get a label, such as 2%.",
        ),
    ] = None
    max_false_unknown_rate: Annotated[
        str | None,
        typer.Option(
            "--max-false-unknown",
            metavar="PERCENT",
            help="Find the --miss-cost at which at most this share of known objects are classified as unknown.",
        ),
    ] = None

    def run(self) -> None:
        from fewsight.classification.calibrator import CalibratorWeights
        from fewsight.evaluation.cross_validation import CrossValidation
        from fewsight.evaluation.model_comparison import evaluate_model
        from fewsight.evaluation.reporting import create_gallery_report
        from fewsight.gallery.loader import load_gallery
        from fewsight.inference.embedder import Embedder

        target, calibrator = self._parse_target(), CalibratorWeights.load(self.calibrator_path)
        evaluations = []
        for model in self._create_model_configs():
            gallery = load_gallery(self.directory, Embedder(model))
            cross_validation = CrossValidation(gallery, calibrator)
            evaluations.append(evaluate_model(str(model.name), cross_validation, self.miss_cost, target))
        image_count = sum(len(gallery.paths[label]) for label in gallery.labels)
        report = create_gallery_report(str(self.directory), len(gallery.labels), image_count, evaluations, target)
        print_report(report, self.as_json, self.html_path)

    def _parse_target(self) -> "ErrorTarget | None":
        from fewsight.evaluation.operating_point import ErrorTarget

        compute_unknown_threshold(self.miss_cost)  # Reject an invalid cost before any image is embedded.
        missed_rate, false_unknown_rate = self.max_missed_rate, self.max_false_unknown_rate
        if (missed_rate is not None) + (false_unknown_rate is not None) + (self.miss_cost != 1) > 1:
            raise FewsightError("--miss-cost, --max-missed and --max-false-unknown each set the threshold; give one")
        if missed_rate is not None:
            return ErrorTarget("missed", _parse_percent(missed_rate, "--max-missed"))
        if false_unknown_rate is not None:
            return ErrorTarget("false unknown", _parse_percent(false_unknown_rate, "--max-false-unknown"))
        return None

    def _create_model_configs(self) -> list[ModelConfig]:
        """In a comparison, the preprocessing options apply to the files that have none of their own."""
        from fewsight.inference.model_store import includes_preprocessing

        names, preprocessing = list(dict.fromkeys(self.model_name or ["default"])), self.create_preprocessing()
        # This also rejects a missing file before any image is embedded. `names` lets an unused option be reported.
        bare_names = [name for name in names if not includes_preprocessing(name)] or names
        return [ModelConfig(name, preprocessing if name in bare_names else None, self.device) for name in names]


def _parse_percent(text: str, flag: str) -> float:
    with suppress(ValueError):
        if 0 < (percent := float(text.strip().removesuffix("%"))) < 100:
            return percent
    raise FewsightError(f"{flag} expects a percentage above 0 and below 100, such as 2%, got {text!r}")


@app.command("episodes")
@dataclass(kw_only=True)
class EpisodesCommand(ReportOptions, SamplingOptions, ModelOptions):
    """Run the OSLO paper's protocol for OSLO, its ablation, prototypes and k-NN."""

    query_count: Annotated[int, typer.Option("--queries", min=1, help="Queries per known and unknown class.")] = 15
    episode_count: Annotated[int, typer.Option("--tasks", min=1, help="Number of episodes.")] = 1000
    broad: Annotated[bool, typer.Option("--broad", help="Sample unknown queries from all other classes.")] = False

    def run(self) -> None:
        from fewsight.evaluation.episodes import evaluate_episodes
        from fewsight.evaluation.reporting import create_episodes_report
        from fewsight.gallery.loader import load_gallery
        from fewsight.inference.embedder import Embedder

        shot_counts = self.parse_shot_counts()
        dataset = load_gallery(self.directory, Embedder(self.create_model_config())).fuse()
        trials_by_shot_count = {
            shot_count: evaluate_episodes(
                dataset,
                way_count=self.way_count,
                shot_count=shot_count,
                query_count=self.query_count,
                episode_count=self.episode_count,
                broad=self.broad,
                seed=self.seed,
            )
            for shot_count in shot_counts
        }
        print_report(create_episodes_report(str(self.directory), trials_by_shot_count), self.as_json, self.html_path)


@app.command("streams")
@dataclass(kw_only=True)
class StreamsCommand(ReportOptions, SamplingOptions, ClassifierOptions):
    """Evaluate the engine, prototypes and plain OSLO on simulated camera streams."""

    unknown_class_count: Annotated[int, typer.Option("--strangers", min=1, help="Number of unknown classes.")] = 5
    scenarios: Annotated[
        str, typer.Option("--kinds", help="Stream scenarios: any of the defaults, and `alone` for single images.")
    ] = "mixed,rare,flood,runs,dwell"
    catalogue_directory: Annotated[
        Path | None, typer.Option("--catalogue", help="Take the gallery images from this directory instead.")
    ] = None
    negatives_per_class: Annotated[
        int, typer.Option("--negatives", min=0, help="Images of each unknown class to put in _unknown/.")
    ] = 0
    trial_count: Annotated[int, typer.Option("--draws", min=1, help="Streams per scenario.")] = 30

    def run(self) -> None:
        from fewsight.classification.calibrator import CalibratorWeights
        from fewsight.evaluation.reporting import create_streams_report
        from fewsight.evaluation.samplers import STREAM_SCENARIOS
        from fewsight.evaluation.stream_simulation import JITTER_TRANSFORM, SINGLE_IMAGE_SCENARIO, StreamEvaluator
        from fewsight.gallery.loader import load_gallery
        from fewsight.inference.embedder import Embedder
        from fewsight.utils.progress import track_progress

        scenarios, valid_scenarios = (
            self.scenarios.replace(",", " ").split(),
            [*STREAM_SCENARIOS, SINGLE_IMAGE_SCENARIO],
        )
        if not scenarios or not set(scenarios) <= set(valid_scenarios):
            raise FewsightError(f"--kinds expects any of {', '.join(valid_scenarios)}, got {self.scenarios!r}")
        shot_counts = (1,) if self.catalogue_directory else self.parse_shot_counts()
        embedder = Embedder(self.create_model_config())
        evaluator = StreamEvaluator(
            dataset=load_gallery(self.directory, embedder).fuse(),
            calibrator=CalibratorWeights.load(self.calibrator_path),
            threshold=compute_unknown_threshold(self.miss_cost),
            jittered_dataset=(
                load_gallery(self.directory, embedder, JITTER_TRANSFORM).fuse() if "dwell" in scenarios else None
            ),
            catalogue=load_gallery(self.catalogue_directory, embedder).fuse() if self.catalogue_directory else None,
            way_count=self.way_count,
            unknown_class_count=self.unknown_class_count,
            negatives_per_class=self.negatives_per_class,
        )
        conditions = [(shot_count, scenario) for shot_count in shot_counts for scenario in scenarios]
        results = {
            (shot_count, scenario): evaluator.run(scenario, shot_count, self.trial_count, self.seed)
            for shot_count, scenario in track_progress(conditions, "Streams")
        }
        print_report(create_streams_report(str(self.directory), results), self.as_json, self.html_path)


@app.command("omniglot")
@dataclass(kw_only=True)
class OmniglotCommand(ReportOptions, ModelOptions):
    """Evaluate on Omniglot: Lake's 400 one-shot trials, other one-shot episodes, verification, and open-set metrics."""

    directory: Annotated[Path, typer.Argument(help="A directory with all_runs.zip and images_evaluation.zip.")]
    seed: SeedOption = 0

    def run(self) -> None:
        from fewsight.evaluation.omniglot import evaluate_omniglot
        from fewsight.evaluation.reporting import create_omniglot_report
        from fewsight.inference.presets import LARGE_PRESET
        from fewsight.pipeline.verifier import Verifier

        if self.model_name == LARGE_PRESET:
            raise FewsightError(
                f"eval omniglot measures a single network, and {LARGE_PRESET} is two; use another preset or a file"
            )
        results = evaluate_omniglot(self.directory, Verifier(self.create_model_config()), self.seed)
        print_report(create_omniglot_report(self.model_name, results), self.as_json, self.html_path)


@app.command("detector")
@dataclass(kw_only=True)
class DetectorCommand(FewShotDetectorOptions):
    """Compare the AP50 of FADI, its ablations, TFA, and the base detector with a gallery."""

    shot_count: ShotCountOption = 1
    trial_count: Annotated[int, typer.Option("--draws", min=1, help="Trials, each with a new support set.")] = 5
    seed: TrainingSeedOption = 0
    as_json: JsonOption = False

    def run(self) -> None:
        require_extra("export")
        from fewsight_export.detection.evaluation import compare_methods

        report = compare_methods(
            self.dataset_path,
            self.base_path,
            novel_classes=split_comma_list(self.novel_classes),
            shot_count=self.shot_count,
            trial_count=self.trial_count,
            association_options=self.create_association_options(),
            seed=self.seed,
        )
        print_report(report, self.as_json)
