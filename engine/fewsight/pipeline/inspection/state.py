"""The mutable state of one stream's inspection."""

from fewsight.pipeline.inspection.anomalies import AnomalyTracker
from fewsight.pipeline.inspection.selection import InspectionSelector


class InspectionState:
    """`anomalies` belongs to `apply_outputs`, which may lag, and `selector` to `select_inputs`."""

    def __init__(self) -> None:
        self.selector = InspectionSelector()
        self.anomalies = AnomalyTracker()
