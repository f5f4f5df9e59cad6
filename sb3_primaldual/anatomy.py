"""Finding out how a policy is put together. Autograd tells, since names do not in a custom one."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_action_dim
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor
from torch import nn

from sb3_primaldual.observations import map_parts


def extractors(policy: Any) -> list[nn.Module]:
    return list(dict.fromkeys([policy.features_extractor, policy.pi_features_extractor, policy.vf_features_extractor]))


def has_stock_extractors(policy: Any) -> bool:
    """Whether the features are the parts of the observation, flattened and laid side by side."""
    return all(type(each) in (FlattenExtractor, CombinedExtractor) for each in extractors(policy))


def forget_graph(policy: Any) -> None:
    """SB3's distribution object keeps its last tensors, and a policy that holds a graph cannot be deep-copied."""
    vars(policy.action_dist).pop("distribution", None)


@contextmanager
def _trial(policy: Any) -> Iterator[tuple[Any, th.Tensor]]:
    """Give an observation and an action for a pass that leaves no trace."""
    space, training = policy.observation_space, policy.training
    with th.inference_mode(False), th.enable_grad():
        layout = dict(space.spaces) if isinstance(space, spaces.Dict) else space
        observation = map_parts(lambda _, part: th.zeros((1, *part.shape), device=policy.device), layout)
        shape = (1,) if isinstance(policy.action_space, spaces.Discrete) else (1, get_action_dim(policy.action_space))
        policy.set_training_mode(False)
        try:
            yield observation, th.zeros(shape, device=policy.device)
        finally:
            policy.set_training_mode(training)
            forget_graph(policy)


def _reached(outputs: list[th.Tensor], inputs: list[th.Tensor]) -> list[bool]:
    total: Any = sum(output.sum() for output in outputs)
    if not total.requires_grad:
        return [False] * len(inputs)
    return [grad is not None for grad in th.autograd.grad(total, inputs, allow_unused=True, retain_graph=True)]


def split_parameters(policy: Any) -> dict[str, list[th.Tensor]]:
    """Return the parameters of ``"pi"`` alone, of ``"v"`` alone, those that they have ``"shared"``, and those of ``"q"``."""
    of_q = dict.fromkeys(policy.q_net.parameters() if policy.q_net else ())
    parameters: list[th.Tensor] = [parameter for parameter in policy.parameters() if parameter not in of_q]
    with _trial(policy) as (observation, action), ExitStack() as undo:
        for parameter in parameters:
            undo.callback(parameter.requires_grad_, parameter.requires_grad)
            parameter.requires_grad_()
        value, log_prob, _ = policy.evaluate_actions(observation, action)
        uses = list(zip(parameters, _reached([value], parameters), _reached([log_prob], parameters), strict=True))
    sides = {"pi": [], "v": [], "shared": [], "q": list(of_q)}
    for parameter, in_v, in_pi in uses:
        sides["pi" if not in_v else "shared" if in_pi else "v"].append(parameter)
    return sides


def is_plain_linear(module: Any) -> bool:
    return type(module) is nn.Linear and all(isinstance(each, nn.Parameter) for each in (module.weight, module.bias))


def first_layers(policy: Any) -> list[nn.Linear]:
    """The linear layers that read the flattened observation, if nothing else reads it and they read nothing else."""
    if not has_stock_extractors(policy):
        return []
    features: list[th.Tensor] = []
    readers: dict[nn.Linear, None] = {}
    others = set()

    def mark(_extractor: nn.Module, _inputs: Any, output: th.Tensor) -> th.Tensor:
        features.append(output.detach().requires_grad_())
        return features[-1]

    def cut(layer: nn.Linear, inputs: tuple[th.Tensor]) -> th.Tensor:
        if any(inputs[0] is each for each in features):
            readers[layer] = None
            return inputs[0].detach()
        others.add(layer)
        return inputs[0]

    with _trial(policy) as (observation, action), ExitStack() as hooks:
        for extractor in extractors(policy):
            hooks.enter_context(extractor.register_forward_hook(mark))
        for layer in filter(is_plain_linear, policy.modules()):
            hooks.enter_context(layer.register_forward_pre_hook(cut, prepend=True))
        outputs = [*policy.evaluate_actions(observation, action)[:2], *policy.forward(observation, deterministic=True)[1:]]
        leaks = not features or any(_reached(outputs, features))
    return [] if leaks or others & readers.keys() else [*readers, *(policy.q_net.first_layers() if policy.q_net else ())]
