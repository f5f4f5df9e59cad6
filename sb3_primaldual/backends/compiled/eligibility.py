"""Whether the kernels compute exactly what a policy and its optimisers would, and whether that has changed since."""

from collections.abc import Iterable
from itertools import chain
from typing import Any, cast

import numba
import torch as th
from gymnasium import spaces
from stable_baselines3.common.distributions import (
    CategoricalDistribution,
    DiagGaussianDistribution,
    MultiCategoricalDistribution,
    make_proba_distribution,
)
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, MlpExtractor
from torch import nn
from torch.nn.modules import module as torch_module
from torch.optim import optimizer as torch_optimizer

from sb3_primaldual.anatomy import has_stock_extractors
from sb3_primaldual.backends.compiled import mlp
from sb3_primaldual.bounded_gaussian import BoundedGaussianDistribution
from sb3_primaldual.observations import parts
from sb3_primaldual.policies import ScaledPolicy
from sb3_primaldual.q_networks import QNetworks
from sb3_primaldual.scales import ActionUnits, Moments, Scales

POLICY_METHODS = (
    *("__call__", "forward", "_predict", "predict_values", "evaluate_actions", "get_distribution"),
    *("extract_features", "_get_action_dist_from_latent", "obs_to_tensor", "predict"),
)
ACTIVATIONS: dict[type, int] = {nn.ReLU: mlp.RELU, nn.Tanh: mlp.TANH, nn.Identity: mlp.IDENTITY}
ACTIVATIONS |= {nn.ELU: mlp.ELU, nn.SiLU: mlp.SILU, nn.GELU: mlp.GELU, nn.LeakyReLU: mlp.LEAKY_RELU}
ACTIVATION_OPTIONS = {
    "alpha": 1.0,
    "negative_slope": 0.01,
    "approximate": "none",
}  # torch's defaults, which the kernels assume
MODULES = {*ACTIVATIONS, nn.Linear, nn.LayerNorm, nn.Sequential, nn.Flatten, nn.ModuleList, nn.ModuleDict}
MODULES |= {FlattenExtractor, CombinedExtractor, MlpExtractor, Scales, Moments, ActionUnits, QNetworks}
DISTRIBUTIONS = (CategoricalDistribution, MultiCategoricalDistribution, DiagGaussianDistribution)
HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
GLOBAL_HOOKS = [getattr(torch_module, f"_global{name}") for name in HOOKS]
GLOBAL_OPTIMIZER_HOOKS = [torch_optimizer._global_optimizer_pre_hooks, torch_optimizer._global_optimizer_post_hooks]
ADAM_OPTIONS = ("weight_decay", "amsgrad", "maximize", "capturable", "differentiable")

Layer = tuple[nn.Linear, float, int]  # with its LayerNorm's epsilon, or 0, and its activation


class NotCompilable(Exception):
    """Its message says why the general path runs."""


def _require(condition: Any, reason: str) -> None:
    if not condition:
        raise NotCompilable(reason)


def _has_kernel(activation: nn.Module) -> bool:
    usual = all(vars(activation).get(name, value) == value for name, value in ACTIVATION_OPTIONS.items())
    return usual and type(activation) in ACTIVATIONS


def _layers(modules: Iterable[nn.Module], width: int, n_outputs: int) -> list[Layer]:
    """Group modules as Linear, LayerNorm, activation. The sizes must fit, since the kernels check no bounds."""
    layers: list[Layer] = []
    for module in modules:
        linear, eps, activation = layers[-1] if layers else (None, 0.0, mlp.IDENTITY)
        plain_norm = isinstance(module, nn.LayerNorm) and module.eps > 0 and not module.elementwise_affine
        if isinstance(module, nn.Linear) and module.bias is not None:
            _require(module.weight.shape == (len(module.bias), width), f"{module} does not fit its input")
            layers.append((module, 0.0, mlp.IDENTITY))
            width = len(module.bias)
        elif linear and plain_norm and not (eps or activation):
            layers[-1] = (linear, cast(nn.LayerNorm, module).eps, activation)
        elif linear and _has_kernel(module) and not activation:
            layers[-1] = (linear, eps, ACTIVATIONS[type(module)])
        else:
            raise NotCompilable(f"{module} has no kernel in that place")
    _require(width == n_outputs, "the last layer does not fit the action space")
    return layers


def _stock_distribution(policy: Any) -> bool:
    """Whether ``action_dist`` is what SB3 builds for this action space, with no method or size replaced."""
    found = policy.action_dist
    if policy.q_net and policy.q_net.continuous:
        return type(found) is BoundedGaussianDistribution and vars(found).keys() <= {"action_dim", "units", "distribution"}
    if type(found) not in DISTRIBUTIONS:
        return False
    expected = make_proba_distribution(policy.action_space)
    settings = {name: value for name, value in vars(found).items() if name != "distribution"}
    return type(found) is type(expected) and settings == vars(expected) and not policy.squash_output


