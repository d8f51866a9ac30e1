"""Render evaluation plots as SVG text."""

import io
import warnings
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.metrics import confusion_matrix, roc_curve

from fewsight.evaluation.metrics import PredictionSet

_DEFAULT_SIZE_INCHES = (4.6, 4.2)
_ROC_POINT_COUNT = 201
_RELIABILITY_BIN_COUNT = 10
_CONFUSION_SIZE_INCHES = (8, 7.5)
_MAX_CONFUSION_CLASSES = 24
_MAX_TICK_LABEL_LENGTH = 32
_MIN_ANNOTATED_RATE = 0.01
_DARK_CELL_RATE = 0.4  # A cell above this rate needs white text.


class ReliabilityCurve(NamedTuple):
    """One element for each non-empty probability bin."""

    mean_probabilities: np.ndarray
    observed_rates: np.ndarray
    weight_fractions: np.ndarray


def create_axes(
    title: str, x_label: str, y_label: str, size_inches: tuple[float, float] = _DEFAULT_SIZE_INCHES
) -> Axes:
    axes = Figure(size_inches, layout="constrained").subplots()
    axes.set(title=title, xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def render_svg(axes: Axes) -> str:
    output = io.StringIO()
    # Text is not converted to paths, so that the browser's fonts render class labels in any script.
    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        axes.figure.savefig(output, format="svg")  # type: ignore[union-attr]
    return output.getvalue()


def plot_roc_curves(trials_by_method: Mapping[str, Sequence[PredictionSet]]) -> str:
    """Plot each method's ROC curve, averaged over its trials."""
    axes = create_axes("ROC", "false unknown rate", "unknown recall")
    false_positive_rates = np.linspace(0, 1, _ROC_POINT_COUNT)
    for method, trials in trials_by_method.items():
        curves = [
            np.interp(false_positive_rates, *roc_curve(trial.is_unknown, trial.unknown_scores)[:2]) for trial in trials
        ]
        axes.plot(false_positive_rates, np.mean(curves, axis=0), label=method)
    axes.set(xlim=(0, 1), ylim=(0, 1.01))
    axes.legend(loc="lower right", frameon=False)
    return render_svg(axes)


def compute_reliability_curve(probabilities: np.ndarray, outcomes: np.ndarray, weights: np.ndarray) -> ReliabilityCurve:
    """Bin predicted `probabilities`, and compare them with the weighted rate of the boolean `outcomes`."""
    bins = np.minimum((probabilities * _RELIABILITY_BIN_COUNT).astype(int), _RELIABILITY_BIN_COUNT - 1)
    bin_weights = np.bincount(bins, weights)
    is_used = bin_weights > 0
    return ReliabilityCurve(
        mean_probabilities=np.bincount(bins, weights * probabilities)[is_used] / bin_weights[is_used],
        observed_rates=np.bincount(bins, weights * outcomes)[is_used] / bin_weights[is_used],
        weight_fractions=bin_weights[is_used] / bin_weights.sum(),
    )


def plot_reliability(trials: Sequence[PredictionSet]) -> str:
    """Plot the calibration of `confidence` and `unknown_score`, with known and unknown objects weighted equally."""
    axes = create_axes("Reliability", "predicted probability", "observed frequency")
    predictions = PredictionSet.concatenate(trials)
    weights = np.concatenate([trial.balancing_weights for trial in trials])
    assert predictions.confidences is not None
    axes.plot([0, 1], [0, 1], color="0.8")
    for label, style, probabilities, outcomes in (
        ("confidence", "o-", predictions.confidences, predictions.is_nearest_correct),
        ("unknown_score", "s-", predictions.unknown_scores, predictions.is_unknown),
    ):
        curve = compute_reliability_curve(probabilities, outcomes, weights)
        axes.plot(curve.mean_probabilities, curve.observed_rates, style, label=label)
    axes.legend(frameon=False)
    return render_svg(axes)


def plot_confusion_matrix(predictions: PredictionSet) -> str:
    """Plot the row-normalized confusion matrix of known objects, for the most confused classes."""
    is_known = ~predictions.is_unknown
    true_labels, nearest_labels = predictions.true_labels[is_known], predictions.nearest_labels[is_known]
    labels = np.union1d(true_labels, nearest_labels)
    counts = confusion_matrix(true_labels, nearest_labels, labels=labels)
    rates = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    off_diagonal_sums = rates.sum(axis=0) + rates.sum(axis=1) - 2 * rates.diagonal()
    indices = np.sort(np.argsort(-off_diagonal_sums, kind="stable")[:_MAX_CONFUSION_CLASSES])
    plotted_rates = rates[np.ix_(indices, indices)]

    title = "Confusion matrix (most confused classes)" if len(indices) < len(labels) else "Confusion matrix"
    axes = create_axes(title, "nearest class", "true class", _CONFUSION_SIZE_INCHES)
    axes.imshow(np.sqrt(plotted_rates), cmap="Blues", vmin=0, vmax=1)  # The root makes small rates visible.
    for (row, column), rate in np.ndenumerate(plotted_rates):
        if rate >= _MIN_ANNOTATED_RATE:
            color = "white" if rate > _DARK_CELL_RATE else "black"
            axes.text(column, row, f"{rate * 100:.0f}", ha="center", va="center", size=7, color=color)
    tick_labels = [label[:_MAX_TICK_LABEL_LENGTH] for label in labels[indices]]
    axes.set_xticks(range(len(indices)), tick_labels, rotation=90, size=8, parse_math=False)
    axes.set_yticks(range(len(indices)), tick_labels, size=8, parse_math=False)
    return render_svg(axes)
