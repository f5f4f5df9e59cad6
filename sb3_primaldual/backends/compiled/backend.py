"""The compiled path: the kernels bound to one policy's memory. ``AutogradBackend`` documents the methods."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_primaldual.backends.compiled import adam, inputs, mlp
from sb3_primaldual.backends.compiled.distributions import Categorical, Gaussian
from sb3_primaldual.backends.compiled.eligibility import Layer, NotCompilable, check_optimizer, read_layers
from sb3_primaldual.errors import DivergenceError
from sb3_primaldual.scales import CLIP


def _state_addresses(optimizer: th.optim.Optimizer) -> list[int]:
    return [value.data_ptr() for state in optimizer.state.values() for value in state.values()]


class Network:
    """One side, π or V: its layers, their gradients and its optimiser's state."""

    def __init__(self, layers: list[Layer], extra_parameters: list[th.Tensor]) -> None:
        self.parameters = [*(tensor for linear, _, _ in layers for tensor in (linear.weight, linear.bias)), *extra_parameters]
        self.grads = {parameter: th.zeros_like(parameter) for parameter in self.parameters}
        self.layers = np.zeros(len(layers), mlp.LAYER)
        for index, (linear, eps, activation) in enumerate(layers):
            tensors = (linear.weight, linear.bias, self.grads[linear.weight], self.grads[linear.bias])
            self.layers[index] = (*linear.weight.shape[::-1], activation, *map(th.Tensor.data_ptr, tensors), eps)
        self.tape_rows = 0
        self.adam_addresses: list[int] | None = None

    def forward(self, features: np.ndarray) -> np.ndarray:
        if len(features) > self.tape_rows:
            self.tape = th.empty(mlp.tape_size(self.layers, len(features)), dtype=th.float32, device="cpu")
            self.tape_address, self.tape_rows = self.tape.data_ptr(), len(features)
        return mlp.forward(self.layers, features, self.tape_address)

    def backward(self, features: np.ndarray, d_outputs: np.ndarray) -> float:
        """Compute the gradients, and return their norm."""
        mlp.backward(self.layers, features, self.tape_address, d_outputs)
        return adam.gradient_norm(self.adam_records)

    def bind(self, optimizer: th.optim.Optimizer) -> None:
        """Point the Adam kernel at the optimiser's own state, which ``load_state_dict`` replaces."""
        check_optimizer(optimizer, self.parameters)
        self.group = optimizer.param_groups[0]
        if self.adam_addresses == _state_addresses(optimizer):
            return
        records, storage = np.zeros(len(self.parameters), adam.PARAMETER), []
        for index, parameter in enumerate(self.parameters):
            state = optimizer.state[parameter]
            if not state:
                state["step"] = th.zeros((), dtype=th.float32)
                state["exp_avg"], state["exp_avg_sq"] = th.zeros_like(parameter), th.zeros_like(parameter)
            tensors = (parameter, self.grads[parameter], state["exp_avg"], state["exp_avg_sq"], state["step"])
            plain = all(tensor.is_cpu and tensor.dtype == th.float32 and tensor.is_contiguous() for tensor in tensors)
            if not plain or any(tensor.shape != parameter.shape for tensor in tensors[:-1]):
                raise NotCompilable("the optimiser's state does not match its parameters")
            records[index] = (parameter.numel(), *map(th.Tensor.data_ptr, tensors))
            storage += [tensor.detach() for tensor in tensors]
            parameter.grad = self.grads[parameter]
        self.adam_records, self.adam_addresses, self.adam_storage = records, _state_addresses(optimizer), storage

    def step(self, grad_scale: float) -> None:
        adam.step(self.adam_records, grad_scale, float(self.group["lr"]), *map(float, self.group["betas"]), self.group["eps"])


