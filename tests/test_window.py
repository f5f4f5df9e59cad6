"""The window against the envs' own plain lists of transitions."""

import contextlib

import numpy as np
import psutil
import pytest
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnvWrapper, VecFrameStack, VecNormalize
from toy_envs import Noise, batches, noise_envs, tiny_model, values

from sb3_primaldual import PrimalDualAC


def check_window(model, logs, atol=0.0):
    """Each sampled step happened, with this s′, s₀ and time, and each link joins two steps that followed one another."""
    window, seen = model.rollout_buffer, set()
    happened = [step for log in logs for step in log]
    states = np.array([step["state"] for step in happened])
    for batch_size, length in ((None, 1000), (12, 4), (5, 1)):
        for steps, actions, slots in batches(model, 3, batch_size, length, 0.5, 2.0, True):
            rows = window.observations_at(slots)
            found = [abs(states - row).sum(axis=1).argmin() for row in rows[: len(steps)]]
            seen.update(found)
            for t, (step, true) in enumerate(zip(steps, [happened[index] for index in found], strict=True)):
                assert (actions[t, 0], step["time"], step["discount"]) == (
                    true["action"],
                    true["time"],
                    0.5 * (not true["terminated"]),
                )
                assert abs(2 * step["reward"] - true["reward"]) <= atol
                pairs = [(t, "state"), (step["first_row"], "first")] + [(step["next_row"], "next")] * (not true["terminated"])
                assert all(abs(rows[row] - true[name]).max() <= atol for row, name in pairs)
                assert step["truncated"] >= true["truncated"]
                if step["continues"]:
                    assert found[t + 1] == found[t] + 1 and not (true["terminated"] or step["truncated"])
    return seen


class Interrupt(BaseCallback):
    def __init__(self, at, how):
        super().__init__()
        self.at, self.how = at, how

    def _on_step(self):
        if self.n_calls == self.at and self.how == "ctrl-c":
            raise KeyboardInterrupt
        if self.n_calls == self.at and self.how == "evaluate":
            evaluate_policy(self.model, self.training_env, 1)
        return not (self.n_calls == self.at and self.how == "stop")


