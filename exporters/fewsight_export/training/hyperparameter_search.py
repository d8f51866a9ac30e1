"""Bayesian hyperparameter search with Optuna, on validation accuracy."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, FloatDistribution, IntDistribution
from optuna.storages.journal import JournalFileBackend, JournalStorage

from fewsight_export.training.config import STORED_KEY_BY_FIELD, TrainingConfig

_STUDY_NAME = "recipe"  # Stored in the journal.
_FIELD_BY_STORED_KEY = {key: name for name, key in STORED_KEY_BY_FIELD.items()}
_MIN_STARTUP_TRIALS = 2
_STARTUP_TRIAL_DIVISOR = 3

log = logging.getLogger("fewsight.training")


def search_hyperparameters(
    initial_config: TrainingConfig,
    evaluate_config: Callable[[TrainingConfig], float],
    trial_count: int,
    seed: int,
    journal_path: Path,
) -> TrainingConfig:
    """Return the config that maximizes `evaluate_config`. The first trial is `initial_config`.

    Completed trials are stored in `journal_path`, and are not repeated when the search resumes.
    """
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    storage = JournalStorage(JournalFileBackend(str(journal_path)))
    study = optuna.create_study(storage=storage, study_name=_STUDY_NAME, direction="maximize", load_if_exists=True)
    completed_count = len(study.get_trials(states=[optuna.trial.TrialState.COMPLETE]))
    startup_trial_count = max(_MIN_STARTUP_TRIALS, trial_count // _STARTUP_TRIAL_DIVISOR)
    study.sampler = optuna.samplers.TPESampler(n_startup_trials=startup_trial_count, seed=seed + completed_count)
    search_space = _create_search_space(initial_config)
    if not completed_count:
        study.enqueue_trial({STORED_KEY_BY_FIELD[name]: getattr(initial_config, name) for name in search_space})
    for trial_index in range(completed_count, trial_count):
        trial = study.ask({STORED_KEY_BY_FIELD[name]: distribution for name, distribution in search_space.items()})
        fields = _convert_to_fields(trial.params)
        accuracy = evaluate_config(replace(initial_config, **fields))
        study.tell(trial, accuracy)
        log.info("trial %d of %d: %.1f%% with %s", trial_index + 1, trial_count, accuracy, _format_fields(fields))
    best_fields = _convert_to_fields(study.best_params)
    log.info("best hyperparameters: %s", _format_fields(best_fields))
    return replace(initial_config, **best_fields)


def _create_search_space(config: TrainingConfig) -> dict[str, BaseDistribution]:
    """Return a distribution for each field that affects a run with `config`."""
    search_space: dict[str, BaseDistribution] = {
        "learning_rate": FloatDistribution(config.learning_rate / 8, config.learning_rate * 4, log=True),
        "weight_decay": FloatDistribution(0.003, 0.3, log=True),
    }
    if config.augmentation_strength:
        search_space["augmentation_strength"] = FloatDistribution(0.4, 1.6)
    if config.method == "triplet":
        search_space["margin"] = FloatDistribution(0.02, 0.4)
    if config.encoder == "compact":
        search_space["base_channels"] = IntDistribution(16, 48, step=8)
    if not config.is_from_scratch:
        search_space["trainable_fraction"] = FloatDistribution(0.1, 0.9)
    return search_space


def _convert_to_fields(trial_params: dict[str, Any]) -> dict[str, Any]:
    return {_FIELD_BY_STORED_KEY[key]: value for key, value in trial_params.items()}


def _format_fields(fields: dict[str, Any]) -> str:
    return ", ".join(f"{name.replace('_', ' ')} {value:.2g}" for name, value in fields.items())
