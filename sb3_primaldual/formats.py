"""The formats of a saved model, and the one table that brings each up to the next."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch as th

from sb3_primaldual.observations import observation_bytes
from sb3_primaldual.pace import Pace
from sb3_primaldual.scales import NO_LIMIT
from sb3_primaldual.task_change import History

FORMAT_VERSION = 4
FORMAT_KEY = "primal_dual_format"  # an attribute of the model, so SB3 writes it to the zip's "data"

type Entries = dict[str, Any]


def _settings_from_1(data: Entries) -> Entries:
    """Format 1 lacks these settings, and trained as if they had these values."""
    absent = {"advantage_lambda": data["gae_lambda"], "barrier_coef": 0.0, "min_std": 0.0, "_default_shape": {}}
    absent |= {"rate_decay_steps": None, "noise_decay_steps": None}  # in its first files
    window_size = data["window_size"] or max(1, min(16_384, 2**30 // observation_bytes(data["observation_space"])))
    return absent | data | {"window_size": window_size}


def _settings_from_2(data: Entries) -> Entries:
    age = data["_n_collected"]
    return data | {"_pace": Pace(age, rescaled_at=age, history=History(age), has_value_unit=age > 0)}


def _settings_from_3(data: Entries) -> Entries:
    return data | {"critic": "v"}


def _weights_from_2(state: Entries) -> Entries:
    """Its scales did nothing until they had counted a sample, hid a feature of deviation 0, and clipped the others at 10."""
    if "scales.returns.count" not in state:
        return state
    new = {name: value for name, value in state.items() if not name.startswith("scales.returns.")}
    for part in [name.removesuffix("count") for name in new if name.startswith("scales.") and name.endswith(".count")]:
        counted, std = new.pop(f"{part}count") > 0, new[f"{part}std"]
        new[f"{part}std"] = th.where(std > 0, std, 1.0)
        new[f"{part}reach"] = 10.0 * (std > 0) if counted else th.full_like(std, NO_LIMIT)
    return new | {"scales.value_origin": th.zeros(1)}


class Migration(NamedTuple):
    settings: Callable[[Entries], Entries]
    # A bare state dict has no version, so this must leave the weights of any other format as they are.
    weights: Callable[[Entries], Entries] = dict


MIGRATIONS = {1: Migration(_settings_from_1), 2: Migration(_settings_from_2, _weights_from_2), 3: Migration(_settings_from_3)}


def upgraded_settings(data: Entries) -> Entries:
    for version in range(data[FORMAT_KEY], FORMAT_VERSION):
        data = MIGRATIONS[version].settings(data)
    return data | {FORMAT_KEY: FORMAT_VERSION}


def upgraded_weights(state_dict: Mapping[str, Any]) -> Entries:
    state = dict(state_dict)
    for migration in MIGRATIONS.values():
        state = migration.weights(state)
    return state
