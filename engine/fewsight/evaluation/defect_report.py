"""The report of `eval defects`."""

from collections.abc import Mapping, Sequence

import numpy as np

from fewsight.core.anomaly import MIN_CALIBRATION_IMAGES
from fewsight.evaluation.defects import DefectTrial, PartImage, read_crop
from fewsight.evaluation.metrics import compute_mean_and_interval
from fewsight.evaluation.reporting import Report, Table
from fewsight.imaging.heat_maps import draw_heat_map
from fewsight.inspection.inspector import Inspector

_COLUMNS = {
    "shots": "good images",
    "image_auroc": "image AUROC",
    "pixel_auroc": "pixel AUROC",
    "good_flagged": "good parts flagged",
    "defects_flagged": "defects flagged",
}
_EXAMPLE_COUNT = 5
_EXAMPLES_SIZE_INCHES = (10, 2.6)
_HISTOGRAM_BINS = np.linspace(0, 1, 26).tolist()


def create_defects_report(
    part_name: str, trials_by_shot_count: Mapping[int, Sequence[DefectTrial]], threshold: float, inspector: Inspector
) -> Report:
    records = []
    for shot_count, trials in trials_by_shot_count.items():
        metrics = [trial.compute_metrics(threshold) for trial in trials]
        summaries = {name: compute_mean_and_interval([values[name] for values in metrics]) for name in metrics[0]}
        records.append({"shots": shot_count, **summaries})
    keys = [key for key in _COLUMNS if any(key in record for record in records)]
    table = Table("Inspection", [_COLUMNS[key] for key in keys], Table.from_records("", records, keys).rows)
    notes = [f"Percentages, with 95% confidence intervals over trials. Parts are flagged above a score of {threshold}."]
    if min(trials_by_shot_count) < MIN_CALIBRATION_IMAGES:
        notes.append(f"Fewer than {MIN_CALIBRATION_IMAGES} good images cannot set a threshold, so nothing is flagged.")
    plotted_trials = trials_by_shot_count[max(trials_by_shot_count)]
    return Report(
        f"Defects of {part_name}",
        {"results": records},
        [table],
        lambda: [_plot_scores(plotted_trials, threshold), *_plot_examples(plotted_trials[0], inspector)],
        notes,
    )


def _plot_scores(trials: Sequence[DefectTrial], threshold: float) -> str:
    from fewsight.evaluation import plots  # Matplotlib is slow to import.

    axes = plots.create_axes(f"Scores with {len(trials[0].gallery)} good images", "anomaly score", "inspections")
    results = [(image.is_defective, result.score) for trial in trials for image, result in trial.inspections.items()]
    for name, expected in (("good", False), ("defect", True)):
        axes.hist([score for truth, score in results if truth == expected], _HISTOGRAM_BINS, alpha=0.6, label=name)
    axes.axvline(threshold, color="black", linestyle="--", label="threshold")
    axes.legend(frameon=False)
    return plots.render_svg(axes)


def _plot_examples(trial: DefectTrial, inspector: Inspector) -> list[str]:
    from fewsight.evaluation import plots

    def draw_crop(image: PartImage) -> np.ndarray:
        bgr = read_crop(image.path, inspector)[..., ::-1].copy()
        return draw_heat_map(bgr, trial.inspections[image].heat_map)[..., ::-1]

    def plot_row(title: str, images: Sequence[PartImage]) -> str:
        axes, width = plots.create_axes(title, "", "", _EXAMPLES_SIZE_INCHES), inspector.input_size[0]
        results = [trial.inspections[image] for image in images]
        axes.imshow(np.hstack([draw_crop(image) for image in images]))
        labels = [f"{image.path.name}\n{result.score:.2f}" for image, result in zip(images, results, strict=True)]
        axes.set_xticks((np.arange(len(images)) + 0.5) * width, labels, fontsize="x-small", parse_math=False)
        axes.set_yticks([])
        return plots.render_svg(axes)

    descending = sorted(trial.inspections, key=lambda image: -trial.inspections[image].score)
    defects = [image for image in descending if image.is_defective]
    return [
        plot_row("Defects, from the highest score to the lowest", defects[:: -(-len(defects) // _EXAMPLE_COUNT)]),
        plot_row("Defects with the lowest scores", defects[::-1][:_EXAMPLE_COUNT]),
        plot_row("Good parts with the highest scores", [i for i in descending if not i.is_defective][:_EXAMPLE_COUNT]),
    ]
