"""Reports for the terminal, `--json` and `--html`."""

import base64
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from typing import TYPE_CHECKING, Any

import jinja2

from fewsight.evaluation.metrics import PredictionSet, TrialsByMethod, compute_mean_and_interval, summarize_trials
from fewsight.inference.presets import LARGE_PRESET

if TYPE_CHECKING:  # These load the classifier and ONNX Runtime, which other reports do not need.
    from fewsight.evaluation.model_comparison import ModelEvaluation
    from fewsight.evaluation.omniglot import OmniglotResults
    from fewsight.evaluation.operating_point import ErrorTarget

_HEADINGS_BY_KEY = {
    "auroc": "AUROC",
    "aupr": "AUPR",
    "base_ap50": "base AP50",
    "novel_ap50": "novel AP50",
    "precision_at_90_recall": "precision at 90% recall",
    "top5_recall": "top-5 recall",
    "wrong_names": "misclassification rate",
    "false_alarms": "false unknown rate",
    "missed_strangers": "missed unknown rate",
}
_RANKING_KEYS = ["accuracy", "auroc", "aupr", "precision_at_90_recall"]
_ERROR_RATE_KEYS = ["wrong_names", "false_alarms", "missed_strangers"]
_DECISION_KEYS = ["balanced_accuracy", "top5_recall", *_ERROR_RATE_KEYS]
_INTERVAL_NOTE = (
    "Percentages, with 95% confidence intervals over trials. Accuracy is of known objects, without rejection."
)


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[str]
    rows: list[list[str]]

    @classmethod
    def from_records(cls, title: str, records: Sequence[Mapping[str, Any]], keys: Sequence[str]) -> "Table":
        """Create one column for each key. A value is a number, a string, or a mean with its interval."""
        rows = [[_format_cell(record.get(key, "")) for key in keys] for record in records]
        return cls(title, [_HEADINGS_BY_KEY.get(key, key.replace("_", " ")) for key in keys], rows)


@dataclass(frozen=True)
class Report:
    """`data` is the output of `--json`. `render_plots` returns SVG documents, and is called only for HTML."""

    title: str
    data: dict[str, Any]
    tables: list[Table]
    render_plots: Callable[[], list[str]]
    notes: list[str] = field(default_factory=list)

    def to_html(self) -> str:
        template = jinja2.Template(files(__package__).joinpath("report.html").read_text("utf-8"), autoescape=True)
        encoded_plots = [base64.b64encode(svg.encode()).decode() for svg in self.render_plots()]
        return template.render(report=self, plots=encoded_plots)


def create_episodes_report(dataset_name: str, trials_by_shot_count: Mapping[int, TrialsByMethod]) -> Report:
    records = [
        record
        for shot_count, trials_by_method in trials_by_shot_count.items()
        for record in _summarize_methods({"shots": shot_count}, trials_by_method)
    ]
    return Report(
        f"Episodes on {dataset_name}",
        {"results": records},
        [Table.from_records("Episodes", records, ["shots", "method", *_RANKING_KEYS])],
        lambda: _render_plots(trials_by_shot_count.values()),
        [_INTERVAL_NOTE],
    )


def create_streams_report(dataset_name: str, results: Mapping[tuple[int, str], TrialsByMethod]) -> Report:
    """`results` is keyed by shot count and scenario name."""
    records = [
        record
        for (shot_count, scenario_name), trials_by_method in results.items()
        for record in _summarize_methods({"shots": shot_count, "stream": scenario_name}, trials_by_method)
    ]
    engine_records = [record for record in records if record["method"] == "fewsight"]
    tables = [
        Table.from_records("Ranking", records, ["shots", "stream", "method", "accuracy", "auroc"]),
        Table.from_records("Decisions", engine_records, ["shots", "stream", *_DECISION_KEYS]),
    ]
    return Report(
        f"Streams on {dataset_name}",
        {"results": records},
        tables,
        lambda: _render_plots(results.values()),
        [_INTERVAL_NOTE],
    )


def create_omniglot_report(model_name: str, results: "OmniglotResults") -> Report:
    one_shot_records = [
        {"test": test_name, "accuracy": compute_mean_and_interval(accuracies)}
        for test_name, accuracies in results.one_shot_accuracies.items()
    ]
    open_set_records = [
        record
        for (shot_count, test_name), trials_by_method in results.open_set_trials.items()
        for record in _summarize_methods({"shots": shot_count, "test": test_name}, trials_by_method)
    ]
    open_set_keys = ["shots", "test", "method", "accuracy", "auroc", "balanced_accuracy"]
    tables = [
        Table.from_records("One-shot, inductive", one_shot_records, ["test", "accuracy"]),
        Table.from_records("Five known and five unknown characters", open_set_records, open_set_keys),
    ]
    return Report(
        f"Omniglot with {model_name}",
        {"one_shot": one_shot_records, "open_set": open_set_records},
        tables,
        lambda: _render_plots([results.one_shot_stream_trials], include_confusion=False),
        [_INTERVAL_NOTE],
    )


