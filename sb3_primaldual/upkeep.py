"""What keeps a model in step with its task between updates: its scales, its rates, and a fresh start when the task changes."""

from typing import Any

import numpy as np

from sb3_primaldual import lagrangian, optimizers, rescaling, settings
from sb3_primaldual.buffers import Terms, WindowBuffer
from sb3_primaldual.pace import SIGNAL_STEPS, Pace
from sb3_primaldual.randomness import torch_draws_from
from sb3_primaldual.task_change import History, block_rows

LATE_VALUE_CLIP = 10.0
RATE_OF = {"pi": "learning_rate", "v": "value_learning_rate", "q": "value_learning_rate"}
V_DECAY_STEPS = 2_000
Q_RAMP_STEPS = 2_000  # over Q the rates rise during these first steps, which it would otherwise learn by heart


def checksums(policy: Any) -> dict[str, float]:
    """Any training changes these."""
    found = {}
    for name, optimizer in policy.optimizers.items():
        parts = [parameter.float().numpy(force=True) for parameter in optimizers.parameters_of(optimizer)]
        found[name] = float(abs(np.concatenate([[], *parts], axis=None)).sum())
    return found


def terms(model: Any) -> Terms:
    scales = model.policy.scales
    return Terms(float(model.gamma), float(scales.value_unit), float(scales.value_origin), not model.discount_occupancy)


def max_gradient_norms(model: Any, networks: tuple[str, ...]) -> dict[str, float]:
    """A gradient that is nearly always clipped draws V to the median of a minibatch's returns, and not to their mean."""
    limit, late = model.max_grad_norm, 0.0 if vars(model)["max_grad_norm"] else 1 - model._pace.early_share
    return {name: limit * (1 + (LATE_VALUE_CLIP - 1) * late * (name == "v")) for name in networks}


