"""What SB3's documentation shows a user doing with A2C or PPO."""

import io

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3 import PPO
from stable_baselines3.common import callbacks, vec_env
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from stable_baselines3.sac.policies import SACPolicy
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from toy_envs import ACTION_SPACES, IMAGE, VECTOR, Extractor, Noise, OwnPolicy, noise_envs, tiny_model, values, weights

from sb3_primaldual import PrimalDualAC

BOX = ACTION_SPACES["Box"]


def extractor(extra=nn.Identity, **more):
    return {"policy_kwargs": {"features_extractor_class": Extractor, "features_extractor_kwargs": {"extra": extra}, **more}}


VARIANTS = {
    "default": {},
    "shapes": {"policy_kwargs": {"net_arch": {"pi": [], "vf": [8, 4, 8]}, "activation_fn": nn.ELU, "ortho_init": False}},
    "optimiser": {"policy_kwargs": {"optimizer_class": RMSpropTFLike, "optimizer_kwargs": {"eps": 1e-5}}},
    "shared extractor": extractor(),
    "separate extractors": extractor(share_features_extractor=False),
    "dropout": extractor(nn.Dropout),
    "batch norm": extractor(lambda: nn.BatchNorm1d(8)),
    "own policy": {"policy": OwnPolicy},
    "gSDE": {"use_sde": True, "sde_sample_freq": 4},
    "gSDE, squashed": {"use_sde": True, "policy_kwargs": {"squash_output": True, "full_std": False, "use_expln": True}},
    "one step": {"n_steps": 1, "batch_size": 1, "window_size": 1, "use_sde": True},
    "schedules": {"learning_rate": lambda left: 1e-3 * left, "value_learning_rate": np.float64(1e-3)},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_it_trains_every_parameter_and_comes_back_from_a_file(variant):
    env, inner = noise_envs(2, action_space=BOX)
    model = tiny_model(env, **VARIANTS[variant])
    before = [parameter.clone() for parameter in model.policy.parameters()]
    model.learn(48)
    assert not any(map(th.equal, before, model.policy.parameters(), strict=True)) and weights(model).isfinite().all()
    assert all(step["action"] in BOX for step in inner[0].log)
    optimizers = (model.policy.optimizer, model.policy.value_optimizer)
    assert sorted(id(p) for each in optimizers for p in each.param_groups[0]["params"]) == sorted(
        map(id, model.policy.parameters())
    )

    file, observations = io.BytesIO(), np.array([step["state"] for step in inner[0].log])
    model.save(file)
    loaded = PrimalDualAC.load(file, Noise(action_space=BOX))
    np.testing.assert_array_equal(
        loaded.predict(observations, deterministic=True)[0], model.predict(observations, deterministic=True)[0]
    )
    np.testing.assert_array_equal(values(loaded, observations), values(model, observations))
    assert not th.equal(weights(loaded.learn(8)), weights(model))


def test_parameters_go_to_the_optimiser_of_their_side():
    policy = tiny_model(policy=OwnPolicy).policy
    assert set(policy.value_optimizer.param_groups[0]["params"]) == {
        *policy.mlp_extractor.right.parameters(),
        *policy.value_net.parameters(),
    }


def test_batch_norm_sees_states_and_next_states_in_one_pass():
    model = tiny_model(**extractor(lambda: nn.BatchNorm1d(8))).learn(40)
    assert model.policy.features_extractor.layers[1].num_batches_tracked == model._n_updates


def test_short_rollouts_do_not_resample_gsde_on_every_step():
    model, matrices = tiny_model(Noise(action_space=BOX), use_sde=True, n_steps=1), set()
    model.learn(32, lambda *_: matrices.add(model.policy.action_dist.exploration_matrices.sum().item()) or True)
    assert len(matrices) == 2


def test_each_rate_follows_its_own_schedule_and_never_goes_negative():
    model, seen = tiny_model(learning_rate=lambda left: 1e-3 * left, value_learning_rate=lambda left: 1e-4 + 1e-2 * left), []
    train = model.train

    def train_and_look():
        train()
        seen.append([each.param_groups[0]["lr"] for each in (model.policy.optimizer, model.policy.value_optimizer)])

    model.train = train_and_look
    model.learn(10)
    np.testing.assert_allclose(seen, [[2e-4, 2.1e-3], [0, 1e-4]])


def test_each_side_is_clipped_alone():
    env = Noise()
    env.reward = lambda: 1e4 * env.np_random.normal()
    plain = {"optimizer_class": th.optim.SGD}
    model = tiny_model(env, normalize_reward=False, max_grad_norm=0.01, policy_kwargs=plain).learn(8)
    for optimizer in (model.policy.optimizer, model.policy.value_optimizer):
        assert th.nn.utils.get_total_norm([p.grad for p in optimizer.param_groups[0]["params"]]) == pytest.approx(
            0.01, rel=1e-3
        )


@pytest.mark.parametrize(
    ("space", "policy", "wrap"),
    [
        (VECTOR, "MlpPolicy", vec_env.VecMonitor),
        (VECTOR, "MlpPolicy", lambda env: vec_env.VecCheckNan(env, raise_exception=True)),
        (VECTOR, "MlpPolicy", lambda env: vec_env.VecNormalize(vec_env.VecFrameStack(env, 3))),
        (spaces.Discrete(4), "MlpPolicy", lambda env: vec_env.VecNormalize(env, norm_obs=False)),
        (spaces.MultiDiscrete([2, 3]), "MlpPolicy", vec_env.VecMonitor),
        (spaces.MultiBinary(3), "MlpPolicy", vec_env.VecMonitor),
        (IMAGE, "CnnPolicy", lambda env: vec_env.VecTransposeImage(vec_env.VecFrameStack(env, 2))),
        (IMAGE, "CnnPolicy", lambda env: vec_env.VecNormalize(env, norm_obs=False)),
        (spaces.Dict(a=VECTOR, b=IMAGE), "MultiInputPolicy", vec_env.VecMonitor),
        (spaces.Dict(a=VECTOR, b=IMAGE), "MlpPolicy", lambda env: vec_env.VecExtractDictObs(env, "a")),
        (
            spaces.Dict(a=VECTOR, b=spaces.Discrete(3)),
            "MultiInputPolicy",
            lambda env: vec_env.VecNormalize(env, norm_obs_keys=["a"]),
        ),
    ],
)
def test_vec_env_wrappers(space, policy, wrap):
    model = tiny_model(wrap(vec_env.DummyVecEnv([lambda: Noise(space)] * 2)), policy)
    before = weights(model)
    assert not th.equal(weights(model.learn(48)), before)
    assert model.predict(model.get_env().reset())[0].shape == (2,)


def test_subprocess_envs_give_the_same_weights():
    trained = []
    for kind, options in ((vec_env.DummyVecEnv, {}), (vec_env.SubprocVecEnv, {"start_method": "fork"})):
        env = make_vec_env("CartPole-v1", 2, vec_env_cls=kind, vec_env_kwargs=options)
        trained.append(weights(tiny_model(env).learn(64)))
        env.close()
    assert th.equal(*trained)


def test_callbacks_see_what_they_see_under_ppo(path):
    def observe(model):
        seen = []

        class Look(callbacks.BaseCallback):
            def _on_step(self):
                seen.append(dict(self.locals))
                return True

        model.learn(16, Look())
        return seen

    model = tiny_model(noise_envs(2, action_space=BOX)[0], path=path, learning_rate=0.0, value_learning_rate=0.0)
    ours, theirs = observe(model), observe(PPO("MlpPolicy", noise_envs(2, action_space=BOX)[0], n_steps=8, batch_size=16))
    assert len(ours) == len(theirs) == 8
    for name in ("obs_tensor", "actions", "clipped_actions", "values", "log_probs", "new_obs", "rewards", "dones", "infos"):
        assert (type(ours[0][name]), np.shape(ours[0][name])) == (type(theirs[0][name]), np.shape(theirs[0][name]))
    assert [step["n_steps"] for step in ours] == [step["n_steps"] for step in theirs]
    assert set(theirs[0]) <= set(ours[0])
    assert isinstance(model, OnPolicyAlgorithm) and isinstance(ours[0]["rollout_buffer"], RolloutBuffer)


def test_watching_does_not_change_the_result(path):
    plain, watched = (weights(tiny_model(path=path).learn(40, callback)) for callback in (None, lambda *_: True))
    assert th.equal(plain, watched)


def test_sb3s_callbacks(tmp_path, capsys):
    def env():
        return vec_env.VecNormalize(make_vec_env("CartPole-v1"))

    checkpoint = callbacks.CheckpointCallback(1, tmp_path, save_vecnormalize=True, save_replay_buffer=True)
    patience = callbacks.StopTrainingOnNoModelImprovement(100)
    evaluate = callbacks.EvalCallback(env(), None, patience, 1, 16, best_model_save_path=tmp_path)
    every = [callbacks.EveryNTimesteps(20, checkpoint), callbacks.LogEveryNTimesteps(20), evaluate]
    model = tiny_model(env(), verbose=1).learn(10_000, [*every, callbacks.StopTrainingOnMaxEpisodes(3)], progress_bar=True)
    assert len(model.ep_info_buffer) == 3 and "ep_rew_mean" in capsys.readouterr().out
    assert PrimalDualAC.load(tmp_path / "rl_model_20_steps.zip").num_timesteps == 20
    assert (tmp_path / "best_model.zip").exists() and (tmp_path / "rl_model_vecnormalize_20_steps.pkl").exists()

    good_enough = callbacks.EvalCallback(env(), callbacks.StopTrainingOnRewardThreshold(1), n_eval_episodes=1, eval_freq=5)
    assert model.learn(1000, good_enough).num_timesteps == 5


def test_logs(tmp_path):
    model = tiny_model(Noise(action_space=BOX), tensorboard_log=str(tmp_path)).learn(32, log_interval=1)
    events = EventAccumulator(str(tmp_path / "PrimalDualAC_1")).Reload()
    terms = {"initial_value", "residual", "penalty", "dual_gain", "kl", "entropy", "explained_variance"}
    assert {f"train/{name}" for name in terms} | {"rollout/ep_rew_mean"} <= set(events.Tags()["scalars"])
    model.set_logger(configure(str(tmp_path), ["csv", "json"]))
    model.learn(16, log_interval=None).learn(16, log_interval=1)
    assert "train/penalty" in (tmp_path / "progress.csv").read_text()


def test_learning_in_pieces_is_learning_at_once(path):
    whole, pieces = weights(tiny_model(path=path).learn(48)), tiny_model(path=path)
    for _ in range(3):
        pieces.learn(16, reset_num_timesteps=False)
    assert th.equal(weights(pieces), whole) and pieces.num_timesteps == 48


def test_the_seed_decides_the_weights(path):
    first, again, other = (weights(tiny_model(gym.make("Pendulum-v1"), path=path, seed=seed).learn(40)) for seed in (3, 3, 4))
    assert th.equal(first, again) and not th.equal(first, other)


class Exportable(nn.Module):
    def __init__(self, policy):
        super().__init__()
        self.policy = policy

    def forward(self, observation):
        return self.policy(observation, deterministic=True)


@pytest.mark.filterwarnings("ignore")
def test_an_exported_policy_includes_the_normalisation(monkeypatch):
    monkeypatch.setattr(th.distributions.Distribution, "_validate_args", False)  # as torch.export needs for PPO too
    model = tiny_model(Noise(spaces.Box(900, 1100, (3,)), BOX)).learn(32)
    example, other = (th.as_tensor(model.observation_space.sample()[None]) for _ in range(2))
    actions, value, _ = th.export.export(Exportable(model.policy), (example,)).module()(other)
    np.testing.assert_allclose(actions.detach(), model.predict(other.numpy(), deterministic=True)[0], atol=1e-5)
    assert value.item() == pytest.approx(values(model, other.numpy())[0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"n_epochs": 10}, "gradient_steps"),
        ({"clip_range": 0.2}, "kl_coef"),
        ({"vf_coef": 0.5}, "value_learning_rate"),
        ({"gama": 0.9}, "Did you mean gamma"),
        ({"gamma": 1.5}, "gamma must be"),
        ({"gae_lambda": float("nan")}, "gae_lambda must be"),
        ({"n_steps": 0}, "n_steps must be"),
        ({"batch_size": 2.5}, "batch_size must be"),
        ({"learning_rate": "1e-3"}, "learning_rate must be"),
        ({"value_learning_rate": lambda _: -1}, "value_learning_rate must be"),
        ({"normalize_reward": "no"}, "normalize_reward must be"),
        ({"max_grad_norm": 0}, "max_grad_norm must be"),
        ({"linear_coef": 0, "penalty_coef": 0}, "both 0"),
        ({"rollout_buffer_class": RolloutBuffer}, "WindowBuffer"),
        ({"policy": RecurrentActorCriticPolicy}, "feed-forward"),
        ({"policy": SACPolicy}, "ActorCriticPolicy"),
        ({"use_sde": True}, "continuous"),
        ({"env": Noise(action_space=spaces.Discrete(3, start=1))}, "start other than 0"),
        ({"env": Noise(action_space=spaces.MultiDiscrete([2, 2], start=[0, 1]))}, "start other than 0"),
        ({"env": Noise(spaces.Discrete(3, start=-1))}, "start other than 0"),
        ({"env": Noise(action_space=spaces.Box(0, 5, (2,), np.int64))}, "holds integers"),
        ({"env": Noise(spaces.Dict(a=VECTOR))}, "MultiInputPolicy"),
    ],
)
def test_a_bad_setting_is_refused_with_its_cause(arguments, message):
    with pytest.raises(ValueError, match=message):
        tiny_model(**arguments)


