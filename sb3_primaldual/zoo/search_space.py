"""What ``-optimize`` tunes. The networks and the critic stay as the entry gives them."""

from typing import Any

lazy import optuna

# These are drawn as their distance from 1, on a log scale.
COMPLEMENTS = {"one_minus_gamma": "gamma", "one_minus_gae_lambda": "gae_lambda"}


def sample_params(trial: optuna.Trial, n_actions: int, n_envs: int, additional_args: dict[str, Any]) -> dict[str, Any]:
    """Draw one trial's constructor arguments. The signature is the Zoo's."""
    trial.suggest_float("learning_rate", 1e-4, 3e-3, log=True)
    trial.suggest_float("value_learning_rate", 1e-4, 1e-2, log=True)
    trial.suggest_float("one_minus_gamma", 1e-3, 0.1, log=True)
    trial.suggest_float("linear_coef", 0.01, 1.0, log=True)
    if trial.user_attrs.get("critic") == "q":
        trial.suggest_categorical("batch_size", [64, 128, 256])
    else:
        trial.suggest_float("one_minus_gae_lambda", 0.01, 0.3, log=True)
        trial.suggest_float("next_value_grad", 0.0, 1.0)
        trial.suggest_float("kl_coef", 0.3, 30.0, log=True)
        trial.suggest_float("ent_coef", 1e-4, 0.1, log=True)
        trial.suggest_categorical("window_size", [4096, 16384, 65536])
    hyperparams = convert_params(trial.params)
    for name in hyperparams.keys() & COMPLEMENTS.values():
        # The Zoo prints these beside the best trial's raw parameters.
        trial.set_user_attr(name, hyperparams[name])
    return hyperparams


def convert_params(sampled: dict[str, Any]) -> dict[str, Any]:
    """Turn what a study stores into constructor arguments."""
    return {COMPLEMENTS.get(name, name): 1 - value if name in COMPLEMENTS else value for name, value in sampled.items()}
