"""The objective of Cho and Wang (2017) and its derivatives. Both training paths call this, and it is written nowhere else.

With δ = r + γ V(s′) − V(s), and the dual variable written μ(s, a) = α(s) π(a|s)::

    min_V max_π   (1−γ) E[V(s₀)]  +  E_μ[δ]  +  c E_μ[δ²]
                  initial value      residual   penalty

A batch is N steps, in sequences laid end to end. ``values`` has a row for the state of each step, then further rows for
next states and first states that are not among those, and a column for each head of the critic. Each head has its own δ,
and the terms are summed over heads. π_old is the policy at the start of ``train()``.
Each term is followed by its derivative.

Over Q, V(s) is Q(s, π), and δ = r + γ Q(s′, π) − Q(s, a). The penalty is the same function, with a head for each copy of Q.
The terms that differ close this file.
"""

import numpy as np

from sb3_primaldual.jit import kernel, record

STEP = record(
    ("reward", np.float64),
    ("discount", np.float64),  # γ, or 0 where the episode terminated
    ("behaviour_log_prob", np.float64),  # of the action, under the policy that took it
    ("time", np.int64),  # steps since the episode began
    ("next_row", np.int64),  # of s′ in ``values``
    ("first_row", np.int64),  # of s₀; not needed if the occupancy is discounted
    ("truncated", np.bool_),  # the episode was cut short after this step
    ("unseen", np.bool_),  # the env did not show s′, so this step teaches nothing
    ("continues", np.bool_),  # the next step of the batch is the next step of this episode
)
# Capped at 1 like w, the weights would drive π away from all its past actions wherever V is too high.
DUAL_WEIGHT_CAP = 3.0
# At a power of 1, w would leave V few steps and short traces. Below it, V leans towards the window's policies until π settles.
WEIGHT_POWER = 0.4
# After this many horizons 1 / (1−γ), a step's γᵗ is negligible.
HORIZONS = 10


def occupancy_scale(episode_steps: float, window_steps: int, gamma: float) -> tuple[float, int]:
    """Return the factor that gives the weights γᵗ a mean of 1 over episodes of this length, and the period of t.

    A longer episode counts as several, each with its own s₀, or nearly all of a window could have no weight.
    """
    if gamma == 1:
        return 1.0, 2**62
    period = round(HORIZONS / (1 - gamma))
    length = min(episode_steps, period)
    return length * (1 - gamma) / (1 - gamma**length), period if window_steps >= period else 2**62


