"""SB3's actor-critic policies, with running scales inside and LayerNorm in the hidden layers."""

import copyreg
import math
from abc import ABCMeta
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache, partial
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.distributions import DiagGaussianDistribution
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import CombinedExtractor, NatureCNN, create_mlp
from stable_baselines3.common.type_aliases import Schedule
from torch import nn

from sb3_primaldual import anatomy, formats
from sb3_primaldual.bounded_gaussian import BoundedGaussianDistribution
from sb3_primaldual.distributions import Range
from sb3_primaldual.observations import parts, tuple_as_dict
from sb3_primaldual.q_networks import N_COPIES, QNetworks, action_width
from sb3_primaldual.randomness import torch_draws_from
from sb3_primaldual.scales import ActionUnits, Moments, Scales

FIRST_BIAS = 0.6  # in deviations of what the first layer makes of standardised inputs
FEW_INPUTS = 8
# Noise on few actions starts wide, and while it is, clipping makes a bound look better than a best action near it. So their
# deviation moves this many times faster, divided by their number. A gait is learnt more slowly that way.
LOG_STD_PACE = 4
SMALL_MLP = 1_000_000  # parameters
FIRST_BOUNDED_LOG_STD = -1.0  # over Q, before the tanh
OPTIMIZERS = {"pi": "optimizer", "v": "value_optimizer", "q": "q_optimizer"}  # the policy's attribute for each network


def first_deviation(n_actions: int) -> float:
    return min(max(1.5 / n_actions, 0.2), 1.0)


