"""The Ray task. Ray reuses worker processes, so each loads the models once."""

import functools
import tempfile
from pathlib import Path
from typing import NamedTuple

import cv2
import ray

from fewsight.distributed.bundle import WORKER_CAMERA, WorkerBundle
from fewsight.pipeline.offline import ScanMessage, scan_files
from fewsight.pipeline.pipeline import Pipeline


class InputFile(NamedTuple):
    """`path` is the driver's. A video's `content` is chunks in the object store, which Ray can spill to disk."""

    path: str
    content: bytes | list[ray.ObjectRef]


def scan_batch(
    bundle_refs: list[ray.ObjectRef], files: list[InputFile], core_count: int, device: str
) -> list[ScanMessage]:
    """`bundle_refs` has one element. Ray would fetch a bare reference for every call, but not a nested one."""
    pipeline, _ = _load_pipeline(bundle_refs[0], device)
    with tempfile.TemporaryDirectory() as temporary_directory:
        driver_paths = {}
        for index, (driver_path, content) in enumerate(files):
            local_path = Path(temporary_directory, f"{index}{Path(driver_path).suffix}")
            with local_path.open("wb") as file:
                file.writelines([content] if isinstance(content, bytes) else map(ray.get, content))
            driver_paths[str(local_path)] = driver_path
        results = scan_files(pipeline, driver_paths, WORKER_CAMERA, core_count)
        return [result.serialize() | {"path": driver_paths[result.path]} for result in results]


@functools.lru_cache(maxsize=1)
def _load_pipeline(bundle_ref: ray.ObjectRef, device: str) -> tuple[Pipeline, tempfile.TemporaryDirectory]:
    """The directory is returned so that the cache keeps it from being deleted."""
    cv2.setNumThreads(1)
    model_directory = tempfile.TemporaryDirectory()
    bundle: WorkerBundle = ray.get(bundle_ref)
    return bundle.create_pipeline(Path(model_directory.name), device), model_directory
