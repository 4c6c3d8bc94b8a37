"""Numba compiles the few loops that cost too much in Python. They release the GIL, so threads run them side by side."""

import hashlib
import os
import pickle
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numba
from filelock import FileLock
from numba.core.caching import FunctionCache, IndexDataCacheFile

from decentralised_ppo.common.cache import CACHE_HOME

jit: Any = partial(numba.njit, nogil=True, no_cfunc_wrapper=True, error_model="numpy", fastmath={"contract"})

# Numba notices a change only in a function's own file, so the directory's name is a hash of all the compiled sources.
SOURCE_NAMES = "common/jit.py", "graphs/cpu_instructions.py", "gru/loops.py", "gru/products.py"
SOURCES = [Path(__file__).parents[1] / name for name in SOURCE_NAMES]
VERSION = hashlib.sha256(b"".join(path.read_bytes() for path in SOURCES)).hexdigest()[:16]
CACHE_DIRECTORY = CACHE_HOME / VERSION
LOCK_TIMEOUT_SECONDS = 300


class SelfRepairingCache(FunctionCache):
    """Numba's cache of one function, which compiles again if a file is damaged, and does without one that it cannot write."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        # Numba keys the cache by the source's path and time, so each study's copy of the package would compile again.
        self._cache_file = IndexDataCacheFile(str(CACHE_DIRECTORY), self._impl.filename_base, source_stamp=VERSION)

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        try:
            # The base method first loads the whole compiler, and SciPy with it. Cached code without `_nrt` needs neither.
            return self._load_overload(signature, target_context)
        except Exception:  # unpickling a damaged file can raise almost any error
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, data: Any) -> None:
        with suppress(OSError, EOFError, pickle.UnpicklingError):  # the disk is full, or the index could not be flushed
            super().save_overload(signature, data)


def cached_jit(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """`jit`, with the machine code cached in `CACHE_DIRECTORY` for the next run, if that can be written.

    `options` must have `_nrt=False`, since loading from the cache does not start Numba's allocator.
    """

    def decorate(function: Callable[..., Any]) -> Any:
        compiled, default_directory = jit(**options)(function), numba.config.CACHE_DIR  # type: ignore[attr-defined]
        with suppress(OSError, RuntimeError):
            CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
            vars(numba.config)["CACHE_DIR"] = str(CACHE_DIRECTORY)
            if os.access(CACHE_DIRECTORY, os.W_OK):
                compiled._cache = SelfRepairingCache(function)
        vars(numba.config)["CACHE_DIR"] = default_directory
        return compiled

    return decorate


@contextmanager
def lock_cache() -> Iterator[None]:
    """Serialises the runs that start together, so that one compiles and the others read its result."""
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):  # the cache cannot be written, or its file system has no locks
            stack.enter_context(FileLock(CACHE_DIRECTORY / "lock", timeout=LOCK_TIMEOUT_SECONDS))
        yield
