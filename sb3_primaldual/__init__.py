"""A primal-dual actor-critic for Stable-Baselines3."""

# Lazy, so that the command line and the tabular solvers start without torch.
from sb3_primaldual.errors import DivergenceError, MissingCodeError
lazy import sb3_primaldual.presets as presets
lazy from sb3_primaldual.policies import CnnPolicy, MlpPolicy, MultiInputPolicy
lazy from sb3_primaldual.primal_dual_ac import PrimalDualAC

__all__ = ["CnnPolicy", "DivergenceError", "MissingCodeError", "MlpPolicy", "MultiInputPolicy", "PrimalDualAC", "presets"]
