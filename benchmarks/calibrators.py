"""The training configuration of the default calibrator, and of variants with a data set left out.

python benchmarks/calibrators.py    retrains the default calibrator
"""

import functools
import zlib

from calibration_datasets import (
    DATASET_NAMES,
    IMAGE_COUNTS,
    extract_omniglot_characters,
    extract_shelf_crops,
    list_images,
)
from fewsight.classification.calibrator import DEFAULT_CALIBRATOR_PATH, CalibratorWeights
from fewsight.config.model import ModelConfig
from fewsight.inference.embedder import Embedder
from fewsight.utils.cache_paths import get_cache_directory
from tests.helpers.datasets import DATA_DIRECTORY, list_split_classes

BACKBONES = {"resnet18": "timm/resnet18.a1_in1k", "dinov2": "facebook/dinov2-small"}
BACKBONE_INPUT_SIZE = 126  # Small, for speed.
DOMAIN_WEIGHTS = {"grocery": 3, "eth": 2, "fruits": 2, "caltech": 1.5, "shelves": 1, "omniglot": 0.5}
# The images of each class that are rendered in each condition. `large` has fewer, because it is slow.
RENDERED_COUNTS = {"grocery": 8, "eth": 16, "fruits": 4, "caltech": 6, "shelves": 6, "omniglot": 3}
LARGE_RENDERED_COUNTS = {
    "grocery": {"degraded": 2, "rotated": 2},
    "eth": dict.fromkeys(("degraded", "composited", "rotated", "recolored", "catalogue", "cluttered"), 2),
    "fruits": {"cluttered": 2, "recolored": 1},
    "caltech": {},
}
TASK_MODELS = ("default", "default", "large")
STILL_TASKS_PER_WEIGHT, MIXED_STILL_TASK_COUNT = {"default": 1000, "large": 500}, 400
STREAM_TASK_COUNT, STREAM_STEP_COUNT = 8_000, 6_000
VARIANT_STREAM_TASK_COUNT, VARIANT_STREAM_STEP_COUNT = 2_500, 1_800


def get_or_export_backbone(backbone, input_size):
    path = get_cache_directory("benchmarks/models") / f"{backbone}-{input_size}.onnx"
    if not path.exists():
        from fewsight_export import export_backbone

        export_backbone(BACKBONES[backbone], path, size=(input_size, input_size))
    return str(path)


@functools.cache
def load_embedder(model):
    return Embedder(ModelConfig(get_or_export_backbone(model, BACKBONE_INPUT_SIZE) if model in BACKBONES else model))


def list_training_classes(name):
    """The sets that the stream benchmark reports contribute only their `fit` split."""
    if name in DATASET_NAMES:
        return list_split_classes(name, "fit")
    extractors = {"shelves": extract_shelf_crops, "omniglot": extract_omniglot_characters}
    return sorted((extractors[name]() if name in extractors else DATA_DIRECTORY / name).iterdir())


@functools.cache
def load_domain(name, model):
    from fewsight_export.calibration.datasets import RENDERED_CONDITIONS, Condition, Domain, load_classes

    if model == "large":
        rendered_counts = {Condition(value): count for value, count in LARGE_RENDERED_COUNTS[name].items()}
    else:
        rendered_counts = dict.fromkeys(RENDERED_CONDITIONS, RENDERED_COUNTS[name])
    catalogue = list_images(list_split_classes("grocery-catalogue", "fit"), 1) if name == "grocery" else None
    paths = list_images(list_training_classes(name), IMAGE_COUNTS[name])
    return Domain(load_classes(name, paths, load_embedder(model), rendered_counts, catalogue), DOMAIN_WEIGHTS[name])


def load_dataset(names, model):
    from fewsight_export.calibration.train import create_dataset

    domains = [load_domain(name, model) for name in names if model != "large" or name in LARGE_RENDERED_COUNTS]
    return create_dataset(domains, load_embedder(model))


@functools.cache
def simulate_domain_stills(name, model):
    """All variants that include the domain share these samples."""
    from fewsight_export.calibration.train import simulate_stills

    task_count = int(DOMAIN_WEIGHTS[name] * STILL_TASKS_PER_WEIGHT[model])
    return simulate_stills([load_dataset([name], model)], task_count, seed=zlib.crc32(f"{name} {model}".encode()))


def train_calibrator(left_out=None, has_stream_network=True):
    """Train without the data set `left_out`. Only the default calibrator starts from the current stream network."""
    from fewsight_export.calibration import train

    names, current = [name for name in DOMAIN_WEIGHTS if name != left_out], CalibratorWeights.load()
    datasets = [load_dataset(names, model) for model in TASK_MODELS]
    stills = [simulate_domain_stills(name, "default") for name in names]
    stills += [simulate_domain_stills(name, "large") for name in names if name in LARGE_RENDERED_COUNTS]
    stills.append(train.simulate_stills(datasets, MIXED_STILL_TASK_COUNT, seed=0))
    calibrator = current._replace(still=train.train_still_network(train.StillSamples.concatenate(stills), seed=0))
    if not has_stream_network:
        return calibrator
    if left_out:
        samples = train.simulate_streams(datasets, calibrator, VARIANT_STREAM_TASK_COUNT, seed=0)
        return calibrator._replace(stream=train.train_stream_network(samples, VARIANT_STREAM_STEP_COUNT, seed=0))
    samples = train.simulate_streams(datasets, calibrator, STREAM_TASK_COUNT, seed=0)
    return calibrator._replace(stream=train.train_stream_network(samples, STREAM_STEP_COUNT, 0, current.stream))


def get_or_train_variant(left_out, has_stream_network=True):
    """Without `has_stream_network`, it is valid only for stills. Delete its file after changing the training."""
    name = f"without-{left_out}{'' if has_stream_network else '-stills'}.npz"
    path = get_cache_directory("benchmarks/calibrators") / name
    if not path.exists():
        train_calibrator(left_out, has_stream_network).save(path)
    return CalibratorWeights.load(path)


if __name__ == "__main__":
    train_calibrator().save(DEFAULT_CALIBRATOR_PATH)
