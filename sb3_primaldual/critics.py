"""The choice between the Lagrangian over V and the one over Q."""

from typing import Any

from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor

from sb3_primaldual.observations import parts
from sb3_primaldual.policies import CnnPolicy, MlpPolicy, MultiInputPolicy
from sb3_primaldual.scales import ActionUnits

CRITICS = ("auto", "v", "q")
# With fewer continuous actions, or discrete ones, V learns well in a fraction of the time, and stalls less often.
FEWEST_ACTIONS = 4
V_SETTINGS = (
    *("gae_lambda", "advantage_lambda", "sequence_length", "next_value_grad", "discount_occupancy"),
    *("kl_coef", "barrier_coef", "min_std", "normalize_advantage"),
)
NOT_OVER_Q = '{} is a setting of V alone, and this model learns Q. Build one with critic="v".'


def _v_settings(model: Any) -> list[str]:
    given = [name for name in V_SETTINGS if vars(model)[name] is not None]
    return given + ["use_sde"] * bool(model.use_sde) + ["sde_sample_freq"] * (model.sde_sample_freq != -1)


def _obstacle(model: Any) -> str | None:
    """Why a new model cannot have Q, if it cannot."""
    options, policy_class = model.policy_kwargs, model.policy_class
    if not issubclass(policy_class, MlpPolicy):
        return f"the policy ({policy_class.__name__}) does not extend this package's MlpPolicy"
    flat = options.get("features_extractor_class", FlattenExtractor) in (FlattenExtractor, CombinedExtractor)
    scaled = not options.get("normalize_images", True)
    images = any(is_image_space(part, normalized_image=scaled) for part in parts(model.observation_space).values())
    if images or not flat or issubclass(policy_class, CnnPolicy):
        return "Q takes neither images nor a features extractor"
    if isinstance(model.action_space, spaces.Box):
        if not ActionUnits(model.action_space).bounded.all():
            return "an action has no range"
        if not options.get("scale_actions", True):
            return "scale_actions=False is a setting of V alone"
    return next((f"{name} is a setting of V alone" for name in _v_settings(model)), None)


def _preference(model: Any) -> str | None:
    """Why ``"auto"`` takes V where Q is possible, if it does."""
    if model.policy_class not in (MlpPolicy, MultiInputPolicy):
        return "the policy is your own"
    if vars(model)["ent_coef"] is not None:
        return "ent_coef is given, and would mean something else over Q"
    if not isinstance(model.action_space, spaces.Box):
        return "the actions are discrete"
    return f"there are under {FEWEST_ACTIONS} actions" if spaces.flatdim(model.action_space) < FEWEST_ACTIONS else None


def choose(model: Any) -> tuple[str, str]:
    """Return the critic of a new model, and the reason."""
    if model.critic not in CRITICS:
        raise ValueError(f'critic must be "auto", "v" or "q", not {model.critic!r}.')
    if "critic" in model.policy_kwargs:
        raise ValueError("Pass critic to PrimalDualAC itself, and not in policy_kwargs.")
    if model.critic == "auto":
        reason = _obstacle(model) or _preference(model)
        return ("v", reason) if reason else ("q", f"there are {FEWEST_ACTIONS} or more continuous actions")
    if model.critic == "q" and (obstacle := _obstacle(model)):
        raise ValueError(f'critic="q" is not possible here: {obstacle}. Use critic="v".')
    return model.critic, f'critic="{model.critic}"'


def check(model: Any, policy: Any) -> None:
    """Refuse a policy that the model's settings do not fit."""
    over_q = getattr(policy, "q_net", None) is not None
    if model.critic == ("v" if over_q else "q"):
        raise ValueError(f'The model has critic="{model.critic}", and this policy was built for the other one.')
    if over_q and (given := _v_settings(model)):
        raise ValueError(NOT_OVER_Q.format(given[0]))
