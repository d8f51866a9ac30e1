"""A slot is one batch in flight on the GPU: a session of one batch size, its stream, and its pinned buffers."""

from pathlib import Path
from typing import Protocol

import numpy as np

from fewsight.core.typing import UInt8Array
from fewsight.inference import runtime
from fewsight.inference.backends.base import ModelOutputs
from fewsight.inference.backends.cuda_driver import CudaStream, allocate_pinned_array
from fewsight.inference.metadata import INPUT_NAME

_WARMUP_RUN_COUNT = 2  # The first run selects cuDNN's algorithms, and the second allocates the memory pattern.
_CUDA_OPTIONS = {"cudnn_conv_algo_search": "HEURISTIC"}


class Slot(Protocol):
    """Used by one thread at a time. `images` is the input buffer, shape (batch_size, height, width, 3)."""

    images: UInt8Array

    def execute(self) -> ModelOutputs:
        """Run the model on all of `images`. The next call may overwrite the returned arrays."""
        ...


def _create_session(
    path: Path, signature: runtime.ModelSignature, batch_size: int, providers: list[runtime.ProviderConfig]
) -> runtime.Session:
    overrides = {signature.batch_dimension: batch_size} if isinstance(signature.batch_dimension, str) else {}
    return runtime.create_session(path, providers, dimension_overrides=overrides)


def _allocate_images(signature: runtime.ModelSignature, batch_size: int) -> UInt8Array:
    width, height = signature.input_size
    return allocate_pinned_array((batch_size, height, width, 3), np.uint8)


class EagerSlot:
    """Launches each kernel from the calling thread. It supports any operator, and outputs of variable shape."""

    def __init__(
        self,
        path: Path,
        signature: runtime.ModelSignature,
        output_names: list[str],
        batch_size: int,
        tensorrt_options: dict[str, str] | None = None,
    ) -> None:
        self.images = _allocate_images(signature, batch_size)
        self._output_names = output_names
        providers = [(runtime.TENSORRT_PROVIDER, tensorrt_options)] if tensorrt_options else []
        providers.append((runtime.CUDA_PROVIDER, _CUDA_OPTIONS))
        self._session = _create_session(path, signature, batch_size, providers)

    def execute(self) -> ModelOutputs:
        outputs = self._session.run(self._output_names, {INPUT_NAME: self.images})
        return dict(zip(self._output_names, outputs, strict=True))


class GraphSlot:
    """Replays the upload, the kernels and the download as one CUDA graph.

    ONNX Runtime's own graphs exclude the copies and are bound to the capturing thread, so the graph is captured here.
    `example_outputs` provide the outputs' names, types and shapes after the batch axis.
    """

    def __init__(
        self, path: Path, signature: runtime.ModelSignature, example_outputs: ModelOutputs, batch_size: int
    ) -> None:
        self.images = _allocate_images(signature, batch_size)
        self._outputs = {
            name: allocate_pinned_array((batch_size, *example.shape[1:]), example.dtype)
            for name, example in example_outputs.items()
        }
        self._stream = CudaStream()
        # With enable_cuda_graph, the session rejects a model that has operators on the CPU.
        options = _CUDA_OPTIONS | {"enable_cuda_graph": "1", "user_compute_stream": str(self._stream.handle.value)}
        self._session = _create_session(path, signature, batch_size, [(runtime.CUDA_PROVIDER, options)])
        self._device_buffers = {
            name: runtime.OrtValue.ortvalue_from_shape_and_type(array.shape, array.dtype.type, "cuda")
            for name, array in {INPUT_NAME: self.images, **self._outputs}.items()
        }
        self._binding = self._session.io_binding()
        self._binding.bind_ortvalue_input(INPUT_NAME, self._device_buffers[INPUT_NAME])
        for name in self._outputs:
            self._binding.bind_ortvalue_output(name, self._device_buffers[name])
        for _ in range(_WARMUP_RUN_COUNT):
            self._enqueue_run()
        self._stream.synchronize()
        # The graph points into the session's memory arena, so the session must stay alive and never run again.
        self._graph = self._stream.capture_graph(self._enqueue_run)

    def _enqueue_run(self) -> None:
        options = runtime.RunOptions()
        options.add_run_config_entry("gpu_graph_id", "-1")  # Disables ONNX Runtime's own capture.
        options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        self._stream.upload(self.images, self._device_buffers[INPUT_NAME].data_ptr())
        self._session.run_with_iobinding(self._binding, options)
        for name, output in self._outputs.items():
            self._stream.download(self._device_buffers[name].data_ptr(), output)

    def execute(self) -> ModelOutputs:
        self._stream.run_graph(self._graph)
        return self._outputs
