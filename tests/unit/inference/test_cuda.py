"""The CUDA backend's scheduling, self-check and fallbacks, with slots that run on the CPU."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fewsight import FewsightError
from fewsight.inference import runtime
from fewsight.inference.backends import create_backend, cuda
from fewsight.inference.backends.cuda_driver import GpuInfo
from fewsight.inference.backends.self_check import verify_outputs


class CpuSlot:
    """Like a GraphSlot, it reuses its output buffers where their shape allows."""

    def __init__(self, path, signature, output_names, batch_size):
        width, height = signature.input_size
        self.images = np.zeros((batch_size, height, width, 3), np.uint8)
        self.session, self.output_names, self.outputs = runtime.create_session(path), list(output_names), {}

    def execute(self):
        for output in self.outputs.values():
            output.fill(np.nan)
        outputs = self.session.run(self.output_names, {"images": self.images})
        self.outputs = dict(zip(self.output_names, outputs, strict=True))
        return self.outputs


@pytest.fixture
def simulated_gpu(monkeypatch):
    monkeypatch.setattr(cuda, "check_gpu_requirements", lambda: GpuInfo("NVIDIA B200", (10, 0), (13, 0)))
    monkeypatch.setattr(runtime, "preload_gpu_libraries", lambda: "")
    monkeypatch.setattr(cuda, "GraphSlot", CpuSlot)
    monkeypatch.setattr(cuda, "EagerSlot", CpuSlot)


def create_failing_slot(message):
    def raise_error(*arguments):
        raise RuntimeError(message)

    return raise_error


@pytest.mark.parametrize("batch_dimension", ["N", 3])
def test_cuda_backend_pads_batches_and_copies_outputs(simulated_gpu, write_channel_mean_model, batch_dimension):
    backend = create_backend(write_channel_mean_model(batch_dimension), ["embeddings"], device="cuda")
    assert backend.name == "CUDAExecutionProvider (fp16, CUDA graphs)"
    rng = np.random.default_rng(0)
    batches = [rng.integers(0, 256, (index % backend.max_batch_size + 1, 8, 6, 3), np.uint8) for index in range(100)]
    with ThreadPoolExecutor(8) as executor:
        results = list(executor.map(backend.run, map(list, batches)))
    for batch, outputs in zip(batches, results, strict=True):
        np.testing.assert_allclose(outputs["embeddings"], batch.mean(axis=(1, 2)), rtol=2e-3)


def test_cuda_backend_overlaps_batches_on_smallest_free_slots():
    barrier = threading.Barrier(3, timeout=30)

    class BlockingSlot:
        def __init__(self, batch_size):
            self.images = np.zeros((batch_size, 1, 1, 3), np.uint8)

        def execute(self):
            barrier.wait()
            return {"batch_size": np.full(len(self.images), len(self.images))}

    backend = cuda.CudaBackend("test", [BlockingSlot(batch_size) for batch_size in (16, 16, 4, 1)])
    with ThreadPoolExecutor(3) as executor:
        results = executor.map(backend.run, np.zeros((3, 1, 1, 1, 3), np.uint8))
        assert sorted(outputs["batch_size"].item() for outputs in results) == [1, 4, 16]
    with pytest.raises(ValueError, match="1 to 16 images, got 17"):
        backend.run(np.zeros((17, 1, 1, 3), np.uint8))


def test_fp16_default_model_passes_self_check(embedder):
    image = cuda.create_check_images(embedder.input_size)[:1]
    (actual,) = runtime.create_session(cuda.get_fp16_model(embedder.path)).run(None, {"images": image})
    expected = embedder.backend.run(image)
    verify_outputs({"embeddings": actual}, expected)
    assert not np.array_equal(actual, expected["embeddings"])


def test_cuda_backend_logs_fp32_fallback_after_fp16_mismatch(simulated_gpu, write_channel_mean_model, caplog):
    # The scale is beyond the range of fp16.
    backend = create_backend(write_channel_mean_model(scale=1e6), ["embeddings"], device="cuda")
    assert backend.name == "CUDAExecutionProvider (fp32, CUDA graphs)"
    assert "runs in fp32, because fp16 failed: output 'embeddings'" in caplog.text


def test_cuda_backend_logs_eager_fallback_after_capture_error(
    simulated_gpu, write_channel_mean_model, monkeypatch, caplog
):
    monkeypatch.setattr(cuda, "GraphSlot", create_failing_slot("an operator runs on the CPU"))
    backend = create_backend(write_channel_mean_model(), ["embeddings"], device="cuda")
    assert backend.name == "CUDAExecutionProvider (fp16)"
    assert "without CUDA graphs: an operator runs on the CPU" in caplog.text


def test_cuda_backend_uses_no_graphs_for_variable_length_outputs(simulated_gpu, write_variable_output_model):
    backend = create_backend(write_variable_output_model(), ["rows"], device="cuda")
    assert "graphs" not in backend.name
    assert backend.run([np.full((8, 6, 3), 255, np.uint8)])["rows"].shape == (48, 3)


@pytest.mark.parametrize(
    ("error", "library_error", "message"),
    [
        (
            "CUDA failure 209: no kernel image is available",
            "",
            r"no kernels for compute capability 10\.0 \(NVIDIA B200",
        ),
        ("failed to initialize", "Failed to load libcudnn.so.9", r"libcudnn\.so\.9.*pip install"),
        ("CUDA failure 2: out of memory", "", "out of memory"),
    ],
)
def test_cuda_backend_names_cause_of_load_failure(
    simulated_gpu, write_channel_mean_model, monkeypatch, error, library_error, message
):
    monkeypatch.setattr(runtime, "preload_gpu_libraries", lambda: library_error)
    monkeypatch.setattr(cuda, "GraphSlot", create_failing_slot(error))
    monkeypatch.setattr(cuda, "EagerSlot", create_failing_slot(error))
    with pytest.raises(FewsightError, match=message):
        create_backend(write_channel_mean_model(), ["embeddings"], device="cuda")


def test_verify_outputs_accepts_reordered_and_slightly_fewer_detections():
    boxes = np.random.default_rng(0).uniform(0, 300, (20, 4))
    verify_outputs({"boxes": boxes[:0:-1] + 0.5}, {"boxes": boxes})
    with pytest.raises(FewsightError, match="differs from the CPU's"):
        verify_outputs({"boxes": boxes[:10]}, {"boxes": boxes})


@pytest.mark.parametrize(
    ("actual", "message"),
    [
        ([[1.0, 2.0, 3.3]], "differs from the CPU's by 8.0%"),
        ([[1.0, 2.0, np.nan]], "NaN"),
        (np.empty((0, 3)), "differs"),
    ],
)
def test_verify_outputs_rejects_mismatch(actual, message):
    with pytest.raises(FewsightError, match=message):
        verify_outputs({"embeddings": np.array(actual)}, {"embeddings": np.array([[1.0, 2.0, 3.0]])})
