"""Turn what a user passes into checked arrays. Every refusal names the argument and the entry at fault."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

# Wide enough for rows that were normalised in float32.
SUM_TOLERANCE = 1e-5


def finite_array(name: str, given: ArrayLike) -> np.ndarray:
    """A float64 copy of ``given``, free of NaN and infinity."""
    try:
        array = np.asarray(given).astype(np.float64, casting="same_kind")
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of real numbers: {error}") from error
    refuse_entries(name, array, ~np.isfinite(array), "it must be finite")
    return array


def refuse_entries(name: str, array: np.ndarray, wrong: np.ndarray, reason: str) -> None:
    """Raise on the first entry of ``array`` that ``wrong`` marks."""
    if wrong.any():
        place = np.argwhere(wrong)[0].tolist()
        raise ValueError(f"{name}{place or ''} is {array[tuple(place)]:.9g}, but {reason}")


def refuse_sums(name: str, sums: np.ndarray) -> None:
    """Raise on the first distribution whose total is not 1."""
    refuse_entries(f"The sum of {name}", sums, abs(sums - 1) > SUM_TOLERANCE, "probabilities must sum to 1")


def reward_table(rewards: ArrayLike) -> np.ndarray:
    """The rewards as an (S, A) array."""
    table = finite_array("rewards", rewards)
    if table.ndim != 2 or table.size == 0:
        raise ValueError(f"rewards must have shape (states, actions), with at least one of each, not {table.shape}")
    return table


def transition_matrix(transitions: Any, n_states: int, n_actions: int) -> sparse.csr_array:
    """Dense or sparse transitions as a sparse (S·A, S) matrix of non-negative numbers."""
    given = transitions if sparse.issparse(transitions) else finite_array("transitions", transitions)
    cube, flat = (n_states, n_actions, n_states), (n_states * n_actions, n_states)
    if given.shape not in (cube, flat):
        raise ValueError(
            f"transitions has shape {given.shape}, but rewards of shape {(n_states, n_actions)} call for {cube} or {flat}"
        )
    matrix = sparse.csr_array(given.reshape(flat), dtype=np.float64, copy=True)
    wrong = np.flatnonzero(~(np.isfinite(matrix.data) & (matrix.data >= 0)))
    if wrong.size:
        entry = wrong[0]
        state, action = divmod(int(np.searchsorted(matrix.indptr, entry, side="right")) - 1, n_actions)
        raise ValueError(
            f"transitions[{state}, {action}, {matrix.indices[entry]}] is {matrix.data[entry]:.9g}, which is not a probability"
        )
    return matrix


def probability_table(name: str, given: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    """A non-negative number for each state and action."""
    table = finite_array(name, given)
    if table.shape != shape:
        raise ValueError(f"{name} must have shape (states, actions) = {shape}, not {table.shape}")
    refuse_entries(name, table, table < 0, "a probability cannot be negative")
    return table


def index_list(name: str, given: ArrayLike, limit: int) -> np.ndarray:
    """A list of whole numbers below ``limit``."""
    indices = finite_array(name, given)
    if indices.ndim != 1 or np.asarray(given).dtype == bool:
        raise ValueError(f"{name} must be a flat list of indices; numpy.flatnonzero makes one from a mask")
    wrong = (indices < 0) | (indices >= limit) | (indices % 1 != 0)
    refuse_entries(name, indices, wrong, f"it must be a whole number from 0 to {limit - 1}")
    return indices.astype(np.intp)


def policy_table(policy: ArrayLike, n_states: int, n_actions: int) -> np.ndarray:
    """Action probabilities of shape (S, A), from such a table or from one action for each state."""
    given = finite_array("policy", policy)
    if given.shape == (n_states,):
        return (index_list("policy", given, n_actions)[:, None] == np.arange(n_actions)).astype(np.float64)
    table = probability_table("policy", given, (n_states, n_actions))
    sums = table.sum(axis=1)
    refuse_sums("policy", sums)
    return table / sums[:, None]
