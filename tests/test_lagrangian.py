"""The update against the loss written out in torch, against a derivation by hand, and against the exact LP."""

import copy
import math

import numpy as np
import pytest
import torch as th
from toy_envs import ACTION_SPACES, Extractor, Noise, noise_envs, on_path

from sb3_primaldual import PrimalDualAC, lagrangian, presets
from sb3_primaldual.tabular import MDP, solve_exact


def column(logs, name):
    """What the envs recorded, as (env, step, ...)."""
    return th.as_tensor(np.array([[step[name] for step in log] for log in logs]))


def written_out_barrier(pi, space):
    if isinstance(pi, th.distributions.Normal):
        low, high = th.as_tensor(space.low).flatten(), th.as_tensor(space.high).flatten()
        return 2 * ((2 * pi.mean - low - high) / (high - low)) ** 2
    return th.distributions.kl_divergence(type(pi)(logits=th.zeros_like(pi.logits)), pi)


def written_out_loss(model, policy, old_policy, logs):
    """The loss of one update on the whole window, from the envs' own records and with no code of the package's."""
    gamma, share = model.gamma, model.next_value_grad
    unit = policy.scales.value_unit
    shape = column(logs, "time").shape

    def value(name):
        return policy.predict_values(column(logs, name).flatten(0, 1)).reshape(shape) / unit

    def distribution(of):
        return copy.copy(of.get_distribution(column(logs, "state").flatten(0, 1)))

    # The env saw clipped actions, so these come from the buffer.
    actions = th.as_tensor(model.rollout_buffer.actions[: shape[1]]).transpose(0, 1).flatten(0, 1)
    actions = actions.flatten() if model.action_space.shape == () else actions
    behaviour = th.as_tensor(model.rollout_buffer.log_probs[: shape[1]].T)
    new, old = distribution(policy), distribution(old_policy)
    log_prob, old_log_prob = new.log_prob(actions).reshape(shape), old.log_prob(actions).reshape(shape).detach()
    w = (old_log_prob - behaviour).exp().clamp(max=1) ** 0.4

    v, next_v, time = value("state"), value("next"), column(logs, "time")
    discount = gamma * ~column(logs, "terminated")
    delta = column(logs, "reward") / unit + discount * next_v - v
    ended = column(logs, "terminated") | column(logs, "truncated")

    def summed(trace_lambda):
        sums = [delta[:, -1]]
        for t in reversed(range(shape[1] - 1)):
            sums.insert(0, delta[:, t] + ~ended[:, t] * gamma * trace_lambda * w[:, t + 1] * sums[0])
        return th.stack(sums, dim=1)

    if model.discount_occupancy:
        tail = column(logs, "truncated") * discount * next_v
        starts = [np.flatnonzero(row == 0)[-5:] for row in time]  # of the latest 16 episodes, shared among 3 envs
        length = sum(shape[1] - each[0] for each in starts) / sum(map(len, starts))
        mean_weight = sum(gamma**t for t in range(1000)) * (1 - gamma**length) / length
        linear = ((time == 0) * v + gamma**time * w * (delta - tail)).mean() / mean_weight
    else:
        linear = ((1 - gamma) * value("first") + w * delta).mean()
    target = summed(model.gae_lambda) + v
    penalty = (w * (share * target + (1 - share) * target.detach() - v) ** 2).mean()

    advantage = summed(model.advantage_lambda).detach()
    ratio = (old_log_prob - behaviour).exp().clamp(max=3) * (log_prob - old_log_prob).exp()
    if model.normalize_advantage:
        advantage = (advantage - ((ratio * advantage).sum() / ratio.sum()).detach()) / advantage.std(correction=0)
    gain = (ratio * advantage).mean()
    parts = [each.distribution if isinstance(each.distribution, list) else [each.distribution] for each in (old, new)]
    kl = sum(th.distributions.kl_divergence(*pair).sum() for pair in zip(*parts, strict=True)) / w.numel()
    primal = model.linear_coef * linear + model.penalty_coef * penalty
    barrier = sum(written_out_barrier(part, model.action_space).sum() for part in parts[1]) / w.numel()
    return primal - gain + model.kl_coef * kl - model.ent_coef * new.entropy().mean() + model.barrier_coef * barrier