class CompiledBackend:
    def __init__(self, policy: Any) -> None:
        actor, critic = read_layers(policy)
        space = policy.action_space
        self.actor = Network(actor, [policy.log_std] if isinstance(space, spaces.Box) else [])
        self.critic = Network(critic, [])
        self.distribution: Categorical | Gaussian
        if isinstance(space, spaces.Box):
            log_std, units = policy.log_std, policy.action_units
            zeros = th.zeros_like(log_std)
            scales = (units.centre, units.radius, units.bounded) if units else (zeros, zeros + 1, zeros)
            tensors = (*scales, log_std.detach(), self.actor.grads[log_std])
            self.distribution = Gaussian(space, *(tensor.numpy() for tensor in tensors))
        else:
            self.distribution = Categorical(space)
        self.action_shape, self.observation_shape = space.shape, policy.observation_space.shape
        self.n_features = spaces.flatdim(policy.observation_space)
        self.moments = [
            tensor.numpy().reshape(-1) for part in policy.scales.observations for tensor in (part.count, part.mean, part.std)
        ]
        self.value_unit = policy.scales.value_unit.numpy()

    def _features(self, observations: Any) -> np.ndarray:
        if not self.moments:
            return inputs.one_hot(np.array(observations, np.int64).reshape(-1), self.n_features)
        return inputs.standardize(
            np.ascontiguousarray(observations, np.float32).reshape(-1, self.n_features), *self.moments, CLIP
        )

    def predict(self, observation: Any, deterministic: bool) -> np.ndarray | None:
        """Return None for anything but a well-formed array or number, which SB3 then converts or refuses."""
        shape = () if isinstance(observation, int) else getattr(observation, "shape", None)
        single = shape == self.observation_shape
        if not isinstance(observation, (np.ndarray, np.generic, int)) or not (
            single or (shape and shape[0] and shape[1:] == self.observation_shape)
        ):
            return None
        try:
            actions = self.distribution.sample(self.actor.forward(self._features(observation)), bool(deterministic), None)[1]
        except DivergenceError:  # more likely a NaN observation
            return None
        return actions.reshape(self.action_shape if single else (-1, *self.action_shape))

    def act(
        self, observations: Any, rng: np.random.Generator, noise: np.ndarray | None, with_values: bool
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, th.Tensor | None]:
        features = self._features(observations)
        if noise is None:
            draw = rng.standard_normal if isinstance(self.distribution, Gaussian) else rng.random
            noise = draw((len(features), self.distribution.noise.array.shape[1]), np.float32)
        actions, clipped, log_probs = self.distribution.sample(self.actor.forward(features), False, noise)
        values = th.from_numpy(self.critic.forward(features) * self.value_unit) if with_values else None
        shape = (len(features), *self.action_shape)
        return actions.reshape(shape), clipped.reshape(shape), log_probs, values

    def old_policy(self, observations: Any, actions: np.ndarray) -> Any:
        return self.distribution.parameters(self.actor.forward(self._features(observations[: len(actions)])))

    def evaluate(self, observations: Any, actions: np.ndarray, old: Any) -> tuple[np.ndarray, ...]:
        self.features = self._features(observations)
        new = self.distribution.parameters(self.actor.forward(self.features[: len(actions)]))
        self.evaluated = (new, new if old is None else old, actions)
        return self.critic.forward(self.features).reshape(-1), *self.distribution.evaluate(*self.evaluated)

    def descend(
        self,
        d_values: np.ndarray,
        d_log_prob: np.ndarray,
        d_kl: float,
        d_entropy: float,
        d_barrier: float,
        max_grad_norm: float,
    ) -> None:
        d_outputs = self.distribution.backward(*self.evaluated, d_log_prob, d_kl, d_entropy, d_barrier)
        actor_norm = self.actor.backward(self.features[: len(d_outputs)], d_outputs)
        critic_norm = self.critic.backward(self.features, d_values.astype(np.float32).reshape(-1, 1))
        if not actor_norm + critic_norm < np.inf:
            raise DivergenceError("the gradient")
        self.actor.step(min(1.0, max_grad_norm / (actor_norm + 1e-6)))
        self.critic.step(min(1.0, max_grad_norm / (critic_norm + 1e-6)))
