"""The primal-dual steps of one ``train()``, over V and over Q. ``lagrangian.py`` defines each term. Both return their logs."""

import math
from typing import TYPE_CHECKING, cast

from sb3_primaldual import lagrangian, upkeep
from sb3_primaldual.backends import Backend
from sb3_primaldual.buffers import Terms
from sb3_primaldual.novelty import Novelty
from sb3_primaldual.q_networks import N_COPIES, QNetworks

if TYPE_CHECKING:
    from sb3_primaldual.primal_dual_ac import PrimalDualAC

LOGGED_STARTS = 16  # episodes
JUMP = 3  # the rewards that δ sums over Q
FOLLOWING_SHARE = 0.03  # how far the slow copies move towards Q in an update


def over_v(model: PrimalDualAC, backend: Backend, terms: Terms, n_batches: int) -> dict[str, float]:
    window, observe, rng, ascends = model.rollout_buffer, model._collector.observations, model._rng, not model._over_q
    batches = window.sample_batches(n_batches, model.batch_size, model.sequence_length, terms, rng)
    if novelty := ascends and Novelty.of(model):
        novelty.add_bonus(batches)
    first_states, episode_steps = window.latest_episodes(LOGGED_STARTS)
    occupancy = (bool(model.discount_occupancy), *lagrangian.occupancy_scale(episode_steps, window.span, terms.gamma))
    gae_lambda, advantage_lambda, n = float(model.gae_lambda), float(model.advantage_lambda), len(batches[0].steps)
    next_value_grad, old_log_std = float(model.next_value_grad), model.policy.gaussian_log_std()
    max_norms = upkeep.max_gradient_norms(model, ("pi", "v") if ascends else ("v",))
    d_regularisers = (model.kl_coef / n, -model.ent_coef / n, model.barrier_coef / n)
    # π_old on each minibatch, taken before π moves. On the first, it is π itself.
    olds = [
        backend.forward(("pi",), observe(slots[:n]), actions, rng, False, window.masks_at(slots[:n]))[0]["pi"]
        for _, actions, slots in batches[1:]
    ]

    for (steps, actions, slots), old in zip(batches, [None, *olds], strict=True):
        outputs, tape = backend.forward(("pi", "v"), observe(slots), actions, rng, True, window.masks_at(slots[:n]))
        pi, values = outputs["pi"], outputs["v"]
        log_prob, old_log_prob, kl, entropy = pi.terms(old or pi, actions)
        delta, weight = lagrangian.residuals(steps, values, old_log_prob)
        delta_lambda = lagrangian.lambda_sums(steps, delta, weight, gae_lambda)

        # Primal: V descends  linear_coef × ((1−γ) E[V(s₀)] + E[δ])  +  c × E[δ²].
        _, residual, d_linear = lagrangian.linear_terms(steps, values, delta, weight, terms.gamma, *occupancy)
        penalty, d_penalty = lagrangian.penalty_term(steps, len(values), delta_lambda, weight, gae_lambda, next_value_grad)
        gain, derivatives = 0.0, {"v": (model.linear_coef * d_linear + model.penalty_coef * d_penalty,)}

        # Dual: π ascends  E[δ]  −  kl_coef × KL(π_old ‖ π)  +  ent_coef × entropy  −  barrier_coef × barrier.
        if ascends:
            advantage = lagrangian.lambda_sums(steps, delta, weight, advantage_lambda)
            gain, d_gain = lagrangian.dual_term(steps, log_prob, old_log_prob, advantage, bool(model.normalize_advantage))
            derivatives["pi"] = pi.derivative(old or pi, actions, -d_gain, *d_regularisers)
            if novelty:
                novelty.add_barrier(pi, slots[:n], derivatives["pi"])

        backend.backward(tape, derivatives)
        backend.step(max_norms)
    if model.min_std and old_log_std is not None:
        model.policy.finish_log_std_step(old_log_std, model.min_std)

    first_values = backend.forward(("v",), observe(first_states), actions[:1], rng, training=False)[0]["v"]
    unit, diagnostics = terms.value_unit, lagrangian.diagnostics(values, delta_lambda, weight, kl, entropy)
    logs = dict(zip(lagrangian.DIAGNOSTICS, diagnostics, strict=True))
    logs |= {"initial_value": (1 - terms.gamma) * (terms.value_origin + unit * float(first_values.mean()))}
    return logs | {"residual": unit * residual, "penalty": unit**2 * penalty, "dual_gain": unit * gain}


def over_q(model: PrimalDualAC, backend: Backend, terms: Terms) -> dict[str, float]:
    observe, rng, q_net = model._collector.observations, model._rng, cast(QNetworks, model.policy.q_net)
    max_norms, linear_coef = upkeep.max_gradient_norms(model, ("pi", "q")), lagrangian.Q_LINEAR_SHARE * model.linear_coef
    log_multiplier, fixed_ent_coef = float(q_net.log_ent_coef), vars(model)["ent_coef"]
    learns = any(group["lr"] for group in model.policy.q_optimizer.param_groups)

    for steps, actions, slots in model.rollout_buffer.sample_jumps(model.gradient_steps, model.batch_size, JUMP, terms, rng):
        n, ent_coef = len(steps), math.exp(log_multiplier) if fixed_ent_coef is None else float(fixed_ent_coef)
        next_states, allowed = observe(slots[n:]), model.rollout_buffer.masks_at(slots[n:])
        outputs, pi_tape = backend.forward(("pi",), next_states, actions, rng, True, allowed)
        next_actions, entropy = (pi := outputs["pi"]).draw(rng)
        later, later_tape = backend.forward_q(("q", "slow"), next_states, next_actions)
        taken, taken_tape = backend.forward_q(("q",), observe(slots[:n]), pi.encode(actions))
        delta, weight = lagrangian.q_residuals(steps, taken["q"], later["slow"], entropy, ent_coef)

        # Primal: Q descends  linear_coef × E[Q(s′, π) − Q(s, a)]  +  c × E[δ²].
        gain, d_later, d_taken = lagrangian.q_linear_terms(later["q"], taken["q"])
        penalty, d_penalty = lagrangian.penalty_term(steps, n, delta, weight, 0.0, 0.0)
        backend.backward_q(taken_tape, linear_coef * d_taken + model.penalty_coef * d_penalty, 1.0, first=True)
        d_actions = backend.backward_q(later_tape, d_later, linear_coef, first=False)

        # Dual: π ascends the same  E[Q(s′, π)]  +  ent_coef × entropy, and that multiplier keeps the entropy up.
        backend.backward(pi_tape, {"pi": pi.draw_derivative(d_actions / -N_COPIES, -ent_coef / n)})
        backend.step(max_norms)
        if learns:
            backend.follow_q(FOLLOWING_SHARE)
        if learns and fixed_ent_coef is None:
            log_multiplier = lagrangian.stepped_multiplier(log_multiplier, float(entropy.sum()) / n, pi.least_entropy)
    q_net.log_ent_coef.fill_(log_multiplier)

    unit = terms.value_unit
    logs = {"residual": unit * float(delta.mean()), "penalty": unit**2 * penalty / N_COPIES}
    return logs | {"dual_gain": unit * gain / N_COPIES, "entropy": float(entropy.mean()), "ent_coef": ent_coef}