@pytest.mark.parametrize(("decay", "factor"), [(8, 0.5), (None, 1)])
def test_a_rate_that_is_a_number_decays_with_the_models_age(decay, factor):
    model = tiny_model(learning_rate=1e-3, value_learning_rate=lambda _: 4e-3, rate_decay_steps=decay).learn(16).learn(8)
    rates = [each.param_groups[0]["lr"] for each in (model.policy.optimizer, model.policy.value_optimizer)]
    assert rates == pytest.approx([1e-3 * factor, 4e-3])  # √(1 + 24 / 8) = 2


def test_the_first_layer_tells_sizes_apart():
    """Without a bias, LayerNorm gives x and 2x the same features."""
    body, x = tiny_model().policy.mlp_extractor.value_net, th.tensor([1.0, -1, 0.5])
    assert (body(x) - body(2 * x)).abs().max() > 0.1


@pytest.mark.parametrize(
    ("n_inputs", "options", "widths"), [(8, {}, (64, 64)), (9, {}, (64, 128)), (9, {"net_arch": [5]}, (5, 5))]
)
def test_v_is_wider_with_many_inputs_unless_a_shape_is_given(n_inputs, options, widths):
    policy = tiny_model(Noise(spaces.Box(-1, 1, (n_inputs,))), policy_kwargs=options).policy
    assert (policy.action_net.in_features, policy.value_net.in_features) == widths
