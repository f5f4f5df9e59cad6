"""The exact and the sampling solvers, against answers that are known some other way."""

import _thread
import itertools
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.toy_text import CliffWalkingEnv
from scipy import sparse

from sb3_primaldual.tabular import MDP, solve, solve_exact
from sb3_primaldual.tabular.penalised import PenalisedMethod
from sb3_primaldual.tabular.sampler import Sampler
from sb3_primaldual.tabular.solution import certify
from sb3_primaldual.tabular.wang import WangMethod


def random_mdp(seed, n_states, n_actions, gamma=0.9, episodic=False, scale=1.0, shift=0.0):
    rng = np.random.default_rng([seed, n_states])
    outcomes = rng.dirichlet(np.full(n_states + episodic, 0.3), (n_states, n_actions))
    rewards = rng.random((n_states, n_actions)) * scale + shift
    return MDP(outcomes[..., :n_states], rewards, gamma, terminations=outcomes[..., -1] * episodic)


def small_mdp(seed):
    """Any discount, sign and scale, with or without endings, and few enough policies to try them all."""
    rng = np.random.default_rng(seed)
    scale = 10 ** rng.uniform(-6, 6)
    gamma, shift = rng.choice([0, 0.5, 0.9, 0.99]), scale * rng.choice([-3, -0.5, 0, 3])
    return random_mdp(seed, rng.integers(1, 5), rng.integers(1, 4), gamma, bool(seed % 2), scale, shift)


def best_of_all_policies(mdp):
    transitions, states = mdp.transitions.toarray().reshape(*mdp.rewards.shape, -1), np.arange(mdp.n_states)
    values = [
        np.linalg.solve(np.eye(mdp.n_states) - mdp.gamma * transitions[states, actions], mdp.rewards[states, actions])
        for actions in itertools.product(range(mdp.n_actions), repeat=mdp.n_states)
    ]
    return np.max(values, axis=0)


def sparse_mdp(n_states):
    rng, n_pairs = np.random.default_rng(0), 5 * n_states
    places = np.repeat(np.arange(n_pairs), 2), rng.integers(n_states, size=2 * n_pairs)
    return MDP(sparse.coo_array((np.full(2 * n_pairs, 0.5), places), (n_pairs, n_states)), rng.random((n_states, 5)), 0.9)


def frozen_lake():
    return MDP.from_env(gymnasium.make("FrozenLake-v1"), 0.9)


def gap_closed(mdp, policy):
    uniform = mdp.evaluate(np.full(mdp.rewards.shape, 1 / mdp.n_actions))
    return (mdp.evaluate(policy) - uniform).sum() / (solve_exact(mdp).values - uniform).sum()


@pytest.mark.parametrize("seed", range(30))
def test_the_exact_solution_is_the_best_of_all_policies(seed):
    mdp = small_mdp(seed)
    exact, best = solve_exact(mdp), best_of_all_policies(mdp)
    tolerance = 1e-6 * abs(best).max()
    np.testing.assert_allclose(exact.values, best, atol=tolerance)
    np.testing.assert_allclose(mdp.evaluate(exact.policy), best, atol=tolerance)
    assert (exact.occupancy * mdp.rewards).sum() == pytest.approx((1 - mdp.gamma) * best.mean(), abs=tolerance)
    inflow = (1 - mdp.gamma) / mdp.n_states + mdp.gamma * mdp.transitions.T @ exact.occupancy.ravel()
    np.testing.assert_allclose(exact.occupancy.sum(axis=1), inflow, atol=1e-7)
    assert 0 <= exact.duality_gap < tolerance


@pytest.mark.parametrize("solver", [solve_exact, lambda mdp: solve(mdp, 10**6, seed=0)])
def test_the_cliff_walk_takes_thirteen_steps(solver):
    # The goal has ordinary moves in the table, so only its `terminated` flag stops the costs.
    mdp = MDP.from_env(CliffWalkingEnv(), 0.9)
    solution, start, cost = solver(mdp), 36, -(1 - 0.9**13) / 0.1
    assert solution.values[start] == pytest.approx(cost, abs=1e-2)
    assert mdp.evaluate(solution.policy)[start] == pytest.approx(cost, abs=1e-2)


def value_iteration(mdp):
    """Slow, but a maximum never mixes in the rounding of a huge cost. The MDP's γ must be at most 0.9."""
    values = np.zeros(mdp.n_states)
    for _ in range(1000):
        values = (mdp.rewards + mdp.gamma * (mdp.transitions @ values).reshape(mdp.rewards.shape)).max(axis=1)
    return values


def lake_with_cost(where, cost):
    lake = frozen_lake()
    rewards = lake.rewards.copy()
    if where == "holes":  # only the top row can avoid them for ever, and it earns a little in its corner
        rewards -= cost * (lake.terminations - lake.rewards).round(9)
        rewards[3] += 0.1
    else:
        rewards[{"action": (0, 0), "state": 13}[where]] = -cost
    return MDP(lake.transitions, rewards, lake.gamma, terminations=lake.terminations)


