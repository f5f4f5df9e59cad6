"""One optimiser for each of π, V and Q, also after the user has replaced one."""

import copy
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch as th

from sb3_primaldual.anatomy import split_parameters
from sb3_primaldual.policies import OPTIMIZERS, ScaledPolicy

# With an ε of 0, Adam divides 0 by 0 for a weight that has had no gradient, as behind an idle ReLU.
LEAST_EPS = 1e-12

type Layout = dict[str, tuple[type, dict[str, Any], list[list[str]]]]  # each one's class, defaults and groups of names


def parameters_of(optimizer: th.optim.Optimizer) -> list[th.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def build(policy: ScaledPolicy, rates: dict[str, float]) -> None:
    """What π and V share goes with π."""
    sides = split_parameters(policy)
    sides["pi"] += sides["shared"]
    for name in policy.network_names:
        optimizer = policy.optimizer_class([{"params": sides[name]}], lr=rates[name], **policy.optimizer_kwargs)  # type: ignore[call-arg]
        setattr(policy, OPTIMIZERS[name], optimizer)


def _keep(optimizer: th.optim.Optimizer, kept: set[th.Tensor]) -> None:
    groups = [group | {"params": [each for each in group["params"] if each in kept]} for group in optimizer.param_groups]
    optimizer.param_groups = [group for group in groups if group["params"]] or groups[:1]
    optimizer.state = defaultdict(dict, {each: state for each, state in optimizer.state.items() if each in kept})


def separate(policy: ScaledPolicy) -> None:
    """Split an optimiser that holds the whole policy, as PPO's does, into several of its kind. Nothing is stepped twice."""
    held = [id(parameter) for optimizer in policy.optimizers.values() for parameter in parameters_of(optimizer)]
    if len(held) == len({*held}):
        return
    sides = split_parameters(policy)
    for name in policy.network_names[1:]:
        if not (critic := {*sides[name]}).isdisjoint(parameters_of(policy.optimizer)):
            setattr(policy, OPTIMIZERS[name], copy.copy(policy.optimizer))
        _keep(policy.optimizers[name], critic)
        _keep(policy.optimizer, {*parameters_of(policy.optimizer)} - critic)


def set_rate(optimizer: th.optim.Optimizer, rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = rate
        if isinstance(eps := group.get("eps"), int | float | th.Tensor) and eps == 0:
            group["eps"] = LEAST_EPS


@contextmanager
def averaging(optimizer: th.optim.Optimizer, share: float) -> Iterator[None]:
    """The parameters are a running mean of the optimiser's iterates. Within the block they are the latest one.

    Its lead over the mean is kept in the optimiser's state, so it is saved, and an edit of the weights moves both.

    :param share: How far the mean then moves towards that iterate.
    """
    learning = [each for group in optimizer.param_groups if group["lr"] for each in group["params"] if each.requires_grad]
    means = [parameter.detach().clone() for parameter in learning]
    try:
        for parameter in learning:
            parameter.data.add_(optimizer.state.get(parameter, {}).get("lead", 0))
        yield
    finally:
        for parameter, mean in zip(learning, means, strict=True):
            lead = parameter.data - mean
            if state := optimizer.state.get(parameter):  # an optimiser sets up a state only while it is empty
                parameter.data.copy_(mean.add_(lead, alpha=share))
                state.setdefault("lead", lead).copy_(lead.mul_(1 - share))


def move(policy: Any, device: th.device) -> None:
    policy.to(device)
    for optimizer in policy.optimizers.values() if isinstance(policy, ScaledPolicy) else ():
        optimizer.load_state_dict(optimizer.state_dict())  # which puts the state where the parameters are


def layout(policy: ScaledPolicy) -> Layout:
    names: dict[th.Tensor, str] = {parameter: name for name, parameter in policy.named_parameters()}
    return {
        OPTIMIZERS[network]: (
            type(each),
            each.defaults,
            [[names[p] for p in group["params"] if p in names] for group in each.param_groups],
        )
        for network, each in policy.optimizers.items()
    }


def rebuild(policy: ScaledPolicy, saved: Layout) -> None:
    """Make optimisers as unpickling would, since their constructors differ."""
    parameters = dict(policy.named_parameters())
    for attribute, (kind, defaults, groups) in saved.items():
        optimizer: Any = object.__new__(kind)
        members = [{"params": [parameters[name] for name in names if name in parameters]} for names in groups]
        th.optim.Optimizer.__init__(optimizer, members, defaults)
        setattr(policy, attribute, optimizer)


def state_fits(optimizer: th.optim.Optimizer, state: dict[str, Any]) -> bool:
    """Whether ``state`` came from an optimiser of this kind, over as many parameters."""
    ours, theirs = ([len(group["params"]) for group in groups] for groups in (optimizer.param_groups, state["param_groups"]))
    # Not every option: torch adds new ones, and fills them in for an older state.
    options = optimizer.defaults.keys() & {"betas", "alpha", "momentum", "eps"}
    return ours == theirs and all(options <= group.keys() for group in state["param_groups"])
