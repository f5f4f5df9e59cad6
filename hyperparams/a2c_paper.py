"""SB3's A2C at the paper's shape: its networks and discount, and one update a step. The optimiser is A2C's own.

In Python, where the other files are YAML, so that the shape is read from the preset.
"""

from sb3_primaldual.presets import PAPER

hyperparams = {
    "default": {
        "policy": "MlpPolicy",
        "n_timesteps": 100_000,
        "n_steps": PAPER["n_steps"],
        "gamma": PAPER["gamma"],
        "policy_kwargs": {key: PAPER["policy_kwargs"][key] for key in ("net_arch", "activation_fn", "ortho_init")},
    }
}