@pytest.mark.parametrize("cost", [1e3, 1e9, 1e30])
@pytest.mark.parametrize("where", ["action", "state", "holes"])
def test_a_huge_cost_leaves_the_other_rewards_their_say(where, cost):
    mdp = lake_with_cost(where, cost)
    best, exact, sampled = value_iteration(mdp), solve_exact(mdp), solve(mdp, 2 * 10**6, seed=0)
    for values in (exact.values, mdp.evaluate(exact.policy)):
        np.testing.assert_allclose(values, best, rtol=1e-9, atol=1e-12)
    for values in (sampled.values, mdp.evaluate(sampled.policy)):
        np.testing.assert_allclose(values, best, rtol=0.05, atol=0.005)


@pytest.mark.parametrize("method", ["penalised", "theory"])
def test_a_forbidden_action_is_never_taken_and_its_cost_changes_nothing(method):
    dear, dearer = (solve(lake_with_cost("action", cost), 10**4, seed=0, method=method) for cost in (1e3, 1e300))
    assert dear.policy[0, 0] == 0 and dear.duality_gap == dearer.duality_gap
    np.testing.assert_array_equal(dear.values, dearer.values)


def test_a_cost_that_the_future_repays_is_paid():
    # Paying 8 leads to 1 a step for ever, which is worth 9 now.
    mdp = MDP([[[1, 0], [0, 1]], [[0, 1], [0, 1]]], [[0, -8], [1, 1]], 0.9)
    assert solve(mdp, 10**5, seed=0).policy[0, 1] > 0.99


def test_a_large_mdp_is_solved_exactly_beside_a_ruinous_state():
    mdp = sparse_mdp(1000)
    mdp.rewards[0] = -1e30
    np.testing.assert_allclose(solve_exact(mdp).values, value_iteration(mdp), rtol=1e-9)


def test_a_huge_constant_in_all_rewards_changes_no_choice():
    plain, shifted = (solve_exact(random_mdp(0, 30, 4, gamma=0.99, shift=shift)) for shift in (0, 1e9))
    np.testing.assert_array_equal(shifted.policy, plain.policy)


def test_a_long_corridor_is_solved_exactly():
    # Action 0 stays and action 1 moves on. Only the last state pays.
    states = np.arange(2000)
    ahead = np.column_stack([states, (states + 1).clip(max=1999)]).ravel()
    corridor = sparse.coo_array((np.ones(4000), (np.arange(4000), ahead)))
    values = solve_exact(MDP(corridor, np.outer(states == 1999, [1, 1]), 0.999), time_limit=20).values
    np.testing.assert_allclose(values, 1000 * 0.999 ** states[::-1])


@pytest.mark.parametrize("time_limit", [1e-6, 1e-3, 0.02])
def test_the_exact_solver_gives_up_at_its_time_limit(time_limit):
    mdp, start = sparse_mdp(100_000), time.process_time()
    with pytest.raises(TimeoutError, match="100000 states"):
        solve_exact(mdp, time_limit=time_limit)
    assert time.process_time() - start < 0.5


def test_a_time_limit_must_be_positive():
    with pytest.raises(ValueError, match="time_limit must be a positive"):
        solve_exact(frozen_lake(), time_limit=0)


@pytest.mark.parametrize("seed", range(60))
def test_the_duality_gap_bounds_the_loss_in_every_state(seed):
    mdp, rng = small_mdp(seed), np.random.default_rng(seed)
    best = best_of_all_policies(mdp)
    size = abs(best).max()
    solutions = [solve(mdp, n, seed, method=method) for n in (12, 3000) for method in ("penalised", "theory")]
    # The bound rests on nothing that the solvers do, so it must hold at arbitrary points too.
    for values in (best, best + size, best - size, best + size * rng.normal(size=mdp.n_states)):
        solutions.append(certify(mdp, values, rng.random(mdp.rewards.shape) ** 8))
    for solution in solutions:
        loss = (best - mdp.evaluate(solution.policy)).max()
        assert loss <= solution.duality_gap / (1 - mdp.gamma) + 1e-10 * size


def test_the_bound_is_attained():
    # Always taking the arm that pays 1 less loses 1 / (1−γ).
    bandit = MDP(np.ones((1, 2, 1)), [[3, 2]], 0.9)
    assert certify(bandit, np.array([7.0]), np.array([[0.0, 1.0]])).duality_gap == pytest.approx(1)


