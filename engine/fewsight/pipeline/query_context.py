"""A stream's query window, with what is needed to rebuild it for another gallery."""

from fewsight.classification.classifier import OpenSetClassifier
from fewsight.classification.query_window import WINDOW_CAPACITY
from fewsight.core.typing import Float32Array, UInt8Array


class QueryContext:
    """It is valid for one classifier. A still's window holds one query, so that its objects are independent.

    Attributes:
        queries_by_slot: The embedding and the thumbnail in each slot of `window`. The caller keeps it current.
    """

    def __init__(self, classifier: OpenSetClassifier, previous: "QueryContext | None", *, is_still: bool) -> None:
        self.classifier, self.window = classifier, classifier.create_window(1 if is_still else WINDOW_CAPACITY)
        self.queries_by_slot: dict[int, tuple[Float32Array, UInt8Array]] = {
            classifier.insert_query(self.window, *query): query
            for query in (previous.queries_by_slot.values() if previous else ())
        }
