"""The two ways of running a policy's networks, and the choice between them."""

from typing import Any, Protocol

import numpy as np
import torch as th

from sb3_primaldual.backends.autograd import AutogradBackend
from sb3_primaldual.backends.compiled.backend import CompiledBackend
from sb3_primaldual.backends.compiled.eligibility import NotCompilable, Watch
from sb3_primaldual.policies import ScaledPolicy


class Backend(Protocol):
    """What ``PrimalDualAC`` asks of V and π. Arrays go in and out."""

    def act(
        self, observations: Any, rng: np.random.Generator, noise: np.ndarray | None, with_values: bool
    ) -> tuple[Any, ...]: ...

    def old_policy(self, observations: Any, actions: np.ndarray) -> Any: ...

    def evaluate(self, observations: Any, actions: np.ndarray, old: Any) -> tuple[np.ndarray, ...]: ...

    def descend(self, d_values: np.ndarray, d_log_prob: np.ndarray, *weights: float) -> None: ...


class Backends:
    """Gives the compiled back end where it computes exactly what the policy now would, and otherwise the general one."""

    def __init__(self, policy: ScaledPolicy, shared: list[th.Tensor]) -> None:
        self.policy, self.shared, self.path = policy, shared, ""
        self.watch: Watch | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Backends, (self.policy, self.shared)  # a copy must not point at the original's memory

    def for_acting(self) -> Backend:
        if self.watch is None or self.watch.changed():
            try:
                self.found, self.reason = CompiledBackend(self.policy), ""
            except NotCompilable as reason:
                self.found, self.reason = AutogradBackend(self.policy, self.shared), str(reason)
            self.watch = Watch(self.policy)
        return self.found

    def for_training(self, verbose: int) -> Backend:
        """Here the optimisers must qualify too."""
        found, reason = self.for_acting(), self.reason
        if isinstance(found, CompiledBackend):
            try:
                found.actor.bind(self.policy.optimizer)
                found.critic.bind(self.policy.value_optimizer)
            except NotCompilable as refusal:
                found, reason = AutogradBackend(self.policy, self.shared), str(refusal)
        path = f"general path: {reason}" if reason else "compiled path: the policy is a plain MLP on the CPU"
        if path != self.path and verbose >= 1:
            print(f"Using the {path}")
        self.path = path
        return found
