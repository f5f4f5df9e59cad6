"""Telling from each new block of steps whether the task has changed."""

import math
from dataclasses import dataclass, field
from statistics import mean, median

# Many envs pass through an episode together. So a block takes some steps of each, and enough of an episode that the
# earlier blocks cover all its parts.
BLOCK, BLOCK_OF_EACH_ENV, BLOCKS_AN_EPISODE, LONGEST_EPISODE = 256, 64, 8, 16_384
RECENT_BLOCKS, EARLIER_BLOCKS, FEWEST_EARLIER_BLOCKS = 4, 32, 12
SURPRISE = 2.5  # how many times its usual error V makes on a changed task
OTHER_HORIZON = 1.25


def block_rows(n_envs: int, episode_steps: int) -> int:
    return max(BLOCK // n_envs, BLOCK_OF_EACH_ENV, min(episode_steps, LONGEST_EPISODE) // BLOCKS_AN_EPISODE)


@dataclass
class History:
    """The latest blocks. It is saved with the model, so a change to its fields is a change of format."""

    checked_at: int = 0  # the model's age
    errors: list[float] = field(default_factory=list)  # the mean |δ|, in reward units
    horizons: list[float] = field(default_factory=list)  # the discounted number of steps until a termination
    levels: list[float] = field(default_factory=list)  # the horizon times the mean reward
    first_level: float = -math.inf
    blocks_in_call: int = 0  # since learn() last began with a reset

    def begin_call(self, age: int) -> None:
        self.checked_at, self.blocks_in_call = age, 0

    def add(self, age: int, error: float, horizon: float, reward: float) -> None:
        if not self.levels:
            self.first_level = horizon * reward
        for series, value in ((self.errors, error), (self.horizons, horizon), (self.levels, horizon * reward)):
            series[:] = [*series, value][-EARLIER_BLOCKS - RECENT_BLOCKS :]
        self.checked_at, self.blocks_in_call = age, self.blocks_in_call + 1

    def changed_blocks(self, within_call: bool = True) -> int:
        """How many of the latest blocks are surely of another task, or 0 if it seems the same.

        :param within_call: Look past the start of a call. Q loses too much by a false alarm, and adapts by itself.
        """
        if len(self.errors) < FEWEST_EARLIER_BLOCKS + RECENT_BLOCKS:
            return 0
        # Users change a task between calls, so there it is enough that π has lost a share of what it had gained.
        if 2 <= (new := self.blocks_in_call) <= RECENT_BLOCKS:
            before, after = sorted(self.levels[-new - FEWEST_EARLIER_BLOCKS : -new]), self.levels[-new:]
            # A loss that lasts may be smaller, and need not be worse than the earlier lapses.
            lapses, share = (len(before) // 4, 1 / 3) if new == RECENT_BLOCKS else (0, 1 / 2)
            if max(after) < before[lapses] and median(before) - mean(after) > share * (median(before) - self.first_level):
                return new
        earlier = sorted(self.errors[:-RECENT_BLOCKS])
        surprised = min(self.errors[-RECENT_BLOCKS:]) > SURPRISE * earlier[len(earlier) * 9 // 10]
        # Within a call, a surprise that is no loss is more likely π's own discovery.
        lost = within_call and max(self.levels[-RECENT_BLOCKS:]) < median(self.levels[:-RECENT_BLOCKS])
        return RECENT_BLOCKS - 1 if surprised and (lost or new == RECENT_BLOCKS) else 0

    def endings_changed(self, n_blocks: int) -> bool:
        """Whether episodes now terminate much sooner or later, which no change in the rewards alone can cause."""
        ratio = mean(self.horizons[-n_blocks:]) / median(self.horizons[-n_blocks - FEWEST_EARLIER_BLOCKS : -n_blocks])
        return max(ratio, 1 / ratio) > OTHER_HORIZON
