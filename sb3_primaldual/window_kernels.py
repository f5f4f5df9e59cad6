"""The window's bookkeeping: which slot holds which observation, and which steps follow one another.

Observations live in a pool of slots with reference counts, so that one copy serves as a step's s, the previous step's s′
and its episode's s₀. Each kernel is one indivisible change: Ctrl-C cannot leave a step half stored.
"""

import numpy as np

from sb3_primaldual.jit import inner_kernel, kernel, record
from sb3_primaldual.lagrangian import STEP

TERMINATED = -1  # in place of a next state's slot
# A step's ``cut``: its episode goes on or terminates, is truncated, or is truncated and the env did not show s′.
WHOLE, TRUNCATED, UNSEEN = range(3)
LINK = record(*((field, np.int64) for field in ("state", "next", "first", "time", "cut")))
# Each env's present state and s₀, and two spare slots: for its next observation, and for the last one of a truncated episode.
HEAD = record(*((field, np.int64) for field in ("state", "first", "time", "incoming", "final")))
# A slot's references, and the next free slot. Slot 0 is never used and heads the free list.
REFERENCES, NEXT_FREE = 0, 1


@inner_kernel
def _allocate(slots: np.ndarray) -> int:
    slot = slots[0, NEXT_FREE]
    slots[0, NEXT_FREE], slots[slot, REFERENCES] = slots[slot, NEXT_FREE], 1
    return slot


@inner_kernel
def _hold(slots: np.ndarray, slot: int) -> int:
    slots[slot, REFERENCES] += 1
    return slot


@inner_kernel
def _release(slots: np.ndarray, slot: int) -> None:
    if slot > 0:
        slots[slot, REFERENCES] -= 1
        if slots[slot, REFERENCES] == 0:  # reused first, so that memory never touched stays untouched
            slots[slot, NEXT_FREE], slots[0, NEXT_FREE] = slots[0, NEXT_FREE], slot


@inner_kernel
def _advance(slots: np.ndarray, head: np.record, new_episode: bool) -> None:
    _release(slots, head.state)
    head.state, head.incoming = head.incoming, _allocate(slots)
    head.time += 1
    if new_episode:
        _release(slots, head.first)
        head.first, head.time = _hold(slots, head.state), 0


