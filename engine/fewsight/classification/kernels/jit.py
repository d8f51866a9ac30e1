"""Compilation of Numba kernels, and their on-disk cache.

Numba's cache tracks only the file that defines a kernel, does not checksum machine code, and raises
on a full disk. Each kernel therefore gets a directory that is keyed by all sources of its package,
and verified before Numba reads it.
"""

import functools
import hashlib
import inspect
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, ParamSpec, TypeVar, cast

import numba
from numba.extending import register_jitable

from fewsight.core.errors import FewsightError
from fewsight.utils.cache_paths import get_cache_directory
from fewsight.utils.filesystem import ensure_writable_directory, write_atomically

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

# Sums may be reordered, but NaN and infinity keep their meaning.
_JIT_OPTIONS = {"fastmath": {"reassoc", "contract", "nsz", "arcp"}, "error_model": "numpy", "no_cfunc_wrapper": True}
_CHECKSUM_FILENAME = "sha256"
_KEY_LENGTH = 16
_compilation_lock = threading.Lock()  # Also guards `numba.config.CACHE_DIR`.


def subroutine(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Make `function` callable from kernels. It is compiled and cached as a part of each of them."""
    return cast(Callable[Parameters, Result], register_jitable(**_JIT_OPTIONS)(function))


class Kernel(Generic[Parameters, Result]):
    """Decorator for an entry point from Python, which runs without the GIL.

    The first call compiles or loads it, and fixes its argument types. Callers must always pass
    writable C-contiguous arrays of the same dtypes. Its subroutines must be in its own package or a
    subpackage, because only those sources are in the cache key.
    """

    def __init__(self, function: Callable[Parameters, Result]) -> None:
        self._function = function
        self._entry_point: Any = None
        self.dispatcher: Any = None

    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if self._entry_point is None:
            self._compile(args)
        return self.dispatcher(*args, **kwargs)

    def call_unchecked(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        """Skip the check of argument types, which takes several microseconds. A wrong type corrupts memory."""
        if self._entry_point is None:
            self._compile(args)
        return self._entry_point(*args, **kwargs)

    def _compile(self, arguments: tuple[object, ...]) -> None:
        with _compilation_lock:
            if self._entry_point is None:
                signature = tuple(map(numba.typeof, arguments))
                self.dispatcher, self._entry_point = _compile_kernel(self._function, signature)


def _compile_kernel(function: Callable[..., object], signature: tuple[Any, ...]) -> tuple[Any, Any]:
    """Return the dispatcher of `function`, and its entry point for `signature`."""
    dispatcher = _create_cached_dispatcher(function)
    if dispatcher is None:
        dispatcher = numba.njit(nogil=True, **_JIT_OPTIONS)(function)
    else:
        directory = Path(dispatcher.stats.cache_path)
        with suppress(OSError):  # A full disk, or another process that is replacing the files.
            dispatcher.compile(signature)
            if dispatcher.stats.cache_misses:
                write_atomically(directory / _CHECKSUM_FILENAME, _compute_checksum(directory))
    entry_point = dispatcher.compile(signature)  # Compiles nothing if only saving has failed.
    dispatcher.disable_compile()
    return dispatcher, entry_point


def _create_cached_dispatcher(function: Callable[..., object]) -> Any:
    """Return a dispatcher whose cache directory is intact or empty, or None if no directory is writable."""
    configured_root = numba.config.CACHE_DIR
    package_directory = Path(inspect.getfile(function)).parent
    try:
        root = Path(configured_root) if configured_root else package_directory / "__pycache__"
        if not ensure_writable_directory(root):
            root = get_cache_directory("kernels")
        directory = root / f"kernels-{_hash_sources(package_directory)}" / function.__name__
        numba.config.CACHE_DIR = str(directory)
        dispatcher = numba.njit(nogil=True, cache=True, **_JIT_OPTIONS)(function)
        cache_path = Path(dispatcher.stats.cache_path)
        if not cache_path.is_relative_to(directory):  # Numba has fallen back to a directory without the key.
            return None
        _delete_if_corrupt(cache_path)
    except (FewsightError, OSError, RuntimeError):  # Numba raises RuntimeError if it finds no writable directory.
        return None
    finally:
        numba.config.CACHE_DIR = configured_root
    return dispatcher


@functools.cache
def _hash_sources(package_directory: Path) -> str:
    digest = hashlib.sha256(numba.__version__.encode())
    for path in sorted(package_directory.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:_KEY_LENGTH]


def _compute_checksum(directory: Path) -> bytes:
    """Hash Numba's index and data files, and any temporary ones that a killed process has left."""
    digest = hashlib.sha256()
    for path in sorted(directory.glob("*.nb*")):
        digest.update(path.read_bytes())
    return digest.digest()


def _delete_if_corrupt(directory: Path) -> None:
    with suppress(OSError):
        if (directory / _CHECKSUM_FILENAME).read_bytes() == _compute_checksum(directory):
            return
    for path in directory.iterdir():
        path.unlink(missing_ok=True)
