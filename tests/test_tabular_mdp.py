"""Building, refusing and evaluating finite MDPs."""

import re

import gymnasium
import numpy as np
import pytest
from scipy import sparse

from sb3_primaldual.tabular import MDP

# Action 0 stays and action 1 swaps.
SWAP = np.array([[[1.0, 0], [0, 1]], [[0, 1], [1, 0]]])
REWARDS = np.array([[1.0, 0], [2, 0]])


def changed(array, place, value):
    array = array.copy()
    array[place] = value
    return array


@pytest.mark.parametrize(
    "transitions",
    [SWAP, SWAP.tolist(), SWAP.astype(int), SWAP.reshape(4, 2), sparse.coo_array(SWAP), sparse.csr_matrix(SWAP.reshape(4, 2))],
)
def test_every_layout_gives_the_values_worked_out_by_hand(transitions):
    mdp = MDP(transitions, REWARDS, gamma=0.5)
    # Swap once for nothing, then earn 2 for ever.
    np.testing.assert_allclose(mdp.evaluate([1, 0]), [2, 4])
    # Either state is next with equal chance: the mean value is 0.75 / (1 − 0.5).
    np.testing.assert_allclose(mdp.evaluate(np.full((2, 2), 0.5)), [1.25, 1.75])


def test_arguments_are_left_alone():
    transitions, rewards = sparse.csr_array(SWAP.reshape(4, 2)), REWARDS.copy()
    MDP(transitions, rewards, 0.5, terminal_states=[1])
    assert transitions.sum() == 4
    np.testing.assert_array_equal(rewards, REWARDS)


def test_rounding_in_the_rows_is_not_magnified():
    mdp = MDP(SWAP * (1 + 5e-6), REWARDS, gamma=0.99999)
    np.testing.assert_allclose(mdp.evaluate([0, 0]), [1e5, 2e5])


def test_nothing_is_earned_in_a_terminal_state():
    mdp = MDP(changed(SWAP, 1, 0), [[1, -3], [2, 2]], 0.5, terminal_states=[1])
    np.testing.assert_allclose(mdp.evaluate([1, 0]), [-3, 0])


def test_a_chance_of_ending_shortens_the_horizon():
    mdp = MDP([[[0.5]]], [[3]], 0.5, terminations=[[0.5]])
    np.testing.assert_allclose(mdp.evaluate([0]), [3 / (1 - 0.25)])


@pytest.mark.parametrize("gamma", [0.9, 0.9999])  # iteration settles the first; the second needs the factorisation
def test_evaluate_on_a_long_ring(gamma):
    n_states = 20_000
    states = np.arange(n_states)
    ring = sparse.coo_array((np.ones(n_states), (states, (states - 1) % n_states)))
    values = MDP(ring, (states == 0)[:, None], gamma).evaluate(np.zeros(n_states))
    np.testing.assert_allclose(values, gamma**states / (1 - gamma**n_states), atol=1e-9)


