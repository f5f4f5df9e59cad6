"""The general path: any policy, any device. It hands the derivatives to torch. ``Backend`` has the methods' docs."""

from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common import distributions as sb3
from stable_baselines3.common.policies import ActorCriticPolicy, BaseModel
from stable_baselines3.common.torch_layers import NatureCNN
from stable_baselines3.common.utils import obs_as_tensor

from sb3_primaldual.anatomy import forget_graph, split_parameters
from sb3_primaldual.backends.protocol import clip_factors
from sb3_primaldual.bounded_gaussian import BoundedGaussian, BoundedGaussianDistribution
from sb3_primaldual.distributions import FORBIDDEN, Categorical, Gaussian, Reported
from sb3_primaldual.errors import DivergenceError
from sb3_primaldual.masks import for_rows
from sb3_primaldual.randomness import torch_draws_from

STOCK_DISTRIBUTIONS = (
    *(sb3.CategoricalDistribution, sb3.MultiCategoricalDistribution, sb3.BernoulliDistribution),
    *(sb3.DiagGaussianDistribution, sb3.StateDependentNoiseDistribution),
)


def _array(tensor: th.Tensor) -> np.ndarray:
    return np.ascontiguousarray(tensor.detach().float().cpu().numpy())


def _masked(pi: Any, masks: np.ndarray) -> Categorical:
    if not isinstance(pi, Categorical):
        raise ValueError(
            "Action masks need SB3's own distribution and evaluate_actions(), and this policy replaces one of them. "
            "If it applies the masks itself, call learn(use_masking=False)."
        )
    return pi.masked(masks)


