"""Run precomputed embeddings through the classify and track stages, for evaluation."""

from collections.abc import Sequence

import numpy as np

from fewsight.classification.classifier import OpenSetClassifier
from fewsight.config.schema import CameraSettings
from fewsight.core.prediction import Prediction
from fewsight.core.typing import Float32Array, UInt8Array
from fewsight.detection.methods.frame import FullFrameDetector
from fewsight.imaging.frame import Frame
from fewsight.imaging.image import DecodedImage
from fewsight.pipeline import stages
from fewsight.pipeline.batches import ClassifiedFrame, CroppedFrame, EmbeddedFrame, FrameResult, FrameTask
from fewsight.pipeline.cascade.stages import refine_result, select_key_crops
from fewsight.pipeline.stream_state import StreamState
from fewsight.tracking.clock import NOMINAL_FRAME_INTERVAL_S
from fewsight.tracking.observations import ObjectCrop, Observation


def replay_embeddings(
    classifier: OpenSetClassifier,
    embeddings: Float32Array,
    unknown_threshold: float,
    thumbnails: Sequence[UInt8Array] | UInt8Array | None = None,
    refiner: tuple[OpenSetClassifier, Float32Array] | None = None,
) -> list[Prediction]:
    """Treat each row as the next full frame of one stream at 25 frames a second. Rows of `_empty` are omitted.

    Args:
        classifier: That of `embeddings`.
        embeddings: Shape (frame_count, d).
        unknown_threshold: Between 0 and 1.
        thumbnails: One for each frame.
        refiner: The fused classifier, and the refiner's embedding of each frame. Only the key crops' are read.
    """
    stream = StreamState("", CameraSettings(), FullFrameDetector())
    image, no_pixels = DecodedImage.from_bgr(np.zeros((1, 1), np.uint8)), np.empty(0, np.uint8)
    (detection,), crop_mode = stream.detector.detect(image, 0), stream.detector.crop_mode
    predictions: list[Prediction] = []
    frame_indices: dict[ObjectCrop, int] = {}
    for index, embedding in enumerate(embeddings):
        task = FrameTask.create(stream, Frame(""))
        timing = stream.clock.advance(index * NOMINAL_FRAME_INTERVAL_S)
        thumbnail = no_pixels if thumbnails is None else thumbnails[index]
        crop = ObjectCrop(no_pixels, thumbnail, detection, crop_mode, timing.stream_time, quality=1, is_truncated=False)
        observation = Observation(0, detection, crop, is_new_crop=True, is_moving=False, is_continuous=True)
        cropped = CroppedFrame(task, image, crop_mode, timing, [observation], [crop], frozenset([0]))
        frames = [EmbeddedFrame(task, cropped, [embedding])]
        (classified,) = stages.classify_objects(frames, lambda _: classifier, unknown_threshold)
        assert isinstance(classified, ClassifiedFrame), classified
        (result,) = stages.track_objects([classified])
        if refiner:
            frame_indices[crop], key_frame = index, select_key_crops(result, (1, 1))
            rows = [refiner[1][frame_indices[key_crop.embedded.crop]] for key_crop in key_frame.selection.new_crops]
            refined = refine_result(key_frame, rows, lambda _: refiner[0], unknown_threshold)
            assert isinstance(refined, FrameResult)
            result = refined
        predictions += result.objects
    return predictions