@pytest.mark.parametrize("discount_occupancy", [True, False])
@pytest.mark.parametrize(
    ("path", "space", "options"),
    [
        *(("compiled", space, {}) for space in ("Discrete", "Box", "MultiDiscrete")),
        *(("general", space, {}) for space in ACTION_SPACES),
        ("general", "Box", {"use_sde": True}),
        ("general", "Discrete", {"policy_kwargs": {"features_extractor_class": Extractor}}),  # which π and V share
    ],
)
def test_gradients_equal_those_of_the_written_out_loss(path, space, options, discount_occupancy):
    env, inner = noise_envs(3, action_space=ACTION_SPACES[space])
    settings = {"linear_coef": 0.7, "penalty_coef": 1.3, "next_value_grad": 0.4, "kl_coef": 2.0, "ent_coef": 0.1, "gamma": 0.9}
    shape = {"n_steps": 6, "batch_size": None, "sequence_length": 100, "gradient_steps": 2, "max_grad_norm": math.inf}
    model = PrimalDualAC(
        "MlpPolicy",
        env,
        1e-2,
        seed=1,
        discount_occupancy=discount_occupancy,
        normalize_advantage=discount_occupancy,
        min_std=0,
        **settings | shape | options,
    )
    on_path(model, path).learn(54)  # so that the window holds the actions of older policies
    logs = [each.log for each in inner]
    assert column(logs, "terminated").any() and column(logs, "truncated").any()

    # The second update of a train() is the first in which π differs from π_old.
    old_policy, one_step = copy.deepcopy(model.policy), copy.deepcopy(model)
    one_step.gradient_steps = 1
    one_step.train()
    model.train()
    policy = one_step.policy
    expected = th.autograd.grad(written_out_loss(model, policy, old_policy, logs), list(policy.parameters()))
    for (name, parameter), gradient in zip(model.policy.named_parameters(), expected, strict=True):
        assert gradient.abs().max() > 1e-5, name
        th.testing.assert_close(parameter.grad, gradient, rtol=1e-3, atol=1e-5, msg=name)


@pytest.mark.parametrize("preset", ["TD_ACTOR_CRITIC", "PAPER"])
@pytest.mark.parametrize("p_terminate", [0, 1])
def test_one_online_update_by_hand(preset, p_terminate):
    """With V = θ·x + b and π = softmax(W x + c), under plain gradient descent."""
    env, settings = Noise(p_terminate=p_terminate, p_truncate=0), getattr(presets, preset)
    linear = {"net_arch": [], "ortho_init": False, "optimizer_class": th.optim.SGD}
    model = PrimalDualAC("MlpPolicy", env, seed=0, **settings | {"policy_kwargs": linear, "learning_rate": 0.01})

    def read(layer):
        return th.column_stack([layer.weight, layer.bias]).detach().numpy()

    theta, w = read(model.policy.value_net)[0], read(model.policy.action_net)
    model.learn(1)
    (step,) = env.log
    x, next_x = np.append(step["state"], 1), np.append(step["next"], 1) * (1 - p_terminate)
    delta = step["reward"] + 0.99 * theta @ next_x - theta @ x
    d_theta = -2 * delta * x
    if preset == "PAPER":  # at t = 0 the linear terms are V(s) + δ
        d_theta += 2 * delta * settings["next_value_grad"] * 0.99 * next_x + x + (0.99 * next_x - x)
    pi = np.exp(w @ x) / np.exp(w @ x).sum()
    d_log_pi = np.outer(np.eye(3)[step["action"]] - pi, x)
    np.testing.assert_allclose(read(model.policy.value_net)[0], theta - 1e-3 * d_theta, atol=1e-6)
    np.testing.assert_allclose(read(model.policy.action_net), w + 0.01 * delta * d_log_pi, atol=1e-6)


