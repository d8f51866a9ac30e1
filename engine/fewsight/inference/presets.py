"""The built-in models: a packaged graph without weights, which are downloaded from Hugging Face on first use."""

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from fewsight.config.model import Preprocessing
from fewsight.inference.metadata import IMAGENET_MEAN, IMAGENET_STD

if TYPE_CHECKING:
    import onnx

DEFAULT_BACKBONE = "timm/mobilenetv3_large_100.ra_in1k"
_REVISION = "96f46a1c52932f27492dff66c72378eb99b443a7"
_WEIGHTS_SHA256 = "f425af34cc1cead2b5d6211f789a1f30b94835dc32f9c0fcc5a916e4fd2dde85"
TEMPLATE_PATH = Path(__file__).with_name("mobilenetv3.onnx")
OUTPUT_STRIDE = 32  # Input pixels per cell of the last feature map.


class Preset(NamedTuple):
    input_size: int
    has_saliency_pooling: bool = True

    @property
    def cache_key(self) -> str:
        """Part of the cached file's name. A change would make an offline host download the weights again."""
        return f"Preset(side={self.input_size}, by_salience={self.has_saliency_pooling})"


# Saliency pooling recovers the accuracy that 192 pixels lose against 224. `stock` is timm's unmodified network.
PRESETS = {
    "fast": Preset(128),
    "default": Preset(192),
    "accurate": Preset(288),
    "stock": Preset(224, has_saliency_pooling=False),
}
LARGE_PRESET = "large"  # `default` with a refiner, so it is no single network. See large_preset.py.
PRESET_NAMES = (*PRESETS, LARGE_PRESET)


def read_default_weights() -> bytes:
    """Return the safetensors file that all presets share."""
    from fewsight.inference.hub import read_weights

    return read_weights(DEFAULT_BACKBONE, _REVISION, _WEIGHTS_SHA256)


def build_preset(name: str) -> "onnx.ModelProto":
    # Imported here because a start from the cache needs none of them.
    import onnx
    import onnxscript.optimizer
    import safetensors.numpy

    from fewsight.inference.graph_transforms import wrap_network
    from fewsight.inference.pooling import apply_saliency_pooling

    weights = safetensors.numpy.load(read_default_weights())
    network = onnx.load(TEMPLATE_PATH)
    for initializer in network.graph.initializer:
        initializer.raw_data = weights[initializer.name].tobytes()
    preset = PRESETS[name]
    if preset.has_saliency_pooling:
        network = apply_saliency_pooling(network, preset.input_size // OUTPUT_STRIDE)
    preprocessing = Preprocessing(IMAGENET_MEAN, IMAGENET_STD, (preset.input_size, preset.input_size))
    return onnxscript.optimizer.optimize(wrap_network(network, preprocessing, DEFAULT_BACKBONE))
