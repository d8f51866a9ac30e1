"""Submit files to the cluster in batches, and yield the results in input order."""

import functools
import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import ray

from fewsight.core.errors import BadFrame, FewsightError
from fewsight.distributed.bundle import WorkerBundle
from fewsight.distributed.worker import InputFile, scan_batch
from fewsight.imaging.file_discovery import is_video_file
from fewsight.imaging.io import read_bytes
from fewsight.imaging.video import VideoReader
from fewsight.pipeline.offline import ScanMessage

_MAX_BATCH_IMAGES = 64
_MAX_BATCH_BYTES = 32 * 2**20
_VIDEO_CHUNK_BYTES = 32 * 2**20
_MAX_CORES_PER_WORKER = 4  # Fewer would load more copies of the model, and more would contend for the GIL.
_TASKS_PER_WORKER = 2  # One runs while the next is transferred.
_MAX_RETRIES = 5
_MAX_PENDING_BATCHES = 2000  # Bounds the finished batches that wait behind a long video.


@dataclass(eq=False)
class _FileBatch:
    files: list[InputFile]  # Referenced until the task finishes, so that Ray can retry it.
    messages: list[ScanMessage] | None = None
    uses_gpu: bool = False


class _ClusterCapacity(NamedTuple):
    cores_per_worker: int
    worker_count: int
    gpu_count: int


def scan_on_cluster(bundle: WorkerBundle, paths: Iterable[str]) -> Iterator[ScanMessage]:
    """A batch's messages are yielded only after it has finished, so a retry repeats none."""
    device = bundle.settings.model.device
    capacity = _query_capacity(device)
    bundle_refs = [ray.put(bundle.prepare_for_gpus() if capacity.gpu_count else bundle)]
    # With max_calls=0, Ray also reuses the processes of GPU tasks.
    task = ray.remote(num_cpus=capacity.cores_per_worker, max_retries=_MAX_RETRIES, max_calls=0)(scan_batch)
    batches = _create_batches(paths)
    pending: deque[_FileBatch] = deque()
    running: dict[ray.ObjectRef, _FileBatch] = {}
    while True:
        free_count = min(_TASKS_PER_WORKER * capacity.worker_count - len(running), _MAX_PENDING_BATCHES - len(pending))
        for batch in itertools.islice(batches, max(0, free_count)):
            pending.append(batch)
            if batch.messages is None:
                gpu_task_count = sum(running_batch.uses_gpu for running_batch in running.values())
                batch.uses_gpu = gpu_task_count < _TASKS_PER_WORKER * capacity.gpu_count
                result_ref = task.options(num_gpus=int(batch.uses_gpu)).remote(
                    bundle_refs, batch.files, capacity.cores_per_worker, device if batch.uses_gpu else "cpu"
                )
                running[result_ref] = batch
        if not pending:
            return
        if pending[0].messages is None:
            (result_ref,), _ = ray.wait(list(running))
            _complete_batch(running.pop(result_ref), result_ref)
        while pending and pending[0].messages is not None:
            yield from pending.popleft().messages or ()


def _query_capacity(device: str) -> _ClusterCapacity:
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU", 0) >= 1]
    cores_per_worker = int(min([_MAX_CORES_PER_WORKER, *(node["CPU"] for node in nodes)]))
    gpu_count = 0 if device == "cpu" else int(sum(node.get("GPU", 0) for node in nodes))
    if device in ("auto", "cpu"):
        worker_count = max(1, sum(int(node["CPU"]) // cores_per_worker for node in nodes))
        return _ClusterCapacity(cores_per_worker, worker_count, gpu_count)
    if not gpu_count:
        raise FewsightError(f"--device is {device}, but the cluster has no GPU")
    return _ClusterCapacity(cores_per_worker, gpu_count, gpu_count)


def _complete_batch(batch: _FileBatch, result_ref: ray.ObjectRef) -> None:
    try:
        batch.messages = ray.get(result_ref)
    except ray.exceptions.WorkerCrashedError:
        error_text = f"its worker crashed {_MAX_RETRIES + 1} times"
        batch.messages = [{"path": file.path, "error": error_text} for file in batch.files]
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", error)
        raise FewsightError(f"a worker failed; each node needs this version of fewsight: {cause}") from error
    batch.files = []


def _create_batches(paths: Iterable[str]) -> Iterator[_FileBatch]:
    """Group consecutive images. A video is one stream, so it is a batch of its own, and so is an unreadable file."""
    images: list[InputFile] = []
    for path in paths:
        single_file_batch = None
        try:
            if is_video_file(path):
                single_file_batch = _FileBatch([InputFile(path, _upload_video(path))])
            else:
                images.append(InputFile(path, read_bytes(path)))
        except BadFrame as error:
            single_file_batch = _FileBatch([], messages=[{"path": path, "error": str(error)}])
        is_full = len(images) >= _MAX_BATCH_IMAGES or sum(len(image.content) for image in images) >= _MAX_BATCH_BYTES
        if images and (single_file_batch or is_full):
            yield _FileBatch(images)
            images = []
        if single_file_batch:
            yield single_file_batch
    if images:
        yield _FileBatch(images)


def _upload_video(path: str) -> list[ray.ObjectRef]:
    VideoReader(path)  # Raises the same BadFrame as a local scan.
    try:
        with open(path, "rb") as file:
            return [ray.put(chunk) for chunk in iter(functools.partial(file.read, _VIDEO_CHUNK_BYTES), b"")]
    except OSError as error:
        raise BadFrame(f"cannot read the file: {error.strerror}") from error
