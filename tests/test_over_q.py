"""The Lagrangian over Q: its gradient against the loss written out, when it is chosen, and what scripts do with it."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import VecNormalize
from test_drop_in import Exportable
from test_scales import FAR, drifted, seen_by
from test_values import value_error
from toy_envs import ACTION_SPACES, IMAGE, VECTOR, Bandit, Cue, Extractor, Noise, noise_envs, on_path, path_of, values, weights

from sb3_primaldual import MlpPolicy, PrimalDualAC, optimizers, presets

BOX = spaces.Box(np.float32([-1, 0, 200]), np.float32([1, 5, 1000]))
FOUR = spaces.Box(-3, 1, (2, 2))
SPACES = ACTION_SPACES | {"Box": BOX, "matrix": FOUR}
OBSERVATIONS = np.random.default_rng(0).normal(size=(20, 3)).astype(np.float32)


def small(env=None, policy="MlpPolicy", path=None, policy_kwargs=None, **kwargs):
    options = {"n_steps": 8, "batch_size": 16, "seed": 0, "critic": "q", "window_size": 4096} | kwargs
    model = PrimalDualAC(
        policy, env or Noise(action_space=BOX), policy_kwargs={"net_arch": [16, 8]} | (policy_kwargs or {}), **options
    )
    return on_path(model, path)


def actions(model):
    return model.predict(OBSERVATIONS, deterministic=True)[0]


def jumps(logs, gamma, length=3):
    """From the envs' own records: each step's s and a, its summed reward, the discount of its s′, and that s′."""
    found = []
    for t in range(len(logs[0])):
        for log in logs:
            total, discount = 0.0, 1.0
            for step in log[t : t + length]:
                total, discount = total + discount * step["reward"], discount * gamma * (not step["terminated"])
                if step["terminated"] or step["truncated"]:
                    break
            found.append((log[t]["state"], log[t]["action"], total, discount, step["next"] if discount else log[t]["state"]))
    return [th.as_tensor(np.array(column)) for column in zip(*found, strict=True)]


def written_out_losses(model, policy, logs, noise):
    """The losses of Q and of π in one update on the whole window."""
    states, taken, rewards, discounts, next_states = jumps(logs, model.gamma)
    space, pi = model.action_space, policy.get_distribution(next_states).distribution
    if isinstance(space, spaces.Box):
        low, high = th.as_tensor(space.low).flatten(), th.as_tensor(space.high).flatten()
        normal = pi.mean + pi.stddev * noise
        drawn, taken = normal.tanh(), (2 * taken.flatten(1) - low - high) / (high - low)
        entropy = (pi.entropy() + (1 - drawn**2).log()).sum(dim=1)
    else:
        choices = pi if isinstance(pi, list) else [pi]
        if isinstance(space, spaces.MultiBinary):
            choices = [th.distributions.Categorical(th.stack([1 - p, p], 1)) for p in pi.probs.T]
        columns = taken.reshape(len(states), -1).long().T
        taken = th.cat([th.eye(each.probs.shape[1])[column] for each, column in zip(choices, columns, strict=True)], 1)
        drawn, entropy = th.cat([each.probs for each in choices], 1), sum(each.entropy() for each in choices)
    q, later = policy.q_net(states, taken), policy.q_net(next_states, drawn)
    ent_coef, least = policy.q_net.log_ent_coef.exp(), policy.q_net(next_states, drawn, "slow").min(dim=1).values
    target = (rewards / policy.scales.value_unit + discounts * (least + ent_coef * entropy)).detach()
    of_q = 0.01 * model.linear_coef * (later - q) + model.penalty_coef * (target[:, None] - q) ** 2
    return of_q.mean(dim=0).sum(), -(later.mean(dim=1) + ent_coef * entropy).mean()


class KnownNoise:
    """A generator whose normal numbers the test knows."""

    def __init__(self, rng):
        self.rng, self.noise = rng, None

    def __getattr__(self, name):
        return getattr(self.rng, name)

    def standard_normal(self, *args):
        self.noise = self.rng.standard_normal(*args)
        return self.noise


@pytest.mark.parametrize("linear_coef", [0, 30])
@pytest.mark.parametrize("space", SPACES)
def test_the_gradient_is_that_of_the_written_out_loss(path, space, linear_coef):
    env, inner = noise_envs(3, action_space=SPACES[space])
    settings = {"gamma": 0.9, "linear_coef": linear_coef, "penalty_coef": 0.7, "batch_size": None, "max_grad_norm": np.inf}
    model = small(env, path=None if space == "MultiBinary" else path, gradient_steps=1, **settings).learn(48)
    for tensor in (*model.policy.parameters(), *model.policy.q_net.buffers()):
        tensor.data += 0.2 * th.randn_like(tensor)
    model.learning_rate = model.value_learning_rate = 0.0
    policy, model._rng = copy.deepcopy(model.policy), KnownNoise(model._rng)
    model.train()
    noise = None if model._rng.noise is None else th.as_tensor(model._rng.noise)
    losses = written_out_losses(model, policy, [each.log for each in inner], noise)
    for name, loss in zip(("q", "pi"), losses, strict=True):
        ours, theirs = (each.optimizers[name].param_groups[0]["params"] for each in (model.policy, policy))
        expected = th.autograd.grad(loss, theirs, retain_graph=True)
        th.testing.assert_close([each.grad for each in ours], list(expected), rtol=2e-3, atol=2e-5)


@pytest.mark.parametrize("space", ["Box", "MultiDiscrete"])
def test_both_paths_take_the_same_steps(space):
    env, _ = noise_envs(2, observation_space=spaces.Dict(a=FAR, b=spaces.Discrete(3)), action_space=SPACES[space])
    compiled = small(env, "MultiInputPolicy", "compiled", gradient_steps=1, batch_size=None, n_steps=64).learn(512)
    general = on_path(copy.deepcopy(compiled), "general")
    before = copy.deepcopy(compiled.policy.state_dict())
    for model in (compiled, general):
        model._rng = KnownNoise(np.random.default_rng(0))
        model._rng.standard_normal = lambda *args: np.random.default_rng(1).standard_normal(*args)
        model.train()
    for name, old in before.items():
        found, expected = (model.policy.state_dict()[name] - old for model in (compiled, general))
        assert (found - expected).norm() <= 2e-2 * expected.norm(), name
        assert expected.any() or name.startswith(("scales", "action_units", "action_dist")), name


def test_the_density_of_bounded_actions_is_in_the_envs_units(path):
    model = small(path=path, learning_rate=0.0, normalize_observation=False, noise_decay_steps=None).learn(64)
    window = model.rollout_buffer
    states, taken = th.as_tensor(window.observations[:64, 0]), th.as_tensor(window.actions[:64, 0])
    assert all(action in BOX for action in taken.numpy())
    with th.no_grad():
        log_prob, normal = model.policy.evaluate_actions(states, taken)[1], model.policy.get_distribution(states).distribution
    low, high = th.as_tensor(BOX.low), th.as_tensor(BOX.high)
    stretch = [th.distributions.TanhTransform(), th.distributions.AffineTransform((low + high) / 2, (high - low) / 2)]
    expected = th.distributions.TransformedDistribution(normal, stretch).log_prob(taken).sum(dim=1)
    th.testing.assert_close([log_prob, th.as_tensor(window.log_probs[:64, 0])], [expected] * 2, rtol=0, atol=1e-3)
    assert model.policy.evaluate_actions(states[:2], th.stack([low, high]))[1].isfinite().all()
    many = model.policy.get_distribution(states[:1].expand(50_000, 3))
    assert many.entropy()[0].item() == pytest.approx(-many.log_prob(many.sample()).mean().item(), abs=0.03)


def test_a_schedule_or_an_undecayed_rate_is_used_as_it_is():
    for settings in ({"learning_rate": lambda _: 0.004}, {"learning_rate": 0.004, "rate_decay_steps": None}):
        assert small(**settings).learn(8).policy.optimizer.param_groups[0]["lr"] == 0.004


def test_models_in_threads_give_what_each_gives_alone(path):
    def trained(seed):
        return weights(small(Noise(copy.deepcopy(VECTOR), BOX), path=path, seed=seed).learn(32))

    with ThreadPoolExecutor(2) as pool:
        assert all(map(th.equal, list(pool.map(trained, (1, 2))), map(trained, (1, 2)), strict=True))


class Subclass(MlpPolicy):
    pass


@pytest.mark.parametrize(
    ("arguments", "critic", "reason", "possible"),
    [
        ({}, "Q", "4 or more continuous actions", True),
        ({"policy_kwargs": {"net_arch": {"pi": [8], "vf": [8]}}, "gamma": 0.9, "batch_size": 32}, "Q", "4 or more", True),
        ({"env": Noise(action_space=BOX)}, "V", "under 4 actions", True),
        ({"env": Noise()}, "V", "discrete", True),
        ({"policy": Subclass}, "V", "your own", True),
        ({"ent_coef": 0.0}, "V", "ent_coef", True),
        ({"policy": ActorCriticPolicy}, "V", "ActorCriticPolicy", False),
        ({"gae_lambda": 0.95}, "V", "gae_lambda", False),
        ({"use_sde": True}, "V", "use_sde", False),
        (presets.ON_POLICY, "V", "V alone", False),
        ({"policy_kwargs": {"features_extractor_class": Extractor}}, "V", "extractor", False),
        ({"policy": "CnnPolicy", "env": Noise(IMAGE, FOUR)}, "V", "images", False),
        ({"env": Noise(action_space=spaces.Box(-1e38, 1e38, (4,)))}, "V", "no range", False),
    ],
)
def test_the_choice_of_critic_and_its_reason(arguments, critic, reason, possible, capsys):
    arguments = {"policy": "MlpPolicy", "env": Noise(action_space=FOUR), "window_size": 64} | arguments
    assert (PrimalDualAC(**arguments, verbose=1).policy.q_net is not None) == (critic == "Q")
    (line,) = [line for line in capsys.readouterr().out.splitlines() if "Lagrangian" in line]
    assert f"over {critic}" in line and reason in line
    if possible:
        assert PrimalDualAC(**arguments, critic="q").policy.q_net
    else:
        with pytest.raises(ValueError, match=f'{reason}.*critic="v"'):
            PrimalDualAC(**arguments, critic="q")


def test_a_setting_of_v_is_never_ignored():
    model = small(Noise(action_space=FOUR), critic="auto")
    model.save(file := io.BytesIO())
    for attempt in (lambda: setattr(model, "kl_coef", 1.0), lambda: PrimalDualAC.load(file, kl_coef=1.0)):
        with pytest.raises(ValueError, match=r'kl_coef.*critic="v"'):
            attempt()
    with pytest.raises(ValueError, match="built for the other one"):
        PrimalDualAC.load(file, critic="v")
    with pytest.raises(ValueError, match="critic must be"):
        small(critic="Q")


def test_weights_of_the_other_kind_are_refused_by_name_and_nothing_is_lost():
    over_q, over_v = small(), small(critic="v")
    before = weights(over_q)
    for source in (over_v, PPO("MlpPolicy", Noise(action_space=BOX))):
        with pytest.raises(ValueError, match='critic="v"'):
            over_q.set_parameters(source.get_parameters())
    with pytest.raises(ValueError, match='critic="q"'):
        over_v.policy.load_state_dict(over_q.policy.state_dict(), strict=False)
    assert th.equal(weights(over_q), before)


def test_an_assigned_policy_brings_its_critic():
    model = small(Noise(action_space=FOUR), critic="auto").learn(8)
    for policy in (ActorCriticPolicy(VECTOR, FOUR, lambda _: 1e-3), MlpPolicy(VECTOR, FOUR, lambda _: 1e-3, critic="q")):
        model.policy = policy
        critic = policy.q_net.q if hasattr(policy, "q_net") else policy.value_net
        before = [parameter.clone() for parameter in critic.parameters()]
        model.learn(64).save(file := io.BytesIO())
        assert not any(map(th.equal, before, critic.parameters(), strict=True))
        np.testing.assert_array_equal(actions(PrimalDualAC.load(file)), actions(model))


@pytest.mark.parametrize("replaced", [False, True])
def test_it_comes_back_whole_from_a_file_and_goes_on(path, replaced):
    model = small(VecNormalize(noise_envs(2, action_space=BOX)[0]), path=path).learn(32)
    if replaced:
        model.policy.optimizer = th.optim.RMSprop(model.policy.parameters())
    model.learn(32).save(file := io.BytesIO())
    loaded = PrimalDualAC.load(file, Noise(action_space=BOX))
    th.testing.assert_close(loaded.policy.state_dict(), model.policy.state_dict(), rtol=0, atol=0)
    for name, optimizer in loaded.policy.optimizers.items():
        assert type(optimizer) is (th.optim.RMSprop if replaced else th.optim.Adam)
        th.testing.assert_close(optimizer.state_dict()["state"], model.policy.optimizers[name].state_dict()["state"])
    assert loaded.ent_coef == model.ent_coef != pytest.approx(0.01)
    assert not th.equal(weights(loaded.learn(8)), weights(model))


@pytest.mark.filterwarnings("ignore")
def test_the_policy_alone_can_be_saved_pickled_and_exported(tmp_path, monkeypatch):
    model = small(learning_rate=0.1).learn(256)
    assert path_of(model) == "compiled"
    model.policy.save(tmp_path / "policy")
    for policy in (MlpPolicy.load(tmp_path / "policy"), pickle.loads(pickle.dumps(model.policy))):
        np.testing.assert_allclose(actions(policy), actions(model), rtol=1e-4, atol=1e-4)
    monkeypatch.setattr(th.distributions.Distribution, "_validate_args", False)
    exported = th.export.export(Exportable(model.policy), (th.zeros(20, 3),)).module()(th.as_tensor(OBSERVATIONS))
    np.testing.assert_allclose(exported[0].detach(), actions(model), rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(exported[1].detach().ravel(), values(model, OBSERVATIONS), atol=1e-5)


def test_pieces_and_watching_do_not_change_the_result(path):
    whole, pieces = weights(small(path=path).learn(48)), small(path=path)
    for _ in range(3):
        pieces.learn(16, lambda *_: True, reset_num_timesteps=False)
    assert th.equal(weights(pieces), whole)


@pytest.mark.parametrize("rate", [0.0, 1e-12])  # a rate that is not quite 0 lets the scales move
@pytest.mark.parametrize("space", ["Box", "MultiDiscrete"])
def test_moving_scales_leave_q_as_it_was(space, rate):
    env = Noise(FAR, SPACES[space])
    model = small(env, n_steps=128, gradient_steps=2).learn(2176)
    q_net, scales, known = model.policy.q_net, model.policy.scales, th.as_tensor(seen_by(env))
    q_net.slow.load_state_dict(q_net.q.state_dict())
    taken = th.tensor([[0.5, -1, 0]] if space == "Box" else [[1.0, 0, 0, 0, 1]]).repeat(len(known), 1)

    def in_reward_units():
        return [(scales.value_origin + scales.value_unit * q_net(known, taken, name)).detach() for name in ("q", "slow")]

    before, unit = in_reward_units(), float(scales.value_unit)
    model.learning_rate = model.value_learning_rate = rate
    model.set_env(drifted(FAR, SPACES[space]))
    model.learn(768)
    th.testing.assert_close(in_reward_units(), before, rtol=0, atol=2e-3 * float(before[0].abs().max()) * bool(rate))
    assert (float(scales.value_unit) != unit) == bool(rate)


@pytest.mark.parametrize("space", ["Box", "MultiDiscrete"])
def test_it_learns_in_any_units_with_many_envs(space):
    env = make_vec_env(lambda: gym.wrappers.TransformReward(Cue(action_space=SPACES[space]), lambda r: 1000 * r), 4)
    model, cue = PrimalDualAC("MlpPolicy", env, critic="q", gamma=0.5, seed=0).learn(3000), Cue(action_space=SPACES[space])
    for cue.cue in (0, 1):
        assert cue.reward(model.predict(cue.show(cue.cue), deterministic=True)[0]) > 0.85


def test_the_weights_are_the_running_mean_of_the_iterates():
    """With momentum and a constant gradient of -1, the steps are 1, 1.5, 1.75 and so on, wherever they are taken from."""
    parameter = th.zeros(1, requires_grad=True)
    optimizer, iterate, mean = th.optim.SGD([parameter], lr=1, momentum=0.5), 0.0, 0.0
    for count in range(5):
        with optimizers.averaging(optimizer, 0.25):
            assert parameter.item() == pytest.approx(iterate)
            parameter.grad = -th.ones(1)
            optimizer.step()
        iterate += 2 - 0.5**count
        mean += 0.25 * (iterate - mean)
        assert parameter.item() == pytest.approx(mean)


def test_the_multiplier_holds_the_entropy_at_its_floor():
    """The reward asks for no noise at all. The floor is a fifth of the uniform choice's entropy."""
    model = PrimalDualAC("MlpPolicy", Bandit(spaces.Discrete(2), float), critic="q", policy_kwargs={"net_arch": [8]}, seed=0)
    entropy = model.learn(14_000).policy.get_distribution(th.zeros(1, 3)).entropy().item()
    assert entropy == pytest.approx(0.2 * np.log(2), rel=0.25)


def test_a_given_ent_coef_holds_still():
    assert small(ent_coef=0.2).learn(64).logger.name_to_value["train/ent_coef"] == 0.2


def test_values_are_true_though_q_is_soft_and_pessimistic():
    assert value_error("a random chain with a time limit", seed=0, critic="q", gradient_steps=2) < 0.05
