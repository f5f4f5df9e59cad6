"""The compiled path: the kernels bound to one policy's memory. ``Backend`` has the methods' docs."""

from collections.abc import Collection
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_primaldual.backends.compiled import adam, mlp
from sb3_primaldual.backends.compiled.eligibility import read_layers
from sb3_primaldual.backends.compiled.inputs import Inputs
from sb3_primaldual.backends.compiled.network import Network
from sb3_primaldual.backends.protocol import clip_factors
from sb3_primaldual.bounded_gaussian import BoundedGaussian
from sb3_primaldual.distributions import Categorical, Gaussian, choice_edges
from sb3_primaldual.errors import DivergenceError
from sb3_primaldual.jit import kernel
from sb3_primaldual.masks import for_rows
from sb3_primaldual.observations import batch_shape


@kernel
def _affine(x: np.ndarray, scale: np.ndarray, shift: np.ndarray) -> np.ndarray:
    """Quicker than NumPy on one row."""
    out = np.empty_like(x)
    for i in range(len(x)):
        for j in range(len(scale)):
            out[i, j] = shift[j] + scale[j] * x[i, j]
    return out


class CompiledBackend:
    def __init__(self, policy: Any) -> None:
        layers, space = read_layers(policy), policy.action_space
        self.continuous = isinstance(space, spaces.Box)
        self.bounded = self.continuous and policy.q_net is not None
        extras = {"pi": [policy.log_std]} if self.continuous else {}
        self.networks = {name: Network(each, extras.get(name, [])) for name, each in layers.items()}
        self.inputs = Inputs(policy.observation_space, policy.scales.by_key())
        self.observation_space, self.action_shape, self.n_draws = (
            policy.observation_space,
            space.shape,
            int(np.prod(space.shape)),
        )
        self.value_unit, self.value_origin = policy.scales.value_unit.numpy(), policy.scales.value_origin.numpy()
        if self.continuous:
            log_std, units, self.range = policy.log_std, policy.action_units, policy.action_range()
            self.log_std, self.d_log_std = log_std.detach().numpy()[None], self.networks["pi"].grads[log_std].numpy()
            self.radius = units.radius.numpy() if units else np.ones(self.n_draws, np.float32)
            self.centre = units.centre.numpy() if units else np.zeros(self.n_draws, np.float32)
        else:
            self.edges = choice_edges(space)

    def bind(self, optimizers: dict[str, th.optim.Optimizer]) -> None:
        for name, optimizer in optimizers.items():
            self.networks[name].bind(optimizer)

    def _distribution(self, outputs: np.ndarray, masks: np.ndarray | None) -> Categorical | Gaussian | BoundedGaussian:
        if self.bounded:
            return BoundedGaussian(self.range, outputs[:, : self.n_draws].copy(), outputs[:, self.n_draws :] + self.log_std)
        if self.continuous:
            return Gaussian(self.range, _affine(outputs, self.radius, self.centre), self.log_std.copy())
        return Categorical(self.edges, outputs).masked(masks)

    def predict(self, observation: Any, deterministic: bool, masks: np.ndarray | None) -> np.ndarray | None:
        """Return None for anything but well-formed arrays or numbers, which SB3 then converts or refuses."""
        if (batch := batch_shape(observation, self.observation_space)) is None:
            return None
        outputs = mlp.forward(self.networks["pi"].layers, self.inputs(observation))[0]
        shape, masks = (len(outputs), self.n_draws), for_rows(masks, len(outputs))
        if deterministic:
            noise = np.empty(shape, np.float32)
        else:  # from torch's generator, as the policy itself draws
            noise = (th.randn if self.continuous else th.rand)(*shape).numpy()
        try:
            actions = self._distribution(outputs, masks).sample(noise, bool(deterministic))[1]
        except DivergenceError:  # more likely a NaN observation
            return None
        return actions.reshape(batch + self.action_shape)

    def act(
        self,
        observations: Any,
        rng: np.random.Generator,
        noise: np.ndarray | None,
        with_values: bool,
        masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, Any]:
        features, values = self.inputs(observations), None
        if noise is None:
            noise = (rng.standard_normal if self.continuous else rng.random)((len(features), self.n_draws), np.float32)
        outputs = mlp.forward(self.networks["pi"].layers, features)[0]
        actions, clipped, log_probs = self._distribution(outputs, masks).sample(noise, False)
        if with_values:
            outputs = mlp.forward(self.networks["v"].layers, features)[0]
            values = th.from_numpy(_affine(outputs, self.value_unit, self.value_origin))
        shape = (len(features), *self.action_shape)
        return actions.reshape(shape), clipped.reshape(shape), log_probs, values

    def forward(
        self,
        networks: Collection[str],
        observations: Any,
        actions: np.ndarray,
        rng: np.random.Generator,
        training: bool,
        masks: np.ndarray | None = None,
    ) -> tuple[dict[str, Any], Any]:
        features, outputs, tape = self.inputs(observations), {}, {}
        for name in networks:
            rows = features[: len(actions)] if name == "pi" else features
            output, memory = mlp.forward(self.networks[name].layers, rows)
            outputs[name], tape[name] = self._distribution(output, masks) if name == "pi" else output, (rows, memory)
        return outputs, tape

    def backward(self, tape: Any, derivatives: dict[str, Any]) -> None:
        for name, (d_outputs, *others) in derivatives.items():
            if name == "pi" and self.bounded:
                d_outputs, self.d_log_std[:] = np.concatenate([d_outputs, *others], axis=1), others[0].sum(axis=0)
            elif name == "pi" and self.continuous:
                d_outputs, self.d_log_std[:] = d_outputs * self.radius, others[0]
            mlp.backward(self.networks[name].layers, *tape.pop(name), d_outputs.astype(np.float32), 1.0, False, 0)

    def forward_q(self, networks: Collection[str], observations: Any, actions: np.ndarray) -> tuple[dict[str, Any], Any]:
        inputs = np.concatenate([self.inputs(observations), actions], axis=1) if self.bounded else self.inputs(observations)
        passes = {name: [mlp.forward(layers, inputs) for layers in self.networks[name].copies] for name in networks}
        outputs = {
            name: np.concatenate([out if self.bounded else np.vecdot(out, actions)[:, None] for out, _ in copies], axis=1)
            for name, copies in passes.items()
        }
        return outputs, (inputs, actions, passes["q"])

    def backward_q(self, tape: Any, d_values: np.ndarray, share: float, first: bool) -> Any:
        (inputs, actions, passes), d_actions = tape, 0
        n_read = self.n_draws if self.bounded and not first else 0
        for layers, (outputs, memory), column in zip(self.networks["q"].copies, passes, d_values.T, strict=True):
            d_value = column[:, None].astype(np.float32)
            d_read = mlp.backward(
                layers, inputs, memory, d_value if self.bounded else d_value * actions, share, not first, n_read
            )
            d_actions += d_read if self.bounded else d_value * outputs
        return d_actions

    def follow_q(self, share: float) -> None:
        self.networks["slow"].follow(self.networks["q"], share)

    def step(self, max_norms: dict[str, float]) -> None:
        networks, limits = [self.networks[name] for name in max_norms], list(max_norms.values())
        factors = clip_factors([adam.gradient_norm(network.adam_records) for network in networks], limits)
        for network, factor in zip(networks, factors, strict=True):
            network.step(factor)