def test_evaluate_on_a_large_well_mixed_chain():
    rng, n_states = np.random.default_rng(0), 50_000
    places = np.repeat(np.arange(n_states), 4), rng.integers(n_states, size=4 * n_states)
    chain = sparse.csr_array((np.full(4 * n_states, 0.25), places), shape=(n_states, n_states))
    values = rng.normal(size=n_states)
    mdp = MDP(chain, (values - 0.99 * chain @ values)[:, None], 0.99)
    np.testing.assert_allclose(mdp.evaluate(np.ones((n_states, 1))), values, atol=1e-8)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"transitions": changed(SWAP, (1, 0, 1), 0.9)}, "The sum of transitions[1, 0] is 0.9,"),
        ({"transitions": changed(SWAP, (1, 0, 1), np.nan)}, "transitions[1, 0, 1] is nan"),
        ({"transitions": sparse.coo_array(changed(SWAP, (1, 0, 1), np.nan))}, "transitions[1, 0, 1] is nan"),
        ({"transitions": changed(SWAP, (0, 1), [1.5, -0.5])}, "transitions[0, 1, 1] is -0.5"),
        ({"transitions": np.ones((2, 2, 3)) / 3}, "transitions has shape (2, 2, 3)"),
        ({"transitions": [[[1], [0, 1]]]}, "transitions must be a rectangular array"),
        ({"rewards": changed(REWARDS, (0, 1), np.inf)}, "rewards[0, 1] is inf"),
        ({"rewards": REWARDS * 1j}, "rewards must be a rectangular array of real numbers"),
        ({"rewards": [1, 2]}, "rewards must have shape (states, actions)"),
        ({"rewards": np.zeros((0, 2))}, "at least one of each"),
        ({"gamma": 1}, "below 1, not 1"),
        ({"gamma": -0.1}, "not -0.1"),
        ({"gamma": np.nan}, "not nan"),
        ({"gamma": "0.9"}, "gamma must be a number"),
        ({"terminal_states": [0, 2]}, "terminal_states[1] is 2"),
        ({"terminal_states": [False, True]}, "flatnonzero"),
        ({"terminations": [[0, 0], [0, 0.5]]}, "terminations and transitions[1, 1] is 1.5"),
        ({"terminations": [[0, -1], [0, 0]]}, "terminations[0, 1] is -1"),
    ],
)
def test_a_bad_mdp_is_refused_with_the_place_named(change, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        MDP(**{"transitions": SWAP, "rewards": REWARDS, "gamma": 0.9, **change})


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ([0, 2], "policy[1] is 2"),
        ([0.5, 0.5], "policy[0] is 0.5"),
        ([[1, 0], [0.5, 0.4]], "The sum of policy[1] is 0.9"),
        ([[2, -1], [1, 0]], "policy[0, 1] is -1"),
        ([0, 1, 0], "(2, 2), not (3,)"),
    ],
)
def test_a_bad_policy_is_refused(policy, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        MDP(SWAP, REWARDS, 0.9).evaluate(policy)


def test_from_env_agrees_with_playing_the_environment():
    env = gymnasium.make("FrozenLake-v1").unwrapped
    policy = [1, 2, 1, 0, 1, 0, 1, 0, 2, 1, 1, 0, 0, 2, 2, 0]
    returns = []
    for seed in range(3000):
        state, _ = env.reset(seed=seed)
        discount, terminated = 1 / 0.99, False
        while not terminated:
            state, reward, terminated, _, _ = env.step(policy[state])
            discount *= 0.99
        returns.append(discount * reward)
    error = np.std(returns) / np.sqrt(len(returns))
    assert MDP.from_env(env, 0.99).evaluate(policy)[0] == pytest.approx(np.mean(returns), abs=3 * error)


def test_an_environment_without_a_table_is_refused_by_name():
    with pytest.raises(ValueError, match="CartPole-v1 has no transition table"):
        MDP.from_env(gymnasium.make("CartPole-v1"), 0.9)
    with pytest.raises(TypeError, match="Expected one Gymnasium environment"):
        MDP.from_env("FrozenLake-v1", 0.9)


@pytest.mark.parametrize(
    ("env", "name"),
    [
        (gymnasium.make("Taxi-v4", fickle_passenger=True), "fickle_passenger"),
        (gymnasium.wrappers.ClipReward(gymnasium.make("Taxi-v4"), -1, 1), "ClipReward"),
        (gymnasium.wrappers.TimeLimit(gymnasium.wrappers.StickyAction(gymnasium.make("Taxi-v4"), 0.5), 9), "StickyAction"),
    ],
)
def test_what_the_table_does_not_describe_is_refused_by_name(env, name):
    with pytest.raises(ValueError, match=f"Taxi-v4 does not describe.* {name}"):
        MDP.from_env(env, 0.9)


def test_rain_is_in_the_table_of_taxi():
    assert MDP.from_env(gymnasium.make("Taxi-v4", is_rainy=True), 0.9).transitions.nnz > 500 * 6


@pytest.mark.parametrize("outcomes", [[(1.0, 16, 0.0, False)], [(1.0, 3)], None])
def test_a_broken_table_is_refused_with_the_place_named(outcomes):
    env = gymnasium.make("FrozenLake-v1")
    env.unwrapped.P[2][1] = outcomes
    with pytest.raises(ValueError, match=re.escape("P[2][1] of FrozenLake-v1")):
        MDP.from_env(env, 0.9)