def test_the_bound_allows_for_the_end_of_the_episode():
    # At v = 0 both actions have the residual 1, yet quitting earns 1 where staying earns 10.
    mdp = MDP([[[1], [0]]], [[1, 1]], 0.9, terminations=[[0, 1]])
    assert certify(mdp, np.zeros(1), np.array([[0.0, 1.0]])).duality_gap / 0.1 >= 9
    # With costs it is staying that loses 9.
    mdp = MDP([[[1], [0]]], [[-1, -1]], 0.9, terminations=[[0, 1]])
    assert certify(mdp, np.zeros(1), np.array([[1.0, 0.0]])).duality_gap / 0.1 >= 9


@pytest.mark.parametrize("seed", range(5))
def test_the_defaults_close_the_gap(seed):
    for mdp in (frozen_lake(), random_mdp(seed, 100, 5)):
        assert gap_closed(mdp, solve(mdp, seed=seed).policy) > 0.95


def test_more_samples_do_not_hurt():
    mdp = frozen_lake()
    solutions = [solve(mdp, n, seed=0) for n in (10**5, 10**6, 10**7)]
    assert np.diff([gap_closed(mdp, solution.policy) for solution in solutions]).min() > -0.005
    assert solutions[-1].duality_gap < solutions[0].duality_gap / 3


@pytest.mark.parametrize("episodic", [False, True])
def test_both_variables_reach_the_saddle_point(episodic):
    mdp = random_mdp(0, 6, 3, episodic=episodic, scale=40, shift=-25)
    solution, exact = solve(mdp, 2 * 10**6, seed=0), solve_exact(mdp)
    np.testing.assert_allclose(solution.values, exact.values, atol=0.5)
    np.testing.assert_allclose(solution.occupancy, exact.occupancy, atol=0.005)
    np.testing.assert_allclose(solution.policy * solution.occupancy.sum(axis=1, keepdims=True), solution.occupancy)


@pytest.mark.parametrize("method", ["penalised", "theory"])
@pytest.mark.parametrize(("scale", "shift"), [(1e-200, 0), (1e200, 0), (7, -1000)])
def test_results_follow_the_units_of_the_rewards(method, scale, shift):
    plain = solve(random_mdp(0, 5, 3), 3000, seed=0, method=method)
    scaled = solve(random_mdp(0, 5, 3, scale=scale, shift=shift), 3000, seed=0, method=method)
    np.testing.assert_allclose(scaled.policy, plain.policy, atol=1e-6)
    np.testing.assert_allclose((scaled.values - shift / 0.1) / scale, plain.values, rtol=1e-6)
    assert scaled.duality_gap / scale == pytest.approx(plain.duality_gap, rel=1e-5)


@pytest.mark.parametrize(("reward", "action", "value"), [(1, 0, 10), (-1, 1, -1), (0, None, 0)])
def test_the_sign_of_a_constant_reward_decides_whether_to_quit(reward, action, value):
    mdp = MDP([[[1, 0], [0, 1]], [[0, 0], [0, 0]]], np.full((2, 2), reward), 0.9, terminal_states=[1])
    solution = solve(mdp, 10**5, seed=0)
    np.testing.assert_allclose(solution.values, [value, 0], atol=1e-3)
    assert action is None or solution.policy[0, action] > 0.999


def test_draws_follow_the_transitions():
    mdp = random_mdp(0, 4, 2, episodic=True)
    draws = Sampler.from_mdp(mdp).sweep(50_000, np.random.default_rng(0))
    frequencies = (draws[..., None] == np.arange(5)).mean(axis=0)
    np.testing.assert_allclose(frequencies, np.column_stack([mdp.transitions.toarray(), mdp.terminations.ravel()]), atol=0.01)


def test_the_solver_learns_from_its_budget_of_draws_and_nothing_else(monkeypatch):
    told, other, drawn = random_mdp(0, 5, 3), random_mdp(1, 5, 3), []
    other.rewards = told.rewards
    expected, sweep = solve(other, 100_000, seed=0), Sampler.sweep

    def sweep_the_other(_, n_sweeps, rng):
        drawn.append(n_sweeps * 15)
        return sweep(Sampler.from_mdp(other), n_sweeps, rng)

    monkeypatch.setattr(Sampler, "sweep", sweep_the_other)
    solution = solve(told, 100_000, seed=0)
    assert sum(drawn) == 99_990
    np.testing.assert_array_equal(solution.values, expected.values)
    np.testing.assert_array_equal(solution.occupancy, expected.occupancy)
    assert solution.duality_gap > 10 * expected.duality_gap


