import numpy as np
import onnx
import onnx.parser
import pytest

from fewsight.config.model import ModelConfig
from fewsight.core.errors import FewsightError
from fewsight.inference.embedder import Embedder
from fewsight.inference.metadata import ModelMetadata
from fewsight.inspection.inspector import Inspector

STEM = """
    channels_first = Transpose<perm=[0,3,1,2]>(images)
    pixels = Cast<to=1>(channels_first)
    stride_8 = Conv<strides=[8,8]>(pixels, stem_weights)
"""
CONVOLUTIONAL = """
    stride_16 = MaxPool<kernel_shape=[2,2], strides=[2,2]>(stride_8)
    embeddings = ReduceMean<axes=[2,3], keepdims=0>(stride_16)
"""
FIXED_SIZE = """
    shape = Constant<value=int64[4] {-1, 8, 12, 12}>()
    reshaped = Reshape(stride_8, shape)
    stride_16 = MaxPool<kernel_shape=[2,2], strides=[2,2]>(reshaped)
    embeddings = ReduceMean<axes=[2,3], keepdims=0>(stride_16)
"""
CHANNEL_MEANS = "pixels = Cast<to=1>(images) embeddings = ReduceMean<axes=[1,2], keepdims=0>(pixels)"
TRANSFORMER = """
    shape = Constant<value=int64[3] {0, 8, 144}>()
    flat = Reshape(stride_8, shape)
    patches = Transpose<perm=[0,2,1]>(flat)
    class_token = ReduceMean<axes=[1]>(patches)
    tokens = Concat<axis=1>(class_token, patches)
    update = Relu(tokens)
    block = Add(tokens, update)
    embeddings = ReduceMean<axes=[1], keepdims=0>(block)
"""


def load_model(tmp_path, body):
    signature = "graph (uint8[N,96,96,3] images) => (float[N,D] embeddings)"
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 13]> {signature} {{ {body} }}')
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((8, 3, 8, 8), np.float32), "stem_weights"))
    onnx.helper.set_model_props(model, ModelMetadata(96, 96, "test").to_metadata())
    onnx.save(model, tmp_path / "model.onnx")
    return Embedder(ModelConfig(tmp_path / "model.onnx", device="cpu"))


def extract_shapes(embedder):
    inspector = Inspector(embedder)
    crops = np.zeros((2, *inspector.input_size[::-1], 3), np.uint8)
    return inspector.input_size, [maps.shape[1:] for maps in inspector.extract_features(crops)]


def test_patch_model_of_default_preset_has_strides_8_and_16(embedder):
    assert extract_shapes(embedder) == ((288, 288), [(36, 36, 24 + 40), (18, 18, 80 + 112)])


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        pytest.param(CONVOLUTIONAL, ((288, 288), [(36, 36, 8), (18, 18, 8)]), id="convolutional"),
        pytest.param(FIXED_SIZE, ((96, 96), [(12, 12, 8), (6, 6, 8)]), id="fixed size"),
        pytest.param(TRANSFORMER, ((96, 96), [(12, 12, 8), (12, 12, 8)]), id="transformer"),
    ],
)
def test_patch_model_of_exported_model_finds_its_feature_maps(tmp_path, body, expected):
    assert extract_shapes(load_model(tmp_path, STEM + body)) == expected


def test_patch_model_without_feature_map_is_rejected(tmp_path):
    with pytest.raises(FewsightError, match="needs a model with a feature map"):
        Inspector(load_model(tmp_path, CHANNEL_MEANS))
