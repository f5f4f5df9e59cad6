"""Noticing that someone else has reset the training env, after which the last observation is no longer its state."""

import operator
from typing import Any

from stable_baselines3.common.vec_env import VecEnv


class ResetWatch:
    """A VecEnv keeps the info of each env's last reset, and a reset replaces that object."""

    def __init__(self, env: VecEnv | None) -> None:
        self.env = None if env is None else env.unwrapped
        self.mark()

    def mark(self) -> None:
        self.infos: list[Any] = [*getattr(self.env, "reset_infos", ())]

    def happened(self) -> bool:
        """Whether any env was reset since the last ``mark``."""
        return not all(map(operator.is_, self.infos, getattr(self.env, "reset_infos", ()), strict=False))
