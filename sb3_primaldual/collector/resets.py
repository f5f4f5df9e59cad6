"""Noticing that someone else has reset the training env, after which the last observation is no longer its state."""

import copy
from collections.abc import Callable
from typing import Any

from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper


class _Counted:
    """Takes the place of a method on an env and counts its resets, of which an env keeps no other sign.

    A pickle of the env holds the plain method, and so does not need this package.
    """

    def __init__(self, method: Callable[..., Any], by_name: bool) -> None:
        self.__wrapped__, self.by_name, self.resets = method, by_name, 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.resets += not self.by_name or "reset" in (*args[:1], kwargs.get("method_name"))
        return self.__wrapped__(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return next, (iter([self.__wrapped__]),)

    def __deepcopy__(self, memo: dict[int, Any]) -> _Counted:
        twin = memo[id(self)] = _Counted(self.__wrapped__, self.by_name)
        twin.__wrapped__, twin.resets = copy.deepcopy(self.__wrapped__, memo), self.resets
        return twin


class ResetWatch:
    """Every reset passes through the innermost VecEnv, unless it is of a bare env in this process."""

    def __init__(self, env: VecEnv) -> None:
        while isinstance(env, VecEnvWrapper) and isinstance(env.venv, VecEnv):
            env = env.venv
        methods: list[tuple[Any, str]] = [(env, "reset"), (env, "env_method")]
        if isinstance(env, DummyVecEnv):
            methods += [(each.unwrapped, "reset") for each in env.envs]
        self.counters = [self._count(owner, name) for owner, name in methods]
        self.mark()

    @staticmethod
    def _count(owner: Any, name: str) -> _Counted:
        if not isinstance(getattr(owner, name), _Counted):
            setattr(owner, name, _Counted(getattr(owner, name), by_name=name == "env_method"))
        return getattr(owner, name)

    def _resets(self) -> int:
        return sum([counter.resets for counter in self.counters])

    def mark(self) -> None:
        self.marked = self._resets()

    def happened(self) -> bool:
        """Whether any env was reset since the last ``mark``."""
        return self._resets() != self.marked
