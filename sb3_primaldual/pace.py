"""What follows from a model's age on its task: its rates, how far back it trains, and when it measures its scales."""

import math
from dataclasses import dataclass, field

from sb3_primaldual.task_change import History

# Unless its size is given, the window grows with the run: old steps mislead while π moves fast, and steady it later.
FIRST_WINDOW, WINDOW_SHARE, LONGEST_WINDOW = 5_000, 0.25, 65_536
# Until this age, weights that nobody else has trained hold too little to be worth preserving when a scale moves.
YOUTH = 2_000
# Scales are measured again once the age has grown by this factor, or by this many steps.
RESCALE_GROWTH, RESCALE_GAP = 1.25, 2_048
# The gradient through later states and a tight clip on V's help early learning, but bias V. They fade between these ages.
FADE_START, FADE_END = 12_000, 16_000
# Where V explains under this share of the variance of its targets, finding their mean takes more steps and a lower rate.
CLEAR_SIGNAL, LEAST_CLARITY, CLARITY_STEPS = 0.5, 0.2, 2_000
# The steps over which a trained π's rate rises. While all outcomes are the same, V's errors are all that it could learn.
WARM_UP, WARM_UP_WITHOUT_SIGNAL, SIGNAL_STEPS = 8_000, 80_000, 1_024
# Over Q, π is the mean of its iterates over this share of its age, and at most this many steps.
AVERAGED_SHARE, MOST_AVERAGED = 0.02, 3_000


@dataclass
class Pace:
    """It is saved with the model, so a change to its fields is a change of format."""

    age: int = 0  # steps on the present task; ``num_timesteps`` restarts with each learn()
    rescaled_at: int = 0
    history: History = field(default_factory=History)
    # By network, a checksum of its weights after our last update in its youth. One that someone else has trained has none.
    own_weights: dict[str, float] = field(default_factory=dict)
    warmth: float = 1.0  # rises from 0 when π comes trained and V has to catch up
    has_value_unit: bool = False
    explained_variance: float = 1.0  # a running mean

    @property
    def young(self) -> bool:
        return self.age <= YOUTH

    def span(self, clarity: float) -> int:
        return int(min(max(FIRST_WINDOW, WINDOW_SHARE * self.age / clarity), LONGEST_WINDOW))

    @property
    def early_share(self) -> float:
        return min(1.0, max(0.0, (FADE_END - self.age) / (FADE_END - FADE_START)))

    @property
    def clarity(self) -> float:
        """1 while V's targets are mostly signal, or it is early. It falls to ``LEAST_CLARITY`` where they are mostly noise."""
        return max(LEAST_CLARITY, self.early_share, min(1.0, self.explained_variance / CLEAR_SIGNAL))

    def note_fit(self, explained_variance: float, steps: int) -> None:
        if math.isfinite(explained_variance):
            gain = min(1.0, steps / CLARITY_STEPS)
            self.explained_variance += gain * (max(0.0, explained_variance) - self.explained_variance)

    def decay(self, decay_steps: int) -> float:
        return 1 / math.sqrt(1 + self.age / decay_steps)

    def weight_in_mean(self, steps: int) -> float:
        return steps / max(steps, min(AVERAGED_SHARE * self.age, MOST_AVERAGED))

    def warm_up(self, steps: int, signal: bool) -> float:
        """Move on by ``steps``, and return the share of its rate that π gets."""
        self.warmth = min(1.0, self.warmth + steps / (WARM_UP if signal else WARM_UP_WITHOUT_SIGNAL))
        return self.warmth**2

    def disown_edited(self, checksums: dict[str, float]) -> None:
        for name in [name for name, own in self.own_weights.items() if not math.isclose(own, checksums.get(name, -1))]:
            del self.own_weights[name]
            self.warmth = 0.0 if name == "pi" else self.warmth

    @property
    def rescale_due(self) -> bool:
        return self.age > min(RESCALE_GROWTH * self.rescaled_at, self.rescaled_at + RESCALE_GAP)
