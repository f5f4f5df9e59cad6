"""π for continuous actions over Q: tanh of a Gaussian whose deviation depends on the state.

Q's gradient in the action would be lost wherever a plain Gaussian's draw is clipped.
"""

from typing import Any, Self

import numpy as np
import torch as th
from stable_baselines3.common.distributions import DiagGaussianDistribution

from sb3_primaldual.distributions import HALF_LOG_2PI, Range
from sb3_primaldual.errors import DivergenceError
from sb3_primaldual.jit import inner_kernel, kernel
from sb3_primaldual.scales import ActionUnits

INSIDE = 1 - 2**-20  # an action on a bound counts as this, where its density is finite
LEAST_ENTROPY = -0.7  # that the Lagrangian allows each action, from -1 to 1
NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(32)


def _log_slope(normal: Any, library: Any) -> Any:
    """log(1 − tanh²), in a form that does not round to log 0."""
    return 2 * (library.log1p(abs(library.tanh(normal))) - abs(normal))


class BoundedGaussianDistribution(DiagGaussianDistribution):
    """tanh of the normal ``distribution``, stretched to the bounds. Actions and densities are in the env's units."""

    def __init__(self, units: ActionUnits) -> None:
        super().__init__(len(units.centre))
        self.units = units

    def proba_distribution(self, mean_actions: th.Tensor, log_std: th.Tensor) -> Self:
        """:param mean_actions: The means, then what each state adds to ``log_std``."""
        mean, change = mean_actions.chunk(2, dim=-1)
        return super().proba_distribution(mean, log_std + change)

    def log_prob(self, actions: th.Tensor) -> th.Tensor:
        radius = self.units.radius
        squashed = ((actions.reshape(-1, len(radius)) - self.units.centre) / radius).clamp(-INSIDE, INSIDE)
        log_slope = radius.log() + squashed.log1p() + (-squashed).log1p()
        return super().log_prob(squashed.atanh()) - log_slope.sum(dim=1)

    def entropy(self) -> th.Tensor:
        """By quadrature, since there is no formula."""
        mean, std = self.distribution.mean, self.distribution.stddev
        normal = mean[..., None] + std[..., None] * mean.new_tensor(NODES)
        mean_log_slope = _log_slope(normal, th) @ mean.new_tensor(WEIGHTS / WEIGHTS.sum())
        return (self.distribution.entropy() + mean_log_slope + self.units.radius.log()).sum(dim=1)

    def sample(self) -> th.Tensor:
        return self.units.centre + self.units.radius * super().sample().tanh()

    def mode(self) -> th.Tensor:
        return self.units.centre + self.units.radius * super().mode().tanh()


@inner_kernel
def _log_density(action: float, mean: float, log_std: float, low: float, high: float) -> float:
    squashed = min(max((2 * np.float64(action) - low - high) / (high - low), -INSIDE), INSIDE)
    z = (np.arctanh(squashed) - mean) * np.exp(-np.float64(log_std))
    return -0.5 * z * z - log_std - HALF_LOG_2PI - np.log((1 - squashed * squashed) * (high - low) / 2)


@kernel
def _sample_bounded(
    mean: np.ndarray, log_std: np.ndarray, noise: np.ndarray, mode: bool, bounds: np.ndarray
) -> tuple[Any, ...]:
    actions, log_prob, finite = np.empty(mean.shape, bounds.dtype), np.zeros(len(mean), np.float32), True
    for i in range(len(mean)):
        for j in range(mean.shape[1]):
            low, high = np.float64(bounds[0, j]), np.float64(bounds[1, j])
            normal = np.float64(mean[i, j] if mode else mean[i, j] + noise[i, j] * np.exp(log_std[i, j]))
            actions[i, j] = min(max((low + high) / 2 + (high - low) / 2 * np.tanh(normal), low), high)
            # Of the action as the window rounds it, so that its importance weight starts at 1.
            log_prob[i] += 0.0 if mode else _log_density(np.float32(actions[i, j]), mean[i, j], log_std[i, j], low, high)
            finite &= np.isfinite(normal)
    return actions, log_prob, finite


@kernel
def _evaluate_bounded(mean: np.ndarray, log_std: np.ndarray, actions: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    log_prob = np.zeros(len(actions))
    for i in range(len(actions)):
        for j in range(mean.shape[1]):
            low, high = np.float64(bounds[0, j]), np.float64(bounds[1, j])
            log_prob[i] += _log_density(actions[i, j], mean[i, j], log_std[i, j], low, high)
    return log_prob


class BoundedGaussian:
    """tanh of independent normal numbers, stretched to the bounds. Q reads actions, and their entropy, from -1 to 1."""

    def __init__(self, limits: Range, mean: np.ndarray, log_std: np.ndarray) -> None:
        self.limits, self.mean, self.log_std = limits, mean, log_std
        self.least_entropy = LEAST_ENTROPY * mean.shape[1]

    def sample(self, normal: np.ndarray, mode: bool) -> tuple[np.ndarray, ...]:
        """Return the actions, the actions for the environment and their log-probabilities."""
        actions, log_prob, finite = _sample_bounded(self.mean, self.log_std, normal, mode, self.limits.bounds)
        if not finite:
            raise DivergenceError("the policy's output")
        return actions, actions.copy(), log_prob

    def terms(self, old: Self, actions: np.ndarray) -> tuple[np.ndarray, ...]:
        """This π never ascends V, which needs the log-probability alone."""
        log_prob = _evaluate_bounded(self.mean, self.log_std, actions, self.limits.bounds)
        return log_prob, log_prob, np.zeros(len(actions)), -log_prob

    def encode(self, actions: np.ndarray) -> np.ndarray:
        low, high = self.limits.bounds
        return ((actions - (low / 2 + high / 2)) / (high / 2 - low / 2)).astype(np.float32, copy=False)

    def draw(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        self.offset = rng.standard_normal(self.mean.shape, np.float32) * np.exp(self.log_std)
        self.drawn = np.tanh(normal := self.mean + self.offset)
        log_slope = _log_slope(normal, np)
        return self.drawn, (self.log_std + log_slope).sum(axis=1) + (0.5 + HALF_LOG_2PI) * self.mean.shape[1]

    def draw_derivative(self, d_actions: np.ndarray, d_entropy: float) -> tuple[np.ndarray, ...]:
        d_mean = d_actions * (1 - self.drawn**2) - 2 * d_entropy * self.drawn
        return d_mean, d_mean * self.offset + d_entropy
