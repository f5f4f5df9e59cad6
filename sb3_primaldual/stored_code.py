"""Unpickling a saved model's settings without running another Python's bytecode, which would crash this one."""

import io
import pickle
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import torch as th

from sb3_primaldual.errors import MissingCodeError


@dataclass(eq=False)
class Missing:
    """Stands in for a function or class that only the user can supply, and says so when it is called."""

    setting: str
    name: str
    cause: str

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise MissingCodeError(
            f"The saved {self.setting} needs {self.name}, {self.cause}. "
            f"Supply it again: PrimalDualAC.load(path, custom_objects={{{self.setting!r}: ...}})."
        )


class UnusableOptimizer(th.optim.Optimizer):
    """Holds the state of an optimiser whose class is missing, since a policy cannot be built without one."""

    def __init__(self, missing: Missing, params: Any, **defaults: Any) -> None:
        super().__init__(params, defaults)
        self.missing = missing

    def step(self, closure: Any = None) -> NoReturn:
        self.missing()


class _Unpickler(pickle.Unpickler):
    """cloudpickle stores by value what cannot be imported: lambdas, and whatever a script or a notebook defined."""

    def __init__(self, content: bytes, setting: str, other_python: str | None) -> None:
        super().__init__(io.BytesIO(content))
        self.setting, self.other_python = setting, other_python

    def find_class(self, module: str, name: str) -> Any:
        try:
            found = super().find_class(module, name)
        except ImportError, AttributeError:
            return Missing(self.setting, f"{module}.{name}", "which cannot be imported")
        if not (self.other_python and module.startswith("cloudpickle")):
            return found
        cause = f"whose bytecode is that of Python {self.other_python}"
        stand_ins = {
            "_builtin_type": lambda kind: (lambda *_: None) if kind == "CodeType" else found(kind),
            "_make_function": lambda _code, _globals, function_name, *_: Missing(self.setting, function_name, cause),
            "_function_setstate": lambda missing, state: setattr(missing, "name", state[1]["__qualname__"]),
        }
        return stand_ins.get(name, found)


def unpickle(content: bytes, setting: str, other_python: str | None) -> Any:
    """Return the setting, with a ``Missing`` in place of each piece of code that cannot run here.

    :param other_python: The version that wrote it, if that is not this one.
    """
    try:
        value = _Unpickler(content, setting, other_python).load()
    except (MissingCodeError, ImportError, AttributeError, TypeError, RuntimeError, pickle.UnpicklingError) as error:
        return Missing(setting, "an object", f"which cannot be rebuilt here ({error})")
    if setting == "policy_kwargs" and (kind := value.get("optimizer_class")):
        members = (member for base in getattr(kind, "__mro__", ()) for member in vars(base).values())
        if missing := next((each for each in (kind, *members) if isinstance(each, Missing)), None):
            value["optimizer_class"] = partial(UnusableOptimizer, missing)
    return value
