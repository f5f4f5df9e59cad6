"""SB3's rollout buffer with a longer memory: a window of the most recent true transitions."""

from typing import Any, NamedTuple, NoReturn

import numpy as np
import psutil
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import BaseBuffer, RolloutBuffer

from sb3_primaldual import window_kernels


class Batch(NamedTuple):
    """Sequences of steps, end to end."""

    steps: np.ndarray  # of ``lagrangian.STEP``
    actions: np.ndarray
    slots: np.ndarray  # for ``WindowBuffer.observations_at``: one for each step, then the other states that V is needed at


def _parts(space: spaces.Space) -> dict[Any, Any]:
    return dict(space.spaces) if isinstance(space, spaces.Dict) else {None: space}


def observation_bytes(space: spaces.Space) -> int:
    return sum(int(np.prod(part.shape)) * part.dtype.itemsize for part in _parts(space).values())


class WindowBuffer(RolloutBuffer):
    """A ring of ``buffer_size`` steps for each env, which outlives the rollout.

    ``actions``, ``rewards``, ``log_probs``, ``episode_starts`` and ``observations`` are indexed by step and env as in SB3,
    and ``latest(n)`` gives the rows of the last steps. Rewards are as received: no bootstrap is added at a time limit.
    There are no ``values``, ``returns`` or ``advantages``, since each update computes them anew.
    Minibatches come from the last ``span`` steps of each env, which is all of them unless it is set lower.

    :param float_keys: The keys (None for a plain space) whose observations arrive as float32 whatever their space says.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: th.device | str = "auto",
        gae_lambda: float = 1,
        gamma: float = 0.99,
        n_envs: int = 1,
        float_keys: tuple[str | None, ...] = (),
    ) -> None:
        self.float_keys, self.span = float_keys, buffer_size
        super().__init__(buffer_size, observation_space, action_space, device, gae_lambda, gamma, n_envs)

    def reset(self) -> None:
        """Empty the window. ``start_episodes`` must follow."""
        shape = (self.buffer_size, self.n_envs)
        n_steps = self.buffer_size * self.n_envs
        needed = n_steps * (observation_bytes(self.observation_space) + 8 * self.action_dim + 80)
        memory = psutil.virtual_memory()
        # The pool reserves twice its usual size in addresses, which the system refuses past its total memory.
        if needed > (room := min(memory.available, memory.total // 2)):
            raise ValueError(
                f"A window of {n_steps:,} steps needs {needed / 2**30:,.1f} GiB, and {room / 2**30:.1f} GiB is free. "
                "Lower window_size (and n_steps: the window holds at least one rollout)."
            )
        continuous = isinstance(self.action_space, (spaces.Box, spaces.MultiBinary))
        self.actions = np.zeros((*shape, self.action_dim), np.float32 if continuous else np.int64)
        self.log_probs, self.rewards = np.zeros(shape, np.float32), np.zeros(shape, np.float32)
        self._links, self._n_added = np.zeros(shape, window_kernels.LINK), np.zeros(1, np.int64)
        self._slots, self._heads = window_kernels.empty_pool(n_steps, self.n_envs)
        self._pools = {
            key: np.zeros((len(self._slots), *part.shape), np.float32 if key in self.float_keys else part.dtype)
            for key, part in _parts(self.observation_space).items()
        }
        self._none_truncated = np.zeros(self.n_envs, bool)
        BaseBuffer.reset(self)

    @property
    def observations(self) -> Any:  # type: ignore[override]
        """A copy of the state of every step."""
        return self.observations_at(self._links["state"])

    @property
    def episode_starts(self) -> np.ndarray:  # type: ignore[override]
        return (self._links["time"] == 0).astype(np.float32)

    def latest(self, n_steps: int) -> np.ndarray:
        """The rows of the last ``n_steps`` steps, oldest first."""
        return np.arange(self.pos - min(n_steps, self.size()), self.pos) % self.buffer_size

    def recent(self, n_steps: int) -> tuple[Any, np.ndarray, np.ndarray]:
        """The observations, rewards and episode starts of the last ``n_steps`` steps."""
        rows = self.latest(n_steps)
        links = self._links[rows]
        return self.observations_at(links["state"]), self.rewards[rows], links["time"] == 0

    def observations_at(self, slots: np.ndarray) -> Any:
        if None in self._pools:
            return self._pools[None].take(slots, axis=0)
        return {key: pool.take(slots, axis=0) for key, pool in self._pools.items()}

    def _write(self, slots: np.ndarray, observations: Any) -> None:
        for key, pool in self._pools.items():
            part = np.asarray(observations if key is None else observations[key])
            if part.dtype == np.float16:  # which numba lacks
                part = part.astype(np.float32)
            if part.dtype.kind == "f" and not window_kernels.all_finite(part.ravel()):
                name = "an observation" if key is None else f"an observation (key {key!r})"
                raise ValueError(f"The environment returned {name} that is NaN or infinite as float32: {part}")
            pool[slots] = part

    def start_episodes(self, observations: Any) -> None:
        """Begin a new episode in every env. No sequence crosses this point."""
        self._write(self._heads["incoming"], observations)
        window_kernels.restart(self._slots, self._heads, self._links, self._n_added)
        self._sync_position()  # Ctrl-C may have cut the last add() short of this

    def add(  # type: ignore[override]
        self,
        actions: np.ndarray,
        log_probs: np.ndarray,
        rewards: np.ndarray,
        dones: np.ndarray,
        next_observations: Any,
        final_observations: dict[int, Any],
    ) -> None:
        """Store the step that each env took from its last observation. Nothing is stored if any of it is refused.

        :param next_observations: As the VecEnv returned them: where an episode ended, the first of the next one.
        :param final_observations: By env, the last observation of each episode that was truncated and not terminated.
        """
        rewards = np.asarray(rewards, np.float32).reshape(self.n_envs)
        if not window_kernels.all_finite(rewards):
            raise ValueError(f"The environment returned a reward that is NaN or infinite as float32: {rewards}")
        self._write(self._heads["incoming"], next_observations)
        truncated = self._none_truncated.copy() if final_observations else self._none_truncated
        for env, observation in final_observations.items():
            self._write(self._heads["final"][env], observation)
            truncated[env] = True
        step = (
            np.asarray(actions, self.actions.dtype).reshape(self.n_envs, self.action_dim),
            log_probs.reshape(self.n_envs),
            rewards,
        )
        ring = (self.actions, self.log_probs, self.rewards)
        dones = np.asarray(dones, bool).reshape(self.n_envs)
        window_kernels.commit(self._slots, self._heads, self._links, self._n_added, ring, step, dones, truncated)
        self._sync_position()

    def get(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("The window keeps no returns or advantages. Use sample_batches() or recent().")

    compute_returns_and_advantage = get

    def _sync_position(self) -> None:
        n_added = self._n_added.item()
        self.pos, self.full = n_added % self.buffer_size, n_added >= self.buffer_size

    def sample_batches(
        self,
        n_batches: int,
        batch_size: int | None,
        sequence_length: int,
        gamma: float,
        reward_unit: float,
        with_first: bool,
        rng: np.random.Generator,
    ) -> list[Batch]:
        """Draw minibatches of whole sequences, uniformly. A batch that could hold the window is the window, in order.

        :param reward_unit: Rewards are divided by this.
        :param with_first: Give each step its episode's first state too.
        """
        size = min(self.size(), self.span)
        if batch_size is None or batch_size >= size * self.n_envs:
            length = size
            starts = np.empty((n_batches, self.n_envs, 2), np.int64)
            starts[..., 0], starts[..., 1] = 0, np.arange(self.n_envs)
        else:
            length = min(sequence_length, batch_size, size)
            starts = (rng.random((n_batches, batch_size // length, 2)) * (size, self.n_envs)).astype(np.int64)
        ring = (self.actions, self.log_probs, self.rewards)
        settings = (length, sequence_length, gamma, reward_unit, with_first)
        oldest = (self.pos - size) % self.buffer_size
        return [Batch(*window_kernels.gather(self._links, oldest, size, ring, start, *settings)) for start in starts]
