"""Whether the kernels compute exactly what a policy and its optimisers would, and whether that has changed since."""

from collections.abc import Iterable
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.distributions import (
    CategoricalDistribution,
    DiagGaussianDistribution,
    MultiCategoricalDistribution,
)
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import FlattenExtractor, MlpExtractor
from torch import nn
from torch.nn.modules import module as torch_module
from torch.optim import optimizer as torch_optimizer

from sb3_primaldual.compiled import mlp
from sb3_primaldual.scales import Moments, Scales

POLICY_METHODS = (
    *("__call__", "forward", "_predict", "predict_values", "evaluate_actions", "get_distribution"),
    *("extract_features", "_get_action_dist_from_latent", "obs_to_tensor"),
)
ACTIVATIONS: dict[type, int] = {nn.ReLU: mlp.RELU, nn.Tanh: mlp.TANH, nn.Identity: mlp.IDENTITY}
MODULES = {*ACTIVATIONS, nn.Linear, nn.LayerNorm, nn.Sequential, nn.Flatten, nn.ModuleList}
MODULES |= {FlattenExtractor, MlpExtractor, Scales, Moments}
DISTRIBUTIONS = (CategoricalDistribution, MultiCategoricalDistribution, DiagGaussianDistribution)
HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
GLOBAL_HOOKS = [getattr(torch_module, f"_global{name}") for name in HOOKS]
ADAM_OPTIONS = ("weight_decay", "amsgrad", "maximize", "capturable", "differentiable")

Layer = tuple[nn.Linear, float, int]  # with its LayerNorm's epsilon, or 0, and its activation


class NotCompilable(Exception):
    """Its message says why the general path runs."""


def _require(condition: Any, reason: str) -> None:
    if not condition:
        raise NotCompilable(reason)


def _layers(modules: Iterable[nn.Module]) -> list[Layer]:
    layers: list[Layer] = []
    for module in modules:
        linear, eps, activation = layers[-1] if layers else (None, 0.0, mlp.IDENTITY)
        if (
            isinstance(module, nn.Linear)
            and module.bias is not None
            and module.in_features == (linear or module).weight.shape[not linear]
        ):
            layers.append((module, 0.0, mlp.IDENTITY))
        elif (
            linear
            and isinstance(module, nn.LayerNorm)
            and module.eps > 0
            and not (module.elementwise_affine or eps or activation)
        ):
            layers[-1] = (linear, module.eps, activation)
        elif linear and type(module) in ACTIVATIONS and not activation:
            layers[-1] = (linear, eps, ACTIVATIONS[type(module)])
        else:
            raise NotCompilable(f"{module} has no kernel in that place")
    return layers


