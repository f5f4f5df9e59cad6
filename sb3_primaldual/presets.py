"""The paper's setting and its baselines, as arguments: ``PrimalDualAC("MlpPolicy", env, **presets.PAPER)``."""

import math
from typing import Any

import torch as th
from torch import nn

_PLAIN = {
    "normalize_advantage": False,
    "normalize_observation": False,
    "normalize_reward": False,
    "rate_decay_steps": None,
    "noise_decay_steps": None,
    "barrier_coef": 0.0,
    "min_std": 0.0,
}

#: Cho and Wang's online method: one update on each transition.
#: Read literally it has ``next_value_grad=1`` and ``discount_occupancy=False``, and stalls.
PAPER: dict[str, Any] = {
    **_PLAIN,
    "learning_rate": 1e-5,
    "value_learning_rate": 1e-3,
    "gamma": 0.99,
    "n_steps": 1,
    "window_size": 1,
    "batch_size": 1,
    "sequence_length": 1,
    "gradient_steps": 1,
    "gae_lambda": 0.0,
    "linear_coef": 1.0,
    "penalty_coef": 1.0,
    "next_value_grad": 0.6,
    "discount_occupancy": True,
    "kl_coef": 0.0,
    "ent_coef": 0.0,
    "max_grad_norm": math.inf,
    "policy_kwargs": {
        "net_arch": [512, 512],
        "activation_fn": nn.Tanh,
        "layer_norm": False,
        "ortho_init": False,
        "log_std_init": 0.0,
    },
}

#: The paper's baseline: one-step semi-gradient TD actor-critic, at the same rates.
TD_ACTOR_CRITIC: dict[str, Any] = {**PAPER, "linear_coef": 0.0, "next_value_grad": 0.0}

#: SB3's default A2C (networks, optimiser, one update on each fresh rollout) with our loss.
ON_POLICY: dict[str, Any] = {
    **_PLAIN,
    "learning_rate": 7e-4,
    "value_learning_rate": 7e-4,
    "gamma": 0.99,
    "n_steps": 5,
    "window_size": 1,  # one rollout is always kept
    "batch_size": None,
    "sequence_length": 32,  # any that holds a rollout
    "gradient_steps": 1,
    "gae_lambda": 1.0,
    "next_value_grad": 0.25,
    "kl_coef": 0.0,
    "ent_coef": 0.0,
    "max_grad_norm": 0.5,
    "policy_kwargs": {
        "net_arch": [64, 64],
        "activation_fn": nn.Tanh,
        "layer_norm": False,
        "scale_actions": False,
        "log_std_init": 0.0,
        "optimizer_class": th.optim.RMSprop,
        "optimizer_kwargs": {"alpha": 0.99, "eps": 1e-5},
    },
}
