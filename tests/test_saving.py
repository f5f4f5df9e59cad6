"""Model files: nothing is lost on the way in or out."""

import json
import os
import signal
import threading
import zipfile

import numpy as np
import pytest
import torch as th
from stable_baselines3 import A2C
from toy_envs import ACTION_SPACES, Noise, noise_envs, tiny_model, values, weights

from sb3_primaldual import MlpPolicy, PrimalDualAC

OBSERVATIONS = np.random.default_rng(0).normal(0, 5, (20, 3)).astype(np.float32)


@pytest.fixture
def saved(tmp_path):
    model = tiny_model().learn(24)
    model.save(tmp_path / "model")
    return model, tmp_path / "model.zip"


def test_both_optimisers_keep_their_state(saved):
    model, file = saved
    loaded = PrimalDualAC.load(file)
    for name in ("optimizer", "value_optimizer"):
        ours, theirs = (getattr(each.policy, name).state_dict()["state"] for each in (model, loaded))
        assert len(ours) == 6
        th.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_a_saved_policy_keeps_its_scales_and_its_shape(tmp_path):
    shape = {"share_features_extractor": False, "layer_norm": False}
    model = tiny_model(Noise(action_space=ACTION_SPACES["Box"]), policy_kwargs=shape).learn(24)
    model.policy.save(tmp_path / "policy")
    policy = MlpPolicy.load(tmp_path / "policy")
    assert not (policy.share_features_extractor or policy.layer_norm)
    np.testing.assert_allclose(
        policy.predict(OBSERVATIONS, deterministic=True)[0], model.predict(OBSERVATIONS, deterministic=True)[0], atol=1e-6
    )
    np.testing.assert_array_equal(
        policy.predict_values(th.as_tensor(OBSERVATIONS)).detach().ravel(), values(model, OBSERVATIONS)
    )


def test_load_checks_what_it_is_given(saved):
    _, file = saved
    with pytest.raises(ValueError, match="gamma must be"):
        PrimalDualAC.load(file, gamma=2)
    with pytest.raises(ValueError, match="kl_coef"):
        PrimalDualAC.load(file, clip_range=0.1)
    playing = PrimalDualAC.load(file, custom_objects={"learning_rate": 0.0, "lr_schedule": lambda _: 0.0})  # as enjoy does
    with pytest.raises(ValueError, match="no environment"):
        playing.learn(8)
    playing.set_env(Noise())
    before = playing.policy.action_net.weight.clone()
    assert th.equal(playing.learn(8).policy.action_net.weight, before)


def test_unset_settings_follow_the_env_that_a_model_is_loaded_with(tmp_path):
    model = PrimalDualAC("MlpPolicy", Noise())
    model.save(tmp_path / "model")
    loaded = PrimalDualAC.load(tmp_path / "model", noise_envs(4)[0]).learn(1)
    assert loaded.num_timesteps == 4 * loaded.n_steps == model.n_steps


def disk_full(*_):
    raise OSError(28, "No space left on device")


@pytest.mark.parametrize("fault", ["unpicklable", "full disk", "kill"])
def test_a_failed_save_leaves_the_previous_file(saved, monkeypatch, fault):
    model, file = saved
    before = file.read_bytes()
    model.learn(8)
    if fault == "kill":
        if (child := os.fork()) == 0:
            os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
            model.save(file)
            os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    else:
        model.extra = threading.Lock() if fault == "unpicklable" else None
        monkeypatch.setattr(os, "fsync", disk_full)
        with pytest.raises(TypeError if fault == "unpicklable" else OSError):
            model.save(file)
        assert list(file.parent.iterdir()) == [file]
    assert file.read_bytes() == before


@pytest.mark.parametrize(("name", "written"), [("a", "a.zip"), ("a.zip", "a.zip"), ("a.v2", "a.v2"), ("new/a", "new/a.zip")])
def test_file_names_follow_sb3(tmp_path, name, written):
    model = tiny_model()
    model.save(tmp_path / name)
    assert (tmp_path / written).is_file() and th.equal(weights(PrimalDualAC.load(tmp_path / name)), weights(model))


def test_a_dotted_name_that_a_folder_has_too(tmp_path):
    (tmp_path / "Tank-2.5m-v1").mkdir()
    model = tiny_model()
    model.save(tmp_path / "Tank-2.5m-v1")
    for name in ("Tank-2.5m-v1", "Tank-2.5m-v1.zip"):
        assert th.equal(weights(PrimalDualAC.load(tmp_path / name)), weights(model))


def test_a_file_that_is_not_ours_is_refused_by_name(saved, tmp_path):
    _, file = saved
    (tmp_path / "cut.zip").write_bytes(file.read_bytes()[:-100])
    A2C("MlpPolicy", Noise()).save(tmp_path / "a2c.zip")
    with zipfile.ZipFile(tmp_path / "newer.zip", "w") as archive:
        archive.writestr("data", json.dumps({"primal_dual_format": 99}))
    for name, message in {"cut": "truncated", "a2c": "not saved by PrimalDualAC", "newer": "format version 99"}.items():
        with pytest.raises(ValueError, match=f"{name}.zip .*{message}"):
            PrimalDualAC.load(tmp_path / f"{name}.zip")


def test_the_rates_rise_as_the_window_refills(tmp_path):
    tiny_model(window_size=32, learning_rate=1e-3, rate_decay_steps=None).learn(64).save(tmp_path / "model")
    model = PrimalDualAC.load(tmp_path / "model", Noise())
    rates = [model.learn(8).policy.optimizer.param_groups[0]["lr"] for _ in range(5)]
    assert rates == pytest.approx([2.5e-4, 5e-4, 7.5e-4, 1e-3, 1e-3])
