"""Checks on what users pass to ``PrimalDualAC``, and the settings that follow others when left unset."""

import difflib
import math
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from numbers import Integral, Real
from typing import Any

import numpy as np
import psutil
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.utils import FloatSchedule

from sb3_primaldual import critics
from sb3_primaldual.buffers import WindowBuffer
from sb3_primaldual.errors import MissingCodeError
from sb3_primaldual.observations import observation_bytes, parts

EQUIVALENTS = {
    "n_epochs": "gradient_steps, the number of minibatch updates after each rollout",
    "clip_range": "kl_coef, the weight of KL(π_old ‖ π): a larger one takes smaller steps",
    "target_kl": "kl_coef, the weight of KL(π_old ‖ π): a larger one takes smaller steps",
    "vf_coef": "value_learning_rate, since V has an optimiser of its own (penalty_coef weighs its squared error)",
    "clip_range_vf": "value_learning_rate",
    "use_rms_prop": "policy_kwargs=dict(optimizer_class=torch.optim.RMSprop)",
    "rms_prop_eps": "policy_kwargs=dict(optimizer_kwargs=dict(eps=...))",
    "buffer_size": "window_size",
    "one_minus_gamma": "gamma: pass gamma=1 - one_minus_gamma",
    "one_minus_gae_lambda": "gae_lambda: pass gae_lambda=1 - one_minus_gae_lambda",
}
NO_EQUIVALENT = dict.fromkeys(
    ("replay_buffer_class", "replay_buffer_kwargs", "n_sampled_goal", "goal_selection_strategy"),
    "Its window cannot relabel goals as HerReplayBuffer does. For HER, use SAC, TD3 or DQN.",
)
RECURRENT = "{} is recurrent, and PrimalDualAC needs a feed-forward policy. Use VecFrameStack, or sb3-contrib's RecurrentPPO."
# These shape the policy or the window when the model is built.
FIXED = {"critic", "use_sde", "policy_class", "policy_kwargs", "rollout_buffer_class", "rollout_buffer_kwargs"}
FIXED |= {"observation_space", "action_space"}
COUNTS = ("n_steps", "window_size", "gradient_steps", "sequence_length")
OPTIONAL_COUNTS = ("batch_size", "rate_decay_steps", "noise_decay_steps")
FRACTIONS = ("gamma", "gae_lambda", "advantage_lambda", "next_value_grad")
WEIGHTS = ("linear_coef", "penalty_coef", "kl_coef", "barrier_coef", "min_std")
RATES = ("learning_rate", "value_learning_rate")
SWITCHES = ("normalize_advantage", "normalize_observation", "normalize_reward", "discount_occupancy", "use_sde")
WINDOW_BYTES = min(2**30, psutil.virtual_memory().total // 8)  # of observations, unless the window's size is given


def usual_n_steps(n_envs: int) -> int:
    return max(1, 32 // n_envs)


def steps_that_fit(most: int, space: spaces.Space) -> int:
    return max(1, min(most, WINDOW_BYTES // observation_bytes(space)))


def usual_ent_coef(model: Any) -> float:
    if model._over_q and model._built:
        return math.exp(model.policy.q_net.log_ent_coef)
    return 0.02 if isinstance(model.action_space, spaces.Box) else 0.0


class Derived:
    """A setting that reads as ``default(model)`` while it is ``unset``. It is saved so, and follows a new env too."""

    def __init__(self, default: Callable[[Any], float], unset: str | None = None) -> None:
        self.default, self.unset = default, unset

    def is_unset(self, value: Any) -> bool:
        return isinstance(value, type(self.unset)) and value == self.unset

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, model: Any, owner: type | None = None) -> Any:
        if model is None:
            return self
        value = vars(model)[self.name]
        return self.default(model) if self.is_unset(value) else value

    def __set__(self, model: Any, value: float | None) -> None:
        vars(model)[self.name] = value


class ScheduleOf:
    """A rate as a schedule. Assigning to it sets the rate, so that the two cannot disagree."""

    def __init__(self, rate: str) -> None:
        self.rate = rate

    def __get__(self, model: Any, owner: type | None = None) -> Any:
        return self if model is None else FloatSchedule(getattr(model, self.rate))

    def __set__(self, model: Any, schedule: Callable[[float], float]) -> None:
        setattr(model, self.rate, schedule)


def refuse_unknown(names: Collection[str], known: Collection[str]) -> None:
    for name in names:
        if name in EQUIVALENTS:
            raise ValueError(f"PrimalDualAC has no {name}. Its equivalent is {EQUIVALENTS[name]}.")
        if name in NO_EQUIVALENT:
            raise ValueError(f"PrimalDualAC has no {name}. {NO_EQUIVALENT[name]}")
        if name not in known:
            hint = "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(name, list(known), n=1))
            raise ValueError(f"PrimalDualAC has no setting {name!r}.{hint}")


def _check(name: str, value: Any, kind: type, lowest: float, highest: float, expected: str) -> None:
    if isinstance(value, bool) or not isinstance(value, kind) or not lowest <= value <= highest:  # type: ignore[operator]
        raise ValueError(f"{name} must be {expected}, not {value!r}.")


def checked_rate(name: str, rate: Any) -> float:
    _check(name, rate, Real, 0, 1e6, "a number from 0 to 1e6, or a schedule that returns one")
    return float(rate)


def first_rate(name: str, rate: Any) -> float:
    """A schedule that could not be loaded raises when training asks it, and not before."""
    with suppress(MissingCodeError):
        return checked_rate(name, float(rate(1.0)) if callable(rate) else rate)
    return 0.0


def _check_switch(name: str, value: Any) -> None:
    if not isinstance(value, (bool, np.bool_)):
        raise ValueError(f"{name} must be True or False, not {value!r}.")


def _within(kind: type, lowest: float, highest: float, expected: str) -> Callable[[str, Any], None]:
    return partial(_check, kind=kind, lowest=lowest, highest=highest, expected=expected)


_check_count = _within(Integral, 1, math.inf, "a whole number of at least 1")
CHECKED: dict[str, Callable[[str, Any], Any]] = {
    **dict.fromkeys(COUNTS, _check_count),
    **dict.fromkeys(OPTIONAL_COUNTS, lambda name, value: value is None or _check_count(name, value)),
    **dict.fromkeys(FRACTIONS, _within(Real, 0, 1, "a number from 0 to 1")),
    **dict.fromkeys(WEIGHTS, _within(Real, 0, 1e30, "a finite number of at least 0")),
    **dict.fromkeys(RATES, first_rate),
    **dict.fromkeys(SWITCHES, _check_switch),
    "ent_coef": _within(Real, -1e30, 1e30, "a finite number"),
    "max_grad_norm": _within(Real, math.ulp(0), math.inf, "above 0 (float('inf') turns clipping off)"),
    "sde_sample_freq": _within(Integral, -1, math.inf, "-1 or a whole number of steps"),
}


WATCHED = {*CHECKED, *FIXED, *EQUIVALENTS, "env", "seed", "device", "stats_window_size"}


def check_settings(model: Any) -> None:
    for name, check in CHECKED.items():
        check(name, getattr(model, name))
    if model.linear_coef == model.penalty_coef == 0:
        raise ValueError("linear_coef and penalty_coef are both 0, which leaves the value network nothing to learn from.")


def check_assignment(model: Any, name: str, value: Any) -> None:
    """Refuse a value that a built model could not use."""
    if name in EQUIVALENTS:
        refuse_unknown([name], ())
    if name in FIXED and value != getattr(model, name):
        raise ValueError(f"{name} cannot change once the model is built. Build a new one, and copy this one's parameters.")
    derived = getattr(type(model), name, None)
    if name in CHECKED and not (isinstance(derived, Derived) and derived.is_unset(value)):
        CHECKED[name](name, value)
        if name in critics.V_SETTINGS and model._over_q:
            raise ValueError(critics.NOT_OVER_Q.format(name))


def check_classes(policy_class: type, buffer_class: Any) -> None:
    if hasattr(policy_class, "_process_sequence"):
        raise ValueError(RECURRENT.format(policy_class.__name__))
    if not issubclass(policy_class, ActorCriticPolicy):
        raise ValueError(f"The policy must be an ActorCriticPolicy, which {policy_class.__name__} is not.")
    if not issubclass(buffer_class, WindowBuffer):
        raise ValueError(f"rollout_buffer_class must extend WindowBuffer, which {buffer_class.__name__} does not.")


def check_policy(policy: Any, model: Any) -> None:
    """Check a policy that the user has assigned to a built model."""
    check_classes(type(policy), type(model.rollout_buffer))
    critics.check(model, policy)
    for name in ("observation_space", "action_space", "use_sde"):
        if getattr(policy, name) != getattr(model, name):
            raise ValueError(f"The policy's {name} is {getattr(policy, name)}, and the model's is {getattr(model, name)}.")


def check_spaces(observation_space: spaces.Space, action_space: spaces.Space) -> None:
    """Refuse the spaces on which SB3's policies would give invalid actions or misread observations."""
    if not isinstance(action_space, (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)):
        raise ValueError(f"Actions must be Box, Discrete, MultiDiscrete or MultiBinary, not {action_space}.")
    if isinstance(action_space, spaces.Box) and not np.issubdtype(action_space.dtype, np.floating):
        raise ValueError(f"The action space {action_space} holds integers. Use Discrete or MultiDiscrete.")
    for space in (action_space, *parts(observation_space).values()):
        if isinstance(space, (spaces.Discrete, spaces.MultiDiscrete)) and np.any(getattr(space, "start", 0)):
            raise ValueError(f"{space} has a start other than 0. Shift it with a wrapper.")
        if isinstance(space, spaces.MultiDiscrete) and space.nvec.ndim > 1:
            raise ValueError(f"{space} has more than one axis. Flatten it with a wrapper.")
