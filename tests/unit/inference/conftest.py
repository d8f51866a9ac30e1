import onnx
import onnx.parser
import pytest


@pytest.fixture
def write_model(tmp_path):
    """Return a function that saves a graph, given in ONNX's text syntax, and returns its path."""

    def write(signature, body="y = Identity(x)", *, metadata=None, opset=13, ir_version=8):
        header = f'<ir_version: {ir_version}, opset_import: ["": {opset}]>'
        model = onnx.parser.parse_model(f"{header} graph {signature} {{ {body} }}")
        onnx.helper.set_model_props(model, metadata or {})
        onnx.save(model, tmp_path / "vendor.onnx")
        return tmp_path / "vendor.onnx"

    return write


@pytest.fixture
def write_channel_mean_model(write_model):
    """The model's `embeddings` are the mean of each channel, times `scale`."""

    def write(batch_dimension="N", scale=1.0):
        signature = f"(uint8[{batch_dimension},8,6,3] images) => (float[{batch_dimension},3] embeddings)"
        body = f"""
            pixels = Cast<to=1>(images)
            means = ReduceMean<axes=[1,2], keepdims=0>(pixels)
            scale = Constant<value=float {{{scale}}}>()
            embeddings = Mul(means, scale)
        """
        return write_model(signature, body)

    return write


@pytest.fixture
def write_variable_output_model(write_model):
    """Like a detector, the model takes one image. Its output `rows` has one row per pixel with red above 100."""

    def write():
        body = """
            shape = Constant<value=int64[2] {48, 3}>()
            pixels = Cast<to=1>(images)
            flat_pixels = Reshape(pixels, shape)
            red_index = Constant<value=int64 {0}>()
            red = Gather<axis=1>(flat_pixels, red_index)
            threshold = Constant<value=float {100}>()
            is_bright = Greater(red, threshold)
            rows = Compress<axis=0>(flat_pixels, is_bright)
        """
        return write_model("(uint8[1,8,6,3] images) => (float[K,3] rows)", body)

    return write