def read_layers(policy: Any) -> tuple[list[Layer], list[Layer]]:
    """Return the layers of π and of V, or raise ``NotCompilable``."""
    for name in POLICY_METHODS:
        stock = getattr(getattr(policy, name), "__func__", None) is getattr(ActorCriticPolicy, name)
        _require(stock, f"the policy overrides {name}()")
    space = policy.observation_space
    _require(isinstance(space, spaces.Discrete) or policy.scales.keys == [None], "the observations are not one plain vector")
    _require(type(policy.action_dist) in DISTRIBUTIONS, f"{type(policy.action_dist).__name__} has no kernel")
    _require(not any(GLOBAL_HOOKS), "a global module hook is registered")

    own_hooks = {
        extractor: [policy.scales.standardize] for extractor in (policy.pi_features_extractor, policy.vf_features_extractor)
    }
    own_hooks[policy.value_net] = [policy.scales.to_reward_units]
    for name, module in policy.named_modules():
        hooks = [hook for kind in HOOKS for hook in getattr(module, kind).values()]
        _require(hooks == own_hooks.get(module, []), f"{name or 'the policy'} has a hook")
        known = module is policy or (type(module) in MODULES and "forward" not in vars(module))
        _require(known, f"{name} ({type(module).__name__}) has no kernel")
    extractors = (policy.features_extractor, policy.pi_features_extractor, policy.vf_features_extractor)
    plain = all(type(part) is FlattenExtractor and part in own_hooks for part in extractors)
    bodies = [getattr(policy.mlp_extractor, name, None) for name in ("policy_net", "value_net")]
    _require(plain and all(type(body) is nn.Sequential for body in bodies), "the extractors are not SB3's plain ones")

    for name, tensor in (*policy.named_parameters(), *policy.named_buffers()):
        _require(tensor.is_cpu, f"the policy is on {tensor.device}")
        expected = th.int64 if name.endswith(".count") else th.float32
        _require(tensor.dtype == expected and tensor.is_contiguous(), f"{name} is not contiguous {expected}")
    for name, parameter in policy.named_parameters():
        _require(parameter.requires_grad, f"{name} is frozen")
        _require(not (parameter._backward_hooks or parameter._post_accumulate_grad_hooks), f"{name} has a hook")

    actor, critic = (
        _layers([*policy.mlp_extractor.policy_net, policy.action_net]),
        _layers([*policy.mlp_extractor.value_net, policy.value_net]),
    )
    tensors = [tensor.data_ptr() for linear, _, _ in actor + critic for tensor in (linear.weight, linear.bias)]
    _require(len(set(tensors)) == len(tensors), "layers share weights")
    # The kernels check no bounds.
    n_outputs = spaces.flatdim(policy.action_space)
    sizes = (actor[0][0].weight.shape[1], critic[0][0].weight.shape[1], len(actor[-1][0].weight), len(critic[-1][0].weight))
    _require(sizes == (spaces.flatdim(space), spaces.flatdim(space), n_outputs, 1), "the layers do not fit the spaces")
    _require(
        not isinstance(policy.action_space, spaces.Box) or policy.log_std.shape == (n_outputs,), "log_std has another shape"
    )
    return actor, critic


def check_optimizer(optimizer: Any, parameters: list[th.Tensor]) -> None:
    """Raise ``NotCompilable`` unless ``optimizer`` is plain Adam over exactly these parameters."""
    _require(
        type(optimizer) is th.optim.Adam and "step" not in vars(optimizer),
        f"the optimiser ({type(optimizer).__name__}) is not plain Adam",
    )
    _require(not any(_optimizer_hooks(optimizer)), "the optimiser has a hook")
    group, *others = optimizer.param_groups
    _require(not others and set(group["params"]) == set(parameters), "the optimiser has other parameter groups")
    for option in ADAM_OPTIONS:
        _require(not group[option], f"Adam's {option} is set")


def _optimizer_hooks(optimizer: Any) -> list[dict[int, Any]]:
    hooks = [torch_optimizer._global_optimizer_pre_hooks, torch_optimizer._global_optimizer_post_hooks]
    return [*hooks, optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks]


class Watch:
    """Tells in a few microseconds whether a policy's structure, hooks or storage changed. In-place edits need no watching."""

    def __init__(self, policy: nn.Module) -> None:
        modules = list(policy.modules())
        self.tensors = [*policy.parameters(), *policy.buffers()]
        self.parameters = list(policy.parameters())
        # Holding the old storage keeps its address from being reused, and the kernels' pointers valid.
        self.storage = [tensor.detach() for tensor in self.tensors]
        self.sized = [*GLOBAL_HOOKS, *(getattr(module, kind) for module in modules for kind in HOOKS), *map(vars, modules)]
        self.members = [
            part.values() for module in modules for part in (module._modules, module._parameters, module._buffers) if part
        ]
        self.snapshot = self.observe()

    def observe(self) -> Any:
        return (
            sum(map(len, self.sized)),
            [id(member) for members in self.members for member in members],
            list(map(th.Tensor.data_ptr, self.tensors)),
            [(p.requires_grad and not (p._backward_hooks or p._post_accumulate_grad_hooks)) for p in self.parameters],
        )

    def changed(self) -> bool:
        return self.observe() != self.snapshot