def new_pool(links: np.ndarray, n_used: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the slots and heads for ``links``, which use the slots from 1 to ``n_used``.

    At worst each step has an s′ of its own. The links that are there at first may also have one s₀ each.
    """
    n_envs, spare = links.shape[1], n_used + 1
    held = np.concatenate([links[field][links[field] > 0] for field in ("state", "next", "first")])
    slots = np.zeros((2 * links.size + 6 * n_envs + 1 + len(np.setdiff1d(links["first"], links["state"])), 2), np.int64)
    slots[:, REFERENCES], slots[:, NEXT_FREE] = np.bincount(held, minlength=len(slots)), np.arange(1, len(slots) + 1)
    heads = np.zeros(n_envs, HEAD)
    heads["incoming"], heads["final"] = np.arange(spare, spare + 2 * n_envs).reshape(2, n_envs)
    slots[spare : spare + 2 * n_envs, REFERENCES] = 1
    slots[0, NEXT_FREE] = spare + 2 * n_envs
    return slots, heads


@kernel
def restart(slots: np.ndarray, heads: np.ndarray, links: np.ndarray, n_added: np.ndarray) -> None:
    """Start an episode in each env from its incoming observation. One that was under way counts as truncated."""
    for env in range(len(heads)):
        if heads[env].time > 0:
            links[(n_added[0] - 1) % len(links), env].cut = TRUNCATED
        _advance(slots, heads[env], True)


@kernel
def commit(
    slots: np.ndarray,
    heads: np.ndarray,
    links: np.ndarray,
    n_added: np.ndarray,
    ring: tuple[np.ndarray, ...],
    step: tuple[np.ndarray, ...],
    dones: np.ndarray,
    cuts: np.ndarray,
) -> None:
    """Store one step of each env, over the oldest. ``ring`` and ``step`` hold actions, log-probabilities and rewards."""
    row = n_added[0] % len(links)
    for env in range(len(heads)):
        head, link = heads[env], links[row, env]
        for j in range(ring[0].shape[2]):
            ring[0][row, env, j] = step[0][env, j]
        ring[1][row, env], ring[2][row, env] = step[1][env], step[2][env]

        _release(slots, link.state)
        _release(slots, link.next)
        _release(slots, link.first)
        link.state, link.first = _hold(slots, head.state), _hold(slots, head.first)
        link.time, link.cut = head.time, cuts[env]
        if link.cut == TRUNCATED:
            link.next, head.final = head.final, _allocate(slots)
        elif link.cut == UNSEEN:
            link.next = _hold(slots, head.state)
        else:
            link.next = TERMINATED if dones[env] else _hold(slots, head.incoming)
        _advance(slots, head, dones[env])
    n_added[0] += 1


@kernel
def note_masks(pool: np.ndarray, heads: np.ndarray, masks: np.ndarray) -> None:
    """Store the masks of the present states. Those of the spare slots are unknown, whatever the slots held before."""
    for env in range(len(heads)):
        head = heads[env]
        for j in range(masks.shape[1]):
            pool[head.state, j], pool[head.incoming, j], pool[head.final, j] = masks[env, j], False, False


@inner_kernel
def _wrapped(index: int, size: int) -> int:
    """``index % size`` for an index under twice the size, without the cost of a division."""
    return index - size if index >= size else index


@inner_kernel
def _in_value_units(reward: float, discount: float, value_unit: float, value_origin: float) -> float:
    """The reward that gives δ for values in this unit and from this origin."""
    return (reward + (discount - 1) * value_origin) / value_unit


@kernel
def gather(
    links: np.ndarray,
    oldest: int,
    size: int,
    ring: tuple[np.ndarray, ...],
    starts: np.ndarray,
    length: int,
    longest_trace: int,
    gamma: float,
    value_unit: float,
    value_origin: float,
    with_first: bool,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the steps, their actions and the slot of each row of V, for sequences that start at these (step, env) pairs.

    Steps count from the row ``oldest``, and there are ``size`` of them. Sequences wrap from the newest step to the oldest,
    without continuing there, so that every step is equally likely.
    """
    n = len(starts) * length
    steps, actions = np.empty(n, STEP), np.empty((n, ring[0].shape[2]), ring[0].dtype)
    rows, n_rows = np.empty(3 * n, np.int64), n
    for sequence, offset in np.ndindex(len(starts), length):
        t, env = sequence * length + offset, starts[sequence, 1]
        row = _wrapped(oldest + _wrapped(starts[sequence, 0] + offset, size), len(links))
        link, step = links[row, env], steps[t]
        rows[t] = link.state
        for j in range(actions.shape[1]):
            actions[t, j] = ring[0][row, env, j]
        step.behaviour_log_prob, step.discount = ring[1][row, env], 0.0 if link.next == TERMINATED else gamma
        step.reward = _in_value_units(np.float64(ring[2][row, env]), step.discount, value_unit, value_origin)
        step.time, step.truncated, step.unseen = link.time, link.cut != WHOLE, link.cut == UNSEEN
        follows = links[_wrapped(row + 1, len(links)), env].state == link.next
        step.continues = follows and offset + 1 < length and (offset + 1 < longest_trace or (offset + 1) % longest_trace != 0)

        step.next_row = t + 1 if step.continues else t
        if not step.continues and link.next != TERMINATED:
            step.next_row, rows[n_rows] = n_rows, link.next
            n_rows += 1

        step.first_row = t
        if t > 0 and steps[t - 1].continues:
            step.first_row = steps[t - 1].first_row
        elif with_first and link.time > 0:
            step.first_row, rows[n_rows] = n_rows, link.first
            n_rows += 1
    return steps, actions, rows[:n_rows]


@kernel
def gather_jumps(
    links: np.ndarray,
    oldest: int,
    size: int,
    ring: tuple[np.ndarray, ...],
    starts: np.ndarray,
    length: int,
    gamma: float,
    value_unit: float,
    value_origin: float,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """As ``gather``, but each sequence becomes one step, which ends early with its episode or the window.

    The slots are those of every s, then of every s′. Where there is no s′, s stands in for it.
    """
    n = len(starts)
    steps, actions, rows = np.zeros(n, STEP), np.empty((n, ring[0].shape[2]), ring[0].dtype), np.empty(2 * n, np.int64)
    for t in range(n):
        step, env, row = steps[t], starts[t, 1], _wrapped(oldest + starts[t, 0], len(links))
        for j in range(actions.shape[1]):
            actions[t, j] = ring[0][row, env, j]
        rows[t] = rows[n + t] = links[row, env].state
        total, discount = 0.0, 1.0
        step.unseen, step.next_row = links[row, env].cut == UNSEEN, t
        for _ in range(min(length, size - starts[t, 0])):
            link = links[row, env]
            if link.cut == UNSEEN or link.state != rows[n + t]:
                break
            total += discount * ring[2][row, env]
            if link.next == TERMINATED:
                discount, rows[n + t] = 0.0, rows[t]
                break
            discount, rows[n + t], row = discount * gamma, link.next, _wrapped(row + 1, len(links))
        step.reward, step.discount = _in_value_units(total, discount, value_unit, value_origin), discount
    return steps, actions, rows


@kernel
def latest_episodes(links: np.ndarray, n_added: int, most: int) -> tuple[np.ndarray, float]:
    """Return the slots of s₀ of about ``most`` of the latest episodes, and the mean number of their steps in the window."""
    size, n_envs = min(n_added, len(links)), min(links.shape[1], most)
    firsts, n_found, n_steps = np.empty(most, np.int64), 0, 0
    for env in range(n_envs):
        back = 0
        for _ in range(most // n_envs):
            if back < size:
                link = links[(n_added - 1 - back) % len(links), env]
                firsts[n_found], n_found, back = link.first, n_found + 1, min(size, back + link.time + 1)
        n_steps += back
    return firsts[:n_found], n_steps / n_found


@kernel
def all_finite(numbers: np.ndarray) -> bool:
    """Whether these are finite as float32, which is what the networks see."""
    finite = True
    for number in numbers:
        finite &= np.isfinite(np.float32(number))
    return finite
