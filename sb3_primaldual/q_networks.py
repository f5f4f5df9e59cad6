"""What a policy holds for the Lagrangian over Q: two Q, their slow copies, the entropy's multiplier, and a bounded π."""

import copy
import math
from typing import Any, Self

import torch as th
from gymnasium import spaces
from stable_baselines3.common.distributions import DiagGaussianDistribution
from torch import nn

from sb3_primaldual.distributions import INSIDE
from sb3_primaldual.scales import ActionUnits

N_COPIES = 2  # one Q learns its own errors, since π seeks them out
FIRST_ENT_COEF = 0.01  # in the unit of value


def action_width(space: spaces.Space) -> int:
    """How many numbers describe an action to Q: one for each continuous action, and one for each option of a choice."""
    return spaces.flatdim(space) * (2 if isinstance(space, spaces.MultiBinary) else 1)


class QNetworks(nn.Module):
    """A continuous action, from -1 to 1, is an input. Otherwise there is an output for each option, and those taken add up.

    Values are in the policy's unit and from its origin. They include the entropy's bonus, and are pessimistic.
    """

    log_ent_coef: th.Tensor

    def __init__(self, copies: list[nn.Sequential], space: spaces.Space) -> None:
        super().__init__()
        self.continuous, self.n_choices = isinstance(space, spaces.Box), math.prod(space.shape or ())
        self.q: Any = nn.ModuleList(copies)
        self.slow: Any = copy.deepcopy(self.q)
        for module in self.slow.modules():  # buffers, so that no optimiser takes them
            for name, parameter in list(module.named_parameters(recurse=False)):
                delattr(module, name)
                module.register_buffer(name, parameter.detach())
        self.register_buffer("log_ent_coef", th.full((1,), math.log(FIRST_ENT_COEF)))

    def forward(self, features: th.Tensor, actions: th.Tensor, name: str = "q") -> th.Tensor:
        """Return a column for each copy."""
        if self.continuous:
            return th.cat([each(th.cat([features, actions], 1)) for each in getattr(self, name)], 1)
        return th.stack([(each(features) * actions).sum(1) for each in getattr(self, name)], 1)

    def first_layers(self) -> list[nn.Linear]:
        return [each[0] for each in (*self.q, *self.slow)]

    def heads(self) -> list[tuple[nn.Linear, int]]:
        """Each last layer, and how many of its outputs add up to a value."""
        return [(each[-1], 1 if self.continuous else self.n_choices) for each in (*self.q, *self.slow)]


class BoundedGaussianDistribution(DiagGaussianDistribution):
    """tanh of the normal ``distribution``, stretched to the bounds. Actions and densities are in the env's units."""

    def __init__(self, units: ActionUnits) -> None:
        super().__init__(len(units.centre))
        self.units = units

    def proba_distribution(self, mean_actions: th.Tensor, log_std: th.Tensor) -> Self:
        """:param mean_actions: The means, then what each state adds to ``log_std``."""
        mean, change = mean_actions.chunk(2, dim=-1)
        return super().proba_distribution(mean, log_std + change)

    def log_prob(self, actions: th.Tensor) -> th.Tensor:
        radius = self.units.radius
        squashed = ((actions.reshape(-1, len(radius)) - self.units.centre) / radius).clamp(-INSIDE, INSIDE)
        log_slope = radius.log() + squashed.log1p() + (-squashed).log1p()
        return super().log_prob(squashed.atanh()) - log_slope.sum(dim=1)

    def entropy(self) -> th.Tensor:
        """An estimate from one draw, since there is no formula."""
        return -self.log_prob(self.sample())

    def sample(self) -> th.Tensor:
        return self.units.centre + self.units.radius * super().sample().tanh()

    def mode(self) -> th.Tensor:
        return self.units.centre + self.units.radius * super().mode().tanh()
