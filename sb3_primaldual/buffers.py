"""SB3's rollout buffer with a longer memory: a window of the most recent true transitions."""

from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

import numpy as np
import psutil
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer

from sb3_primaldual import window_kernels
from sb3_primaldual.distributions import choice_edges
from sb3_primaldual.observations import observation_bytes, part_of, parts
from sb3_primaldual.window_kernels import LINK, TERMINATED, TRUNCATED, UNSEEN, WHOLE

SLOT_COLUMNS = ("state", "next", "first")
MASKS = "action_masks"  # by slot, as the observations are. A row that allows nothing stands for an unknown mask.
RING_COLUMNS = ("actions", "log_probs", "rewards")
DEALT_STEPS = 64  # how many consecutive steps stay together when the number of envs changes
RECENCY = 2  # a step for Q is u to this power of the way back through the window, for a uniform u


class Batch(NamedTuple):
    """Sequences of steps, end to end."""

    steps: np.ndarray  # of ``lagrangian.STEP``
    actions: np.ndarray
    slots: np.ndarray  # for ``WindowBuffer.observations_at``: one for each step, then the other states that V is needed at


class Terms(NamedTuple):
    """How the steps of a batch are to be written. Their rewards give δ for a V in this unit and from this origin."""

    gamma: float
    value_unit: float
    value_origin: float
    with_first: bool  # give each step its episode's first state too


def _pool_name(key: str | None) -> str:
    return "observations" if key is None else f"observations/{key}"


def _renumber(links: np.ndarray) -> np.ndarray:
    """Number the slots that ``links`` use from 1, in place. Return the old number of each."""
    used = np.setdiff1d([links[name] for name in SLOT_COLUMNS], [TERMINATED])
    for name in SLOT_COLUMNS:
        links[name] = np.where(links[name] == TERMINATED, TERMINATED, np.searchsorted(used, links[name]) + 1)
    return used


def _deal(shape: tuple[int, ...], new_n_envs: int) -> np.ndarray:
    """Flat indices of rows × envs steps, laid out for ``new_n_envs`` so that newer steps are still in later rows."""
    n_rows, n_envs = shape
    steps = np.arange(n_rows * n_envs).reshape(n_rows, n_envs)
    if n_envs == new_n_envs:
        return steps
    stream = np.concatenate(
        [steps[row : row + DEALT_STEPS].T.ravel() for row in range(0, n_rows, DEALT_STEPS)] or [steps.ravel()]
    )
    stream, turn = stream[len(stream) % new_n_envs :], DEALT_STEPS * new_n_envs
    hands = np.split(stream, range(turn, len(stream), turn))
    return np.concatenate([hand.reshape(new_n_envs, -1).T for hand in hands])


