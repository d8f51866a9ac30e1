"""The shared training loop: learning rate schedule, validation, early stopping and checkpoints."""

import copy
import hashlib
import io
import logging
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from fewsight.core.errors import FewsightError
from fewsight.utils.cache_paths import get_cache_directory
from fewsight.utils.filesystem import write_atomically
from fewsight.utils.progress import stderr_console
from fewsight_export.training.device import enable_determinism, get_device_name, get_rng_states, set_rng_states

_INITIAL_LEARNING_RATE_SCALE = 0.02
_WARMUP_FRACTION = 0.04
_DECAY_FRACTION = 0.7
_MAX_VALIDATION_COUNT = 20
_EARLY_STOPPING_ROUNDS = 10  # Validations without an improvement.
_MIN_INTERVAL_TO_DURATION_RATIO = 12  # Bounds the overhead of validating, and of saving checkpoints.
_CHECKPOINT_FORMAT_VERSION = 2

log = logging.getLogger("fewsight.training")


@dataclass(frozen=True)
class TrainingBudget:
    """The length of a run. `steps`, if set, overrides `seconds`, which makes a seeded run reproducible."""

    seconds: float
    steps: int | None = None

    def __post_init__(self) -> None:
        if not 0 < self.seconds < math.inf:
            raise FewsightError(f"--minutes must be above 0 and finite, got {self.seconds / 60:g}")

    def __str__(self) -> str:
        """Return the text that `get_checkpoint_path` hashes. It is a stored format."""
        return f"Budget(seconds={self.seconds!r}, steps={self.steps!r})"

    def take_fraction(self, fraction: float) -> "TrainingBudget":
        return TrainingBudget(self.seconds * fraction, self.steps and max(1, round(self.steps * fraction)))

    def subtract_time(self, seconds: float) -> "TrainingBudget":
        """Return the budget less `seconds` of overhead, but at least half of it."""
        return TrainingBudget(max(self.seconds - seconds, self.seconds / 2), self.steps)

    def compute_progress(self, step: int, elapsed_seconds: float) -> float:
        """Return the fraction of the budget that is used, at most 1."""
        return min(step / self.steps if self.steps else elapsed_seconds / self.seconds, 1)


class ValidationRecord(NamedTuple):
    """`loss` is the mean training loss since the previous record. It and `score` are NaN where undefined."""

    progress: float
    step: int
    loss: float
    score: float


@dataclass
class _TrainingState:
    rng: np.random.Generator
    progress: float = 0.0
    step: int = 0
    history: list[ValidationRecord] = field(default_factory=list)
    best_weights: dict[str, Any] = field(default_factory=dict)


def get_checkpoint_path(*key_parts: object) -> Path:
    """Return a path keyed by `str()` of each argument. That text must be stable, or older runs do not resume."""
    key = f"({_CHECKPOINT_FORMAT_VERSION}, ({', '.join(map(str, key_parts))}))"
    digest = hashlib.sha256(key.encode()).hexdigest()
    return get_cache_directory("training") / f"{digest[:24]}.pt"


def fit_model(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    compute_batch_loss: Callable[[np.random.Generator], torch.Tensor],
    budget: TrainingBudget,
    *,
    seed: int,
    validate: Callable[[], float] | None = None,
    checkpoint: Path | None = None,
    quiet: bool = False,
) -> list[ValidationRecord]:
    """Train `model`, and leave it in evaluation mode with its best weights, which may be the initial ones.

    Args:
        model: The module to train, on its device.
        optimizer: Its learning rates are the peaks of a warmup, constant and linear decay schedule.
        compute_batch_loss: Samples a batch with the given generator, and returns its loss.
        budget: The length of the run.
        seed: Seeds the generator that `compute_batch_loss` receives.
        validate: Returns a score to maximize. Without it, the last weights are kept.
        checkpoint: The file to save to, and to resume from if it exists.
        quiet: Disables the progress output.

    Returns:
        The validation history. The first record precedes the first step.

    Raises:
        KeyboardInterrupt: On SIGINT or SIGTERM, after the checkpoint is saved.
        FewsightError: If the loss is not finite.
    """
    peak_learning_rates = [group["lr"] for group in optimizer.param_groups]
    state, device = _TrainingState(np.random.default_rng(seed)), _get_device(model)
    if checkpoint and checkpoint.exists():
        state = _load_checkpoint(checkpoint, model, optimizer)
        log.info("resuming from %.0f%% of an interrupted run", 100 * state.progress)
    start_step, start_time = state.step, time.monotonic()
    resumed_seconds = state.progress * budget.seconds
    next_validation_progress, next_save_time = state.progress, -math.inf
    losses: list[torch.Tensor] = []
    columns = TextColumn("Training"), BarColumn(), TaskProgressColumn(), TextColumn("{task.description}")
    with (
        Progress(
            *columns, console=stderr_console, transient=True, disable=quiet or not stderr_console.is_terminal
        ) as progress_bar,
        _defer_interrupts() as interrupt_event,
        enable_determinism(device) if budget.steps else nullcontext(),
    ):
        task_id = progress_bar.add_task("", total=1)
        while True:
            if state.progress >= min(next_validation_progress, 1):
                validation_start_time = time.monotonic()
                record = _run_validation(state, model, losses, validate)
                losses.clear()
                # On a GPU, saving a large model can take longer than the steps between two validations.
                if checkpoint and (save_start_time := time.monotonic()) >= next_save_time:
                    _save_checkpoint(checkpoint, state, model, optimizer)
                    save_seconds = time.monotonic() - save_start_time
                    next_save_time = time.monotonic() + _MIN_INTERVAL_TO_DURATION_RATIO * save_seconds
                overhead = budget.compute_progress(0, time.monotonic() - validation_start_time)
                interval = max(1 / _MAX_VALIDATION_COUNT, _MIN_INTERVAL_TO_DURATION_RATIO * overhead)
                next_validation_progress = state.progress + interval
                progress_bar.update(task_id, description=_format_record(record))
                if not (quiet or stderr_console.is_terminal):
                    log.info("%3.0f%%  %s", 100 * record.progress, _format_record(record))
                if state.progress >= 1 or _should_stop_early(state.history):
                    break
            if interrupt_event.is_set():
                if checkpoint:
                    _save_checkpoint(checkpoint, state, model, optimizer)
                    log.info("interrupted at %.0f%%; run the same command to resume", 100 * state.progress)
                raise KeyboardInterrupt
            for group, peak_learning_rate in zip(optimizer.param_groups, peak_learning_rates, strict=True):
                group["lr"] = peak_learning_rate * _compute_learning_rate_scale(state.progress)
            optimizer.zero_grad()
            loss = compute_batch_loss(state.rng)
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
            state.step += 1
            state.progress = budget.compute_progress(state.step, resumed_seconds + time.monotonic() - start_time)
            progress_bar.update(task_id, completed=state.progress)
    if not quiet:
        elapsed_seconds = time.monotonic() - start_time
        log.info("took %d steps in %.1f s (%s)", state.step - start_step, elapsed_seconds, get_device_name(device))
    if state.best_weights:
        model.load_state_dict(state.best_weights)
    model.eval()
    return state.history


