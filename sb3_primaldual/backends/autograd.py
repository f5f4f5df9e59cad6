"""The general path: any policy, any device. It hands the Lagrangian's derivatives to torch's autograd."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.distributions import kl_divergence, sum_independent_dims
from stable_baselines3.common.preprocessing import get_action_dim
from stable_baselines3.common.torch_layers import NatureCNN
from stable_baselines3.common.utils import obs_as_tensor
from torch.nn.functional import logsigmoid

from sb3_primaldual.errors import DivergenceError
from sb3_primaldual.lagrangian import MEAN_BARRIER
from sb3_primaldual.policies import ScaledPolicy
from sb3_primaldual.randomness import torch_draws_from


def split_parameters(policy: ScaledPolicy) -> tuple[list[th.Tensor], list[th.Tensor], list[th.Tensor]]:
    """Return the parameters of π alone, of V alone and of both. Autograd tells, since names do not in a custom policy."""
    parameters: list[th.Tensor] = list(policy.parameters())
    frozen = [parameter.requires_grad_() for parameter in parameters if not parameter.requires_grad]
    policy.set_training_mode(False)
    observation = _zero_observation(policy)
    action = th.zeros((1, get_action_dim(policy.action_space)), device=policy.device)
    with th.enable_grad():
        value, log_prob, _ = policy.evaluate_actions(observation, action)
        in_value, in_policy = (
            [grad is not None for grad in th.autograd.grad(output.sum(), parameters, allow_unused=True, retain_graph=True)]
            for output in (value, log_prob)
        )
    for parameter in frozen:
        parameter.requires_grad_(False)
    _forget_graph(policy)
    uses = list(zip(parameters, in_value, in_policy, strict=True))
    return [p for p, v, _ in uses if not v], [p for p, v, pi in uses if v and not pi], [p for p, v, pi in uses if v and pi]


def _zero_observation(policy: ScaledPolicy) -> Any:
    space = policy.observation_space
    if isinstance(space, spaces.Dict):
        return {key: th.zeros((1, *(part.shape or ())), device=policy.device) for key, part in space.items()}
    return th.zeros((1, *(space.shape or ())), device=policy.device)


def _forget_graph(policy: ScaledPolicy) -> None:
    """SB3's distribution object keeps its last tensors, and a policy that holds a graph cannot be deep-copied."""
    vars(policy.action_dist).pop("distribution", None)


@contextmanager
def _naming_divergence() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if "to satisfy the constraint" not in str(error):  # torch.distributions' words for a NaN parameter
            raise
        raise DivergenceError("the policy's output") from error