def wang_as_written(mdp, n_samples, seed):
    """The method with plain arrays and O(S) steps, spending its random numbers as the solver does."""
    (n_states, n_actions), gamma, rewards = mdp.rewards.shape, mdp.gamma, mdp.rewards
    transitions, horizon = mdp.transitions.toarray().reshape(n_states, n_actions, -1), 1 / (1 - gamma)
    beta = (1 - gamma) * np.sqrt(np.log(rewards.size + 1) / (2 * rewards.size * n_samples))
    alpha = n_states * beta / (2 * (1 - gamma) ** 2)
    v, xi, pi = np.zeros(n_states), np.full(n_states, 1 / n_states), np.full(rewards.shape, 1 / n_actions)
    mean_v, visits = np.zeros(n_states), np.zeros(rewards.shape)
    for restart, u_pair, u_next in np.random.default_rng(seed).random((n_samples, 3)):
        if restart < gamma:
            i, a = divmod(np.searchsorted((xi[:, None] * pi).cumsum(), u_pair), n_actions)
        else:
            i = int((restart - gamma) * horizon * n_states)
            a = np.searchsorted(pi[i].cumsum(), u_pair)
        j = np.searchsorted(transitions[i, a].cumsum(), u_next)
        p = gamma * xi[i] + (1 - gamma) / n_states
        factor = np.exp(beta * (rewards[i, a] + gamma * v[j] - v[i] - horizon) / (p * pi[i, a]))
        v[i] -= alpha * ((1 - gamma) / n_states / p - 1)
        v[j] -= alpha * gamma
        v = v.clip(0, horizon)
        xi[i] *= 1 + pi[i, a] * (factor - 1)
        pi[i, a] *= factor
        xi, pi[i] = xi / xi.sum(), pi[i] / pi[i].sum()
        mean_v += v / n_samples
        visits[i, a] += 1 / n_samples
    return mean_v, visits


def test_the_theoretical_method_follows_its_formulas():
    mdp = random_mdp(0, 5, 3, gamma=0.7)
    mdp.rewards[0, :2] = 0, 1  # so that scaling into [0, 1] changes nothing
    # Short, because the dynamics magnify rounding.
    solution, (values, occupancy) = solve(mdp, 500, seed=0, method="theory"), wang_as_written(mdp, 500, seed=0)
    np.testing.assert_allclose(solution.values, values, rtol=1e-6)
    np.testing.assert_allclose(solution.occupancy, occupancy)


def test_the_theoretical_method_converges_on_an_easy_problem():
    # Long enough that the weights would underflow if they were never scaled back up.
    mdp = MDP([[[1], [0]]], [[-1, -1]], 0.5, terminations=[[0, 1]])
    solution = solve(mdp, 4 * 10**6, seed=0, method="theory")
    np.testing.assert_allclose(solution.occupancy, [[0, 0.5]], atol=0.02)


@pytest.mark.parametrize("method", ["penalised", "theory"])
def test_the_seed_decides_the_result(method):
    first, again, other = (solve(frozen_lake(), 10**5, seed, method=method).occupancy for seed in (0, 0, 1))
    np.testing.assert_array_equal(first, again)
    assert not np.array_equal(first, other)


@pytest.mark.parametrize("method", [PenalisedMethod, WangMethod])
def test_two_solves_in_turns_or_in_threads_give_what_each_gives_alone(method):
    def learners():
        return [method(frozen_lake(), np.random.default_rng(seed), n_samples=10**6) for seed in (0, 1)]

    def finish(learner):
        for _ in range(20):
            learner.advance(500)

    alone, in_turns, in_threads = learners(), learners(), learners()
    for learner in alone:
        finish(learner)
    for learner in in_turns * 20:
        learner.advance(500)
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(finish, in_threads))
    for others in (in_turns, in_threads):
        np.testing.assert_equal([each.averages() for each in others], [each.averages() for each in alone])


def test_a_million_pairs_take_memory_linear_in_their_transitions():
    solve(sparse_mdp(10), 100)  # compiling is not what is measured
    tracemalloc.start()
    mdp = sparse_mdp(200_000)
    solution = solve(mdp, 5 * 10**6, seed=0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 150 * mdp.transitions.nnz
    assert (solution.policy * mdp.rewards).sum(axis=1).mean() > 0.7  # a uniform policy earns 0.5


def test_progress_is_shown_unless_it_is_turned_off(capsys):
    solve(frozen_lake(), 64_000, progress_bar=False)
    assert capsys.readouterr().err == ""
    solve(frozen_lake(), 64_000)
    assert "64.0k/64.0k" in capsys.readouterr().err


@pytest.mark.parametrize("method", ["penalised", "theory"])
def test_ctrl_c_stops_an_endless_run(method):
    mdp = frozen_lake()
    solve(mdp, 64, method=method)
    threading.Timer(0.2, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        solve(mdp, 10**14, method=method)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"n_samples": 0}, "positive whole number, not 0"),
        ({"n_samples": 100.5}, "not 100.5"),
        ({"n_samples": float("inf")}, "not inf"),
        ({"n_samples": 63}, "at least 64"),
        ({"method": "fast"}, "not 'fast'"),
    ],
)
def test_bad_settings_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        solve(frozen_lake(), **arguments)
