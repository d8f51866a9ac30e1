"""Device selection, mixed precision, determinism and RNG state, on the CPU and on CUDA."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from fewsight.utils.system import count_usable_cores


def select_device() -> torch.device:
    """Return CUDA if it is available, else the CPU. Also limits PyTorch's threads to the usable cores."""
    torch.set_num_threads(min(torch.get_num_threads(), count_usable_cores()))
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def get_device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def autocast_bfloat16(device: torch.device) -> torch.autocast:
    """Return an autocast context that is enabled only for native bfloat16. Emulation is slower than float32."""
    if device.type == "cuda":
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_native = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return torch.autocast(device.type, torch.bfloat16, enabled=is_native)


@contextmanager
def enable_determinism(device: torch.device) -> Iterator[None]:
    """Use deterministic CUDA kernels. The default ones reduce in any order, so runs with one seed diverge."""
    if device.type != "cuda" or torch.are_deterministic_algorithms_enabled():
        yield
        return
    torch.use_deterministic_algorithms(True, warn_only=True)  # Some backbone operators have no deterministic kernel.
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def get_rng_states(device: torch.device) -> dict[str, Tensor]:
    """Return PyTorch's RNG states by device type."""
    cuda_states = {"cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {}
    return {"cpu": torch.get_rng_state(), **cuda_states}


def set_rng_states(states: dict[str, Tensor], device: torch.device) -> None:
    """Restore the result of `get_rng_states`, which may come from another device type."""
    torch.set_rng_state(states["cpu"])
    if device.type == "cuda" and "cuda" in states:
        torch.cuda.set_rng_state(states["cuda"], device)
