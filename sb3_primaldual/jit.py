"""The one way in which this package compiles a function."""

import hashlib
import pickle
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core.caching import FunctionCache
from numba.extending import overload_method
from platformdirs import user_cache_dir

# Not fastmath=True: that lets the compiler assume there is no NaN, and drop our checks for one.
FAST_MATH = {"reassoc", "contract", "nsz", "arcp"}
# numba refreshes a cached kernel only when its own file changes. These files shape kernels elsewhere, so they name the cache.
SHARED_SOURCES = ("jit.py", "lagrangian.py", "scales.py", "backends/compiled/simd.py", "backends/compiled/activations.py")
SHARED_DIGEST = hashlib.sha256(b"".join((Path(__file__).parent / name).read_bytes() for name in SHARED_SOURCES)).hexdigest()


class _RepairedCache(FunctionCache):
    """A killed process or a full disk can leave a file of the cache empty or cut short. The kernel is then compiled again."""

    def load_overload(self, *args: Any) -> Any:
        try:
            return super().load_overload(*args)
        except EOFError, pickle.UnpicklingError:
            self.flush()
            return None


def kernel(function: Callable[..., Any]) -> Any:
    """Compile ``function`` on its first call, and keep the result on disk where some cache folder is writable.

    A kernel may use code from its own file and from ``SHARED_SOURCES`` alone. It runs without the GIL.
    """
    compiled = numba.njit(function, fastmath=FAST_MATH, error_model="numpy", nogil=True)
    # Not beside the source, numba's default: pip would leave it there, and the folder would import as an empty package.
    config: Any = numba.config
    chosen = config.CACHE_DIR
    config.CACHE_DIR = str(Path(chosen or user_cache_dir("sb3-primaldual"), SHARED_DIGEST[:12]))
    with suppress(RuntimeError):  # no writable folder: compile in each process
        compiled._cache = _RepairedCache(function)
    config.CACHE_DIR = chosen
    return compiled


def inner_kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that only kernels of the same file call. Having no Python entry point shortens the first run."""
    return numba.njit(function, fastmath=FAST_MATH, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)


def plain_interrupts[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """numba wraps a Ctrl-C that comes as a kernel returns. Scripts, and the Zoo, save the model on ``KeyboardInterrupt``."""

    @wraps(function)
    def unwrapping(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except SystemError as error:
            cause: BaseException = error
            while isinstance(cause, SystemError) and cause.__cause__:
                cause = cause.__cause__
            raise cause from None

    return unwrapping


def record(*fields: tuple[str, Any]) -> np.dtype:
    """A dtype whose items have their fields as attributes, in a kernel and under ``NUMBA_DISABLE_JIT=1`` alike."""
    return np.dtype((np.record, np.dtype(list(fields), align=True)))


@overload_method(numba.types.Float, "clip")
def _clip(x, low, high):  # type: ignore[no-untyped-def]
    """Tensors and NumPy's numbers have this method, so one formula can serve them and a kernel. NaN stays NaN."""
    return lambda x, low, high: high if x > high else low if x < low else x
