"""Action masks, by sb3-contrib's conventions: reading them from an env, checking them, and handing them to evaluations.

A forbidden action has no constraint in the linear program, and so no multiplier: π gives it nothing.
"""

import weakref
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv, VecEnvWrapper

from sb3_primaldual.distributions import choice_edges
from sb3_primaldual.jit import kernel

METHOD = "action_masks"
UNMASKED = (
    "This model was trained with action masks, and predict() got none, so it may play a forbidden action. Pass action_masks, "
    "or use the evaluate_policy of sb3_contrib.common.maskable.evaluation."
)


def offered_by(env: VecEnv) -> bool:
    if isinstance(env.action_space, spaces.Box):
        return False
    try:
        # Getting a method from another process would pickle its env.
        return env.has_attr(METHOD) and (isinstance(env.unwrapped, SubprocVecEnv) or callable(env.get_attr(METHOD)[0]))
    except (
        AttributeError,
        NotImplementedError,
        LookupError,
        TypeError,
    ):  # a foreign VecEnv with no envs to ask
        return False


@kernel
def _first_row_without_a_choice(masks: np.ndarray, edges: np.ndarray) -> int:
    for i in range(len(masks)):
        for head in range(len(edges) - 1):
            allowed = False
            for j in range(edges[head], edges[head + 1]):
                allowed |= masks[i, j]
            if not allowed:
                return i
    return -1


class Masks:
    """Checks masks against an action space, and gives each as one row of booleans."""

    def __init__(self, space: spaces.Space) -> None:
        if isinstance(space, spaces.Box):
            raise ValueError("Action masks need discrete actions, and these are continuous.")
        self.space, self.edges = space, choice_edges(space)
        self.width = int(self.edges[-1])

    def checked(self, rows: Any, owner: str, when: Any = "") -> np.ndarray:
        """:param owner: What the rows belong to, for a message."""
        masks = np.empty((len(rows), self.width), bool)
        for index, row in enumerate(map(np.asarray, rows)):
            if row.size != self.width or row.dtype.kind not in "biuf":
                raise ValueError(
                    f"The action mask of {owner} {index}{when} has the shape {row.shape} and the type {row.dtype}, and "
                    f"{self.space} needs {self.width} booleans: one for each option, laid end to end."
                )
            masks[index] = row.ravel()
        if (index := _first_row_without_a_choice(masks, self.edges)) >= 0:
            raise ValueError(f"The action mask of {owner} {index}{when} allows no option of some choice.")
        return masks

    def of_env(self, env: VecEnv, step: int) -> np.ndarray:
        return self.checked(env.env_method(METHOD), "env", f" at step {step}")

    def given(self, masks: Any) -> np.ndarray:
        """One mask, or one for each observation."""
        return self.checked([masks] if np.size(masks) == self.width or np.ndim(masks) < 2 else masks, "observation")


def for_rows(masks: np.ndarray | None, n_rows: int) -> np.ndarray | None:
    """One mask serves any number of observations."""
    if masks is None or len(masks) == n_rows:
        return masks
    if len(masks) != 1:
        raise ValueError(f"There are {len(masks)} action masks for {n_rows} observations.")
    return masks.repeat(n_rows, axis=0)


class _Evaluated:
    """A model whose ``predict`` takes the masks of this env."""

    def __init__(self, model: Any, env: VecEnv) -> None:
        vars(self).update(_model=model, _env=env)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_model"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._model, name, value)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        kwargs.setdefault("action_masks", self._env.env_method(METHOD))
        return self._model.predict(*args, **kwargs)


def _within(callback: BaseCallback | None) -> Iterator[BaseCallback]:
    if isinstance(callback, BaseCallback):
        yield callback
        for child in (*getattr(callback, "callbacks", ()), getattr(callback, "callback", None)):
            yield from _within(child)


def lend_to_evaluations(callback: BaseCallback, model: Any) -> None:
    """SB3's ``EvalCallback``, which the Zoo uses too, would play forbidden actions. sb3-contrib's has its own setting."""
    for each in _within(callback):
        if isinstance(each, EvalCallback) and not hasattr(each, "use_masking") and offered_by(each.eval_env):
            each.model = _Evaluated(model, each.eval_env)  # type: ignore[assignment]


class VecOfferMasks(VecEnvWrapper):
    """For a loop that we cannot change, such as the Zoo's ``enjoy``: ``predict`` finds the masks by the observation itself."""

    alive: ClassVar[weakref.WeakSet[VecOfferMasks]] = weakref.WeakSet()

    def __init__(self, venv: VecEnv) -> None:
        super().__init__(venv)
        self.latest: Any = None
        self.alive.add(self)

    def reset(self) -> Any:
        self.latest = self.venv.reset()
        return self.latest

    def step_wait(self) -> Any:
        self.latest, *rest = self.venv.step_wait()
        return self.latest, *rest

    @classmethod
    def masks_for(cls, observation: Any) -> Any:
        return next((env.env_method(METHOD) for env in list(cls.alive) if env.latest is observation), None)