class WindowBuffer(RolloutBuffer):
    """A ring of ``buffer_size`` steps for each env, which outlives the rollout.

    ``actions``, ``rewards``, ``log_probs``, ``episode_starts`` and ``observations`` are indexed by step and env as in SB3,
    and ``latest(n)`` gives the rows of the last steps. Rewards are as received: no bootstrap is added at a time limit.
    There are no ``values``, ``returns`` or ``advantages``, since each update computes them anew.
    V's minibatches come from the last ``span`` steps of each env, which is all of them unless it is set lower.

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
        self.float_keys = float_keys
        super().__init__(buffer_size, observation_space, action_space, device, gae_lambda, gamma, n_envs)

    def reset(self) -> None:
        """Empty the window."""
        self.arrange(self.buffer_size, self.n_envs, self.float_keys, None)

    def arrange(
        self, buffer_size: int, n_envs: int, float_keys: tuple[str | None, ...], contents: dict[str, np.ndarray] | None
    ) -> None:
        """Take this shape, and hold the newest of ``contents`` that fit. If that is refused, nothing changes."""
        shape, n_steps = (buffer_size, n_envs), buffer_size * n_envs
        needed = n_steps * (observation_bytes(self.observation_space) + 8 * self.action_dim + 80)
        memory = psutil.virtual_memory()
        # The pool reserves twice its usual size in addresses, which the system refuses past its total memory.
        if needed > (room := min(memory.available, memory.total // 2)):
            raise ValueError(
                f"A window of {n_steps:,} steps needs {needed / 2**30:,.1f} GiB, and {room / 2**30:.1f} GiB is free. "
                "Lower window_size (and n_steps: the window holds at least one rollout)."
            )
        continuous = isinstance(self.action_space, (spaces.Box, spaces.MultiBinary))
        actions = np.zeros((*shape, self.action_dim), np.float32 if continuous else np.int64)
        ring, links = (actions, np.zeros(shape, np.float32), np.zeros(shape, np.float32)), np.zeros(shape, LINK)
        n_rows, used = 0, np.zeros(0, np.int64)
        if contents is not None:
            self._check(contents)
            order = _deal(contents["rewards"].shape, n_envs)[-buffer_size:]
            n_rows, names = len(order), LINK.names or ()
            for name, column in zip((*RING_COLUMNS, *names), (*ring, *(links[name] for name in names)), strict=True):
                column[:n_rows] = contents[name].reshape(-1, *column.shape[2:])[order]
            used = _renumber(links[:n_rows])
        slots, heads = window_kernels.new_pool(links, len(used))
        pools = {}
        for key, part in parts(self.observation_space).items():
            pools[key] = np.zeros((len(slots), *part.shape), np.float32 if key in float_keys else part.dtype)
            if contents is not None:
                pools[key][1 : len(used) + 1] = contents[_pool_name(key)][used - 1]

        masks = None
        if contents is not None and MASKS in contents:
            masks = np.zeros((len(slots), contents[MASKS].shape[1]), bool)
            masks[1 : len(used) + 1] = contents[MASKS][used - 1]

        self._masks: Any = masks
        self.buffer_size, self.n_envs, self.float_keys, self.span = buffer_size, n_envs, float_keys, buffer_size
        self.actions, self.log_probs, self.rewards = ring
        self._links, self._slots, self._heads, self._pools, self._n_added = links, slots, heads, pools, np.array([n_rows])
        self._no_cuts, self.started = np.zeros(n_envs, np.int64), False
        self._sync_position()

    def contents(self, n_steps: int | None = None) -> dict[str, np.ndarray]:
        """The last ``n_steps`` of each env, or all, as plain arrays, oldest first. Episodes under way count as truncated.

        ``state``, ``next`` and ``first`` number the observations from 1. ``next`` is -1 where an episode terminated.
        """
        rows = self.latest(self.size() if n_steps is None else n_steps)
        links = self._links[rows]
        last = links[-1:]
        last["cut"][(last["cut"] == WHOLE) & (last["next"] != TERMINATED)] = TRUNCATED
        used = _renumber(links)
        columns = {name: links[name] for name in LINK.names or ()} | {name: getattr(self, name)[rows] for name in RING_COLUMNS}
        if self._masks is not None:
            columns[MASKS] = self._masks[used]
        return columns | {_pool_name(key): pool[used] for key, pool in self._pools.items()}

    def _check(self, contents: dict[str, np.ndarray]) -> None:
        """Kernels check no bounds, so contents from another task must not reach them."""
        expected = {_pool_name(key): part.shape for key, part in parts(self.observation_space).items()}
        found = {name: array.shape[1:] for name, array in contents.items() if name.startswith("observations")}
        if found != expected:
            raise ValueError(f"The saved window has the shapes {found}, and this model observes {expected}.")
        actions, space = contents["actions"], self.action_space
        choices = getattr(space, "nvec", getattr(space, "n", None)) if not isinstance(space, spaces.MultiBinary) else 2
        valid = actions.dtype.kind == "f" if choices is None else ((actions >= 0) & (actions % 1 == 0)).all()
        if MASKS in contents and (choices is None or contents[MASKS].shape[1] != choice_edges(space)[-1]):
            raise ValueError(f"The action masks of the saved window are not those of {space}.")
        if actions.shape[2] != self.action_dim or not valid or (choices is not None and (actions >= choices).any()):
            raise ValueError(f"The actions of the saved window are not those of {space}.")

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

    def recent_rewards(self, n_steps: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rewards of the last ``n_steps`` steps, which of those began an episode, and which terminated one."""
        rows = self.latest(n_steps)
        return self.rewards[rows], self._links["time"][rows] == 0, self._links["next"][rows] == TERMINATED

    def sample_states(self, n_steps: int) -> np.ndarray:
        """The slots of at most this many states: half of them the latest, and half spread over the rest."""
        states = self._links["state"][self.latest(self.size())].ravel()
        earlier = states[: -(n_steps // 2)]
        return np.concatenate([earlier[:: 1 + len(earlier) // (n_steps // 2)], states[-(n_steps // 2) :]])

    def states_and_actions(self) -> tuple[np.ndarray, np.ndarray]:
        """The slot of the state and the action of every step, in no order."""
        return self._links["state"][: self.size()].ravel(), self.actions[: self.size()].reshape(-1, self.action_dim)

    def latest_episodes(self, most: int) -> tuple[np.ndarray, float]:
        """The slots of the first states of the latest episodes, and the mean number of their steps in the window."""
        return window_kernels.latest_episodes(self._links, self._n_added.item(), most)

    def longest_episode(self) -> int:
        return int(self._links["time"][: self.size()].max(initial=0)) + 1

    def observations_at(self, slots: np.ndarray) -> Any:
        if None in self._pools:
            return self._pools[None].take(slots, axis=0)
        return {key: pool.take(slots, axis=0) for key, pool in self._pools.items()}

    def masks_at(self, slots: np.ndarray) -> np.ndarray | None:
        """None if no step has had a mask."""
        return None if self._masks is None else self._masks.take(slots, axis=0)

    def note_masks(self, masks: np.ndarray | None) -> None:
        """Store what each env allows in its present state. None allows everything."""
        if self._masks is None:
            if masks is None:
                return
            self._masks = np.zeros((len(self._slots), masks.shape[1]), bool)
            earlier = self._links[: self.size()]
            self._masks[earlier["state"]] = self._masks[earlier["next"].clip(0)] = True
        window_kernels.note_masks(
            self._masks, self._heads, np.ones((self.n_envs, self._masks.shape[1]), bool) if masks is None else masks
        )

    def _write(self, slots: np.ndarray, observations: Any) -> None:
        rows = slice(first := slots.item(), first + 1) if slots.size == 1 else slots  # a slice is far quicker
        for key, pool in self._pools.items():
            part = np.asarray(part_of(observations, key))
            if part.dtype.char == "e":  # float16, which numba lacks
                part = part.astype(np.float32)
            if part.dtype.kind == "f" and not window_kernels.all_finite(part.ravel()):
                name = "an observation" if key is None else f"an observation (key {key!r})"
                raise ValueError(f"The environment returned {name} that is NaN or infinite as float32: {part}")
            pool[rows] = part

    def start_episodes(self, observations: Any) -> None:
        """Begin a new episode in every env. No sequence crosses this point."""
        self._write(self._heads["incoming"], observations)
        window_kernels.restart(self._slots, self._heads, self._links, self._n_added)
        self._sync_position()  # Ctrl-C may have cut the last add() short of this
        self.started = True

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
        :param final_observations: By env, the last observation of each episode that was truncated and not terminated,
            or None if the env did not show it.
        """
        rewards = np.asarray(rewards, np.float32).reshape(self.n_envs)
        if not window_kernels.all_finite(rewards):
            raise ValueError(f"The environment returned a reward that is NaN or infinite as float32: {rewards}")
        self._write(self._heads["incoming"], next_observations)
        cuts = self._no_cuts.copy() if final_observations else self._no_cuts
        for env, observation in final_observations.items():
            cuts[env] = UNSEEN if observation is None else TRUNCATED
            if observation is not None:
                self._write(self._heads["final"][env], observation)
        step = (
            np.asarray(actions, self.actions.dtype).reshape(self.n_envs, self.action_dim),
            log_probs.reshape(self.n_envs),
            rewards,
        )
        ring = (self.actions, self.log_probs, self.rewards)
        dones = np.asarray(dones, bool).reshape(self.n_envs)
        window_kernels.commit(self._slots, self._heads, self._links, self._n_added, ring, step, dones, cuts)
        self._sync_position()

    def get(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("The window keeps no returns or advantages. Use latest() or recent().")

    compute_returns_and_advantage = get

    def _sync_position(self) -> None:
        n_added = self._n_added.item()
        self.pos, self.full = n_added % self.buffer_size, n_added >= self.buffer_size

    def _last_rows(self, size: int) -> tuple[Any, ...]:
        """How the kernels that gather are told of the last ``size`` steps of each env."""
        return self._links, (self.pos - size) % self.buffer_size, size, (self.actions, self.log_probs, self.rewards)

    def sample_batches(
        self,
        n_batches: int,
        batch_size: int | None,
        sequence_length: int,
        terms: Terms,
        rng: np.random.Generator,
        span: int | None = None,
    ) -> list[Batch]:
        """Draw minibatches of whole sequences from the last ``span`` steps. A batch that could hold them is them, in order."""
        size = min(self.size(), span or self.span)
        if batch_size is None or batch_size >= size * self.n_envs:
            length = size
            starts = np.empty((n_batches, self.n_envs, 2), np.int64)
            starts[..., 0], starts[..., 1] = 0, np.arange(self.n_envs)
        else:
            length = min(sequence_length, batch_size, size)
            starts = (rng.random((n_batches, batch_size // length, 2)) * (size, self.n_envs)).astype(np.int64)
        settings = (length, sequence_length, *terms)
        return [Batch(*window_kernels.gather(*self._last_rows(size), start, *settings)) for start in starts]

    def sample_jumps(
        self, n_batches: int, batch_size: int | None, length: int, terms: Terms, rng: np.random.Generator
    ) -> Iterator[Batch]:
        """Draw minibatches from the whole window, recent steps more often. Each step sums up to ``length`` rewards."""
        size, n_envs = self.size(), self.n_envs
        if batch_size is None:
            starts = np.broadcast_to(np.indices((size, n_envs)).reshape(2, -1).T, (n_batches, size * n_envs, 2))
        else:
            starts = (rng.random((n_batches, batch_size, 2)) ** (RECENCY, 1) * (size, n_envs)).astype(np.int64)
            starts[..., 0] = size - 1 - starts[..., 0]
        for start in starts:
            steps, actions, slots = window_kernels.gather_jumps(*self._last_rows(size), start.copy(), length, *terms[:3])
            if self._masks is not None:  # without its mask, Q(s′, π) is unknown
                states, next_states = slots.reshape(2, -1)
                unknown = ~self._masks[next_states].any(axis=1)
                steps["unseen"][unknown], next_states[unknown] = True, states[unknown]
            yield Batch(steps, actions, slots)