def read_layers(policy: Any) -> dict[str, list[list[Layer]]]:
    """Return the layers of each copy of each network, or raise ``NotCompilable``."""
    _require(not numba.config.DISABLE_JIT, "NUMBA_DISABLE_JIT is set")
    _require(isinstance(policy, ScaledPolicy), f"the policy is a {type(policy).__name__}")
    for name in POLICY_METHODS:
        owners = {owner for owner in type(policy).__mro__ if name in vars(owner)}
        _require(name not in vars(policy) and owners <= {*ScaledPolicy.__mro__}, f"the policy overrides {name}()")
    space = policy.observation_space
    images = [part for part in parts(space).values() if is_image_space(part, normalized_image=not policy.normalize_images)]
    _require(not images, "the observations hold an image")
    _require(_stock_distribution(policy), f"{type(policy.action_dist).__name__} has no kernel here")
    _require(not any(GLOBAL_HOOKS), "a global module hook is registered")

    own_hooks = policy.scales.hooks()
    for name, module in policy.named_modules():
        hooks = [hook for kind in HOOKS for hook in getattr(module, kind).values()]
        _require(hooks == own_hooks.get(module, []), f"{name or 'the policy'} has a hook")
        known = module is policy or (type(module) in MODULES and "forward" not in vars(module))
        _require(known, f"{name} ({type(module).__name__}) has no kernel")
    bodies = [getattr(policy.mlp_extractor, name, None) for name in ("policy_net", "value_net")]
    plain = has_stock_extractors(policy) and all(type(body) is nn.Sequential for body in bodies)
    _require(plain, "the extractors are not SB3's plain ones")

    for name, tensor in (*policy.named_parameters(), *policy.named_buffers()):
        _require(tensor.is_cpu, f"the policy is on {tensor.device}")
        _require(tensor.dtype == th.float32 and tensor.is_contiguous(), f"{name} is not contiguous float32")
    for name, parameter in policy.named_parameters():
        _require(parameter.requires_grad, f"{name} is frozen")
        _require(not (parameter._backward_hooks or parameter._post_accumulate_grad_hooks), f"{name} has a hook")

    n_inputs, n_outputs = spaces.flatdim(space), spaces.flatdim(policy.action_space)
    bounded = bool(policy.q_net and policy.q_net.continuous)
    networks = {
        "pi": [_layers([*policy.mlp_extractor.policy_net, policy.action_net], n_inputs, n_outputs * (1 + bounded))],
        "v": [_layers([*policy.mlp_extractor.value_net, policy.value_net], n_inputs, 1)],
    }
    if policy.q_net:
        sizes = (n_inputs + n_outputs, 1) if bounded else (n_inputs, n_outputs)
        networks |= {name: [_layers(each, *sizes) for each in getattr(policy.q_net, name)] for name in ("q", "slow")}
        shapes = [[[linear.weight.shape for linear, _, _ in each] for each in networks[name]] for name in ("q", "slow")]
        _require(shapes[0] == shapes[1], "Q and its slow copies differ in shape")
    copies = list(chain.from_iterable(networks.values()))
    tensors = [tensor.data_ptr() for layers in copies for linear, _, _ in layers for tensor in (linear.weight, linear.bias)]
    _require(len(set(tensors)) == len(tensors), "layers share weights")
    if isinstance(policy.action_space, spaces.Box):
        _require(policy.log_std.shape == (n_outputs,), "log_std has another shape")
    _require({layers[0][0] for layers in copies} == {*policy.scales.first_layers}, "the first layers have changed")
    return networks


def check_optimizer(optimizer: Any, parameters: list[th.Tensor]) -> None:
    """Raise ``NotCompilable`` unless ``optimizer`` is plain Adam over exactly these parameters."""
    if type(optimizer) is not th.optim.Adam or "step" in vars(optimizer):
        raise NotCompilable(f"the optimiser ({type(optimizer).__name__}) is not plain Adam")
    hooked = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks or any(GLOBAL_OPTIMIZER_HOOKS)
    _require(not hooked, "the optimiser has a hook")
    group, *others = optimizer.param_groups
    _require(not others and {*map(id, group["params"])} == {*map(id, parameters)}, "the optimiser has other parameter groups")
    for option in filter(group.get, ADAM_OPTIONS):
        raise NotCompilable(f"Adam's {option} is set")


class Watch:
    """Tells in a few microseconds whether a policy's structure, hooks or storage changed. In-place edits need no watching."""

    def __init__(self, policy: Any) -> None:
        self.policy, self.distribution, modules = policy, policy.action_dist, list(policy.modules())
        self.parameters = list(policy.parameters())
        self.tensors = [*self.parameters, *policy.buffers()]
        # Holding the old storage keeps its address from being reused, and the kernels' pointers valid.
        self.storage = [tensor.detach() for tensor in self.tensors]
        tables = [*GLOBAL_HOOKS, *(getattr(module, kind) for module in modules for kind in (*HOOKS, "_modules"))]
        self.empty, self.filled = [table for table in tables if not table], [table for table in tables if table]
        self.copies = list(map(dict, self.filled))
        self.attributes = list(map(vars, modules))
        self.options = [(table, name) for table in self.attributes for name in ACTIVATION_OPTIONS if name in table]
        self.members = [table.values() for module in modules for table in (module._parameters, module._buffers) if table]
        self.snapshot = self.observe()

    def observe(self) -> Any:
        return (
            sum(map(len, self.attributes)),
            [table.get(name) for table, name in self.options],
            len(attributes := vars(self.distribution)) - ("distribution" in attributes),
            [*map(id, chain.from_iterable(self.members))],
            [*map(th.Tensor.data_ptr, self.tensors)],
            [(p.requires_grad and not (p._backward_hooks or p._post_accumulate_grad_hooks)) for p in self.parameters],
        )

    def changed(self, policy: Any) -> bool:
        replaced = policy is not self.policy or policy.action_dist is not self.distribution
        return replaced or any(self.empty) or self.filled != self.copies or self.observe() != self.snapshot
