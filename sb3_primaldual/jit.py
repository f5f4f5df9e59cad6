"""The one way in which this package compiles a function."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from platformdirs import user_cache_dir

# Not fastmath=True: that lets the compiler assume there is no NaN, and drop our checks for one.
FAST_MATH = {"reassoc", "contract", "nsz", "arcp"}
# numba refreshes a cached kernel only when its own file changes. These files shape kernels elsewhere, so they name the cache.
SHARED_SOURCES = ("jit.py", "lagrangian.py", "backends/compiled/simd.py")
SHARED_DIGEST = hashlib.sha256(b"".join((Path(__file__).parent / name).read_bytes() for name in SHARED_SOURCES)).hexdigest()


def kernel(function: Callable[..., Any]) -> Any:
    """Compile ``function`` on its first call, and keep the result on disk where some cache folder is writable.

    A kernel may use code from its own file and from ``SHARED_SOURCES`` alone.
    """
    compiled = numba.njit(function, fastmath=FAST_MATH, error_model="numpy", nogil=True)
    # Not beside the source, numba's default: pip would leave it there, and the folder would import as an empty package.
    config: Any = numba.config
    chosen = config.CACHE_DIR
    config.CACHE_DIR = str(Path(chosen or user_cache_dir("sb3-primaldual"), SHARED_DIGEST[:12]))
    with suppress(RuntimeError):  # no writable folder: compile in each process
        compiled.enable_caching()
    config.CACHE_DIR = chosen
    return compiled


def inner_kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that only kernels of the same file call. Having no Python entry point shortens the first run."""
    return numba.njit(function, fastmath=FAST_MATH, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