class AutogradBackend:
    """What ``PrimalDualAC`` asks of V and π. Arrays go in and out; V is in units of ``policy.scales.value_unit``."""

    def __init__(self, policy: ScaledPolicy, shared_parameters: list[th.Tensor]) -> None:
        self.policy = policy
        self.shared_parameters = set(shared_parameters)

    @th.no_grad()
    def act(
        self, observations: Any, rng: np.random.Generator, noise: np.ndarray | None, with_values: bool
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, th.Tensor | None]:
        """Return sampled actions, the same within the environment's bounds, their log-probabilities, and V in reward units.

        :param noise: For a Gaussian policy to use in place of its own standard normal numbers.
        """
        policy, space = self.policy, self.policy.action_space
        if policy.training:
            policy.set_training_mode(False)
        with _naming_divergence(), torch_draws_from(rng, policy.device):
            sampled, values, log_probs = policy(obs_as_tensor(observations, policy.device))
        if noise is not None:
            gaussian: Any = policy.action_dist.distribution
            moved = gaussian.mean + gaussian.stddev * th.as_tensor(noise).to(sampled)
            sampled, log_probs = moved.reshape(sampled.shape), policy.action_dist.log_prob(moved)
        actions = clipped = sampled.cpu().numpy()
        if isinstance(space, spaces.Box):
            clipped = policy.unscale_action(actions) if policy.squash_output else np.clip(actions, space.low, space.high)
        return actions, clipped, log_probs.float().cpu().numpy(), values

    def _run(self, observations: Any, actions: np.ndarray) -> tuple[th.Tensor, th.Tensor, th.Tensor | None, Any]:
        # One pass over s, s′ and s₀, so that BatchNorm treats them alike. The rows past the steps get dummy actions.
        n_rows = len(next(iter(observations.values())) if isinstance(observations, dict) else observations)
        padded = th.as_tensor(np.resize(actions, (n_rows, actions.shape[1])), device=self.policy.device)
        if isinstance(self.policy.action_space, spaces.Discrete):
            padded = padded.flatten()
        tensor: Any = obs_as_tensor(observations, self.policy.device)
        if type(self.policy.features_extractor) is NatureCNN:  # quicker, but a user's extractor may call view()
            tensor = tensor.contiguous(memory_format=th.channels_last)
        with _naming_divergence():
            values, log_prob, entropy = self.policy.evaluate_actions(tensor, padded)
        distribution = copy.copy(self.policy.action_dist)
        _forget_graph(self.policy)
        return values.flatten() / self.policy.scales.value_unit, log_prob, entropy, distribution

    @th.no_grad()
    def old_policy(self, observations: Any, actions: np.ndarray) -> Any:
        """Return π as it is now, at these observations, for ``evaluate`` to compare with."""
        if self.policy.training:
            self.policy.set_training_mode(False)
        _, log_prob, _, distribution = self._run(observations, actions)
        return log_prob, distribution

    def evaluate(self, observations: Any, actions: np.ndarray, old: Any) -> tuple[np.ndarray, ...]:
        """Return V at each observation, then log π, log π_old, KL(π_old ‖ π) and π's entropy at each of the steps.

        :param old: From ``old_policy``, or None if π has not moved yet.
        """
        if not self.policy.training:
            self.policy.set_training_mode(True)
        values, log_prob, entropy, distribution = self._run(observations, actions)
        if entropy is None:  # squashed actions: use the Gaussian before the squash
            entropy = sum_independent_dims(distribution.distribution.entropy())
        old_log_prob, kl = log_prob, 0 * entropy
        if old is not None:
            old_log_prob, kl = old[0], kl_divergence(old[1], distribution).reshape(len(values), -1).sum(dim=1)
        per_step = th.stack([log_prob, old_log_prob, kl, entropy])[:, : len(actions)]
        barrier = (0 * entropy + self._barrier(distribution.distribution))[: len(actions)]
        self.outputs = (values, th.vstack([per_step, barrier]))
        return values.detach().float().cpu().numpy(), *np.ascontiguousarray(per_step.detach().cpu().numpy(), np.float64)

    def _barrier(self, distribution: Any) -> th.Tensor | float:
        """KL(uniform ‖ π) up to a constant for discrete actions, and the squared means of bounded continuous ones."""
        if isinstance(distribution, list):
            return sum(map(self._barrier, distribution))
        if isinstance(distribution, th.distributions.Categorical):
            return -distribution.logits.mean(dim=-1, keepdim=True).flatten(1).sum(dim=1)
        if isinstance(distribution, th.distributions.Bernoulli):
            return -(logsigmoid(distribution.logits) + logsigmoid(-distribution.logits)).sum(dim=1) / 2
        if units := self.policy.action_units:
            return MEAN_BARRIER * (units.bounded * (distribution.mean - units.centre) / units.radius).square().sum(dim=1)
        return 0.0

    def descend(
        self,
        d_values: np.ndarray,
        d_log_prob: np.ndarray,
        d_kl: float,
        d_entropy: float,
        d_barrier: float,
        max_grad_norm: float,
    ) -> None:
        """Step both optimisers, given the loss's derivatives in what ``evaluate`` last returned and in the barrier."""
        d_per_step = np.stack(np.broadcast_arrays(d_log_prob, 0.0, d_kl, d_entropy, d_barrier))
        optimizers = (self.policy.optimizer, self.policy.value_optimizer)
        for optimizer in optimizers:
            optimizer.zero_grad()
        values, per_step = self.outputs
        del self.outputs
        (
            (values * th.as_tensor(d_values).to(values)).sum() + (per_step * th.as_tensor(d_per_step).to(per_step)).sum()
        ).backward()

        # Each side is clipped alone, or a large value gradient would shrink the policy's step.
        actor, critic = ([p for group in optimizer.param_groups for p in group["params"]] for optimizer in optimizers)
        sides = (
            [p for p in actor if p not in self.shared_parameters],
            critic,
            [p for p in actor if p in self.shared_parameters],
        )
        if not sum(float(th.nn.utils.clip_grad_norm_(side, max_grad_norm)) for side in sides if side) < np.inf:
            raise DivergenceError("the gradient")
        for optimizer in optimizers:
            optimizer.step()
