"""The two ways of running a policy's networks, and the choice between them."""

import threading
from typing import Any

from sb3_primaldual.backends.autograd import AutogradBackend
from sb3_primaldual.backends.compiled.backend import CompiledBackend
from sb3_primaldual.backends.compiled.eligibility import NotCompilable, Watch
from sb3_primaldual.backends.protocol import Backend

__all__ = ["Backend", "Backends"]


class Backends:
    """Gives the compiled back end where it computes exactly what a policy now would, and otherwise the general one."""

    def __init__(self) -> None:
        # SB3's policies keep their last distribution and their training mode, so threads must take turns in torch.
        self.lock = threading.RLock()
        self.chosen: tuple[Watch, Backend, str] | None = None
        self.path = ""

    def __reduce__(self) -> tuple[Any, ...]:
        return Backends, ()  # a copy must not point at the original's memory

    def for_acting(self, policy: Any) -> Backend:
        return self._choose(policy)[1]

    def for_training(self, policy: Any, verbose: int) -> Backend:
        """Here the optimisers must qualify too."""
        _, backend, reason = self._choose(policy)
        if isinstance(backend, CompiledBackend):
            try:
                backend.bind(policy.optimizers)
            except NotCompilable as refusal:
                backend, reason = self.general, str(refusal)
        path = f"general path: {reason}" if reason else "compiled path: the policy is a plain MLP on the CPU"
        if path != self.path and verbose >= 1:
            print(f"Using the {path}")
        self.path = path
        return backend

    def predict(self, policy: Any, observation: Any, state: Any, episode_start: Any, deterministic: bool, masks: Any) -> Any:
        backend = self._choose(policy)[1]
        if (
            isinstance(backend, CompiledBackend)
            and (actions := backend.predict(observation, deterministic, masks)) is not None
        ):
            if policy.training:
                policy.set_training_mode(False)
            return actions, state
        if masks is not None:
            return self.general.predict_masked(observation, deterministic, masks), state
        with self.lock:
            return policy.predict(observation, state, episode_start, deterministic)

    def _choose(self, policy: Any) -> tuple[Watch, Backend, str]:
        if self.chosen is None or self.chosen[0].changed(policy):
            with self.lock:
                self.general = AutogradBackend(policy, self.lock)
                try:
                    self.chosen = Watch(policy), CompiledBackend(policy), ""
                except NotCompilable as reason:
                    self.chosen = Watch(policy), self.general, str(reason)
        return self.chosen
