"""The interfaces of detectors."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from fewsight.core.detections import CropMode, Detection
from fewsight.core.geometry import Box, Size
from fewsight.core.typing import UInt8Array
from fewsight.imaging.image import DecodedImage
from fewsight.inference.backends.base import Backend, ModelOutputs


class Detector(ABC):
    """It receives one stream's frames in order, so it may keep state."""

    crop_mode: CropMode

    @abstractmethod
    def get_decode_size(self, input_size: Size) -> tuple[Size, Sequence[Box] | None]:
        """Return the pixels needed in each of some boxes, or in the full frame, for an embedder's `input_size`."""

    @abstractmethod
    def detect(self, image: DecodedImage, timestamp: float) -> list[Detection]:
        """Raises `BadFrame` if the frame cannot be processed."""


class ModelDetector(Detector):
    """A stateless detector that runs a model. Streams share it, and their frames are batched in any order."""

    backend: Backend

    @abstractmethod
    def preprocess(self, image: DecodedImage) -> UInt8Array:
        """Return the model's input for one image."""

    @abstractmethod
    def run_batch(self, inputs: Sequence[UInt8Array], *, is_idle: bool = False) -> Sequence[ModelOutputs]:
        """Return the outputs for each of up to `backend.max_batch_size` inputs."""

    @abstractmethod
    def postprocess(self, image: DecodedImage, outputs: ModelOutputs) -> list[Detection]:
        """Raises `BadFrame` if the outputs are invalid."""

    def detect(self, image: DecodedImage, timestamp: float) -> list[Detection]:
        return self.postprocess(image, self.run_batch([self.preprocess(image)])[0])
