"""Categorical and Gaussian action distributions: sampling, log-probability, KL and entropy, and their derivatives."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_primaldual.errors import DivergenceError
from sb3_primaldual.jit import kernel
from sb3_primaldual.lagrangian import MEAN_BARRIER

HALF_LOG_2PI = 0.5 * np.log(2 * np.pi)


@kernel
def _log_softmax(logits: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Return log-probabilities stacked on probabilities. Choice ``h`` has the columns ``edges[h]:edges[h + 1]``."""
    out = np.empty((2, *logits.shape), np.float32)
    for i in range(len(logits)):
        for head in range(len(edges) - 1):
            columns = range(edges[head], edges[head + 1])
            top, mass = logits[i, edges[head]], np.float32(0)
            for j in columns:
                top = max(top, logits[i, j])
            for j in columns:
                out[1, i, j] = np.exp(logits[i, j] - top)
                mass += out[1, i, j]
            log_mass = np.log(mass)
            for j in columns:
                out[0, i, j] = logits[i, j] - top - log_mass
                out[1, i, j] /= mass
    return out


@kernel
def _sample_categorical(logits: np.ndarray, edges: np.ndarray, uniform: np.ndarray, mode: bool) -> tuple[Any, ...]:
    softmax = _log_softmax(logits, edges)
    actions, log_prob = np.empty(uniform.shape, np.int64), np.zeros(len(logits), np.float32)
    for i in range(len(logits)):
        for head in range(len(edges) - 1):
            choice, left = edges[head], uniform[i, head]
            for j in range(edges[head] + 1, edges[head + 1]):
                left -= softmax[1, i, j - 1]
                if logits[i, j] > logits[i, choice] if mode else left >= 0 and softmax[1, i, j] > 0:
                    choice = j
            actions[i, head] = choice - edges[head]
            log_prob[i] += softmax[0, i, choice]
    return actions, log_prob, np.isfinite(log_prob.sum())


@kernel
def _evaluate_categorical(new: np.ndarray, old: np.ndarray, edges: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, ...]:
    n = len(actions)
    log_prob, old_log_prob, kl, entropy = np.zeros(n), np.zeros(n), np.zeros(n), np.zeros(n)
    for i in range(n):
        for head in range(len(edges) - 1):
            log_prob[i] += new[0, i, edges[head] + actions[i, head]]
            old_log_prob[i] += old[0, i, edges[head] + actions[i, head]]
        for j in range(edges[-1]):
            kl[i] += old[1, i, j] * (old[0, i, j] - new[0, i, j])
            entropy[i] -= new[1, i, j] * new[0, i, j]
    return log_prob, old_log_prob, kl, entropy


@kernel
def _backward_categorical(
    new: np.ndarray,
    old: np.ndarray,
    edges: np.ndarray,
    actions: np.ndarray,
    d_log_prob: np.ndarray,
    d_kl: float,
    d_entropy: float,
    d_barrier: float,
) -> np.ndarray:
    d_logits = np.empty(new.shape[1:], np.float32)
    for i in range(len(actions)):
        for head in range(len(edges) - 1):
            entropy, uniform = 0.0, 1 / (edges[head + 1] - edges[head])
            for j in range(edges[head], edges[head + 1]):
                entropy -= new[1, i, j] * new[0, i, j]
            for j in range(edges[head], edges[head + 1]):
                p, taken = new[1, i, j], j - edges[head] == actions[i, head]
                d_logits[i, j] = (
                    d_log_prob[i] * (taken - p)
                    + d_kl * (p - old[1, i, j])
                    - d_entropy * p * (new[0, i, j] + entropy)
                    + d_barrier * (p - uniform)
                )
    return d_logits


@kernel
def _affine(x: np.ndarray, scale: np.ndarray, shift: np.ndarray) -> None:
    """In place, and quicker than NumPy on one row."""
    for i in range(len(x)):
        for j in range(len(scale)):
            x[i, j] = shift[j] + scale[j] * x[i, j]


@kernel
def _sample_gaussian(
    mean: np.ndarray, log_std: np.ndarray, noise: np.ndarray, mode: bool, bounds: np.ndarray
) -> tuple[Any, ...]:
    actions, clipped, log_prob = np.empty_like(mean), np.empty(mean.shape, bounds.dtype), np.zeros(len(mean), np.float32)
    finite = True
    for i in range(len(mean)):
        for j in range(len(log_std)):
            z = 0.0 if mode else noise[i, j]
            actions[i, j] = mean[i, j] + z * np.exp(log_std[j])
            clipped[i, j] = min(max(actions[i, j], bounds[0, j]), bounds[1, j])
            log_prob[i] -= 0.5 * z * z + log_std[j] + HALF_LOG_2PI
            finite &= np.isfinite(actions[i, j])
    return actions, clipped, log_prob, finite


@kernel
def _evaluate_gaussian(
    mean: np.ndarray, log_std: np.ndarray, old_mean: np.ndarray, old_log_std: np.ndarray, actions: np.ndarray
) -> tuple[np.ndarray, ...]:
    n = len(actions)
    log_prob, old_log_prob, kl, entropy = np.zeros(n), np.zeros(n), np.zeros(n), np.zeros(n)
    for j in range(len(log_std)):
        precision, old_precision = np.exp(-2.0 * log_std[j]), np.exp(-2.0 * old_log_std[j])
        for i in range(n):
            log_prob[i] -= 0.5 * (actions[i, j] - mean[i, j]) ** 2 * precision + log_std[j] + HALF_LOG_2PI
            old_log_prob[i] -= 0.5 * (actions[i, j] - old_mean[i, j]) ** 2 * old_precision + old_log_std[j] + HALF_LOG_2PI
            kl[i] += (
                log_std[j] - old_log_std[j] + 0.5 * (1 / old_precision + (old_mean[i, j] - mean[i, j]) ** 2) * precision - 0.5
            )
            entropy[i] += log_std[j] + 0.5 + HALF_LOG_2PI
    return log_prob, old_log_prob, kl, entropy


