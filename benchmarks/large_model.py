"""Check the SigLIP 2 graphs of `--model large` against transformers, on real weights. docs/models.md has the results.

python benchmarks/large_model.py [--device cuda]
"""

import argparse
import resource
import time

import numpy as np

import repository_path  # noqa: F401
from fewsight.config.model import ModelConfig
from fewsight.evaluation.metrics import compute_cosine_similarity
from fewsight.gallery.scanner import list_classes
from fewsight.imaging.io import read_image
from fewsight.inference.embedder import Embedder
from fewsight.inference.large_preset import download_refiner_weights
from fewsight.inference.siglip import TENSOR_PREFIX
from tests.helpers.datasets import DATA_DIRECTORY

DATASET_NAMES = ("grocery", "grocery-catalogue", "eth", "products", "fruits", "caltech")
IMAGES_PER_DATASET = 8


def read_crops(size):
    paths = []
    for name in DATASET_NAMES:
        classes = list(list_classes(DATA_DIRECTORY / name).values())
        paths += [class_paths[0] for class_paths in classes[:: len(classes) // IMAGES_PER_DATASET]][:IMAGES_PER_DATASET]
    return np.stack([read_image(path, size).crop(size) for path in paths])


def embed_with_transformers(crops):
    import safetensors.torch
    import torch
    from transformers import SiglipVisionConfig, SiglipVisionModel

    model = SiglipVisionModel(SiglipVisionConfig()).eval()  # The checkpoint has the default configuration.
    tensors = safetensors.torch.load_file(download_refiner_weights())
    tower = getattr(model, "vision_model", model)  # Before version 5, transformers nests it.
    tower.load_state_dict({name.removeprefix(TENSOR_PREFIX): tensor for name, tensor in tensors.items()})
    with torch.no_grad():
        return model(torch.from_numpy(crops).permute(0, 3, 1, 2) / 127.5 - 1).pooler_output.numpy()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    refiner = Embedder(ModelConfig("large", device=parser.parse_args().device)).refiner
    crops = read_crops(refiner.input_size)
    start_cpu_s, start_s = time.process_time(), time.perf_counter()
    embeddings = refiner.embed(crops)
    cpu_s, elapsed_s = time.process_time() - start_cpu_s, time.perf_counter() - start_s
    print(f"{refiner.path.name} on {refiner.backend.name}")
    print(f"{len(crops) / elapsed_s:.1f} images a second, {1000 * cpu_s / len(crops):.0f} ms of CPU time for each")
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MiB")
    cosines = compute_cosine_similarity(embeddings, embed_with_transformers(crops))
    print(f"cosine to transformers on {len(crops)} images: mean {cosines.mean():.4f}, minimum {cosines.min():.4f}")


if __name__ == "__main__":
    main()
