"""π on a batch of states: its samples, log-probability, KL, entropy and barrier, with their derivatives.

Both back ends hand their outputs to these classes, so each term is written once.
"""

from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from gymnasium import spaces

from sb3_primaldual.errors import DivergenceError
from sb3_primaldual.jit import kernel

# The barrier on a bounded action is this times its squared mean, in half ranges from the middle.
MEAN_BARRIER = 2.0
HALF_LOG_2PI = 0.5 * np.log(2 * np.pi)
FORBIDDEN = np.float32(-1e9)  # the logit of a masked action: −∞ would make its terms NaN, and not 0
LEAST_SHARE_OF_ENTROPY = 0.2  # of a uniform choice's: the least that the Lagrangian over Q allows


class Distribution(Protocol):
    def terms(self, old: Self, actions: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return log π and log π_old of each action, then KL(π_old ‖ π) and the entropy of π at each state."""

    def derivative(
        self, old: Self, actions: np.ndarray, d_log_prob: np.ndarray, d_kl: float, d_entropy: float, d_barrier: float
    ) -> tuple[np.ndarray, ...]:
        """Return a loss's derivative in each array that this was made from, given those in each row's terms."""


class Drawable(Protocol):
    """What the Lagrangian over Q needs of π. Actions are written as Q reads them."""

    least_entropy: float

    def encode(self, actions: np.ndarray) -> np.ndarray:
        """Write actions of the window in that way."""

    def draw(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return actions whose Q has the mean Q(s, π), and numbers whose mean is the entropy of π."""

    def draw_derivative(self, d_actions: np.ndarray, d_entropy: float) -> tuple[np.ndarray, ...]:
        """Return a loss's derivative in each array that this was made from, given those in the last ``draw``."""


def choice_edges(space: Any) -> np.ndarray:
    """Where each choice's columns start, and where the last one's end. A switch is a choice of two."""
    sizes = [2] * spaces.flatdim(space) if isinstance(space, spaces.MultiBinary) else getattr(space, "nvec", None)
    return np.cumsum([0, *([space.n] if sizes is None else sizes)], dtype=np.int64)


@kernel
def _forbid(logits: np.ndarray, masks: np.ndarray) -> np.ndarray:
    out = np.empty_like(logits)
    for i in range(len(logits)):
        for j in range(logits.shape[1]):
            out[i, j] = logits[i, j] if masks[i, j] else FORBIDDEN
    return out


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
            entropy, n_allowed = 0.0, 0
            for j in range(edges[head], edges[head + 1]):
                entropy -= new[1, i, j] * new[0, i, j]
                n_allowed += new[0, i, j] > FORBIDDEN / 2
            for j in range(edges[head], edges[head + 1]):
                p, taken = new[1, i, j], j - edges[head] == actions[i, head]
                d_logits[i, j] = (
                    d_log_prob[i] * (taken - p)
                    + d_kl * (p - old[1, i, j])
                    - d_entropy * p * (new[0, i, j] + entropy)
                    + d_barrier * (p - (new[0, i, j] > FORBIDDEN / 2) / n_allowed)
                )
    return d_logits


class Categorical:
    """One or several independent choices. Choice ``h`` has the columns ``edges[h]:edges[h + 1]`` of the logits.

    Its barrier is KL(uniform ‖ π), over the actions that are allowed.
    """

    def __init__(self, edges: np.ndarray, logits: np.ndarray) -> None:
        self.edges, self.logits, self.known_softmax = edges, logits, None

    @property
    def softmax(self) -> Any:
        if self.known_softmax is None:
            self.known_softmax = _log_softmax(self.logits, self.edges)
        return self.known_softmax

    @property
    def allowed(self) -> np.ndarray:
        return self.logits > FORBIDDEN / 2

    def masked(self, masks: np.ndarray | None) -> Categorical:
        """The same, over the allowed actions alone. Derivatives in the others' logits are 0."""
        return self if masks is None else Categorical(self.edges, _forbid(self.logits, masks))

    def sample(self, uniform: np.ndarray, mode: bool) -> tuple[np.ndarray, ...]:
        """Return the actions, the actions for the environment and their log-probabilities."""
        actions, log_prob, finite = _sample_categorical(self.logits, self.edges, uniform, mode)
        if not finite:
            raise DivergenceError("the policy's output")
        return actions, actions, log_prob

    def terms(self, old: Self, actions: np.ndarray) -> tuple[np.ndarray, ...]:
        return _evaluate_categorical(self.softmax, old.softmax, self.edges, actions.astype(np.int64, copy=False))

    def derivative(self, old: Self, actions: np.ndarray, *d_terms: Any) -> tuple[np.ndarray, ...]:
        return (_backward_categorical(self.softmax, old.softmax, self.edges, actions.astype(np.int64, copy=False), *d_terms),)

    @property
    def least_entropy(self) -> float:
        return LEAST_SHARE_OF_ENTROPY * float(np.log(np.add.reduceat(self.allowed, self.edges[:-1], 1, float)).sum(1).mean())

    def encode(self, actions: np.ndarray) -> np.ndarray:
        taken = np.zeros((len(actions), self.edges[-1]), np.float32)
        np.put_along_axis(taken, self.edges[:-1] + actions.astype(np.int64), 1, axis=1)
        return taken

    def draw(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Q is linear in the options taken, so the probabilities give its mean exactly."""
        log_probs, probs = self.softmax
        return probs, -(probs * log_probs).sum(axis=1)

    def draw_derivative(self, d_actions: np.ndarray, d_entropy: float) -> tuple[np.ndarray, ...]:
        log_probs, probs = self.softmax
        d_probs = d_actions - np.float32(d_entropy) * log_probs
        means = np.add.reduceat(probs * d_probs, self.edges[:-1], axis=1)
        return (probs * (d_probs - means.repeat(np.diff(self.edges), axis=1)),)


@kernel
def _sample_gaussian(
    mean: np.ndarray, log_std: np.ndarray, noise: np.ndarray, mode: bool, bounds: np.ndarray
) -> tuple[Any, ...]:
    actions, clipped, log_prob = np.empty_like(mean), np.empty(mean.shape, bounds.dtype), np.zeros(len(mean), np.float32)
    finite = True
    for i in range(len(mean)):
        row = min(i, len(log_std) - 1)
        for j in range(mean.shape[1]):
            z = 0.0 if mode else noise[i, j]
            actions[i, j] = mean[i, j] + z * np.exp(log_std[row, j])
            clipped[i, j] = min(max(actions[i, j], bounds[0, j]), bounds[1, j])
            log_prob[i] -= 0.5 * z * z + log_std[row, j] + HALF_LOG_2PI
            finite &= np.isfinite(actions[i, j])
    return actions, clipped, log_prob, finite


@kernel
def _evaluate_gaussian(
    mean: np.ndarray, log_std: np.ndarray, old_mean: np.ndarray, old_log_std: np.ndarray, actions: np.ndarray
) -> tuple[np.ndarray, ...]:
    n = len(actions)
    log_prob, old_log_prob, kl, entropy = np.zeros(n), np.zeros(n), np.zeros(n), np.zeros(n)
    log_sigma = old_log_sigma = precision = old_precision = 0.0
    for j in range(mean.shape[1]):
        for i in range(n):
            if i < len(log_std):
                log_sigma, old_log_sigma = np.float64(log_std[i, j]), np.float64(old_log_std[i, j])
                precision, old_precision = np.exp(-2 * log_sigma), np.exp(-2 * old_log_sigma)
            action, new, old = np.float64(actions[i, j]), np.float64(mean[i, j]), np.float64(old_mean[i, j])
            log_prob[i] -= 0.5 * (action - new) ** 2 * precision + log_sigma + HALF_LOG_2PI
            old_log_prob[i] -= 0.5 * (action - old) ** 2 * old_precision + old_log_sigma + HALF_LOG_2PI
            kl[i] += log_sigma - old_log_sigma + 0.5 * (1 / old_precision + (old - new) ** 2) * precision - 0.5
            entropy[i] += log_sigma + 0.5 + HALF_LOG_2PI
    return log_prob, old_log_prob, kl, entropy


@kernel
def _backward_gaussian(
    mean: np.ndarray,
    log_std: np.ndarray,
    old_mean: np.ndarray,
    old_log_std: np.ndarray,
    barrier: np.ndarray,
    actions: np.ndarray,
    d_log_prob: np.ndarray,
    d_kl: float,
    d_entropy: float,
    d_barrier: float,
) -> tuple[np.ndarray, np.ndarray]:
    d_mean, d_log_std = np.empty_like(mean), np.zeros(log_std.shape)
    precision = old_variance = 0.0
    for j in range(mean.shape[1]):
        middle, pull = barrier[0, j], 2 * d_barrier * barrier[1, j]
        for i in range(len(actions)):
            if i < len(log_std):
                precision, old_variance = np.exp(-2 * np.float64(log_std[i, j])), np.exp(2 * np.float64(old_log_std[i, j]))
            error, drift = np.float64(actions[i, j] - mean[i, j]), np.float64(mean[i, j] - old_mean[i, j])
            d_mean[i, j] = (d_log_prob[i] * error + d_kl * drift) * precision + pull * (mean[i, j] - middle)
            d_log_std[min(i, len(log_std) - 1), j] += (
                d_log_prob[i] * (error**2 * precision - 1) + d_kl * (1 - (old_variance + drift**2) * precision) + d_entropy
            )
    return d_mean, d_log_std


class Range(NamedTuple):
    """What a ``Gaussian`` needs of its action space. Each array has two rows, and a column for each action."""

    bounds: np.ndarray  # low and high
    barrier: np.ndarray  # the middle, and the weight of the mean's squared distance from it

    @classmethod
    def of(cls, space: spaces.Box, bounded: np.ndarray | bool) -> Self:
        """``bounded`` says which actions have a barrier."""
        low, high = bounds = np.stack([space.low.ravel(), space.high.ravel()]).astype(np.float64)
        low, high = np.where(bounded, low, -1), np.where(bounded, high, 1)
        barrier = np.stack([(low + high) / 2, bounded * MEAN_BARRIER * (2 / (high - low)) ** 2])
        return cls(bounds.astype(np.result_type(space.dtype, np.float32)), barrier)


class Gaussian:
    """Independent normal actions. ``log_std`` has a row for each state, or one for all."""

    def __init__(self, limits: Range, mean: np.ndarray, log_std: np.ndarray) -> None:
        self.limits, self.mean, self.log_std = limits, mean, log_std

    def sample(self, normal: np.ndarray, mode: bool) -> tuple[np.ndarray, ...]:
        """Return the actions, the same within their bounds, and their log-probabilities."""
        actions, clipped, log_prob, finite = _sample_gaussian(self.mean, self.log_std, normal, mode, self.limits.bounds)
        if not finite:
            raise DivergenceError("the policy's output")
        return actions, clipped, log_prob

    def terms(self, old: Self, actions: np.ndarray) -> tuple[np.ndarray, ...]:
        return _evaluate_gaussian(self.mean, self.log_std, old.mean, old.log_std, actions)

    def derivative(self, old: Self, actions: np.ndarray, *d_terms: Any) -> tuple[np.ndarray, ...]:
        return _backward_gaussian(self.mean, self.log_std, old.mean, old.log_std, self.limits.barrier, actions, *d_terms)


class Reported:
    """A distribution that squashes its samples or is the user's own, so that the policy must tell log π and the entropy.

    :param entropy: None if the policy has no formula for it.
    :param inner: The distribution underneath, if it is of a known kind. It gives the KL, the barrier and a missing entropy.
        Without it there is no barrier, and the other two are estimated from the actions.
    """

    def __init__(self, log_prob: np.ndarray, entropy: np.ndarray | None, inner: Any) -> None:
        self.log_prob, self.inner = log_prob.astype(np.float64), inner
        self.entropy = None if entropy is None else entropy.astype(np.float64)

    def terms(self, old: Self, actions: np.ndarray) -> tuple[np.ndarray, ...]:
        log_ratio = self.log_prob - old.log_prob
        estimates = (np.expm1(log_ratio) - log_ratio, -self.log_prob)
        kl, entropy = self.inner.terms(old.inner, actions)[2:] if self.inner else estimates
        return self.log_prob, old.log_prob, kl, entropy if self.entropy is None else self.entropy

    def derivative(
        self, old: Self, actions: np.ndarray, d_log_prob: np.ndarray, d_kl: float, d_entropy: float, d_barrier: float
    ) -> tuple[np.ndarray, ...]:
        own, d_entropy = ((), d_entropy) if self.entropy is None else ((np.full(len(actions), d_entropy),), 0.0)
        if self.inner:
            return d_log_prob, *own, *self.inner.derivative(old.inner, actions, 0 * d_log_prob, d_kl, d_entropy, d_barrier)
        return d_log_prob + d_kl * np.expm1(self.log_prob - old.log_prob) - d_entropy, *own
