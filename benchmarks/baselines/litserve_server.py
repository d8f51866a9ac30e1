"""LitServe with single-threaded workers that decode and embed a JPEG. It does not classify.

python litserve_server.py PORT MODEL DEVICE WORKER_COUNT
"""

import sys
from typing import Annotated

import litserve
from fastapi import Body
from plain_script import Embedder

WORKERS_PER_API_SERVER = 4


class EmbeddingApi(litserve.LitAPI):
    def __init__(self, model_path, onnx_device):
        super().__init__()
        self._model_path, self._onnx_device = model_path, onnx_device

    def setup(self, device):
        self._embedder = Embedder(self._model_path, self._onnx_device, is_single_threaded=True)

    def decode_request(self, request: Annotated[bytes, Body()]):
        return request

    def predict(self, jpeg):
        return {"argmax": int(self._embedder.embed_jpeg(jpeg).argmax())}


def main(port, model_path, device, worker_count):
    # `accelerator` only selects PyTorch devices. ONNX Runtime selects its own.
    server = litserve.LitServer(EmbeddingApi(model_path, device), accelerator="cpu", workers_per_device=worker_count)
    api_server_count = max(1, worker_count // WORKERS_PER_API_SERVER)
    server.run("127.0.0.1", port, num_api_servers=api_server_count, log_level="error", generate_client_file=False)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], sys.argv[3], int(sys.argv[4]))
