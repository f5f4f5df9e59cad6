"""A primal-dual actor-critic for Stable-Baselines3."""

from sb3_primaldual import presets
from sb3_primaldual.errors import DivergenceError
from sb3_primaldual.policies import CnnPolicy, MlpPolicy, MultiInputPolicy
from sb3_primaldual.primal_dual_ac import PrimalDualAC

__all__ = ["CnnPolicy", "DivergenceError", "MlpPolicy", "MultiInputPolicy", "PrimalDualAC", "presets"]
