"""Tell whether two runs had the same settings."""

import dis
import functools
import hashlib
import inspect
import json
import operator
import platform
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePath
from types import CodeType, FunctionType
from typing import Any

lazy import numpy as np
lazy import torch as th

from sb3_primaldual.experiments.sources import code_digests, data_digests, is_importable, source_digest
lazy from sb3_primaldual import PrimalDualAC

# The files of ours that decide what a run of any algorithm records.
RECORDING_FILES = ("worker.py", "recorder.py", "goal.py")
# Python adds these to a class, some of them only once it has been used.
CLASS_BOOKKEEPING = (
    "__annotations_cache__",
    "__dict__",
    "__weakref__",
    "__doc__",
    "__firstlineno__",
    "__slotnames__",
    "_abc_impl",
)


class Description:
    """Turns values into JSON data that is the same in every process, and gathers the code and files that they refer to."""

    def __init__(self) -> None:
        self._names: set[str] = set()
        self._texts: set[str] = set()
        self._unfinished: list[int] = []

    def __call__(self, value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic | th.Tensor):
            return self(value.tolist())
        if isinstance(value, float) and value.is_integer():
            return int(value)
        if isinstance(value, str | PurePath):
            # The Zoo and Gymnasium take classes as "module.Class" and "module:Class".
            self._names.update(re.findall(r"\b[^\W\d]\w*(?:[.:]\w+)+", str(value)))
            self._texts.add(str(value))
            return value if type(value) is str else str(value)
        if value is None or isinstance(value, int | float):
            return value
        if id(value) in self._unfinished:
            return "itself"
        self._unfinished.append(id(value))
        described = self._compound(value)
        self._unfinished.pop()
        return described

    def code(self, *modules: str) -> dict[str, str]:
        """Digests of ``modules``, and of the code and files that the values so far refer to."""
        recording = [source_digest(Path(__file__).with_name(name)) for name in RECORDING_FILES]
        return code_digests({*modules, *(name.replace(":", ".") for name in self._names)}) | {
            "(python)": ".".join(platform.python_version_tuple()[:2]),
            "(recording)": fingerprint(recording),
            "(files)": fingerprint(data_digests(self._texts)),
        }

    def _compound(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {str(key): self(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self(item) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(map(self, value), key=str)
        if isinstance(value, functools.partial):
            return self([value.func, value.args, value.keywords])
        if inspect.ismodule(value):
            self._names.add(value.__name__)
            return value.__name__
        if inspect.iscode(value):
            return self([value.co_code.hex(), value.co_consts, value.co_names])
        if inspect.isclass(value) or inspect.isfunction(value):
            return self._definition(value)
        if isinstance(value, bytes):
            return hashlib.sha256(value).hexdigest()
        return self._instance(value)

    def _definition(self, value: type | FunctionType) -> str:
        """One that can be imported is known by its name and its module's source. Any other, by what it is made of."""
        if is_importable(value.__module__):
            self._names.add(value.__module__)
            with suppress(AttributeError):
                if operator.attrgetter(value.__qualname__)(sys.modules[value.__module__]) is value:
                    return f"{value.__module__}.{value.__qualname__}"
        if isinstance(value, type):
            members = {name: item for name, item in vars(value).items() if name not in CLASS_BOOKKEEPING}
            return f"class {value.__name__} ({fingerprint(self([value.__bases__, members]))})"
        used = {name: value.__globals__[name] for name in self._global_names(value.__code__) if name in value.__globals__}
        enclosed = inspect.getclosurevars(value).nonlocals
        digest = fingerprint(self([value.__code__, value.__defaults__, value.__kwdefaults__, used, enclosed]))
        return f"unnamed function ({digest})" if value.__name__ == "<lambda>" else f"function {value.__name__} ({digest})"

    def _global_names(self, code: CodeType) -> Iterator[str]:
        for instruction in dis.get_instructions(code):
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                yield instruction.argval
            elif instruction.opname == "IMPORT_NAME" and instruction.argval:
                self._names.add(instruction.argval)
        for inner in filter(inspect.iscode, code.co_consts):
            yield from self._global_names(inner)

    def _instance(self, value: Any) -> Any:
        if isinstance(value, property):
            return self([value.fget, value.fset])
        state = [getattr(value, "__wrapped__", None)]
        with suppress(Exception):  # a lock or an open file has no state to compare, and each refuses in its own way
            recipe = value.__reduce_ex__(4)
            parts = [recipe] if isinstance(recipe, str) else recipe[1:]
            state += [list(part) if isinstance(part, Iterator) else part for part in parts]
        return f"{type(value).__name__} ({fingerprint(self([type(value), state]))})"


def fingerprint(description: Any) -> str:
    return hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()[:10]


def defaults_in_force(hyperparams: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults of ``PrimalDualAC`` and its policy that ``hyperparams`` leaves standing."""
    defaults = {name: value for name, value in default_arguments(PrimalDualAC).items() if name not in hyperparams}

    policy = PrimalDualAC.policy_aliases.get(hyperparams["policy"], hyperparams["policy"])
    our_classes = [cls for cls in getattr(policy, "__mro__", ()) if cls.__module__.startswith("sb3_primaldual.")]
    given = hyperparams["policy_kwargs"] if isinstance(hyperparams.get("policy_kwargs"), dict) else {}
    policy_defaults = {name: value for cls in reversed(our_classes) for name, value in default_arguments(cls).items()}
    return defaults | {"policy_defaults": {name: value for name, value in policy_defaults.items() if name not in given}}


def default_arguments(function: Callable[..., Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters.values()
    return {each.name: each.default for each in parameters if each.default is not each.empty and each.name[0] != "_"}
