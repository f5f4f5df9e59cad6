"""The objective of Cho and Wang (2017) and its derivatives. Both training paths call this, and it is written nowhere else.

With δ = r + γ V(s′) − V(s), and the dual variable written μ(s, a) = α(s) π(a|s)::

    min_V max_π   (1−γ) E[V(s₀)]  +  E_μ[δ]  +  c E_μ[δ²]
                  initial value      residual   penalty

A batch is N steps, in sequences laid end to end. ``values`` has a row for the state of each step, then further rows for
next states and first states that are not among those. π_old is the policy at the start of ``train()``.
Each term is followed by its derivative.
"""

import numpy as np

from sb3_primaldual.jit import kernel

STEP = np.dtype(
    [
        ("reward", np.float64),
        ("discount", np.float64),  # γ, or 0 where the episode terminated
        ("behaviour_log_prob", np.float64),  # of the action, under the policy that took it
        ("time", np.int64),  # steps since the episode began
        ("next_row", np.int64),  # of s′ in ``values``
        ("first_row", np.int64),  # of s₀; needed only where ``time`` is 0 if the occupancy is discounted
        ("truncated", np.bool_),  # the episode was cut short after this step
        ("continues", np.bool_),  # the next step of the batch is the next step of this episode
    ],
    align=True,
)
# Capped at 1 like w, the weights would drive π away from all its past actions wherever V is too high.
DUAL_WEIGHT_CAP = 3.0
# At a power of 1, w would leave V few steps and short traces. Below it, V leans towards the window's policies until π settles.
WEIGHT_POWER = 0.4
# The barrier on a bounded action is this times its squared mean, in half ranges from the middle.
MEAN_BARRIER = 2.0


@kernel
def residuals(steps: np.ndarray, values: np.ndarray, old_log_prob: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return δ, and the weight w that discounts an older policy's action."""
    delta, weight = np.empty(len(steps)), np.empty(len(steps))
    for t in range(len(steps)):
        step = steps[t]
        delta[t] = step.reward + step.discount * values[step.next_row] - values[t]
        weight[t] = np.exp(WEIGHT_POWER * min(0.0, old_log_prob[t] - step.behaviour_log_prob))
    return delta, weight


@kernel
def lambda_sums(steps: np.ndarray, delta: np.ndarray, weight: np.ndarray, trace_lambda: float) -> np.ndarray:
    """Return δ^λ, the λ-weighted sum of δ along each sequence."""
    delta_lambda = delta.copy()
    for t in range(len(steps) - 2, -1, -1):
        if steps[t].continues:
            delta_lambda[t] += steps[t].discount * trace_lambda * weight[t + 1] * delta_lambda[t + 1]
    return delta_lambda


@kernel
def linear_terms(
    steps: np.ndarray, values: np.ndarray, delta: np.ndarray, weight: np.ndarray, gamma: float, discount_occupancy: bool
) -> tuple[float, float, np.ndarray]:
    """Return (1−γ) E[V(s₀)] and E_μ[δ], the Lagrangian of the Bellman LP, and the derivative of their sum in V.

    With ``discount_occupancy``, step t has the weight γᵗ that it has in π's occupancy measure. An episode's terms then
    telescope to its return, so on-policy they leave V unbiased. Without it all steps weigh the same, as in the paper.
    """
    n = len(steps)
    initial_value = residual = 0.0
    d_values = np.zeros(len(values))
    for t in range(n):
        step = steps[t]
        if discount_occupancy:
            start, mu = (step.time == 0) / n, gamma ** float(step.time) * weight[t] / n
        else:
            start, mu = (1 - gamma) / n, weight[t] / n

        initial_value += start * values[step.first_row]
        d_values[step.first_row] += start

        residual += mu * delta[t]
        d_values[t] -= mu
        d_values[step.next_row] += mu * step.discount

        if discount_occupancy and step.truncated:  # the steps that were never taken would have cancelled V(s_T)
            residual -= mu * step.discount * values[step.next_row]
            d_values[step.next_row] -= mu * step.discount
    return initial_value, residual, d_values


@kernel
def penalty_term(
    steps: np.ndarray, n_values: int, delta_lambda: np.ndarray, weight: np.ndarray, gae_lambda: float, next_value_grad: float
) -> tuple[float, np.ndarray]:
    """Return E_μ[(δ^λ)²] and its derivative in V, of which the part through later states is scaled by ``next_value_grad``."""
    n = len(steps)
    penalty = 0.0
    d_values = np.zeros(n_values)
    from_earlier = 0.0  # the derivative in δ_t of the earlier steps' terms, whose δ^λ contain it
    for t in range(n):
        step = steps[t]
        penalty += weight[t] * delta_lambda[t] ** 2 / n
        own = 2 * weight[t] * delta_lambda[t] / n
        d_values[t] -= own + next_value_grad * from_earlier
        d_values[step.next_row] += next_value_grad * step.discount * (own + from_earlier)

        from_earlier = step.discount * gae_lambda * weight[t + 1] * (own + from_earlier) if step.continues else 0.0
    return penalty, d_values


@kernel
def dual_term(
    steps: np.ndarray, log_prob: np.ndarray, old_log_prob: np.ndarray, delta_lambda: np.ndarray, normalize_advantage: bool
) -> tuple[float, np.ndarray]:
    """Return E_μ[δ^λ] as a function of π, which the dual step ascends, and its derivative in log π."""
    n = len(steps)
    ratio = np.empty(n)
    mass = weighted_sum = 0.0
    for t in range(n):
        # min(cap, π_old/π_behaviour) π/π_old, in one exponent so that a tiny weight never meets an overflowing ratio
        ratio[t] = np.exp(log_prob[t] - max(old_log_prob[t] - np.log(DUAL_WEIGHT_CAP), steps[t].behaviour_log_prob))
        mass += ratio[t]
        weighted_sum += ratio[t] * delta_lambda[t]
    centre, spread = 0.0, 1.0
    if normalize_advantage and n > 1 and mass > 0:
        centre, spread = weighted_sum / mass, delta_lambda.std() + 1e-8  # the mean under π, not under the window's policies
    gain = 0.0
    d_log_prob = np.empty(n)
    for t in range(n):
        d_log_prob[t] = ratio[t] * (delta_lambda[t] - centre) / spread / n
        gain += d_log_prob[t]  # an exponential is its own derivative
    return gain, d_log_prob


DIAGNOSTICS = ("explained_variance", "importance_weight", "kl", "entropy")


@kernel
def diagnostics(
    values: np.ndarray, delta_lambda: np.ndarray, weight: np.ndarray, kl: np.ndarray, entropy: np.ndarray
) -> tuple[float, ...]:
    """Return the ``DIAGNOSTICS`` of a batch, for the logs."""
    targets = np.empty(len(delta_lambda))
    for t in range(len(targets)):
        targets[t] = values[t] + delta_lambda[t]
    explained = 1 - delta_lambda.var() / targets.var() if targets.var() > 0 else np.nan
    return explained, weight.mean(), kl.mean(), entropy.mean()