@kernel
def residuals(steps: np.ndarray, values: np.ndarray, old_log_prob: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return δ, and the weight w that discounts an older policy's action."""
    delta, weight = np.empty((len(steps), values.shape[1])), np.empty(len(steps))
    for t in range(len(steps)):
        step = steps[t]
        for head in range(values.shape[1]):
            delta[t, head] = step.reward + step.discount * values[step.next_row, head] - values[t, head]
        weight[t] = 0.0 if step.unseen else np.exp(WEIGHT_POWER * min(0.0, old_log_prob[t] - step.behaviour_log_prob))
    return delta, weight


@kernel
def lambda_sums(steps: np.ndarray, delta: np.ndarray, weight: np.ndarray, trace_lambda: float) -> np.ndarray:
    """Return δ^λ, the λ-weighted sum of δ along each sequence."""
    delta_lambda = delta.copy()
    for head in range(delta.shape[1]):
        for t in range(len(steps) - 2, -1, -1):
            if steps[t].continues:
                delta_lambda[t, head] += steps[t].discount * trace_lambda * weight[t + 1] * delta_lambda[t + 1, head]
    return delta_lambda


@kernel
def linear_terms(
    steps: np.ndarray,
    values: np.ndarray,
    delta: np.ndarray,
    weight: np.ndarray,
    gamma: float,
    discount_occupancy: bool,
    scale: float,
    period: int,
) -> tuple[float, float, np.ndarray]:
    """Return (1−γ) E[V(s₀)] and E_μ[δ], the Lagrangian of the Bellman LP, and the derivative of their sum in V.

    With ``discount_occupancy``, step t has the weight γᵗ that it has in π's occupancy measure. An episode's terms then
    telescope to its return, so on-policy they leave V unbiased. Without it all steps weigh the same, as in the paper.
    ``scale`` and ``period`` come from ``occupancy_scale``.
    """
    n = len(steps)
    initial_value = residual = 0.0
    d_values = np.zeros(values.shape)
    for t in range(n):
        step = steps[t]
        if discount_occupancy:
            time = step.time % period
            # An unseen s′ drops out below, and its step still has to cancel V(s).
            first_row, start, mu = t, scale * (time == 0) / n, scale * gamma ** float(time) * (weight[t] + step.unseen) / n
        else:
            first_row, start, mu = step.first_row, (1 - gamma) / n, weight[t] / n

        for head in range(values.shape[1]):
            initial_value += start * values[first_row, head]
            d_values[first_row, head] += start

            residual += mu * delta[t, head]
            d_values[t, head] -= mu
            d_values[step.next_row, head] += mu * step.discount

            if discount_occupancy and step.truncated:  # the steps that were never taken would have cancelled V(s_T)
                residual -= mu * step.discount * values[step.next_row, head]
                d_values[step.next_row, head] -= mu * step.discount
    return initial_value, residual, d_values


@kernel
def penalty_term(
    steps: np.ndarray, n_values: int, delta_lambda: np.ndarray, weight: np.ndarray, gae_lambda: float, next_value_grad: float
) -> tuple[float, np.ndarray]:
    """Return E_μ[(δ^λ)²] and its derivative in V, of which the part through later states is scaled by ``next_value_grad``."""
    n, n_heads = delta_lambda.shape
    penalty = 0.0
    d_values = np.zeros((n_values, n_heads))
    for head in range(n_heads):
        from_earlier = 0.0  # the derivative in δ_t of the earlier steps' terms, whose δ^λ contain it
        for t in range(n):
            step = steps[t]
            penalty += weight[t] * delta_lambda[t, head] ** 2 / n
            own = 2 * weight[t] * delta_lambda[t, head] / n
            d_values[t, head] -= own + next_value_grad * from_earlier
            d_values[step.next_row, head] += next_value_grad * step.discount * (own + from_earlier)

            from_earlier = step.discount * gae_lambda * weight[t + 1] * (own + from_earlier) if step.continues else 0.0
    return penalty, d_values


@kernel
def dual_term(
    steps: np.ndarray, log_prob: np.ndarray, old_log_prob: np.ndarray, delta_lambda: np.ndarray, normalize_advantage: bool
) -> tuple[float, np.ndarray]:
    """Return E_μ[δ^λ] under π, less its mean over the window's actions if it is standardised, and its derivative in log π."""
    n = len(steps)
    ratio, advantage = np.empty(n), np.zeros(n)
    mass = weighted_sum = 0.0
    for t in range(n):
        for head in range(delta_lambda.shape[1]):
            advantage[t] += delta_lambda[t, head]
        # min(cap, π_old/π_behaviour) π/π_old, in one exponent so that a tiny weight never meets an overflowing ratio
        log_ratio = log_prob[t] - max(old_log_prob[t] - np.log(DUAL_WEIGHT_CAP), steps[t].behaviour_log_prob)
        ratio[t] = 0.0 if steps[t].unseen else np.exp(log_ratio)
        mass += ratio[t]
        weighted_sum += ratio[t] * advantage[t]
    gain, centre, spread = weighted_sum / n, 0.0, 1.0
    if normalize_advantage and n > 1 and mass > 0:
        centre, spread = weighted_sum / mass, advantage.std() + 1e-8  # the mean under π, not under the window's policies
        gain = centre - advantage.mean()
    d_log_prob = np.empty(n)
    for t in range(n):
        d_log_prob[t] = ratio[t] * (advantage[t] - centre) / spread / n  # an exponential is its own derivative
    return gain, d_log_prob


DIAGNOSTICS = ("explained_variance", "importance_weight", "kl", "entropy")


@kernel
def diagnostics(
    values: np.ndarray, delta_lambda: np.ndarray, weight: np.ndarray, kl: np.ndarray, entropy: np.ndarray
) -> tuple[float, ...]:
    """Return the ``DIAGNOSTICS`` of a batch's first head, for the logs."""
    errors, targets = np.empty(len(weight)), np.empty(len(weight))
    for t in range(len(targets)):
        errors[t], targets[t] = delta_lambda[t, 0], values[t, 0] + delta_lambda[t, 0]
    explained = 1 - errors.var() / targets.var() if targets.var() > 0 else np.nan
    return explained, weight.mean(), kl.mean(), entropy.mean()


# The Lagrangian over Q

# Over Q the linear terms do not cancel, and at the weight that they have over V they would hold π to its past.
Q_LINEAR_SHARE = 0.01
# The logarithm of the entropy's multiplier moves at most this far in an update, and stays within these bounds.
MULTIPLIER_STEP, LEAST_LOG_MULTIPLIER, GREATEST_LOG_MULTIPLIER = 0.002, -12.0, 2.0


@kernel
def q_residuals(
    steps: np.ndarray, taken: np.ndarray, slow: np.ndarray, entropy: np.ndarray, ent_coef: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return δ and each step's weight, given Q(s, a), and the slow copies of Q(s′, π) with the entropy of π there."""
    delta, weight = np.empty(taken.shape), np.empty(len(steps))
    for t in range(len(steps)):
        later = slow[t, 0]
        for copy in range(slow.shape[1]):
            later = min(later, slow[t, copy])
        for copy in range(taken.shape[1]):
            delta[t, copy] = steps[t].reward + steps[t].discount * (later + ent_coef * entropy[t]) - taken[t, copy]
        weight[t] = 0.0 if steps[t].unseen else 1.0
    return delta, weight


def q_linear_terms(under_pi: np.ndarray, taken: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
    """Return E[Q(s′, π) − Q(s, a)], summed over the copies, and its derivatives in both.

    Where steps are drawn from an occupancy measure, (1−γ) E[Q(s₀, π)] + E_μ[δ] telescopes to this plus E[r]. The window is no
    such measure, so this form is used directly. Descending it lowers Q where π goes and the data does not.
    """
    d_under_pi = np.full(under_pi.shape, 1 / len(under_pi), np.float32)
    return float(under_pi.sum() - taken.sum()) / len(taken), d_under_pi, -d_under_pi


def stepped_multiplier(log_multiplier: float, found: float, least: float) -> float:
    """A step of dual ascent, on the logarithm of the multiplier of the constraint ``found ≥ least``."""
    shortfall = (least - found) / (abs(least) or 1.0)
    moved = log_multiplier + MULTIPLIER_STEP * min(max(shortfall, -1.0), 1.0)
    return min(max(moved, LEAST_LOG_MULTIPLIER), GREATEST_LOG_MULTIPLIER)
