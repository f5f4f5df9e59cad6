"""Draw next states: the sampling solvers' only access to the transitions."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from sb3_primaldual.jit import kernel
from sb3_primaldual.tabular.mdp import MDP


class Sampler(NamedTuple):
    """The outcomes of pair ``s * A + a`` lie from ``starts[pair]`` up to ``starts[pair + 1]``; S is the episode's end."""

    starts: np.ndarray
    outcomes: np.ndarray
    cumulative: np.ndarray

    @classmethod
    def from_mdp(cls, mdp: MDP) -> Sampler:
        """Tabulate the MDP, in memory linear in its non-zero transitions."""
        table = sparse.hstack([mdp.transitions, sparse.csr_array(mdp.terminations.reshape(-1, 1))], format="csr")
        starts = table.indptr.astype(np.int64)
        return cls(starts, table.indices.astype(np.int32), _accumulate_rows(starts, table.data))

    def sweep(self, n_sweeps: int, rng: np.random.Generator) -> np.ndarray:
        """Independent next states, of shape (n_sweeps, S·A): in each sweep, one for every pair."""
        return _look_up(*self, rng.random((n_sweeps, len(self.starts) - 1)))


@kernel
def _accumulate_rows(starts: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    cumulative = np.empty_like(probabilities)
    for pair in range(len(starts) - 1):
        total = 0.0
        for entry in range(starts[pair], starts[pair + 1]):
            total += probabilities[entry]
            cumulative[entry] = total
        cumulative[starts[pair + 1] - 1] = 1.0  # rounding must not let a draw run into the next row
    return cumulative


@kernel
def _look_up(starts: np.ndarray, outcomes: np.ndarray, cumulative: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
    next_states = np.empty(uniforms.shape, np.int32)
    for sweep in range(uniforms.shape[0]):
        for pair in range(uniforms.shape[1]):
            row = cumulative[starts[pair] : starts[pair + 1]]
            next_states[sweep, pair] = outcomes[starts[pair] + np.searchsorted(row, uniforms[sweep, pair], side="right")]
    return next_states
