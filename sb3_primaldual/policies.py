"""SB3's actor-critic policies, with running scales inside and LayerNorm in the hidden layers."""

import math
from functools import cache
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.distributions import DiagGaussianDistribution
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.common.type_aliases import Schedule
from torch import nn

from sb3_primaldual.scales import ActionUnits, Scales

FIRST_BIAS = 0.6  # in deviations of what the first layer makes of standardised inputs
FEW_INPUTS = 8


def first_deviation(n_actions: int) -> float:
    return min(max(1.5 / n_actions, 0.2), 1.0)


class ScaledPolicy(ActorCriticPolicy):
    """What ``PrimalDualAC`` adds to any actor-critic policy: running scales."""

    value_optimizer: th.optim.Optimizer
    action_units: ActionUnits | None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.scales = Scales(self.observation_space, self.normalize_images)
        # Hooks, so that the scales also apply in a subclass that replaces forward() or its kin.
        for extractor in {self.pi_features_extractor, self.vf_features_extractor}:
            extractor.register_forward_pre_hook(self.scales.standardize)
        self.value_net.register_forward_hook(self.scales.to_reward_units)
        self.action_units = None

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | {"share_features_extractor": self.share_features_extractor}

    def log_std_floor(self, min_std: float) -> th.Tensor | None:
        """How low training may take ``log_std``, if this is a Gaussian policy. A deviation that is lower already stays so."""
        if not min_std or type(self.action_dist) is not DiagGaussianDistribution:
            return None
        floor = (min_std * self.action_units.radius).log() if self.action_units else math.log(min_std)
        return self.log_std.detach().clamp(max=floor)


@cache
def with_scales(policy_class: type[ActorCriticPolicy]) -> type[ScaledPolicy]:
    """Return ``policy_class``, or a subclass of it that is also a ``ScaledPolicy``."""
    if issubclass(policy_class, ScaledPolicy):
        return policy_class

    class Scaled(ScaledPolicy, policy_class):  # type: ignore[valid-type, misc]
        pass

    Scaled.__name__ = policy_class.__name__
    return Scaled


class MlpPolicy(ScaledPolicy):
    """SB3's ``ActorCriticPolicy``, whose other arguments it takes, with other defaults.

    :param activation_fn: The activation of the hidden layers.
    :param layer_norm: Put a LayerNorm without parameters before each of those activations.
    :param scale_actions: Measure the mean and deviation of continuous actions in half ranges from the middle of their
        bounds, so that their units do not matter.
    :param log_std_init: The initial log deviation of continuous actions. Unset, the deviation is 1.5 over the number of
        actions, from 0.2 to 1. With gSDE, whose noise is a sum over the last hidden layer, its log is -2.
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
        **kwargs: Any,
    ) -> None:
        self.layer_norm, self.scale_actions = layer_norm, scale_actions
        if kwargs.get("use_sde"):
            kwargs.setdefault("log_std_init", -2.0)
        elif isinstance(action_space, spaces.Box):
            kwargs.setdefault("log_std_init", np.log(first_deviation(spaces.flatdim(action_space))).item())
        super().__init__(observation_space, action_space, lr_schedule, net_arch, activation_fn, *args, **kwargs)
        if layer_norm and self.ortho_init:  # normalised features are large from the start
            self.init_weights(self.value_net, gain=0.1)
            if self.scales.keys == [None] and type(self.features_extractor) is FlattenExtractor:
                self._draw_first_biases()
        if scale_actions and isinstance(action_space, spaces.Box) and not self.squash_output:
            self.action_units = ActionUnits(action_space)
            self.action_net.register_forward_hook(self.action_units.to_action_units)
            # gSDE without full_std has one deviation for all the actions.
            self.log_std.data += self.action_units.radius.log().reshape(self.log_std.shape[-1], -1).mean(dim=1)

    def _draw_first_biases(self) -> None:
        """With no bias, LayerNorm would show the network the direction of an observation and hide its size."""
        for body in self.mlp_extractor.children():
            if first := next((layer for layer in body.modules() if isinstance(layer, nn.Linear)), None):
                nn.init.normal_(first.bias, std=FIRST_BIAS * first.weight.detach().square().sum(dim=1).mean().sqrt().item())

    def _build_mlp_extractor(self) -> None:
        super()._build_mlp_extractor()
        for layers in (self.mlp_extractor.policy_net, self.mlp_extractor.value_net):
            for index, layer in reversed(list(enumerate(layers))):
                if self.layer_norm and isinstance(layer, nn.Linear):
                    layers.insert(index + 1, nn.LayerNorm(layer.out_features, elementwise_affine=False))

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | {"layer_norm": self.layer_norm, "scale_actions": self.scale_actions}


def default_shape(
    policy_class: type[ActorCriticPolicy], observation_space: spaces.Space, given: dict[str, Any]
) -> dict[str, Any]:
    """The ``policy_kwargs`` that a new model falls back on: a wider V where there is more to observe."""
    plain = policy_class is MlpPolicy and "features_extractor_class" not in given
    if plain and isinstance(observation_space, spaces.Box) and spaces.flatdim(observation_space) > FEW_INPUTS:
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
