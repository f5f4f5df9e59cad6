"""Tell whether two runs had the same settings."""

import functools
import hashlib
import inspect
import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from sb3_primaldual import PrimalDualAC
from sb3_primaldual.settings import Derived


def describe(value: Any) -> Any:
    """Turn ``value`` into JSON data that is the same in every process, and changes when ``value`` does."""
    if isinstance(value, np.ndarray | np.generic):
        return describe(value.tolist())
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {str(key): describe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [describe(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(describe, value), key=str)
    if isinstance(value, functools.partial):
        return describe([value.func, value.args, value.keywords])
    if inspect.isfunction(value):
        # Every lambda has the same name, so a schedule is known by its code and the numbers that it uses.
        outer = inspect.getclosurevars(value)
        numbers = {key: item for key, item in {**outer.globals, **outer.nonlocals}.items() if isinstance(item, int | float)}
        return f"{value.__name__} {fingerprint(describe([value.__code__, value.__defaults__, numbers]))}"
    if inspect.iscode(value):
        return describe([value.co_code, value.co_consts, value.co_names])
    if inspect.isclass(value):
        return f"{value.__module__}.{value.__qualname__}"
    return {describe(type(value)): describe(vars(value))} if hasattr(value, "__dict__") else repr(value)


def fingerprint(description: Any) -> str:
    return hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()[:10]


def defaults_in_force(hyperparams: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults of ``PrimalDualAC`` and its policy that ``hyperparams`` leaves standing.

    Only those, so that retuning a default keeps the runs of a preset that never used it.
    """
    defaults = default_arguments(PrimalDualAC)
    defaults |= {name: value.default for name, value in vars(PrimalDualAC).items() if isinstance(value, Derived)}
    defaults = {name: value for name, value in defaults.items() if hyperparams.get(name) is None}

    policy = PrimalDualAC.policy_aliases.get(hyperparams["policy"], hyperparams["policy"])
    our_classes = [cls for cls in getattr(policy, "__mro__", ()) if cls.__module__.startswith("sb3_primaldual.")]
    given = hyperparams["policy_kwargs"] if isinstance(hyperparams.get("policy_kwargs"), dict) else {}
    policy_defaults = {name: value for cls in reversed(our_classes) for name, value in default_arguments(cls).items()}
    return defaults | {"policy_defaults": {name: value for name, value in policy_defaults.items() if name not in given}}


def default_arguments(function: Callable[..., Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters.values()
    return {each.name: each.default for each in parameters if each.default is not each.empty and each.name[0] != "_"}
