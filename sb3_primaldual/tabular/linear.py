"""Solve the linear systems of a Markov chain, with every entry accurate however much larger the others are."""

from collections.abc import Callable

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import bicgstab, splu

# An equation counts as met when its error is this share of its own terms.
TOLERANCE = 1e-14
# A round gains some ten digits, so these span the range of a float.
MOST_ROUNDS = 64
LARGEST_TO_FACTORISE_AT_ONCE = 500


def solve_linear(system: sparse.sparray, target: np.ndarray, on_step: Callable[[], None] = lambda: None) -> np.ndarray:
    """The x with ``system @ x == target``.

    One solve leaves errors in proportion to the largest entry. So the equations that are not yet met are solved again.

    :param on_step: Called between steps of the work, which it may end by raising
    """
    solution, factors, magnitudes = np.zeros(len(target)), None, abs(system)
    smallest = smallest_size(target)
    for _ in range(MOST_ROUNDS):
        on_step()
        error = target - system @ solution
        error[abs(error) <= TOLERANCE * (magnitudes @ abs(solution) + smallest)] = 0
        if not error.any():
            break
        correction = _iterate(system, error, on_step) if factors is None else None
        if correction is None:
            factors = factors or splu(system.tocsc())
            correction = factors.solve(error)
        solution += correction
    return solution


def smallest_size(numbers: np.ndarray) -> float:
    """The least magnitude other than 0: the unit against which rounding is judged where all terms vanish."""
    return float(abs(numbers[numbers != 0]).min()) if numbers.any() else 0.0


def _iterate(system: sparse.sparray, target: np.ndarray, on_step: Callable[[], None]) -> np.ndarray | None:
    """Factorising a large, well-mixed chain fills memory, but iteration is quick there. Long chains are the reverse."""
    if len(target) <= LARGEST_TO_FACTORISE_AT_ONCE:
        return None
    scale = abs(target).max()
    # From 0, a sparse target breaks the method down at once.
    start = np.random.default_rng(0).random(len(target))
    with np.errstate(all="ignore"):  # a breakdown fails the check below
        guess = bicgstab(system, target / scale, start, rtol=1e-12, maxiter=1000, callback=lambda _: on_step())[0]
        return scale * guess if abs(system @ guess - target / scale).max() <= 1e-6 else None