def get_best_record(history: Sequence[ValidationRecord]) -> ValidationRecord:
    return history[_get_best_index(history)]


def _get_best_index(history: Sequence[ValidationRecord]) -> int:
    """Return the index of the highest score. Ties, and the NaN scores of a run without validation, go to the latest."""
    return len(history) - 1 - int(np.argmax([record.score for record in reversed(history)]))


def _should_stop_early(history: Sequence[ValidationRecord]) -> bool:
    return len(history) - 1 - _get_best_index(history) >= _EARLY_STOPPING_ROUNDS


def _compute_learning_rate_scale(progress: float) -> float:
    return min(_INITIAL_LEARNING_RATE_SCALE + progress / _WARMUP_FRACTION, 1, (1 - progress) / _DECAY_FRACTION)


def _get_device(model: torch.nn.Module) -> torch.device:
    return next(model.parameters()).device


def _run_validation(
    state: _TrainingState, model: torch.nn.Module, losses: list[torch.Tensor], validate: Callable[[], float] | None
) -> ValidationRecord:
    """Append a record to the history, and keep a copy of the weights if it is the best one."""
    mean_loss = float(torch.stack(losses).mean()) if losses else math.nan
    if losses and not math.isfinite(mean_loss):
        raise FewsightError(
            f"training diverged after {state.step} steps (the loss is {mean_loss}); try another --seed or encoder"
        )
    model.eval()
    with torch.no_grad():
        record = ValidationRecord(state.progress, state.step, mean_loss, validate() if validate else math.nan)
    model.train()
    state.history.append(record)
    if validate and get_best_record(state.history) is record:
        state.best_weights = copy.deepcopy(model.state_dict())
    return record


def _format_record(record: ValidationRecord) -> str:
    parts = [f"step {record.step}"]
    if not math.isnan(record.loss):
        parts.append(f"loss {record.loss:.3f}")
    if not math.isnan(record.score):
        parts.append(f"validation {record.score:.1f}%")
    return ", ".join(parts)


@contextmanager
def _defer_interrupts() -> Iterator[threading.Event]:
    """Turn SIGINT and SIGTERM into an event, so that the weights and the optimizer state stay consistent."""
    interrupt_event = threading.Event()
    signals = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous_handlers = {signum: signal.signal(signum, lambda *_: interrupt_event.set()) for signum in signals}
    try:
        yield interrupt_event
    finally:
        for signum, handler in previous_handlers.items():
            signal.signal(signum, handler)


def _save_checkpoint(
    path: Path, state: _TrainingState, model: torch.nn.Module, optimizer: torch.optim.Optimizer
) -> None:
    stored_state = {
        "random": state.rng.bit_generator.state,
        "progress": state.progress,
        "steps": state.step,
        "checks": [(record.progress, record.step, record.loss, record.score) for record in state.history],
        "best_weights": state.best_weights,
    }
    buffer = io.BytesIO()
    torch.save((stored_state, model.state_dict(), optimizer.state_dict(), get_rng_states(_get_device(model))), buffer)
    write_atomically(path, buffer.getvalue())


def _load_checkpoint(path: Path, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> _TrainingState:
    """Restore `model`, `optimizer` and PyTorch's RNGs, and return the loop's state."""
    stored_state, model_state, optimizer_state, rng_states = torch.load(path, map_location="cpu")
    model.load_state_dict(model_state)
    optimizer.load_state_dict(optimizer_state)
    set_rng_states(rng_states, _get_device(model))
    rng = np.random.default_rng()
    rng.bit_generator.state = stored_state["random"]
    return _TrainingState(
        rng=rng,
        progress=stored_state["progress"],
        step=stored_state["steps"],
        history=[
            ValidationRecord(progress, step, loss, score) for progress, step, loss, score in stored_state["checks"]
        ],
        best_weights=stored_state["best_weights"],
    )
