"""Load a backbone by name, with the preprocessing that it was trained with."""

import json
import logging
import runpy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from huggingface_hub import hf_hub_download
from PIL import Image

from fewsight.config.model import Preprocessing
from fewsight.core.errors import FewsightError
from fewsight.core.geometry import Size
from fewsight.core.typing import Float32Array, UInt8Array
from fewsight.inference.hub import clamp_hub_timeout
from fewsight.inference.presets import DEFAULT_BACKBONE, read_default_weights
from fewsight_export.export.normalization import ImageProcessor, matches_processor, measure_preprocessing

DEFAULT_TIMM_NAME = DEFAULT_BACKBONE.removeprefix("timm/")

log = logging.getLogger("fewsight.export")


@dataclass(frozen=True)
class Backbone:
    """`module` maps normalized floats of shape (n, 3, height, width) to features. `origin` goes in the metadata."""

    module: torch.nn.Module
    preprocessing: Preprocessing
    origin: str


def load_backbone(name: str, size: Size | None = None, preprocessing: Preprocessing | None = None) -> Backbone:
    """Load a timm name, a Hugging Face id or directory, or a custom module `FILE.py:NAME`.

    `preprocessing` overrides the backbone's, and is required for a custom module. `size` overrides the size of both.
    """
    clamp_hub_timeout()
    file_name, _, attribute = name.rpartition(":")
    size = size or (preprocessing.size if preprocessing else None)
    if file_name.endswith(".py"):
        module = _load_custom_module(Path(file_name), attribute)
    else:
        module, processor, size = _load_pretrained(name, size)
        preprocessing = select_preprocessing(name, processor, size, override=preprocessing)
    if preprocessing is None or size is None:
        raise FewsightError(f"{name} is a custom module; specify its preprocessing with --mean, --std and --input-size")
    origin = Path(name).name if Path(file_name or name).exists() else name
    return Backbone(module, replace(preprocessing, size=size), origin)


def create_timm_model(name: str, pretrained: bool, **options: Any) -> Any:
    """Call `timm.create_model`. The presets' backbone loads the engine's pinned, and possibly cached, weights."""
    import timm

    if pretrained and name == DEFAULT_TIMM_NAME:
        options["pretrained_cfg_overlay"] = {"state_dict": safetensors.torch.load(read_default_weights())}
    return timm.create_model(name, pretrained, **options)


def select_preprocessing(
    name: str, processor: ImageProcessor, size: Size, override: Preprocessing | None
) -> Preprocessing:
    """Return `override`, with a warning if it differs from `processor`, or else what reproduces `processor`."""
    if override:
        if not matches_processor(override, processor, size):
            log.warning("--mean, --std or --channel-order differs from the image processor of %s", name)
        return override
    preprocessing = measure_preprocessing(processor, size)
    if preprocessing is None:
        raise FewsightError(
            f"no mean, std and channel order reproduce the image processor of {name}. "
            "Wrap the model and its processing in a custom module (net.py:build), or specify --mean and --std."
        )
    return preprocessing


def _load_pretrained(name: str, size: Size | None) -> tuple[torch.nn.Module, ImageProcessor, Size]:
    """Return the module, its image processor, and `size` or else its native size."""
    with report_load_error(name):
        config = read_hub_config(name)
        if config is None:
            return _load_timm(name, size)
        if "architecture" in config:
            return _load_timm(f"{'local-dir' if Path(name).is_dir() else 'hf-hub'}:{name}", size)
        return _load_transformers(name, size)


def read_hub_config(name: str) -> dict[str, Any] | None:
    """Return the `config.json` of a Hugging Face id or directory, or None for a timm name or a custom module."""
    if Path(name).is_dir():
        config_path = Path(name, "config.json")
    elif "/" in name and not name.rpartition(":")[0].endswith(".py"):
        clamp_hub_timeout()
        config_path = Path(hf_hub_download(name, "config.json"))
    else:
        return None
    return dict(json.loads(config_path.read_bytes()))


@contextmanager
def report_load_error(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, ValueError) as error:
        raise FewsightError(
            f"cannot load {name}: {error}\nSpecify a timm name (resnet18), a Hugging Face id "
            "(facebook/dinov2-small) or a custom module (net.py:build)."
        ) from error


def _load_custom_module(path: Path, attribute: str) -> torch.nn.Module:
    if not path.is_file():
        raise FewsightError(f"no file at {path}")
    module = runpy.run_path(str(path)).get(attribute)
    if callable(module) and not isinstance(module, torch.nn.Module):
        module = module()
    if not isinstance(module, torch.nn.Module):
        raise FewsightError(f"{attribute} in {path} must be a torch.nn.Module, or a function that returns one")
    return module


def _load_timm(name: str, size: Size | None) -> tuple[torch.nn.Module, ImageProcessor, Size]:
    import timm

    module = create_timm_model(name, pretrained=True, num_classes=0)
    data_config = timm.data.resolve_model_data_config(module)
    if size and hasattr(module, "set_input_size"):  # Resamples a transformer's position embeddings.
        module.set_input_size(img_size=size[::-1])
    _, native_height, native_width = data_config["input_size"]
    width, height = size or (native_width, native_height)
    identity_geometry = {"input_size": (3, height, width), "crop_pct": 1.0, "crop_mode": "squash"}
    transform = timm.data.create_transform(**data_config | identity_geometry)

    def process_images(images: UInt8Array) -> Float32Array:
        return np.stack([transform(Image.fromarray(image)).numpy() for image in images])

    return module, process_images, (width, height)


def _load_transformers(name: str, size: Size | None) -> tuple[torch.nn.Module, ImageProcessor, Size]:
    # Importing transformers takes seconds.
    from fewsight_export.export.transformers_backbone import load_transformers_module, load_transformers_processor

    processor, native_size = load_transformers_processor(name)
    size = size or native_size
    return load_transformers_module(name, size), processor, size
