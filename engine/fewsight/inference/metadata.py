"""The metadata that makes an ONNX file self-describing."""

from collections.abc import Mapping
from dataclasses import dataclass

from fewsight.core.errors import FewsightError

FORMAT_VERSION = 1
INPUT_NAME = "images"
OUTPUT_NAME = "embeddings"
EMBEDDER_KIND = "embedder"
DETECTOR_KIND = "finder"

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class ModelMetadata:
    """Describes a model whose input is uint8 RGB images of shape (n, height, width, 3).

    Attributes:
        origin: The name of the backbone or file that the model was made from.
        kind: EMBEDDER_KIND or DETECTOR_KIND.
    """

    width: int
    height: int
    origin: str
    kind: str = EMBEDDER_KIND

    def to_metadata(self) -> dict[str, str]:
        """Return the ONNX metadata properties. The keys are part of the file format."""
        return {
            "fewsight.format": str(FORMAT_VERSION),
            "fewsight.width": str(self.width),
            "fewsight.height": str(self.height),
            "fewsight.origin": self.origin,
            "fewsight.kind": self.kind,
        }

    @classmethod
    def from_metadata(cls, properties: Mapping[str, str]) -> "ModelMetadata | None":
        """Parse ONNX metadata properties. Returns None for a file that fewsight did not write."""
        version = properties.get("fewsight.format")
        if version is None:
            return None
        if version != str(FORMAT_VERSION):
            raise FewsightError(f"the model has format version {version}; upgrade fewsight to use it")
        try:
            return cls(
                width=int(properties["fewsight.width"]),
                height=int(properties["fewsight.height"]),
                origin=properties["fewsight.origin"],
                kind=properties["fewsight.kind"],
            )
        except (KeyError, ValueError) as error:
            raise FewsightError(f"the model's metadata is damaged ({error}); export it again") from error
