"""Classify the objects of a set of stills together: each has others of the set in its query window."""

import math
from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from fewsight.classification.decision import decide_prediction
from fewsight.classification.query_window import WINDOW_CAPACITY
from fewsight.core.events import TrackedObject, attach_metadata
from fewsight.core.prediction import ClassProbabilities
from fewsight.core.typing import Float32Array
from fewsight.pipeline.batches import FrameResult
from fewsight.pipeline.cascade.fused_scores import fuse_embeddings
from fewsight.pipeline.pipeline import Pipeline
from fewsight.tracking.observations import EmbeddedCrop
from fewsight.tracking.rules import apply_rules


class StillQuery(Struct, frozen=True):
    embedded: EmbeddedCrop
    vector: Float32Array  # The classifier's input, which is fused if the model has a refiner.


def list_still_queries(pipeline: Pipeline, result: FrameResult) -> list[StillQuery]:
    """Unlike `result`, they do not keep the decoded image in memory."""
    crops = result.crops
    if pipeline.inspection and result.task.stream.inspection_size:
        crops = [pipeline.inspection.recut_crop(result.embedded.cropped.image, crop) for crop in crops]
    vectors = [crop.embedding for crop in crops]
    if result.refined_embeddings:
        vectors = list(map(fuse_embeddings, vectors, result.refined_embeddings))
    return list(map(StillQuery, crops, vectors))


def classify_together(
    pipeline: Pipeline, camera: str, queries_by_image: Sequence[Sequence[StillQuery]]
) -> list[list[tuple[TrackedObject, EmbeddedCrop]]]:
    """Return each image's objects with their crops, under the settings of `camera`. All have one crop mode."""
    queries = [query for image_queries in queries_by_image for query in image_queries]
    registry, settings = pipeline.classifiers, pipeline.settings
    get_classifier = registry.get_fused_classifier if pipeline.embedder.refiner else registry.get_classifier
    window_count = math.ceil(len(queries) / WINDOW_CAPACITY)
    probabilities: dict[EmbeddedCrop, ClassProbabilities] = {}
    for offset in range(window_count):
        members = queries[offset::window_count]  # Strided, because directories are often sorted by class.
        classifier = get_classifier(members[0].embedded.crop.crop_mode)
        window, vectors = classifier.create_window(), np.array([member.vector for member in members])
        thumbnails = [member.embedded.crop.thumbnail for member in members]
        slots = [classifier.insert_query(window, *query) for query in zip(vectors, thumbnails, strict=True)]
        outputs, _ = classifier.classify(vectors, [window] * len(members), slots, thumbnails)
        probabilities |= {member.embedded: output for member, output in zip(members, outputs, strict=True)}

    results: list[list[tuple[TrackedObject, EmbeddedCrop]]] = [[] for _ in queries_by_image]
    camera_settings = settings.get_camera(camera)
    anomaly_threshold = camera_settings.anomaly_threshold or settings.anomaly_threshold
    for objects, image_queries in zip(results, queries_by_image, strict=True):
        for crop in (query.embedded for query in image_queries):
            if prediction := decide_prediction(probabilities[crop], settings.get_unknown_threshold(camera)):
                tracked = TrackedObject.from_prediction(prediction, crop.crop.detection, len(objects) + 1)
                tracked = apply_rules(tracked, [(camera_settings, tracked.box)])
                if pipeline.inspection and settings.is_inspected(camera_settings):
                    tracked = pipeline.inspection.inspect_object(tracked, crop, anomaly_threshold)
                objects.append((attach_metadata(tracked, registry.metadata.by_label), crop))
    return results
