"""The `train` commands."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import typer

from fewsight.cli.detector_options import (
    DetectionDatasetArgument,
    FewShotDetectorOptions,
    ShotCountOption,
    split_comma_list,
)
from fewsight.cli.extras import require_extra
from fewsight.cli.options import OutputOption, PreprocessingOptions, TrainingSeedOption, parse_size
from fewsight.utils.filesystem import check_writable

MinutesOption = Annotated[
    float, typer.Option("--minutes", help="The time budget. The learning rate schedule scales to it.")
]
StepCountOption = Annotated[
    int | None, typer.Option("--steps", min=1, help="Overrides --minutes, for a reproducible run.")
]

_PAIR_COUNT_BY_CHOICE = {"all": None, "30k": 30_000, "90k": 90_000, "150k": 150_000}

app = typer.Typer(help="Train an embedding, a detector or the calibrator on your images.", no_args_is_help=True)
log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class EmbeddingTrainingOptions(PreprocessingOptions):
    dataset_path: Annotated[
        Path, typer.Argument(metavar="DATA", help="A directory or zip file of class directories, flat or in groups.")
    ]
    output_path: OutputOption
    minutes: MinutesOption = 8
    encoder: Annotated[
        str | None,
        typer.Option(
            "--encoder",
            help="compact or koch, from scratch; or a preset, or any backbone of `export`, to fine-tune.",
            show_default="compact for drawings, default for photos",
        ),
    ] = None
    image_type: Annotated[
        Literal["auto", "drawings", "photos"],
        typer.Option("--kind", help="The image type, which selects the default encoder and the augmentations."),
    ] = "auto"
    layout: Annotated[
        Literal["auto", "flat", "grouped"], typer.Option("--layout", help="CLASS/image, or GROUP/CLASS/image.")
    ] = "auto"
    use_augmentation: Annotated[
        bool, typer.Option("--distortions/--no-distortions", help="Augment the training images.")
    ] = True
    search_trial_count: Annotated[
        int, typer.Option("--search", min=0, help="Spend half of the budget on this many hyperparameter trials.")
    ] = 0
    step_count: StepCountOption = None
    seed: TrainingSeedOption = 0

    def run_training(self, method: Literal["triplet", "siamese"], pair_count: int | None = None) -> None:
        preprocessing = self.create_preprocessing()
        require_extra("export")
        from fewsight_export.training.train import train_embedding

        train_embedding(
            method,
            dataset_path=self.dataset_path,
            output_path=self.output_path,
            preprocessing=preprocessing,
            minutes=self.minutes,
            encoder=self.encoder,
            image_type=self.image_type,
            layout=self.layout,
            use_augmentation=self.use_augmentation,
            search_trial_count=self.search_trial_count,
            steps=self.step_count,
            seed=self.seed,
            pair_count=pair_count,
        )


@app.command("triplet")
class TripletCommand(EmbeddingTrainingOptions):
    """Train a 128-dimensional embedding for --model. After Ctrl-C, the same command resumes."""

    def run(self) -> None:
        self.run_training("triplet")


@app.command("siamese")
@dataclass(kw_only=True)
class SiameseCommand(EmbeddingTrainingOptions):
    """Train Koch's Siamese network, for `verify` and --model. After Ctrl-C, the same command resumes."""

    pairs: Annotated[
        Literal["all", "30k", "90k", "150k"],
        typer.Option("--pairs", help="All pairs in each batch, or a fixed set of one of Koch's sizes."),
    ] = "all"

    def run(self) -> None:
        self.run_training("siamese", _PAIR_COUNT_BY_CHOICE[self.pairs])


@app.command("calibrator")
def train_calibrator(
    directories: Annotated[
        list[Path], typer.Argument(help="Directories of class directories, one for each object domain.")
    ],
    output_path: OutputOption,
    model_names: Annotated[
        list[str] | None, typer.Option("--model", help="Can be repeated.", show_default="default")
    ] = None,
    stream_count: Annotated[
        int, typer.Option("--streams", min=10, help="The number of streams to simulate. Run time grows with it.")
    ] = 60_000,
    seed: TrainingSeedOption = 0,
) -> None:
    """Retrain the network that computes unknown_score, for --calibrator."""
    require_extra("export")
    from fewsight_export.calibration.train import fit_calibrator

    check_writable(output_path)
    fit_calibrator(directories, model_names or ["default"], streams=stream_count, seed=seed).save(output_path)
    log.info("wrote %s", output_path)


