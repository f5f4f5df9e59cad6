"""What the algorithm asks of a back end, and the one rule for clipping that both follow."""

import math
from collections.abc import Collection
from typing import Any, Protocol

import numpy as np

from sb3_primaldual.errors import DivergenceError


class Backend(Protocol):
    """Runs a policy's networks, which go by name. Arrays go in and out, and it knows nothing of the loss.

    The output of ``"pi"`` is a ``Distribution``. That of ``"v"`` is rows × heads, in the policy's unit of value and from its
    origin. Tapes belong to the caller, so that any number of passes can be open at once.
    """

    def act(
        self,
        observations: Any,
        rng: np.random.Generator,
        noise: np.ndarray | None,
        with_values: bool,
        masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, Any]:
        """Return sampled actions, the same within their bounds, their log-probabilities, and a tensor of V in reward units.

        :param noise: For a Gaussian policy to use in place of standard normal numbers from ``rng``.
        """

    def forward(
        self,
        networks: Collection[str],
        observations: Any,
        actions: np.ndarray,
        rng: np.random.Generator,
        training: bool,
        masks: np.ndarray | None = None,
    ) -> tuple[dict[str, Any], Any]:
        """Return the outputs of these networks, and a tape that ``backward`` takes if this is ``training``.

        V is taken at every observation, and π at the first ones, which have ``actions`` and any ``masks``.
        """

    def backward(self, tape: Any, derivatives: dict[str, Any]) -> None:
        """Set the gradient of each parameter, given the loss's derivatives in the outputs."""

    def forward_q(self, networks: Collection[str], observations: Any, actions: np.ndarray) -> tuple[dict[str, Any], Any]:
        """Return rows × copies of ``"q"`` or of its ``"slow"`` copies, and a tape. π's ``Drawable`` writes the actions."""

    def backward_q(self, tape: Any, d_values: np.ndarray, share: float, first: bool) -> Any:
        """Add ``share`` of the pass's gradient to Q's, which the ``first`` one sets. Others return that in the actions."""

    def step(self, max_norms: dict[str, float]) -> None:
        """Clip the gradient of each network named, with π's limit for what π and V share, and step its optimiser."""

    def follow_q(self, share: float) -> None:
        """Move the slow copies this share of the way to Q."""


def clip_factors(norms: list[float], limits: list[float]) -> list[float]:
    """Each network's gradient is clipped alone, or a large one of V would shrink the step of π."""
    if not sum(norms) < math.inf:
        raise DivergenceError("the gradient")
    return [min(1.0, limit / (norm + 1e-6)) for norm, limit in zip(norms, limits, strict=True)]
