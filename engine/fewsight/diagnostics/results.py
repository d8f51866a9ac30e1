"""The result of a check, and the conversion of exceptions into results."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from fewsight.core.errors import FewsightError

REINSTALL_REMEDY = "In the fewsight directory, run `pip install .` again, preferably in a new virtual environment."

CheckStatus = Literal["ok", "warning", "failed", "skipped"]


@dataclass(frozen=True)
class CheckResult:
    """`name` is part of the `--json` output. `remedy` is None if the check passed, or if `detail` includes it."""

    name: str
    status: CheckStatus
    detail: str
    remedy: str | None = None

    def serialize(self) -> dict[str, str | None]:
        return {"check": self.name, "status": self.status, "detail": self.detail, "fix": self.remedy}


class CheckProblem(Exception):
    """Raised by a check to report a status other than `ok`."""

    def __init__(self, status: CheckStatus, detail: str, remedy: str | None = None) -> None:
        super().__init__(detail)
        self.status, self.remedy = status, remedy


def run_check(name: str, check: Callable[[], str], remedy: str = REINSTALL_REMEDY) -> CheckResult:
    """Run `check`, which returns the detail of an `ok` result. `remedy` is for exceptions that do not state one."""
    try:
        return CheckResult(name, "ok", check())
    except CheckProblem as problem:
        return CheckResult(name, problem.status, str(problem), problem.remedy)
    except FewsightError as error:
        return CheckResult(name, "failed", str(error))
    except Exception as error:  # A broken installation can raise anything, and the other checks must still run.
        return CheckResult(name, "failed", f"{type(error).__name__}: {error}", remedy)
