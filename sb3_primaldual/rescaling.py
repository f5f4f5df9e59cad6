"""Measuring the scales on recent steps, and moving them without changing what a trained policy computes."""

from typing import Any

import numpy as np
from torch import nn

from sb3_primaldual import anatomy
from sb3_primaldual.jit import kernel
from sb3_primaldual.observations import part_of
from sb3_primaldual.policies import ScaledPolicy
from sb3_primaldual.scales import NO_LIMIT

REACH = 10.0  # deviations, within which every observation but an outlier lies
# At either end, one sample in this many may be an outlier. Rewards that are rare but real are common, so fewer of them may.
OBSERVATIONS_AN_OUTLIER, REWARDS_AN_OUTLIER = 512, 16_384
JITTER = 2.5e-7  # a deviation under this share of the mean is float32's rounding
FAR_REWARDS = 10.0  # deviations between the mean reward and 0, beyond which V gets an origin of its own
LARGEST_FOLD = 10.0


def without_outliers(samples: np.ndarray, one_in: int) -> np.ndarray:
    """Pull each row's few most extreme samples in to near the rest. Where the rest are all 0, they are all that there is."""
    few, ordered = 1 + samples.shape[1] // one_in, np.sort(samples, axis=1)
    if samples.shape[1] <= 2 * few:
        return samples.astype(np.float64)
    low, high = ordered[:, [few]].astype(np.float64), ordered[:, [-1 - few]].astype(np.float64)
    margin = 3 * np.where(high > low, high - low, np.where(high != 0, abs(high), np.inf))
    return np.clip(samples, low - margin, high + margin)


def _trainable(layers: list[nn.Linear]) -> bool:
    return all(parameter.requires_grad for layer in layers for parameter in layer.parameters())


def rescale_observations(policy: ScaledPolicy, observations: Any, free: bool) -> None:
    """:param free: The policy has nothing to lose yet, so what it computes may change."""
    scales = policy.scales
    folds = bool(scales.first_layers)
    # A network that picks the flattened observation apart gets it as under PPO.
    if (not folds and anatomy.has_stock_extractors(policy)) or (folds and not _trainable(scales.first_layers)):
        return
    for key, moments in scales.by_key().items():
        part = part_of(observations, key)
        seen = np.ascontiguousarray(part.reshape(len(part), -1).T, np.float32)
        whole, samples = (seen == seen.round()).all(axis=1), without_outliers(seen, OBSERVATIONS_AN_OUTLIER)
        old_mean, old_std, old_reach = (each.astype(np.float64) for each in moments.views())
        mean = samples.mean(axis=1)
        farthest = abs(samples - mean[:, None]).max(axis=1)
        std = np.maximum(samples.std(axis=1), 1.25 * farthest / REACH)
        varies = std > np.maximum(JITTER * abs(mean), 1 / NO_LIMIT)

        if free:
            std, reach = np.where(varies, std, 1), REACH * varies
            if not folds:  # the user's own extractor may take whole numbers for ids or flags
                mean, std, reach = np.where(whole, 0, mean), np.where(whole, 1, std), np.where(whole, NO_LIMIT, reach)
        elif folds:  # the new range holds the old one, so that nothing comes to be clipped
            std, old_range = np.where(varies, std, old_std), (old_reach > 0) * (abs(mean - old_mean) + old_reach * old_std)
            reach = np.clip(old_range / std, REACH * varies, NO_LIMIT)
        else:  # the scales hold still. A feature that starts to vary gets a small say, and the range follows the data.
            distance = abs(samples - old_mean[:, None]).max(axis=1)
            wakes = (old_reach == 0) & varies
            mean, std = old_mean, np.where(wakes, np.maximum(abs(old_mean), distance), old_std)
            reach = np.where(wakes | (old_reach > 0), np.maximum(old_reach, distance / std), 0)
        scales.move_observations(key, mean, std, reach, fold=not free)


@kernel
def _discounted_sums(rewards: np.ndarray, starts: np.ndarray, gamma: float) -> np.ndarray:
    """At each step of each env, the discounted sum of its episode's rewards so far."""
    sums = rewards.copy()
    for t in range(1, len(sums)):
        for env in range(sums.shape[1]):
            sums[t, env] += 0.0 if starts[t, env] else gamma * sums[t - 1, env]
    return sums


def rescale_values(policy: ScaledPolicy, steps: tuple[np.ndarray, ...], gamma: float, own: bool, free: bool) -> bool:
    """Return whether there were rewards to measure.

    :param steps: Rewards, starts and terminations.
    :param own: Nobody else has trained V.
    :param free: V has nothing to lose yet.
    """
    rewards, starts, terminated = steps
    rewards = without_outliers(rewards.reshape(1, -1), REWARDS_AN_OUTLIER).reshape(rewards.shape)
    # If no episode terminates, a constant in every reward only adds a constant to V, which would drown the rest.
    far = gamma < 1 and not terminated.any() and 0 < FAR_REWARDS * rewards.std() < abs(rewards.mean())
    shift = float(rewards.max()) if far else 0.0
    sums = _discounted_sums(rewards - shift, starts, gamma)
    unit = max(float(sums.std()), 0.1 * abs(float(sums.mean())))  # the mean is the floor for returns that hardly vary
    if unit < 1 / NO_LIMIT:
        return False
    head: Any = policy.value_net[-1] if isinstance(policy.value_net, nn.Sequential) else policy.value_net
    # What V learnt in a far larger unit, which one huge reward may have set, is noise in the new one.
    free = own and (free or LARGEST_FOLD * unit < float(policy.scales.value_unit))
    heads = [(head, 1), *(policy.q_net.heads() if policy.q_net else ())]
    if free or (anatomy.is_plain_linear(head) and _trainable([layer for layer, _ in heads])):
        policy.scales.move_values(unit, shift / (1 - gamma) if far else 0.0, [] if free else heads)
    return True
