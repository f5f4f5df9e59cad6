"""Turn an entry of a Zoo hyperparameter file into arguments that ``PrimalDualAC`` takes."""

import copy
import inspect
import math
from collections.abc import Mapping
from typing import Any, get_args

lazy from rl_zoo3.utils import linear_schedule

from sb3_primaldual.zoo.search_space import COMPLEMENTS
lazy from sb3_primaldual import PrimalDualAC, presets
lazy from sb3_primaldual.settings import RATES, refuse_unknown

LINEAR_PREFIX = "lin_"
REQUIRED_KEYS = ("policy", "n_timesteps")
# The Zoo passes these from its command line, so a file cannot.
COMMAND_LINE_ARGUMENTS = ("env", "seed", "verbose", "device", "tensorboard_log")
ZOO_KEY_TYPES = {
    **dict.fromkeys(("n_timesteps", "n_envs", "frame_stack"), int),
    **dict.fromkeys(("normalize", "env_wrapper", "vec_env_wrapper", "env_kwargs", "monitor_kwargs", "callback"), object),
}


def resolve_entry(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Expand ``preset``, refuse unknown keys, and read numbers however YAML spelt them. Returns an independent copy.

    :param layers: An entry, then whatever overrides it.
    """
    entry = {key: value for layer in layers for key, value in _without_complements(layer).items()}
    if "preset" in entry:
        entry = {**_preset(entry.pop("preset")), **entry}
    key_types = _key_types()
    for key in entry:
        if key in COMMAND_LINE_ARGUMENTS:
            raise ValueError(f"{key!r} is set on the command line, not among the hyperparameters.")
    refuse_unknown(list(map(str, entry)), [*key_types, "preset"])
    require_keys(entry)
    return {key: _read_value(key, value, key_types[key]) for key, value in copy.deepcopy(entry).items()}


def require_keys(entry: dict[str, Any]) -> None:
    for key in REQUIRED_KEYS:
        if key not in entry:
            raise ValueError(f"The hyperparameters lack {key!r}, which the Zoo needs in every entry.")


def build_rates(hyperparams: dict[str, Any]) -> dict[str, Any]:
    """The rates among ``hyperparams``, with ``lin_3e-4`` turned into a schedule."""
    return {
        key: linear_schedule(value.removeprefix(LINEAR_PREFIX)) if isinstance(value, str) else value
        for key, value in hyperparams.items()
        if key in RATES
    }


def _without_complements(layer: Mapping[str, Any]) -> dict[str, Any]:
    """Turn the tuner's ``one_minus_gamma`` into ``gamma``. Its report prints both, so both may be given."""
    settings = dict(layer)
    for complement, name in COMPLEMENTS.items():
        if complement in settings:
            value = 1 - _number(complement, settings.pop(complement))
            if not math.isclose(_number(name, settings.setdefault(name, value)), value, abs_tol=1e-4):
                raise ValueError(f"{name} is {layer[name]}, but {complement} is {layer[complement]}. Keep one of them.")
    return settings


def _preset(name: object) -> dict[str, Any]:
    known = {key: value for key, value in vars(presets).items() if key.isupper() and not key.startswith("_")}
    if str(name) not in known:
        raise ValueError(f"Unknown preset {name!r}. The presets are {', '.join(known)}.")
    return known[str(name)]


def _key_types() -> dict[str, Any]:
    parameters = inspect.signature(PrimalDualAC, eval_str=True).parameters.values()
    annotations = {each.name: each.annotation for each in parameters if each.kind != each.VAR_KEYWORD}
    return annotations | dict.fromkeys(RATES, float) | ZOO_KEY_TYPES


def _read_value(key: str, value: Any, annotation: Any) -> Any:
    """YAML reads ``1e-3`` as a string and ``!!float 1e3`` as a float, whatever the setting needs."""
    types = get_args(annotation) or (annotation,)
    if key in RATES and isinstance(value, str) and value.startswith(LINEAR_PREFIX):
        _number(key, value.removeprefix(LINEAR_PREFIX))
        return value
    if not isinstance(value, str | float):
        return value
    if float in types:
        return _number(key, value)
    if int in types:
        number = _number(key, value)
        if not number.is_integer():
            raise ValueError(f"{key} must be a whole number, not {value!r}.")
        return int(number)
    return value


def _number(key: str, value: Any) -> float:
    try:
        return float(value)
    except TypeError, ValueError:
        examples = "3e-4 or lin_3e-4" if key in RATES else "0.5 or 1e3"
        raise ValueError(f"{key} must be a number such as {examples}, not {value!r}.") from None
