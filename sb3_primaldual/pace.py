"""What follows from a model's age on its task: its rates, how far back it trains, and when it measures its scales."""

import math
import statistics
from dataclasses import dataclass, field

# Unless its size is given, the window grows with the run: old steps mislead while π moves fast, and steady it later.
FIRST_WINDOW, WINDOW_SHARE = 5_000, 0.25
# Until this age, weights that nobody else has trained hold too little to be worth preserving when a scale moves.
YOUTH = 2_000
# Scales are measured again once the age has grown by this factor, or by this many steps.
RESCALE_GROWTH, RESCALE_GAP = 1.25, 2_048
# Each new block of steps is judged for a change of task. Many envs pass through an episode together, so a block also takes
# some steps of each, and a share of an episode: the earlier blocks then cover all its parts.
BLOCK, BLOCK_OF_EACH_ENV, BLOCKS_AN_EPISODE, LONGEST_EPISODE = 256, 64, 8, 16_384
RECENT_BLOCKS, EARLIER_BLOCKS, FEWEST_EARLIER_BLOCKS = 4, 32, 12
SURPRISE = 2.5  # how many times its usual error V makes on a changed task


def block_rows(n_envs: int, episode_steps: float) -> int:
    return int(max(BLOCK // n_envs, BLOCK_OF_EACH_ENV, min(episode_steps, LONGEST_EPISODE) / BLOCKS_AN_EPISODE))


@dataclass
class Pace:
    """It is saved with the model, so a change to its fields is a change of format."""

    age: int = 0  # steps on the present task; ``num_timesteps`` restarts with each learn()
    rescaled_at: int = 0
    checked_at: int = 0
    errors: list[float] = field(default_factory=list)  # the mean |δ| of the latest blocks, in reward units
    levels: list[float] = field(default_factory=list)  # the discounted return that each of those blocks would give
    first_level: float = -math.inf
    blocks_in_call: int = 0  # since learn() last began with a reset
    # By network, a checksum of its weights after our last update in its youth. One that someone else has trained has none.
    own_weights: dict[str, float] = field(default_factory=dict)
    warming_up: bool = False  # π came trained, and V has to catch up
    has_value_unit: bool = False

    @property
    def young(self) -> bool:
        return self.age <= YOUTH

    @property
    def span(self) -> int:
        return int(max(FIRST_WINDOW, WINDOW_SHARE * self.age))

    def decay(self, decay_steps: int | None) -> float:
        return 1 / math.sqrt(1 + self.age / decay_steps) if decay_steps else 1.0

    def warm_up(self) -> float:
        """The share of its rate that π gets."""
        return min(1.0, self.age / FIRST_WINDOW) ** 2 if self.warming_up else 1.0

    def disown_edited(self, checksums: dict[str, float]) -> None:
        for name in [name for name, known in self.own_weights.items() if not math.isclose(known, checksums[name])]:
            del self.own_weights[name]
            self.warming_up |= name == "pi"

    @property
    def rescale_due(self) -> bool:
        return self.age > min(RESCALE_GROWTH * self.rescaled_at, self.rescaled_at + RESCALE_GAP)

    def begin_call(self) -> None:
        self.checked_at, self.blocks_in_call = self.age, 0

    def changed_blocks(self, error: float, level: float) -> int:
        """Note the latest block. Return how many of the latest are surely of another task, or 0 if it seems the same."""
        kept = EARLIER_BLOCKS + RECENT_BLOCKS
        if not self.levels and self.young:
            self.first_level = level
        self.errors, self.levels = [*self.errors, error][-kept:], [*self.levels, level][-kept:]
        self.checked_at, self.blocks_in_call = self.age, self.blocks_in_call + 1
        if len(self.errors) < FEWEST_EARLIER_BLOCKS + RECENT_BLOCKS:
            return 0
        # Between calls is where users change a task, so there it is enough that π has lost half of what it had gained.
        if 2 <= (new := self.blocks_in_call) <= RECENT_BLOCKS:
            before = self.levels[-new - FEWEST_EARLIER_BLOCKS : -new]
            if statistics.mean(self.levels[-new:]) < (statistics.median(before) + self.first_level) / 2 and max(self.levels[-new:]) < min(before):
                return new
        earlier = sorted(self.errors[:-RECENT_BLOCKS])
        return (RECENT_BLOCKS - 1) * (min(self.errors[-RECENT_BLOCKS:]) > SURPRISE * earlier[len(earlier) * 9 // 10])

    def restarted(self, age: int) -> Pace:
        """The pace on a new task, of which ``age`` steps are in the window."""
        return Pace(age, checked_at=age, first_level=self.levels[-1], blocks_in_call=RECENT_BLOCKS)