@kernel
def _backward_gaussian(
    mean: np.ndarray,
    log_std: np.ndarray,
    old_mean: np.ndarray,
    old_log_std: np.ndarray,
    actions: np.ndarray,
    d_log_prob: np.ndarray,
    d_kl: float,
    d_entropy: float,
    d_barrier: float,
    units: tuple[np.ndarray, ...],
    d_log_std: np.ndarray,
) -> np.ndarray:
    """Return the derivative in the head's outputs, and write that in the log deviations to ``d_log_std``."""
    centre, radius, bounded = units
    d_outputs = np.empty_like(mean)
    for j in range(len(log_std)):
        precision, old_variance = np.exp(-2.0 * log_std[j]), np.exp(2.0 * old_log_std[j])
        total, pull = 0.0, d_barrier * 2 * MEAN_BARRIER * bounded[j] / radius[j]
        for i in range(len(actions)):
            error, drift = actions[i, j] - mean[i, j], mean[i, j] - old_mean[i, j]
            d_outputs[i, j] = radius[j] * (d_log_prob[i] * error + d_kl * drift) * precision + pull * (mean[i, j] - centre[j])
            total += (
                d_log_prob[i] * (error**2 * precision - 1) + d_kl * (1 - (old_variance + drift**2) * precision) + d_entropy
            )
        d_log_std[j] = total
    return d_outputs


class _Noise:
    """Draws from torch's generator, as the policy itself does, into memory that a kernel can read."""

    def __init__(self, width: int, fill: Callable[[th.Tensor], th.Tensor]) -> None:
        self.array, self.fill = np.empty((0, width), np.float32), fill

    def draw(self, n_rows: int, deterministic: bool) -> np.ndarray:
        if len(self.array) != n_rows:
            self.array = np.zeros((n_rows, self.array.shape[1]), np.float32)
            self.tensor = th.from_numpy(self.array)
        if not deterministic:
            self.fill(self.tensor)
        return self.array


class Categorical:
    """One or several independent choices. Its ``parameters`` are log-probabilities and probabilities."""

    def __init__(self, space: spaces.Discrete | spaces.MultiDiscrete) -> None:
        self.edges = np.cumsum([0, *([space.n] if isinstance(space, spaces.Discrete) else space.nvec)], dtype=np.int64)
        self.noise = _Noise(len(self.edges) - 1, th.Tensor.uniform_)

    def sample(self, outputs: np.ndarray, deterministic: bool, noise: np.ndarray | None) -> tuple[np.ndarray, ...]:
        """Return the actions, the actions for the environment and their log-probabilities."""
        noise = self.noise.draw(len(outputs), deterministic) if noise is None else noise
        actions, log_prob, finite = _sample_categorical(outputs, self.edges, noise, deterministic)
        if not finite:
            raise DivergenceError("the policy's output")
        return actions, actions, log_prob

    def parameters(self, outputs: np.ndarray) -> Any:
        return _log_softmax(outputs, self.edges)

    def evaluate(self, new: Any, old: Any, actions: np.ndarray) -> tuple[np.ndarray, ...]:
        return _evaluate_categorical(new, old, self.edges, actions)

    def backward(self, new: Any, old: Any, actions: np.ndarray, *derivatives: Any) -> np.ndarray:
        return _backward_categorical(new, old, self.edges, actions, *derivatives)


class Gaussian:
    """A diagonal Gaussian, with the methods of ``Categorical``. Its ``parameters`` are means and log deviations."""

    def __init__(
        self,
        space: spaces.Box,
        centre: np.ndarray,
        radius: np.ndarray,
        bounded: np.ndarray,
        log_std: np.ndarray,
        d_log_std: np.ndarray,
    ) -> None:
        self.bounds = np.stack([space.low.ravel(), space.high.ravel()]).astype(np.result_type(space.dtype, np.float32))
        self.centre, self.radius, self.bounded, self.log_std, self.d_log_std = centre, radius, bounded, log_std, d_log_std
        self.noise = _Noise(len(log_std), th.Tensor.normal_)

    def sample(self, outputs: np.ndarray, deterministic: bool, noise: np.ndarray | None) -> tuple[np.ndarray, ...]:
        noise = self.noise.draw(len(outputs), deterministic) if noise is None else noise
        _affine(outputs, self.radius, self.centre)
        actions, clipped, log_prob, finite = _sample_gaussian(outputs, self.log_std, noise, deterministic, self.bounds)
        if not finite:
            raise DivergenceError("the policy's output")
        return actions, clipped, log_prob

    def parameters(self, outputs: np.ndarray) -> Any:
        _affine(outputs, self.radius, self.centre)
        return outputs, self.log_std.copy()

    def evaluate(self, new: Any, old: Any, actions: np.ndarray) -> tuple[np.ndarray, ...]:
        return _evaluate_gaussian(*new, *old, actions)

    def backward(self, new: Any, old: Any, actions: np.ndarray, *derivatives: Any) -> np.ndarray:
        return _backward_gaussian(*new, *old, actions, *derivatives, (self.centre, self.radius, self.bounded), self.d_log_std)
