"""The one way in which this package compiles a function."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba

# Not fastmath=True: that lets the compiler assume there is no NaN, and drop our checks for one.
FAST_MATH = {"reassoc", "contract", "nsz", "arcp"}


def kernel(function: Callable[..., Any]) -> Any:
    """Compile ``function`` on its first call, and keep the result on disk where some cache folder is writable.

    numba refreshes its cache only when the kernel's own file changes, so a kernel must not call one from another file.
    """
    compiled = numba.njit(function, fastmath=FAST_MATH, error_model="numpy")
    with suppress(RuntimeError):  # no writable folder: compile in each process
        compiled.enable_caching()
    return compiled


def inner_kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that only kernels of the same file call. Having no Python entry point shortens the first run."""
    return numba.njit(function, fastmath=FAST_MATH, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