class ScaledPolicy(ActorCriticPolicy):
    """What ``PrimalDualAC`` adds to any actor-critic policy: scales, and an optimiser for V."""

    value_optimizer: th.optim.Optimizer
    q_optimizer: th.optim.Optimizer
    action_units: ActionUnits | None
    q_net: QNetworks | None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._add_scales()

    def _add_scales(self) -> None:
        self.scales = Scales(self.observation_space, self.normalize_images).to(self.device)
        self.action_units, self.q_net, self.known_modules = None, None, list[nn.Module]()
        self.scales.attach(self, [])

    @property
    def network_names(self) -> tuple[str, ...]:
        return ("pi", "v", "q") if self.q_net else ("pi", "v")

    @property
    def optimizers(self) -> dict[str, th.optim.Optimizer]:
        """By the network that each steps."""
        return {name: getattr(self, OPTIMIZERS[name]) for name in self.network_names}

    def place_scales(self) -> None:
        """Move the scales onto the first layers where it can be done, and follow layers that the user has replaced.

        The policy computes what it did. A new layer has had no hook, so its scales start again from none.
        """
        if self.known_modules == (modules := list(self.modules())[1:]):
            return
        scales, first_layers, hooked = self.scales, anatomy.first_layers(self), self.scales.hooks()
        readers: Any = first_layers if scales.first_layers else anatomy.extractors(self)
        if not readers or any(reader not in hooked for reader in readers):
            for key, moments in scales.by_key().items():
                mean, std, reach = Moments(moments.mean.shape).views()
                scales.move_observations(key, mean, std, reach, fold=True)
        if self.value_net not in hooked:
            scales.move_values(1.0, 0.0, self.q_net.heads() if self.q_net else [])
        if self.action_units and not self.q_net and self.action_net not in hooked:
            self.action_units.centre.zero_()
            self.action_units.radius.fill_(1)
        scales.attach(self, first_layers)
        self.known_modules = modules

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """Also takes the weights of an older release, and those of a policy without scales, such as PPO's."""
        self.place_scales()
        state = formats.upgraded_weights(state_dict)
        if "action_net.weight" in state and (of_q := any(name.startswith("q_net.") for name in state)) != bool(self.q_net):
            misfit = state["action_net.weight"].shape != getattr(self.action_net, "weight", th.empty(0)).shape
            if strict or misfit:
                critic = "q" if of_q else "v"
                raise ValueError(
                    f'These are the weights of a policy over {critic.upper()}. Build the model with critic="{critic}".'
                )
        # A state dict lists the modules that it came from. One that was put together by hand may be partial on purpose.
        source = getattr(state_dict, "_metadata", None)
        unscaled = Scales(self.observation_space, self.normalize_images).state_dict(prefix="scales.")
        if self.action_units:
            zeros = th.zeros_like(self.action_units.centre)
            unscaled |= {"action_units.centre": zeros, "action_units.radius": zeros + 1}
        for module in ("scales", "action_units"):
            if not any(name.startswith(module) for name in state) and (strict or (source and module not in source)):
                state |= {name: value for name, value in unscaled.items() if name.startswith(module)}
        return super().load_state_dict(state, strict, assign)

    def action_range(self) -> Range:
        return Range.of(self.action_space, self.action_units.bounded if self.action_units else False)  # type: ignore[arg-type]

    def from_tuple(self, observation: Any) -> Any:
        """Key a Tuple observation as ``VecTupleAsDict`` does. Anything else passes."""
        if isinstance(observation, tuple) and isinstance(self.observation_space, spaces.Dict):
            keyed = tuple_as_dict(observation)
            if keyed.keys() == self.observation_space.keys() and not isinstance(observation[-1], dict):
                return keyed
        return observation

    def obs_to_tensor(self, observation: Any) -> tuple[Any, bool]:
        return super().obs_to_tensor(self.from_tuple(observation))

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | {"share_features_extractor": self.share_features_extractor}

    def _log_deviation(self, half_ranges: float) -> np.ndarray:
        return np.log(half_ranges * (units.radius.numpy(force=True) if (units := self.action_units) else 1.0))

    def gaussian_log_std(self) -> np.ndarray | None:
        """A copy of ``log_std``, if this is a Gaussian policy. On so few numbers, NumPy is far quicker than torch."""
        return self.log_std.numpy(force=True).copy() if type(self.action_dist) is DiagGaussianDistribution else None

    def finish_log_std_step(self, old: np.ndarray, min_std: float) -> None:
        """Lengthen the move from ``old``, and stop it at ``min_std``. A deviation that was lower already may stay so."""
        log_std, floor = self.log_std.data, np.minimum(old, self._log_deviation(min_std))
        log_std.copy_(
            th.from_numpy(np.maximum(floor, old + max(1, LOG_STD_PACE // old.size) * (log_std.numpy(force=True) - old)))
        )

    def widen_noise(self) -> None:
        """Raise the deviation of a Gaussian policy to the one that it began with."""
        if (old := self.gaussian_log_std()) is not None and self.log_std.requires_grad:
            self.log_std.data.copy_(th.from_numpy(np.maximum(old, self._log_deviation(math.exp(self.log_std_init)))))

    def forget_preferences(self) -> None:
        """Make a discrete π nearly uniform, though its likeliest actions stay so, and draw V anew.

        A π that is sure of the wrong actions, with a V that agrees, learns a changed task more slowly than a new one.
        """
        if isinstance(self.action_space, spaces.Box) or not anatomy.is_plain_linear(self.action_net):
            return
        if not all(parameter.requires_grad for parameter in self.parameters()):  # the user has chosen what to keep
            return
        for parameter in self.action_net.parameters():
            parameter.data *= 2**-7  # exact, so no two actions swap places
        critic = {*anatomy.split_parameters(self)["v"]}
        for layer in (*self.mlp_extractor.modules(), *self.value_net.modules()):
            if type(layer) is nn.Linear and layer.weight in critic:
                layer.reset_parameters()
        for optimizer in self.optimizers.values():
            optimizer.state.clear()


class _WithScales(ABCMeta):
    """The type of the classes that ``with_scales`` makes. They have no name to import, so a pickle makes them again."""


@cache
def with_scales(policy_class: type[ActorCriticPolicy]) -> type[ScaledPolicy]:
    """Return ``policy_class``, or a subclass of it that is also a ``ScaledPolicy``."""
    if issubclass(policy_class, ScaledPolicy):
        return policy_class
    return _WithScales(policy_class.__name__, (ScaledPolicy, policy_class), {})  # type: ignore[return-value]


def without_scales(policy_class: Any) -> type[ActorCriticPolicy]:
    return policy_class.__bases__[1] if type(policy_class) is _WithScales else policy_class


copyreg.pickle(_WithScales, lambda made: (with_scales, (without_scales(made),)))  # type: ignore[arg-type, return-value]


def recipe(policy: ScaledPolicy, usual_kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """The ``policy_kwargs`` that build a policy of this shape, if any that we can think of do."""
    given = {"observation_space", "action_space", "lr_schedule", "use_sde"}
    told = {name: value for name, value in policy._get_constructor_parameters().items() if name not in given}
    if not policy.use_sde:
        told = {name: value for name, value in told.items() if name not in ("squash_output", "full_std", "use_expln")}
    for kwargs in (told, usual_kwargs, {}):
        # A subclass may fix some arguments itself, and refuse them.
        with suppress(TypeError), torch_draws_from(np.random.default_rng(0), th.device("cpu")):
            twin = type(policy)(policy.observation_space, policy.action_space, lambda _: 0.0, use_sde=policy.use_sde, **kwargs)
            if repr(twin) == repr(policy):
                return kwargs
    return None


def adopt(policy: Any) -> ScaledPolicy:
    """Make a stock policy a ``ScaledPolicy`` in place, so that whoever holds it sees it learn. It computes what it did."""
    if not isinstance(policy, ScaledPolicy):
        policy.__class__ = with_scales(policy.__class__)
        policy._add_scales()
    return policy


class MlpPolicy(ScaledPolicy):
    """SB3's ``ActorCriticPolicy``, whose other arguments it takes, with other defaults.

    :param activation_fn: The activation of the hidden layers.
    :param layer_norm: Put a LayerNorm without parameters before each of those activations.
    :param scale_actions: Measure the mean and deviation of continuous actions in half ranges from the middle of their
        bounds, so that their units do not matter.
    :param log_std_init: The initial log deviation of continuous actions. Unset, the deviation is 1.5 over the number of
        actions, from 0.2 to 1. With gSDE, whose noise is a sum over the last hidden layer, its log is -2.
        Over Q it is that of a normal number whose tanh is the action, and is -1.
    :param critic: With ``"q"`` it also holds the networks of Q, shaped by ``net_arch``'s ``"qf"`` or else its ``"vf"``.
        ``PrimalDualAC`` sets this.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        net_arch: list[int] | dict[str, list[int]] | None = None,
        activation_fn: type[nn.Module] = nn.ReLU,
        *args: Any,
        layer_norm: bool = True,
        scale_actions: bool = True,
        critic: str = "v",
        **kwargs: Any,
    ) -> None:
        self.layer_norm, self.scale_actions = layer_norm, scale_actions
        if kwargs.get("use_sde"):
            kwargs.setdefault("log_std_init", -2.0)
        elif critic == "q":
            kwargs.setdefault("log_std_init", FIRST_BOUNDED_LOG_STD)
        elif isinstance(action_space, spaces.Box):
            kwargs.setdefault("log_std_init", np.log(first_deviation(spaces.flatdim(action_space))).item())
        super().__init__(observation_space, action_space, lr_schedule, net_arch, activation_fn, *args, **kwargs)
        if layer_norm and self.ortho_init:  # normalised features are large from the start
            self.init_weights(self.value_net, gain=0.1)
            if self.scales.keys and anatomy.has_stock_extractors(self):
                self._draw_first_biases(self.mlp_extractor.children())
        if critic == "q":
            self._build_q()
        elif scale_actions and isinstance(action_space, spaces.Box) and not self.squash_output:
            self.action_units = ActionUnits(action_space)
            self.scales.attach(self, [])
            # gSDE without full_std has one deviation for all the actions.
            self.log_std.data += self.action_units.radius.log().reshape(self.log_std.shape[-1], -1).mean(dim=1)

    def _build_q(self) -> None:
        space, shape = self.action_space, self.net_arch
        widths = shape.get("qf", shape.get("vf", [])) if isinstance(shape, dict) else shape
        sizes = (self.features_dim, width := action_width(space))
        if isinstance(space, spaces.Box):
            sizes, self.action_units = (self.features_dim + width, 1), ActionUnits(space)
            self.action_dist = BoundedGaussianDistribution(self.action_units)
            self.action_net = nn.Linear(self.mlp_extractor.latent_dim_pi, 2 * width)
        copies = [nn.Sequential(*create_mlp(*sizes, widths, self.activation_fn)) for _ in range(N_COPIES)]
        for layers in copies:
            self._add_layer_norms(layers, len(layers) - 1)
            if self.ortho_init:
                layers.apply(partial(self.init_weights, gain=math.sqrt(2)))
                self.init_weights(layers[-1], gain=0.1)
        if self.ortho_init:
            self.init_weights(self.action_net, gain=0.01)
            self._draw_first_biases(copies if self.layer_norm and widths else ())
        self.q_net = QNetworks(copies, space)
        self.optimizer = self.optimizer_class(self.parameters(), self.optimizer.defaults["lr"], **self.optimizer_kwargs)  # type: ignore[arg-type]
        self.place_scales()

    def _draw_first_biases(self, bodies: Iterable[nn.Module]) -> None:
        """With no bias, LayerNorm would show the network the direction of an observation and hide its size."""
        for body in bodies:
            if first := next((layer for layer in body.modules() if isinstance(layer, nn.Linear)), None):
                nn.init.normal_(first.bias, std=FIRST_BIAS * first.weight.detach().square().sum(dim=1).mean().sqrt().item())

    def _build_mlp_extractor(self) -> None:
        super()._build_mlp_extractor()
        for layers in (self.mlp_extractor.policy_net, self.mlp_extractor.value_net):
            self._add_layer_norms(layers, len(layers))

    def _add_layer_norms(self, layers: nn.Sequential, end: int) -> None:
        for index, layer in reversed(list(enumerate(layers))[:end]):
            if self.layer_norm and isinstance(layer, nn.Linear):
                layers.insert(index + 1, nn.LayerNorm(layer.out_features, elementwise_affine=False))

    def _get_constructor_parameters(self) -> dict[str, Any]:
        own = {"layer_norm": self.layer_norm, "scale_actions": self.scale_actions} | ({"critic": "q"} if self.q_net else {})
        return super()._get_constructor_parameters() | own


def quicker_on_cpu(policy: nn.Module) -> bool:
    convolutional = any(isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d) for module in policy.modules())
    return not convolutional and sum(parameter.numel() for parameter in policy.parameters()) < SMALL_MLP


def default_shape(
    policy_class: type[ActorCriticPolicy], observation_space: spaces.Space, given: dict[str, Any], critic: str
) -> dict[str, Any]:
    """The ``policy_kwargs`` that a new model falls back on: a wider V where there is more to observe."""
    if critic == "q":
        return {"critic": "q", "net_arch": {"pi": [128, 128], "vf": [64, 64], "qf": [128, 128]}}
    plain = policy_class in (MlpPolicy, MultiInputPolicy) and "features_extractor_class" not in given
    boxes = all(isinstance(part, spaces.Box) for part in parts(observation_space).values())
    if plain and boxes and spaces.flatdim(observation_space) > FEW_INPUTS:
        return {"net_arch": {"pi": [64, 64], "vf": [128, 128]}}
    return {}


class CnnPolicy(MlpPolicy):
    """``MlpPolicy`` behind SB3's ``NatureCNN``, for images."""

    def __init__(self, *args: Any, features_extractor_class: type[nn.Module] = NatureCNN, **kwargs: Any) -> None:
        super().__init__(*args, features_extractor_class=features_extractor_class, **kwargs)


class MultiInputPolicy(MlpPolicy):
    """``MlpPolicy`` behind SB3's ``CombinedExtractor``, for Dict observations."""

    def __init__(self, *args: Any, features_extractor_class: type[nn.Module] = CombinedExtractor, **kwargs: Any) -> None:
        super().__init__(*args, features_extractor_class=features_extractor_class, **kwargs)
