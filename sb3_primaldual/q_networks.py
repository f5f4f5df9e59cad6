"""What a policy holds for the Lagrangian over Q: two Q, their slow copies and the entropy's multiplier."""

import copy
import math
from typing import Any

import torch as th
from gymnasium import spaces
from torch import nn

from sb3_primaldual.distributions import choice_edges

N_COPIES = 2  # one Q learns its own errors, since π seeks them out
FIRST_ENT_COEF = 0.01  # in the unit of value


def action_width(space: spaces.Space) -> int:
    """How many numbers describe an action to Q: one for each continuous action, and one for each option of a choice."""
    return spaces.flatdim(space) if isinstance(space, spaces.Box) else int(choice_edges(space)[-1])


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
