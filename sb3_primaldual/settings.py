"""Checks on what users pass to ``PrimalDualAC``, and the settings that follow others when left unset."""

import difflib
import math
from collections.abc import Callable, Collection
from numbers import Integral, Real
from typing import Any

import numpy as np
from gymnasium import spaces

EQUIVALENTS = {
    "n_epochs": "gradient_steps, the number of minibatch updates after each rollout",
    "clip_range": "kl_coef, the weight of KL(π_old ‖ π): a larger one takes smaller steps",
    "target_kl": "kl_coef, the weight of KL(π_old ‖ π): a larger one takes smaller steps",
    "vf_coef": "value_learning_rate, since V has an optimiser of its own (penalty_coef weighs its squared error)",
    "clip_range_vf": "value_learning_rate",
    "use_rms_prop": "policy_kwargs=dict(optimizer_class=torch.optim.RMSprop)",
    "rms_prop_eps": "policy_kwargs=dict(optimizer_kwargs=dict(eps=...))",
    "buffer_size": "window_size",
}
COUNTS = ("n_steps", "window_size", "gradient_steps", "sequence_length")
OPTIONAL_COUNTS = ("batch_size", "rate_decay_steps", "noise_decay_steps")
FRACTIONS = ("gamma", "gae_lambda", "advantage_lambda", "next_value_grad")
WEIGHTS = ("linear_coef", "penalty_coef", "kl_coef", "barrier_coef", "min_std")
RATES = ("learning_rate", "value_learning_rate")
SWITCHES = ("normalize_advantage", "normalize_observation", "normalize_reward", "discount_occupancy", "use_sde")


class Derived:
    """A setting that reads as ``default(model)`` while it is None. It is saved as None, so it follows a new env too."""

    def __init__(self, default: Callable[[Any], float]) -> None:
        self.default = default

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, model: Any, owner: type | None = None) -> Any:
        if model is None:
            return self
        value = vars(model)[self.name]
        return self.default(model) if value is None else value

    def __set__(self, model: Any, value: float | None) -> None:
        vars(model)[self.name] = value


def refuse_unknown(names: Collection[str], known: Collection[str]) -> None:
    for name in names:
        if name in EQUIVALENTS:
            raise ValueError(f"PrimalDualAC has no {name}. Its equivalent is {EQUIVALENTS[name]}.")
        if name not in known:
            hint = "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(name, list(known), n=1))
            raise ValueError(f"PrimalDualAC has no setting {name!r}.{hint}")


def _check(name: str, value: Any, kind: type, lowest: float, highest: float, expected: str) -> None:
    if isinstance(value, bool) or not isinstance(value, kind) or not lowest <= value <= highest:  # type: ignore[operator]
        raise ValueError(f"{name} must be {expected}, not {value!r}.")


def checked_rate(name: str, rate: Any) -> float:
    _check(name, rate, Real, 0, 1e6, "a number from 0 to 1e6, or a schedule that returns one")
    return float(rate)


def check_settings(model: Any) -> None:
    for name in (*COUNTS, *(name for name in OPTIONAL_COUNTS if getattr(model, name) is not None)):
        _check(name, getattr(model, name), Integral, 1, math.inf, "a whole number of at least 1")
    for name in FRACTIONS:
        _check(name, getattr(model, name), Real, 0, 1, "a number from 0 to 1")
    for name in WEIGHTS:
        _check(name, getattr(model, name), Real, 0, 1e30, "a finite number of at least 0")
    for name in RATES:
        rate = getattr(model, name)
        checked_rate(name, float(rate(1.0)) if callable(rate) else rate)
    for name in SWITCHES:
        if not isinstance(getattr(model, name), (bool, np.bool_)):
            raise ValueError(f"{name} must be True or False, not {getattr(model, name)!r}.")
    _check("ent_coef", model.ent_coef, Real, -1e30, 1e30, "a finite number")
    _check("max_grad_norm", model.max_grad_norm, Real, math.ulp(0), math.inf, "above 0 (float('inf') turns clipping off)")
    _check("sde_sample_freq", model.sde_sample_freq, Integral, -1, math.inf, "-1 or a whole number of steps")
    if model.linear_coef == model.penalty_coef == 0:
        raise ValueError("linear_coef and penalty_coef are both 0, which leaves the value network nothing to learn from.")


def check_spaces(observation_space: spaces.Space, action_space: spaces.Space) -> None:
    """Refuse the spaces on which SB3's policies would give invalid actions or misread observations."""
    if not isinstance(action_space, (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)):
        raise ValueError(f"Actions must be Box, Discrete, MultiDiscrete or MultiBinary, not {action_space}.")
    if isinstance(action_space, spaces.Box) and not np.issubdtype(action_space.dtype, np.floating):
        raise ValueError(f"The action space {action_space} holds integers. Use Discrete or MultiDiscrete.")
    observed = observation_space.values() if isinstance(observation_space, spaces.Dict) else [observation_space]
    for space in (action_space, *observed):
        if isinstance(space, (spaces.Discrete, spaces.MultiDiscrete)) and np.any(getattr(space, "start", 0)):
            raise ValueError(f"{space} has a start other than 0. Shift it with a wrapper.")
        if isinstance(space, spaces.MultiDiscrete) and space.nvec.ndim > 1:
            raise ValueError(f"{space} has more than one axis. Flatten it with a wrapper.")