def before_updates(model: Any) -> None:
    """With both rates at 0, nothing here changes the policy."""
    policy, pace, window = model.policy, model._pace, model.rollout_buffer
    optimizers.separate(policy)
    if pace.young and pace.own_weights:
        pace.disown_edited(checksums(policy))
    progress = max(model._current_progress_remaining, 0.0)  # the last rollout overshoots the budget
    given = {name: getattr(model, RATE_OF[name]) for name in policy.network_names}
    rates = {
        name: settings.checked_rate(RATE_OF[name], float(rate(progress)) if callable(rate) else rate)
        for name, rate in given.items()
    }

    if any(rates.values()) and (rows := _judge_block(model)) and (n_blocks := pace.history.changed_blocks(not model._over_q)):
        _restart(model, n_blocks * rows, all(rates.values()) and pace.history.endings_changed(n_blocks))
        pace = model._pace
    window.span = _span(model, pace.clarity)
    # A model that was loaded without its window has few steps at first. Full rates would overfit them, and so would scales.
    filled = min(1.0, window.size() / max(1, min(pace.age // window.n_envs, _span(model, 1.0))))
    recall = model._collector.recall
    if model.normalize_observation or _normalizes_reward(model):
        recall.follow(window, model.n_steps)
    if any(rates.values()) and pace.rescale_due and ((filled == 1 and recall.covers(pace.age)) or pace.young):
        _rescale(model, {name for name, rate in rates.items() if rate} & {*pace.own_weights})

    for name, rate in rates.items():
        rate *= filled
        if model.rate_decay_steps and not callable(given[name]):
            own_decay = name == "v" and vars(model)["rate_decay_steps"] == "auto"
            rate *= pace.decay(V_DECAY_STEPS if own_decay else model.rate_decay_steps) * (pace.clarity if name == "v" else 1.0)
            if model._over_q and name != "v":
                rate *= min(1.0, pace.age / Q_RAMP_STEPS)
        if name == "pi" and pace.warmth < 1 and window.buffer_size > model.n_steps:
            rate *= pace.warm_up(model.n_steps * window.n_envs, _outcomes_differ(window))
        optimizers.set_rate(policy.optimizers[name], rate)
        model.logger.record(f"train/{RATE_OF[name]}", rate)


def after_updates(model: Any, explained_variance: float) -> None:
    pace = model._pace
    pace.note_fit(explained_variance, model.n_steps * model.n_envs)
    if pace.young and pace.own_weights:
        pace.own_weights = {name: value for name, value in checksums(model.policy).items() if name in pace.own_weights}


def _span(model: Any, clarity: float) -> int:
    window = model.rollout_buffer
    if vars(model)["window_size"] and not model._over_q:
        return window.buffer_size
    return min(window.buffer_size, max(model.n_steps, model._pace.span(clarity) // window.n_envs))


def _outcomes_differ(window: WindowBuffer) -> bool:
    rewards, _, terminated = window.recent_rewards(max(1, SIGNAL_STEPS // window.n_envs))
    return bool(terminated.any() or np.ptp(rewards))


def _normalizes_reward(model: Any) -> bool:
    return model.normalize_reward or model._collector.outer.scales_rewards


def _rescale(model: Any, own: set[str]) -> None:
    """:param own: The networks that are learning, and that nobody else has trained."""
    policy, pace, window = model.policy, model._pace, model.rollout_buffer
    recall, outer = model._collector.recall, model._collector.outer
    first, pace.rescaled_at = pace.rescaled_at == 0, pace.age
    with model._backends.lock:
        policy.place_scales()
        if model.normalize_observation and policy.scales.keys:
            free = own == {*policy.network_names} and (pace.young or first)
            rescaling.rescale_observations(policy, outer.current_observations(recall.states(window)), free)
        if _normalizes_reward(model):
            free = pace.young or not pace.has_value_unit
            pace.has_value_unit |= rescaling.rescale_values(
                policy, recall.rewards(window), float(model.gamma), own >= {*policy.network_names[1:]}, free
            )


def _judge_block(model: Any) -> int:
    """Add the latest block to the history if it is complete, and return its number of rows. Otherwise return 0."""
    pace, window = model._pace, model.rollout_buffer
    if (new_rows := (pace.age - pace.history.checked_at) // window.n_envs) < block_rows(window.n_envs, 0):
        return 0
    rows, written = block_rows(window.n_envs, window.longest_episode()), terms(model)
    if min(new_rows, window.size()) < rows:
        return 0
    ((steps, actions, slots),) = window.sample_batches(1, None, rows, written, model._rng, rows)
    backend = model._backends.for_acting(model.policy)
    outputs, _ = backend.forward(("v",), model._collector.observations(slots), actions, model._rng, training=False)
    delta, _ = lagrangian.residuals(steps, outputs["v"], np.zeros(len(steps)))
    rewards, _, terminated = window.recent_rewards(rows)
    horizon = 1 / max(1 - written.gamma * (1 - float(terminated.mean())), 1 / rewards.size)
    pace.history.add(pace.age, written.value_unit * float(abs(delta).mean()), horizon, float(rewards.mean()))
    return rows


def _restart(model: Any, rows: int, failing: bool) -> None:
    """Keep only the latest ``rows`` of the window, and take up the rates and the exploration of a new model.

    :param failing: π itself no longer does what it did. What it plays deterministically is kept even so.
    """
    window, policy = model.rollout_buffer, model.policy
    window.arrange(window.buffer_size, window.n_envs, window.float_keys, window.contents(max(model.n_steps, rows)))
    age = window.size() * window.n_envs
    with model._backends.lock, torch_draws_from(model._rng, policy.device):
        policy.widen_noise()
        if failing:
            policy.forget_preferences()
    # V belongs to the old task, so it has nothing to lose when its unit moves.
    own_weights, warmth = (
        {name: checksums(policy)[name] for name in policy.network_names[1:]},
        float(failing or _outcomes_differ(window)),
    )
    model._pace = Pace(age, history=History(age), own_weights=own_weights, warmth=warmth)
    if model.verbose >= 1:
        print("The task seems to have changed, so the rates and the window start again")