@pytest.mark.parametrize("truncated", [False, True])
def test_an_episodes_linear_terms_telescope_to_its_return(truncated):
    rng, n, gamma = np.random.default_rng(0), 7, 0.8
    steps = np.zeros(n, lagrangian.STEP)
    steps["reward"], steps["discount"], steps["time"], steps["next_row"] = rng.normal(size=n), gamma, range(n), range(1, n + 1)
    steps["truncated"][-1], steps["discount"][-1] = truncated, gamma * truncated
    values = rng.normal(size=(n + 1, 1)).astype(np.float32)
    delta, weight = lagrangian.residuals(steps, values, np.zeros(n))
    initial_value, residual, d_values = lagrangian.linear_terms(steps, values, delta, weight, gamma, True, 1.0, 100)
    assert n * (initial_value + residual) == pytest.approx(steps["reward"] @ gamma ** np.arange(n))
    np.testing.assert_allclose(d_values, 0, atol=1e-12)


@pytest.mark.parametrize("seed", range(3))
def test_the_lagrangian_has_the_value_of_the_lp_at_its_solution(seed):
    """A batch of every (s₀, s, a, s′), each weighted by its probability under the LP's μ."""
    rng, n_states, n_actions, gamma = np.random.default_rng(seed), 5, 3, 0.9
    transitions = rng.dirichlet(np.ones(n_states), (n_states, n_actions))
    mdp = MDP(transitions, rng.normal(size=(n_states, n_actions)), gamma)
    exact = solve_exact(mdp)
    first, s, a, next_s = np.indices((n_states, *transitions.shape)).reshape(4, -1)
    n = len(s)
    steps = np.zeros(n, lagrangian.STEP)
    steps["reward"], steps["discount"], steps["next_row"], steps["first_row"] = mdp.rewards[s, a], gamma, n + next_s, n + first
    mu = n / n_states * exact.occupancy[s, a] * transitions[s, a, next_s]

    def lagrangian_at(v):
        values = np.append(v[s], v).astype(np.float32)[:, None]
        delta = lagrangian.residuals(steps, values, np.zeros(n))[0]
        initial_value, residual, d_values = lagrangian.linear_terms(steps, values, delta, mu, gamma, False, 1.0, 100)
        return initial_value, residual, np.bincount(np.append(s, range(n_states)), d_values[:, 0])

    optimum = (exact.occupancy * mdp.rewards).sum()
    initial_value, residual, gradient = lagrangian_at(exact.values)
    assert (initial_value, residual) == pytest.approx((optimum, 0), abs=1e-5)
    np.testing.assert_allclose(gradient, 0, atol=1e-7)  # μ satisfies the dual's constraints
    assert sum(lagrangian_at(rng.normal(size=n_states))[:2]) == pytest.approx(optimum, abs=1e-5)


@pytest.mark.parametrize("length", [10, 200, 5000])
def test_the_linear_terms_do_not_weaken_as_episodes_lengthen(length):
    """With δ = 1 at every step, E_μ[δ] is 1."""
    steps = np.zeros(length, lagrangian.STEP)
    steps["time"], ones = range(length), np.ones((length, 1))
    occupancy = lagrangian.occupancy_scale(length, length, 0.99)
    assert lagrangian.linear_terms(steps, ones.astype("f"), ones, ones[:, 0], 0.99, True, *occupancy)[1] == pytest.approx(1)


def test_the_dual_gain_is_what_the_policy_gains_on_the_windows_actions():
    """Two actions, each taken half the time, have advantages of 3 and 1. π now takes the first 3 times in 4."""
    steps = np.zeros(2, lagrangian.STEP)
    steps["behaviour_log_prob"], log_prob = np.log(0.5), np.log([0.75, 0.25])
    assert lagrangian.dual_term(steps, log_prob, log_prob, np.array([[3.0], [1.0]]), True)[0] == pytest.approx(2.5 - 2)
