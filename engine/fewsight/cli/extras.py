"""Check that the optional dependencies of a command are installed."""

import importlib.util
from typing import Literal

from fewsight.core.errors import FewsightError

_MODULES_BY_EXTRA = {
    "export": ("torch", "timm", "transformers", "optuna", "nltk", "pycocotools"),
    "cluster": ("ray",),
}


def require_extra(extra: Literal["export", "cluster"]) -> None:
    """Raise FewsightError if a module of `extra` is missing. No module is imported."""
    if missing_modules := [name for name in _MODULES_BY_EXTRA[extra] if not importlib.util.find_spec(name)]:
        # The hint names a directory, because a package of this name on an index is not this project.
        raise FewsightError(
            f'this command needs {", ".join(missing_modules)}; in the fewsight directory, run: pip install ".[{extra}]"'
        )
