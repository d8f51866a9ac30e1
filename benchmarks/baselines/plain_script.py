"""What a user would write without fewsight: one loop of pyzmq, OpenCV, ONNX Runtime's defaults, and OSLO in NumPy."""

import argparse
import os
from collections import deque
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import cv2
import msgpack
import numpy as np
import onnxruntime
import zmq

WINDOW_SIZE = 64
OSLO_ITERATIONS, INLIER_TEMPERATURE, ASSIGNMENT_TEMPERATURE = 2, 0.05, 0.1


class Embedder:
    def __init__(self, model_path, device, is_single_threaded):
        options = onnxruntime.SessionOptions()
        if is_single_threaded:
            options.intra_op_num_threads = 1
            cv2.setNumThreads(1)
        provider = "CUDAExecutionProvider" if device == "cuda" else "CPUExecutionProvider"
        if device == "cuda":
            onnxruntime.preload_dlls()
        self._session = onnxruntime.InferenceSession(model_path, options, providers=[provider])
        if self._session.get_providers()[0] != provider:  # ONNX Runtime falls back to the CPU without raising.
            raise RuntimeError(f"{provider} failed to initialize; the session has {self._session.get_providers()}")
        self._session.disable_fallback()
        _, height, width, _ = self._session.get_inputs()[0].shape
        self._input_size = (width, height)

    def embed_jpeg(self, jpeg):
        image = cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR)
        crop = cv2.cvtColor(cv2.resize(image, self._input_size, interpolation=cv2.INTER_AREA), cv2.COLOR_BGR2RGB)
        return self._session.run(["embeddings"], {"images": crop[None]})[0][0]


def l2_normalize(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def solve_oslo(support, one_hot_labels, queries):
    """Return the similarity of each query to each class, and each query's unknown score."""
    mean = np.concatenate([support, queries]).mean(axis=0)
    support, queries = l2_normalize(support - mean), l2_normalize(queries - mean)
    support_sums = centroids = one_hot_labels.T @ support
    assignments = np.full((len(queries), len(centroids)), 1 / len(centroids), np.float32)
    for _ in range(OSLO_ITERATIONS):
        similarities = queries @ l2_normalize(centroids).T
        inlier_scores = 1 / (1 + np.exp(-(assignments * similarities).sum(axis=1, keepdims=True) / INLIER_TEMPERATURE))
        assignments = np.exp(inlier_scores * similarities / ASSIGNMENT_TEMPERATURE)
        assignments /= assignments.sum(axis=1, keepdims=True)
        centroids = support_sums + (inlier_scores * assignments).T @ queries
    return queries @ l2_normalize(centroids).T, 1 - inlier_scores[:, 0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("frames_address", "results_address", "gallery", "model", "device"):
        parser.add_argument(name)
    parser.add_argument("--single-threaded", action="store_true")
    arguments = parser.parse_args()

    embedder = Embedder(arguments.model, arguments.device, arguments.single_threaded)
    image_paths = sorted(Path(arguments.gallery).glob("*/*"))
    labels, class_indices = np.unique([path.parent.name for path in image_paths], return_inverse=True)
    support = np.stack([embedder.embed_jpeg(path.read_bytes()) for path in image_paths])
    one_hot_labels = np.eye(len(labels), dtype=np.float32)[class_indices]

    context = zmq.Context()
    frame_socket, result_socket = context.socket(zmq.SUB), context.socket(zmq.PUB)
    frame_socket.subscribe(b"")
    frame_socket.bind(arguments.frames_address)
    result_socket.bind(arguments.results_address)
    print("ready", flush=True)
    window = deque(maxlen=WINDOW_SIZE)
    while True:
        camera, header, jpeg = frame_socket.recv_multipart()
        window.append(embedder.embed_jpeg(jpeg))
        similarities, unknown_scores = solve_oslo(support, one_hot_labels, np.stack(window))
        prediction = {"label": str(labels[similarities[-1].argmax()]), "unknown_score": float(unknown_scores[-1])}
        result = {"camera": camera.decode(), "seq": msgpack.unpackb(header)["seq"], "objects": [prediction]}
        result_socket.send_multipart([b"result/" + camera, msgpack.packb(result)])


if __name__ == "__main__":
    main()
