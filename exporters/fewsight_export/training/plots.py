"""Plot the learning curve of a training run."""

from collections.abc import Sequence

from fewsight.evaluation.plots import create_axes, render_svg
from fewsight_export.training.loop import ValidationRecord, get_best_record

_FIGURE_SIZE_INCHES = (7, 4)


def plot_learning_curve(history: Sequence[ValidationRecord], metric_name: str, baseline_score: float | None) -> str:
    """Return an SVG of the validation score and the training loss against the step."""
    steps, best_record = [record.step for record in history], get_best_record(history)
    axes = create_axes("Training", "step", metric_name, _FIGURE_SIZE_INCHES)
    axes.plot(steps, [record.score for record in history], "o-", label="validation")
    axes.plot(best_record.step, best_record.score, "*", markersize=16, label="best weights")
    if baseline_score is not None:
        axes.axhline(baseline_score, color="C0", linestyle=":", label="pretrained backbone")
    axes.legend(frameon=False, loc="center right")
    loss_axes = axes.twinx()
    loss_axes.plot(steps, [record.loss for record in history], color="0.6")
    loss_axes.set_ylabel("training loss", color="0.5")
    return render_svg(axes)
