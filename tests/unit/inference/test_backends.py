"""The backend contract, on the CPU and on a GPU where there is one."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fewsight import FewsightError
from fewsight.config.model import ModelConfig
from fewsight.core.typing import l2_normalize
from fewsight.imaging.reference_images import create_reference_images
from fewsight.inference import runtime
from fewsight.inference.backends import create_backend
from fewsight.inference.backends.gpu_requirements import check_gpu_requirements
from fewsight.inference.embedder import Embedder


def has_usable_gpu():
    try:
        check_gpu_requirements()
    except FewsightError:
        return False
    return True


requires_gpu = pytest.mark.skipif(not has_usable_gpu(), reason="needs an NVIDIA GPU")
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=requires_gpu)])


def create_images(image_count, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (image_count, 8, 6, 3), np.uint8)


@on_each_device
@pytest.mark.parametrize("batch_dimension", ["N", 1, 3])
def test_backend_returns_each_callers_rows_under_concurrent_calls(write_channel_mean_model, device, batch_dimension):
    backend = create_backend(write_channel_mean_model(batch_dimension), ["embeddings"], device=device, low_latency=True)
    batches = [create_images(index % backend.max_batch_size + 1, seed=index) for index in range(200)]

    def run_batch(index):
        return backend.run(list(batches[index]) if index % 3 else batches[index], is_idle=index % 5 == 0)

    with ThreadPoolExecutor(8) as executor:
        results = list(executor.map(run_batch, range(len(batches))))
    for batch, outputs in zip(batches, results, strict=True):
        np.testing.assert_allclose(outputs["embeddings"], batch.mean(axis=(1, 2)), rtol=2e-3)


@on_each_device
def test_backend_returns_whole_variable_length_output(write_variable_output_model, device):
    backend = create_backend(write_variable_output_model(), ["rows"], device=device)
    assert backend.max_batch_size == 1
    for image in [*create_images(3), np.zeros((8, 6, 3), np.uint8)]:
        np.testing.assert_array_equal(backend.run([image])["rows"], image[image[..., 0] > 100])


@pytest.mark.parametrize(
    ("signature", "output_name", "device", "message"),
    [
        ("(uint8[N,8,6,3] images) => (uint8[N,8,6,3] y)", "boxes", "cpu", "no output named boxes; it has y"),
        ("(float[N,3,8,6] images) => (float[N,3,8,6] y)", "y", "cpu", r"it has images: tensor\(float\)"),
        ("(uint8[N,H,W,3] images) => (uint8[N,H,W,3] y)", "y", "cpu", "a fixed height and width"),
        ("(uint8[N,8,6,3] images) => (uint8[N,8,6,3] y)", "y", "gpu", "use one of auto, cpu, cuda, tensorrt"),
    ],
)
def test_create_backend_names_invalid_argument(write_model, signature, output_name, device, message):
    with pytest.raises(FewsightError, match=message):
        create_backend(write_model(signature, "y = Identity(images)"), [output_name], device=device)


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_create_session_raises_instead_of_falling_back_to_cpu(write_channel_mean_model):
    with pytest.raises(FewsightError, match="AbsentExecutionProvider"):
        runtime.create_session(write_channel_mean_model(), [("AbsentExecutionProvider", {})])


@requires_gpu
@pytest.mark.parametrize("device", ["cuda", "auto"])
def test_default_model_on_gpu_matches_cpu(embedder, device):
    gpu_embedder = Embedder(ModelConfig(device=device))
    crops = create_reference_images(embedder.input_size)
    assert gpu_embedder.backend.name == "CUDAExecutionProvider (fp16, CUDA graphs)"
    cosines = (l2_normalize(gpu_embedder.embed(crops)) * l2_normalize(embedder.embed(crops))).sum(axis=1)
    assert cosines.min() > 0.995


@requires_gpu
def test_cuda_backend_falls_back_to_fp32_on_real_overflow(write_channel_mean_model, caplog):
    backend = create_backend(write_channel_mean_model(scale=1000.0), ["embeddings"], device="cuda")
    assert backend.name == "CUDAExecutionProvider (fp32, CUDA graphs)"
    assert "NaN or infinity" in caplog.text