class AutogradBackend:
    def __init__(self, policy: Any, lock: AbstractContextManager[Any]) -> None:
        self.policy, self.lock = policy, lock

    @cached_property
    def device(self) -> th.device:
        return self.policy.device

    @cached_property
    def action_range(self) -> Any:
        return self.policy.action_range()

    @cached_property
    def sides(self) -> dict[str, list[th.Tensor]]:
        with self.lock:
            return split_parameters(self.policy)

    @contextmanager
    def _pass(self, rng: np.random.Generator, training: bool) -> Iterator[None]:
        with self.lock, torch_draws_from(rng, self.device), th.set_grad_enabled(training):
            if self.policy.training != training:
                self.policy.set_training_mode(training)
            try:
                yield
            except ValueError as error:
                if "to satisfy the constraint" not in str(error):  # torch.distributions' words for a NaN parameter
                    raise
                raise DivergenceError("the policy's output") from error

    def act(
        self,
        observations: Any,
        rng: np.random.Generator,
        noise: np.ndarray | None,
        with_values: bool,
        masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, Any]:
        policy, space = self.policy, self.policy.action_space
        with self._pass(rng, training=False):
            sampled, values, log_probs = policy(obs_as_tensor(observations, self.device))
            if masks is not None:
                actions, log_probs = self._masked_sample(
                    masks, rng.random((len(masks), sampled[0].numel()), np.float32), False
                )
                return actions, actions, log_probs, values
            if noise is not None and (gaussian := self._last_distribution(len(noise))[0]):
                actions, clipped, log_probs = gaussian.sample(noise, False)
                return actions.reshape(sampled.shape), clipped.reshape(sampled.shape), log_probs, values
        actions = clipped = sampled.cpu().numpy()
        if isinstance(space, spaces.Box):
            clipped = policy.unscale_action(actions) if policy.squash_output else np.clip(actions, space.low, space.high)
        return actions, clipped, _array(log_probs), values

    def predict_masked(self, observation: Any, deterministic: bool, masks: np.ndarray) -> np.ndarray:
        policy = self.policy
        with self.lock, th.no_grad():
            policy.set_training_mode(False)
            tensor, batched = policy.obs_to_tensor(observation)
            sampled = policy(tensor, deterministic=True)[0]
            uniform = (th.zeros if deterministic else th.rand)(len(sampled), sampled[0].numel()).numpy()
            actions, _ = self._masked_sample(for_rows(masks, len(sampled)), uniform, bool(deterministic))
        return actions if batched else actions.squeeze(axis=0)

    def _masked_sample(self, masks: Any, uniform: np.ndarray, mode: bool) -> tuple[np.ndarray, np.ndarray]:
        """Actions from what the policy last computed, and their log-probabilities."""
        actions, _, log_probs = _masked(self._last_distribution(len(masks))[0], masks).sample(uniform, mode)
        space = self.policy.action_space
        kind = np.float32 if isinstance(space, spaces.MultiBinary) else np.int64  # as SB3 gives them
        return actions.astype(kind).reshape(-1, *space.shape), log_probs

    def _last_distribution(self, n_rows: int) -> tuple[Any, tuple[th.Tensor, ...]]:
        """The first rows of what the policy last computed, if it is of a known kind, and the tensors that it is made from."""
        found: Any = getattr(self.policy.action_dist, "distribution", None)
        parts = found if isinstance(found, list) else [found]
        if type(found) is th.distributions.Normal:
            tensors = found.loc[:n_rows].flatten(1), found.scale[:n_rows].flatten(1).log()
            kind = BoundedGaussian if isinstance(self.policy.action_dist, BoundedGaussianDistribution) else Gaussian
            return kind(self.action_range, *map(_array, tensors)), tensors
        if type(found) is th.distributions.Bernoulli:  # each switch is a choice of two
            logits, sizes = th.stack([th.zeros_like(found.logits), found.logits], -1).flatten(1), [2] * found.logits.shape[1]
        elif all(type(part) is th.distributions.Categorical and part.logits.ndim == 2 for part in parts):
            logits, sizes = th.cat([part.logits for part in parts], 1), [part.logits.shape[1] for part in parts]
        else:
            return None, ()
        logits = logits[:n_rows].clamp(min=float(FORBIDDEN))  # a user's policy may forbid an action with −∞
        return Categorical(np.cumsum([0, *sizes]), _array(logits)), (logits,)

    def forward(
        self,
        networks: Collection[str],
        observations: Any,
        actions: np.ndarray,
        rng: np.random.Generator,
        training: bool,
        masks: np.ndarray | None = None,
    ) -> tuple[dict[str, Any], Any]:
        policy, n_steps = self.policy, len(actions)
        # One pass over s, s′ and s₀, so that BatchNorm treats them alike. The rows past the steps get dummy actions.
        n_rows = len(next(iter(observations.values())) if isinstance(observations, dict) else observations)
        padded = th.as_tensor(np.resize(actions, (n_rows, actions.shape[1])), device=self.device)
        if isinstance(policy.action_space, spaces.Discrete):
            padded = padded.flatten()
        tensor: Any = obs_as_tensor(observations, self.device)
        if type(policy.features_extractor) is NatureCNN:  # quicker, but a user's extractor may call view()
            tensor = tensor.contiguous(memory_format=th.channels_last)

        with self._pass(rng, training):
            if training:
                policy.zero_grad()
            forget_graph(policy)
            values, log_prob, entropy = policy.evaluate_actions(tensor, padded)
            pi, tensors = self._last_distribution(n_steps)
            forget_graph(policy)
            values = (values.reshape(n_rows, -1) - policy.scales.value_origin) / policy.scales.value_unit
            stock = getattr(policy.evaluate_actions, "__func__", None) is ActorCriticPolicy.evaluate_actions
            if not (policy.q_net or (stock and type(policy.action_dist) in STOCK_DISTRIBUTIONS and entropy is not None)):
                told = [each.flatten()[:n_steps] for each in (log_prob, entropy) if each is not None]
                pi, tensors = Reported(_array(told[0]), None if entropy is None else _array(told[1]), pi), (*told, *tensors)
        return {"pi": pi if masks is None else _masked(pi, masks), "v": _array(values)}, {"pi": tensors, "v": (values,)}

    def backward(self, tape: Any, derivatives: dict[str, Any]) -> None:
        pairs = [pair for name, arrays in derivatives.items() for pair in zip(tape[name], arrays, strict=True)]
        if pairs := [(output, th.as_tensor(array).to(output)) for output, array in pairs if output.requires_grad]:
            th.autograd.backward(*zip(*pairs, strict=True))

    def forward_q(self, networks: Collection[str], observations: Any, actions: np.ndarray) -> tuple[dict[str, Any], Any]:
        policy, inputs = self.policy, th.tensor(actions, device=self.device, requires_grad=True)
        with self.lock, th.enable_grad():
            features = BaseModel.extract_features(
                policy, obs_as_tensor(observations, self.device), policy.vf_features_extractor
            )
            outputs = {name: policy.q_net(features, inputs, name) for name in networks}
        return {name: _array(values) for name, values in outputs.items()}, (inputs, outputs["q"])

    def backward_q(self, tape: Any, d_values: np.ndarray, share: float, first: bool) -> Any:
        (actions, values), parameters = tape, [each for each in self.sides["q"] if each.requires_grad]
        d_actions, *grads = th.autograd.grad(values, [actions, *parameters], th.as_tensor(d_values).to(values))
        for parameter, grad in zip(parameters, grads, strict=True):
            parameter.grad = share * grad + (0 if first or parameter.grad is None else parameter.grad)
        return _array(d_actions)

    @th.no_grad()
    def follow_q(self, share: float) -> None:
        q_net = self.policy.q_net
        for slow, fast in zip(*(each.state_dict().values() for each in (q_net.slow, q_net.q)), strict=True):
            slow.lerp_(fast, share)

    def step(self, max_norms: dict[str, float]) -> None:
        limits = max_norms | ({"shared": max_norms["pi"]} if "pi" in max_norms else {})
        sides = [[each.grad for each in self.sides[name] if each.grad is not None] for name in limits]
        norms = [float(th.nn.utils.get_total_norm(grads)) for grads in sides]
        factors = clip_factors(norms, list(limits.values()))
        for grads, factor in zip(sides, factors, strict=True):
            for grad in grads if factor < 1 else ():
                grad.mul_(factor)
        for name in max_norms:
            self.policy.optimizers[name].step()