def create_gallery_report(
    gallery_name: str,
    class_count: int,
    image_count: int,
    evaluations: Sequence["ModelEvaluation"],
    target: "ErrorTarget | None" = None,
) -> Report:
    """The first of `evaluations` is the baseline of the gains, and gives the warnings and the top-level figures."""
    baseline, records, notes = evaluations[0], [], []
    trials_by_model: TrialsByMethod = {}
    for evaluation in evaluations:
        record: dict[str, Any] = {"model": evaluation.model_name, "miss_cost": evaluation.miss_cost, "figures": {}}
        if predictions := evaluation.audit.held_out.to_prediction_set():
            record["figures"], trials_by_model[evaluation.model_name] = predictions.compute_metrics(), [predictions]
        if target:
            record["meets_target"] = not evaluation.target_error
            notes.append(_describe_target_result(evaluation, target))
        if evaluation is not baseline and (gain := evaluation.compute_gain(baseline)):
            record["gain"] = gain
            notes.append(_describe_gain(evaluation.model_name, baseline.model_name, gain))
        records.append(record)
    has_measured_large = any(evaluation.model_name == LARGE_PRESET for evaluation in evaluations)
    warnings = [item for item in baseline.audit.warnings if not (has_measured_large and item.kind == "larger model")]
    data = {
        "classes": class_count,
        "photos": image_count,
        "figures": records[0]["figures"],
        "findings": [warning.serialize() for warning in warnings],
        "models": records,
    }
    rows = [{**record, **record["figures"], "miss_cost": f"{record['miss_cost']:g}"} for record in records]
    keys = ["model", "miss_cost", "accuracy", "balanced_accuracy", *_ERROR_RATE_KEYS]
    table = Table.from_records("Percentages, for held-out images and held-out classes", rows, keys)
    if len(records) > 1 and "gain" not in records[1]:
        notes.append("The gallery has too few classes with two or more images to show which model is better.")
    return Report(
        f"{gallery_name}: {class_count} classes, {image_count} images",
        data,
        [table] if trials_by_model else [],
        lambda: _render_plots([trials_by_model]) if trials_by_model else [],
        notes + ([warning.text for warning in warnings] or ["No warnings."]),
    )


def _describe_target_result(evaluation: "ModelEvaluation", target: "ErrorTarget") -> str:
    if evaluation.target_error:
        return f"No miss cost for {evaluation.model_name} meets the target: {evaluation.target_error}."
    return f"Use --model {evaluation.model_name} --miss-cost {evaluation.miss_cost:g} so that {target.describe()}."


def _describe_gain(model_name: str, baseline_name: str, gain: Mapping[str, float]) -> str:
    if abs(gain["mean"]) <= gain["interval"]:
        verdict = "does not differ clearly from"
    else:
        verdict = f"is clearly {'better' if gain['mean'] > 0 else 'worse'} than"
    return (
        f"{model_name} {verdict} {baseline_name}: {gain['mean']:+.1f} ±{gain['interval']:.1f} points of balanced "
        "accuracy (the mean over classes, with its 95% confidence interval)."
    )


def _summarize_methods(condition: dict[str, Any], trials_by_method: TrialsByMethod) -> list[dict[str, Any]]:
    return [{**condition, "method": method, **summarize_trials(trials)} for method, trials in trials_by_method.items()]


def _format_cell(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"{value['mean']:.1f} ±{value['interval']:.1f}"
    return f"{value:.1f}" if isinstance(value, float) else str(value)


def _render_plots(conditions: Iterable[TrialsByMethod], include_confusion: bool = True) -> list[str]:
    """Pool the trials of all conditions. The reliability and confusion plots are of the first method."""
    from fewsight.evaluation import plots  # Matplotlib is slow to import.

    pooled_trials: TrialsByMethod = {}
    for trials_by_method in conditions:
        for method, trials in trials_by_method.items():
            pooled_trials.setdefault(method, []).extend(trials)
    first_method_trials = next(iter(pooled_trials.values()))
    documents = [plots.plot_roc_curves(pooled_trials)]
    if first_method_trials[0].confidences is not None:
        documents.append(plots.plot_reliability(first_method_trials))
    if include_confusion:
        documents.append(plots.plot_confusion_matrix(PredictionSet.concatenate(first_method_trials)))
    return documents