@app.command("objects")
def train_objects(
    gallery_directory: Annotated[
        Path, typer.Argument(metavar="GALLERY", help="A directory of class directories, with one object in each image.")
    ],
    output_path: OutputOption,
    empty_scene_paths: Annotated[
        list[Path] | None,
        typer.Option(
            "--empty",
            help="A full frame of the scene without objects, or a directory of them. Can be repeated.",
            show_default="GALLERY/_empty",
        ),
    ] = None,
    minutes: MinutesOption = 3,
    step_count: StepCountOption = None,
    seed: TrainingSeedOption = 0,
) -> None:
    """Fine-tune `--find objects` for your scene, without boxes. After Ctrl-C, the same command resumes."""
    require_extra("export")
    from fewsight_export.objects.train import fine_tune_model
    from fewsight_export.training.loop import TrainingBudget

    budget = TrainingBudget(60 * minutes, step_count)
    fine_tune_model(gallery_directory, empty_scene_paths or [], output_path, budget, seed)


@app.command("objects-base")
def train_objects_base(
    photo_directory: Annotated[
        Path, typer.Argument(metavar="PHOTOS", help="A directory of any photos, for print and textures.")
    ],
    cutout_directory: Annotated[
        Path, typer.Argument(metavar="CUTOUTS", help="A directory of images of single objects on a plain background.")
    ],
    output_path: OutputOption,
    minutes: MinutesOption = 60,
    step_count: StepCountOption = None,
    seed: TrainingSeedOption = 0,
) -> None:
    """Retrain the model of `--find objects` on generated scenes. After Ctrl-C, the same command resumes."""
    require_extra("export")
    from fewsight_export.objects.train import train_base_model
    from fewsight_export.training.loop import TrainingBudget

    train_base_model(photo_directory, cutout_directory, output_path, TrainingBudget(60 * minutes, step_count), seed)


@app.command("detector")
def train_detector(
    dataset_path: DetectionDatasetArgument,
    output_path: OutputOption,
    excluded_classes: Annotated[
        str, typer.Option("--leave-out", help="Comma-separated classes to reserve for `train fadi`.")
    ] = "",
    minutes: MinutesOption = 10,
    input_size: Annotated[
        str | None, typer.Option("--size", help="Input size: 320 or 512x288.", show_default="from the box sizes")
    ] = None,
    step_count: StepCountOption = None,
    seed: TrainingSeedOption = 0,
) -> None:
    """Train a base detector on classes with many boxes. After Ctrl-C, the same command resumes."""
    require_extra("export")
    from fewsight_export.detection.train_base import train_base_detector

    train_base_detector(
        dataset_path,
        output_path,
        excluded_classes=split_comma_list(excluded_classes),
        minutes=minutes,
        step_count=step_count,
        input_size=parse_size(input_size, "--size") if input_size else None,
        seed=seed,
    )


@app.command("fadi")
@dataclass(kw_only=True)
class FadiCommand(FewShotDetectorOptions):
    """Fine-tune a base detector on novel classes with a few boxes each, for --find."""

    output_path: OutputOption
    shot_count: ShotCountOption = 10
    gallery_directory: Annotated[
        Path | None, typer.Option("--gallery", help="Also add the support crops to this gallery.")
    ] = None
    seed: TrainingSeedOption = 0

    def run(self) -> None:
        require_extra("export")
        from fewsight_export.detection.train_fadi import train_fadi

        train_fadi(
            self.dataset_path,
            self.base_path,
            self.output_path,
            novel_classes=split_comma_list(self.novel_classes),
            shot_count=self.shot_count,
            association_options=self.create_association_options(),
            gallery_directory=self.gallery_directory,
            seed=self.seed,
        )
