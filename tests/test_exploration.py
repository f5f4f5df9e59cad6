"""The early noise, and what keeps π exploring later."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from toy_envs import Bandit, noise_envs, tiny_model

from sb3_primaldual import PrimalDualAC


@pytest.mark.parametrize(
    ("n_actions", "options", "deviation"), [(1, {}, 3), (6, {}, 0.75), (16, {}, 0.6), (6, {"log_std_init": 0}, 3)]
)
def test_the_first_deviation_falls_with_the_number_of_actions(n_actions, options, deviation):
    env, _ = noise_envs(1, action_space=spaces.Box(-3, 3, (n_actions,)))
    log_std = PrimalDualAC("MlpPolicy", env, policy_kwargs=options, critic="v").policy.log_std
    assert log_std.exp().tolist() == pytest.approx([deviation] * n_actions)


@pytest.mark.parametrize(
    ("n_actions", "decay", "correlation", "width"),
    [(1, 10**9, 0.97, 2), (4, 10**9, 0.52, 1), (6, 10**9, 0, 1), (2, 2000, 0.6, 1), (2, 1, 0, 1), (1, None, 0, 1)],
)
def test_early_noise_is_correlated_and_stored_with_its_true_density(path, n_actions, decay, correlation, width):
    env, _ = noise_envs(400, action_space=spaces.Box(-1, 1, (n_actions,)))
    model = tiny_model(
        env, path=path, learning_rate=0.0, gradient_steps=1, noise_decay_steps=decay, normalize_observation=False
    )
    window = model.learn(1).rollout_buffer
    actions, states = window.actions[:8], window.observations[:8]
    with th.no_grad():
        gaussian = model.policy.get_distribution(th.as_tensor(states).flatten(0, 1)).distribution
    noise = (actions - gaussian.mean.numpy().reshape(actions.shape)) / gaussian.stddev[0].numpy()
    assert noise.std() == pytest.approx(width, rel=0.1)
    gaussian = th.distributions.Normal(gaussian.mean, width * gaussian.stddev)
    assert np.corrcoef(noise[1:].ravel(), noise[:-1].ravel())[0, 1] == pytest.approx(correlation, abs=0.06)
    np.testing.assert_allclose(
        window.log_probs[:8].ravel(), gaussian.log_prob(th.as_tensor(actions).flatten(0, 1)).sum(dim=1), atol=1e-4
    )


def settled_policy(env, **settings):
    model = PrimalDualAC("MlpPolicy", env, seed=0, **settings).learn(6000)
    with th.no_grad():
        return model.policy.get_distribution(th.zeros(1, 3)).distribution


def test_the_barrier_leaves_the_worse_arm_its_derived_share():
    """p + 0.3 (log p + log(1 − p)) / 2 is greatest where p² − 0.7 p − 0.15 = 0."""
    raw = {"normalize_advantage": False, "normalize_reward": False}
    pi = settled_policy(Bandit(spaces.Discrete(2), float), barrier_coef=0.3, **raw)
    assert pi.probs[0, 1].item() == pytest.approx(max(np.roots([1, -0.7, -0.15])), abs=0.03)


def test_the_barrier_pulls_only_bounded_actions_to_the_middle(path):
    space = spaces.Box(np.float32([2, -1e38]), np.float32([6, 1e38]))
    env, _ = noise_envs(1, action_space=space)
    model = tiny_model(
        env, path=path, gradient_steps=1, max_grad_norm=np.inf, learning_rate=0.0, value_learning_rate=0.0
    ).learn(8)
    model.policy.action_net.weight.data.zero_()
    model.policy.action_net.bias.data.fill_(0.5)

    def gradient(barrier_coef):
        model.set_random_seed(0)
        model.barrier_coef = barrier_coef
        model.train()
        return model.policy.action_net.bias.grad.clone()

    assert (gradient(1.0) - gradient(0.0)).tolist() == pytest.approx([4 * 0.5, 0], abs=1e-4)


@pytest.mark.parametrize(("first", "floor"), [(0.3, 0.2), (0.05, 0.05)])
def test_the_deviation_stops_at_its_floor_and_is_never_raised_to_it(first, floor):
    env = Bandit(spaces.Box(-3, 3, (1,)), lambda action: -(action**2))
    pi = settled_policy(env, min_std=0.2, policy_kwargs={"log_std_init": np.log(first)})
    assert pi.stddev.item() == pytest.approx(3 * floor, rel=0.02)
