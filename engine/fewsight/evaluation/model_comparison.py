"""Evaluate models on one gallery at one operating point: the same miss cost, or the same limit on an error rate."""

from dataclasses import dataclass

from fewsight.config.settings import compute_unknown_threshold
from fewsight.evaluation.cross_validation import CrossValidation
from fewsight.evaluation.gallery_audit import GalleryAudit, audit_cross_validation
from fewsight.evaluation.metrics import compute_mean_and_interval
from fewsight.evaluation.operating_point import ErrorTarget, UnreachableTargetError

_MIN_COMPARED_CLASS_COUNT = 5  # The normal approximation understates the interval of a smaller sample.


@dataclass(frozen=True)
class ModelEvaluation:
    """If `target_error` is set, it says why the target gave no miss cost, and `miss_cost` is the configured one."""

    model_name: str
    miss_cost: float
    audit: GalleryAudit
    target_error: str | None = None

    def compute_gain(self, baseline: "ModelEvaluation") -> dict[str, float] | None:
        """Return the mean gain in balanced accuracy and its interval, or None if there are too few classes.

        The samples are classes, because the images of a class are not independent.
        """
        accuracies, baseline_accuracies = (item.audit.held_out.compute_class_accuracies() for item in (self, baseline))
        if len(accuracies) < _MIN_COMPARED_CLASS_COUNT:
            return None
        return compute_mean_and_interval((accuracies - baseline_accuracies).tolist())


def evaluate_model(
    model_name: str, cross_validation: CrossValidation, miss_cost: float, target: ErrorTarget | None
) -> ModelEvaluation:
    """Audit a gallery at the miss cost that meets `target`, or else at `miss_cost`."""
    target_error = None
    if target:
        try:
            scores = cross_validation.get_unknown_scores(of_unknown_objects=target.error == "missed")
            miss_cost = target.compute_miss_cost(scores)
        except UnreachableTargetError as error:
            target_error = str(error)
    audit = audit_cross_validation(cross_validation, compute_unknown_threshold(miss_cost), model_name)
    return ModelEvaluation(model_name, miss_cost, audit, target_error)
