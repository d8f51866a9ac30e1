"""Check that a daemon could use its state directory."""

import dataclasses
import os

from fewsight.config.runtime_config import RuntimeConfig
from fewsight.config.settings import Settings
from fewsight.core.errors import FewsightError
from fewsight.diagnostics.results import CheckProblem, CheckResult, run_check
from fewsight.storage.state_directory import get_default_state_directory, lock_state_directory

_REMEDY = "Choose a directory that this user can write in with --state."


def check_state_directory(settings: Settings, *, has_gallery: bool) -> CheckResult:
    """It creates no file, because one that `doctor` created as root would lock out the daemon's user."""
    if not (settings.state or has_gallery):
        return CheckResult("state", "skipped", "specify --state or --gallery")
    return run_check("state", lambda: _check_directory(settings), _REMEDY)


def _check_directory(settings: Settings) -> str:
    directory = (settings.state or get_default_state_directory(settings.gallery)).expanduser().absolute()
    existing_path = next(path for path in (directory, *directory.parents) if path.exists())
    if not (existing_path.is_dir() and os.access(existing_path, os.W_OK | os.X_OK)):
        raise CheckProblem("failed", f"{existing_path} is not a writable directory", _REMEDY)
    RuntimeConfig(dataclasses.replace(settings, state=directory))  # Validates the saved settings.
    if any(directory.glob("*.lock")):
        try:
            with lock_state_directory(directory):
                pass
        except FewsightError as error:
            raise CheckProblem("failed" if isinstance(error.__cause__, OSError) else "warning", str(error)) from error
    return str(directory)
