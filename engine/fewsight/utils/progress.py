"""Progress bars and status messages. They go to standard error, so that results can be piped."""

from collections.abc import Iterable
from typing import TypeVar

from rich.console import Console

T = TypeVar("T")

stderr_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def track_progress(items: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    """Show a progress bar while `items` is consumed, if standard error is a terminal."""
    if not stderr_console.is_terminal:
        return items
    from rich.progress import track

    return track(items, description, total, console=stderr_console, transient=True)
