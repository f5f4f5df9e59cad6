"""What it means to solve a task."""

from dataclasses import dataclass

lazy import numpy as np
lazy from numpy.lib.stride_tricks import sliding_window_view

DEFAULT_WINDOW = 20


@dataclass(frozen=True)
class Goal:
    """The last ``window`` training episodes average ``threshold`` or more."""

    threshold: float
    window: int

    def episodes_to_reach(self, returns: np.ndarray) -> int | None:
        """Count the episodes up to the end of the first full window that is good enough; None if there is none."""
        if len(returns) < self.window:
            return None
        reached = np.flatnonzero(sliding_window_view(returns, self.window).mean(axis=1) >= self.threshold)
        return int(reached[0]) + self.window if len(reached) else None