@pytest.mark.parametrize("seed", range(20))
def test_the_window_holds_exactly_the_last_transitions(seed):
    rng = np.random.default_rng(seed)
    n_envs, n_steps, size = (int(rng.integers(1, limit)) for limit in (5, 7, 40))
    env, inner = noise_envs(n_envs, p_terminate=rng.choice([0, 0.2, 1]), p_truncate=rng.choice([0, 0.2, 1]))
    model = tiny_model(env, n_steps=n_steps, window_size=size, seed=seed)
    for _ in range(4):
        model.learn(int(rng.integers(1, 50)), reset_num_timesteps=rng.random() < 0.3)
        taken = len(inner[0].log)
        kept = min(taken, max(n_steps, size // n_envs))
        expected = {index * taken + t for index in range(n_envs) for t in range(taken - kept, taken)}
        assert check_window(model, [each.log for each in inner]) == expected


@pytest.mark.parametrize("seed", range(20))
def test_no_interruption_invents_a_transition(seed, tmp_path):
    rng = np.random.default_rng(seed)
    env, inner = noise_envs(int(rng.integers(1, 4)))
    model = tiny_model(env, window_size=int(rng.integers(8, 90)), seed=seed).learn(1)
    for how in rng.permutation(["ctrl-c", "stop", "evaluate", "evaluate between", "env fails"]):
        if how == "env fails":  # in the last env, so the others have already moved
            inner[-1].reward = lambda: 1 / 0
        with contextlib.suppress(KeyboardInterrupt, ZeroDivisionError):
            model.learn(30, Interrupt(rng.integers(1, 12), how), reset_num_timesteps=False)
        vars(inner[-1]).pop("reward", None)
        if how == "evaluate between":
            evaluate_policy(model, model.get_env(), 1)
        model.learn(1, reset_num_timesteps=False)
        check_window(model, [each.log for each in inner])
    model.save(tmp_path / "model")


@pytest.mark.parametrize(("before", "after"), [(1, 4), (4, 1), (2, 2), (3, 2)])
def test_set_env_keeps_the_window_and_may_change_the_number_of_envs(before, after):
    (first, first_inner), (second, second_inner) = noise_envs(before), noise_envs(after)
    model = tiny_model(first).learn(288)
    model.set_env(second, force_reset=before == after)
    model.learn(1, reset_num_timesteps=False)
    assert len(check_window(model, [each.log for each in first_inner + second_inner])) == 288 + 8 * after


@pytest.mark.parametrize("clip", [0.5, 10])
def test_the_window_is_raw_under_vec_normalize(clip):
    env, inner = noise_envs(2)
    model = tiny_model(VecNormalize(env, clip_obs=clip, clip_reward=clip)).learn(200)
    assert len(check_window(model, [each.log for each in inner], atol=1e-4)) == model.num_timesteps


def test_frames_stacked_outside_vec_normalize_get_the_present_scales():
    env, (inner,) = noise_envs(1, p_terminate=0, p_truncate=0)
    normalized = VecNormalize(env, clip_obs=1)
    model = tiny_model(VecFrameStack(normalized, 2)).learn(64)
    ((steps, _, slots),) = batches(model, 1, None, 1)
    expected = normalized.normalize_obs(np.array([step["state"] for step in inner.log]))
    np.testing.assert_allclose(model._collector.observations(slots)[1 : len(steps), 3:], expected[1:], atol=1e-4)
    np.testing.assert_allclose(model._collector.observations(slots)[1 : len(steps), :3], expected[:-1], atol=1e-4)


class Careless(DummyVecEnv):
    """Reuses its observation array and its info dicts, and pays integer rewards."""

    def __init__(self, *args):
        super().__init__(*args)
        self.array, self.infos = np.zeros((1, 3), np.float32), [{}]

    def reset(self):
        self.array[:] = super().reset()
        return self.array

    def step_wait(self):
        self.array[:], rewards, dones, infos = super().step_wait()
        self.infos[0] |= infos[0] if dones[0] else {}
        return self.array, rewards.astype(np.int64), dones, self.infos


def test_a_vec_env_may_reuse_its_arrays_and_infos():
    inner = Noise()
    inner.reward = lambda: int(inner.np_random.integers(5))
    assert len(check_window(tiny_model(Careless([lambda: inner])).learn(80), [inner.log])) == 80


class Foreign:
    """A vector env from another library, like SuperSuit's: no VecEnv, no ``unwrapped`` and no ``terminal_observation``."""

    def __init__(self, env):
        self.num_envs, self.observation_space, self.action_space = env.num_envs, env.observation_space, env.action_space
        self.reset, self.step_async, self.seed, self.get_attr = env.reset, env.step_async, env.seed, env.get_attr
        self.inner = env

    def step_wait(self):
        *outcome, infos = self.inner.step_wait()
        return *outcome, [{"TimeLimit.truncated": info["TimeLimit.truncated"]} for info in infos]


class Adapter(VecEnvWrapper):
    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        return self.venv.step_wait()


def test_a_time_limit_without_its_last_observation_is_no_ending():
    env, inner = noise_envs(2, p_terminate=0, p_truncate=0.3)
    for each in inner:
        each.reward = lambda: 1.0
    model = PrimalDualAC("MlpPolicy", Adapter(Foreign(env)), gamma=0.9, seed=0).learn(4000)
    assert values(model, env.reset()) == pytest.approx(10, rel=0.05)


@pytest.mark.parametrize("resets", ["the foreign env", "the bare env", "env_method"])
def test_no_reset_from_outside_invents_a_transition(resets):
    env, inner = noise_envs(2, p_truncate=0)
    outer = Adapter(Foreign(env)) if resets == "the foreign env" else env
    model = tiny_model(outer).learn(16)
    {"the foreign env": outer.reset, "the bare env": inner[1].reset, "env_method": lambda: env.env_method("reset")}[resets]()
    assert len(check_window(model.learn(16, reset_num_timesteps=False), [each.log for each in inner])) == 32


def test_every_step_is_equally_likely():
    model = tiny_model(window_size=24).learn(40)
    drawn = np.concatenate([steps["reward"] for steps, _, _ in batches(model, 3000, 8, 4)])
    counts = np.unique(drawn, return_counts=True)[1]
    assert len(counts) == 24 and abs(counts - 1000).max() < 150


def test_each_observation_is_stored_once_in_its_own_dtype():
    space = spaces.Dict({"image": spaces.Box(0, 255, (1, 36, 36), np.uint8), "vector": spaces.Box(-1, 1, (2,), np.float64)})
    window = tiny_model(Noise(space, p_truncate=0), "MultiInputPolicy", window_size=32).learn(160).rollout_buffer
    assert isinstance(window, RolloutBuffer)
    assert {key: part.dtype for key, part in window.observations.items()} == {"image": np.uint8, "vector": np.float64}
    # Beyond the 32 states: the present one, the oldest episode's first, and the one just released.
    assert window._pools["image"].any(axis=(1, 2, 3)).sum() <= 32 + 3


def test_a_window_that_cannot_fit_is_refused_and_the_default_fits():
    env = Noise(spaces.Box(0, 255, (3, 210, 160), np.uint8))
    with pytest.raises(ValueError, match=r"needs 9,\d+\.\d GiB.*window_size"):
        PrimalDualAC("CnnPolicy", env, window_size=10**8)
    before = psutil.Process().memory_info().rss
    assert PrimalDualAC("CnnPolicy", env).window_size == 2**30 // (3 * 210 * 160)
    assert psutil.Process().memory_info().rss - before < 2**29


@pytest.mark.parametrize(("steps", "given", "expected"), [(8000, None, 5000), (24_000, None, 6000), (8000, 7000, 7000)])
def test_an_unset_window_is_the_last_quarter_of_the_run(steps, given, expected, monkeypatch):
    monkeypatch.setattr("sb3_primaldual.pace.LEAST_CLARITY", 1.0)  # these rewards are pure noise, which would lengthen it
    env, inner = noise_envs(4)
    model = tiny_model(env, n_steps=500, gradient_steps=1, window_size=given).learn(steps)
    last = {step["reward"] for each in inner for step in each.log[-expected // 4 :]}
    for batch_size, n_batches in ((None, 1), (1000, 400)):
        drawn = batches(model, n_batches, batch_size, 8)
        assert set(np.concatenate([steps["reward"] for steps, _, _ in drawn])) == last
