"""From the environment to the window. All that is kept for each env between steps is here."""

import math
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback
from stable_baselines3.common.distributions import DiagGaussianDistribution
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.common.vec_env import VecEnv

from sb3_primaldual import masks
from sb3_primaldual.bounded_gaussian import BoundedGaussianDistribution
from sb3_primaldual.buffers import WindowBuffer
from sb3_primaldual.collector.noise import FadingNoise, add_excess
from sb3_primaldual.collector.recall import Recall
from sb3_primaldual.collector.resets import ResetWatch
from sb3_primaldual.collector.vec_normalize import OuterScales
from sb3_primaldual.randomness import torch_draws_from

SHORTEST_SDE_PERIOD = 16  # steps; gSDE's noise would be white if short rollouts resampled it


class Collector:
    """It moves the model on as SB3's loop would: ``num_timesteps``, ``_last_obs`` and the buffers of episode statistics."""

    def __init__(self, env: VecEnv, window: WindowBuffer, outer: OuterScales, rng: np.random.Generator) -> None:
        self.env, self.window, self.outer, self.rng, self.resets = env, window, outer, rng, ResetWatch(env)
        self.noise = FadingNoise(env.num_envs, window.action_dim, rng) if isinstance(env.action_space, spaces.Box) else None
        self.recall, self.sde_age = Recall(window), math.inf
        self.masks: masks.Masks | None = None  # while they are in use
        self.last_obs: Any = None  # the observation that the window will store the next step from

    def observations(self, slots: np.ndarray) -> Any:
        """What the policy would now see in these slots of the window."""
        return self.outer.current_observations(self.window.observations_at(slots))

    def use_masks(self, wanted: bool) -> bool:
        """Return whether masks will be read."""
        self.masks = masks.Masks(self.env.action_space) if wanted and masks.offered_by(self.env) else None
        return self.masks is not None

    def collect(self, model: Any, callback: BaseCallback, n_rollout_steps: int) -> bool:
        """Add ``n_rollout_steps`` true transitions of each env to the window. Return False if a callback stopped training."""
        env, outer, window, pace, backends = self.env, self.outer, self.window, model._pace, model._backends
        # SB3 stands in an empty ConvertCallback for no callback. Nobody then reads the locals, which cost a pass of V.
        observed = type(callback) is not ConvertCallback or callback.callback is not None
        shown = {"self": model, "env": env, "callback": callback, "rollout_buffer": window, "n_rollout_steps": n_rollout_steps}
        state, n_envs = vars(model), env.num_envs  # writing there skips the model's check of each assignment
        callback.on_rollout_start()
        if model.env is not env:
            return True

        for n_steps in range(n_rollout_steps):
            if observed or n_steps == 0:  # a callback may have changed the policy or reset the env
                policy = model.policy
                backend = backends.for_acting(policy)
                noise = (
                    self.noise if type(policy.action_dist) in (DiagGaussianDistribution, BoundedGaussianDistribution) else None
                )
                self._follow_resets(model)
            if model.use_sde:
                self._age_sde(policy, model.sde_sample_freq, n_rollout_steps)
            draws, log_density_over_policy = (noise and noise.draw(pace.age, model.noise_decay_steps)) or (None, None)
            window.note_masks(allowed := self.masks.of_env(env, state["num_timesteps"]) if self.masks else None)
            actions, clipped_actions, log_probs, values = backend.act(self.last_obs, self.rng, draws, observed, allowed)
            if draws is not None:
                add_excess(log_probs, log_density_over_policy)
            if observed:
                shown |= {"n_steps": n_steps, "obs_tensor": obs_as_tensor(self.last_obs, model.device), "values": values}
                shown |= {} if allowed is None else {"action_masks": allowed}
                shown |= {
                    "actions": actions,
                    "clipped_actions": clipped_actions,
                    "log_probs": th.from_numpy(log_probs).to(model.device),
                }

            state["_mid_step"] = True
            new_obs, rewards, dones, infos = outer.step(env, clipped_actions)
            state["num_timesteps"] += n_envs
            # Before the callback, which may use the env and so move on what VecNormalize remembers.
            finals, raw_obs = self._final_observations(dones, infos), outer.raw_observations(new_obs, dones)
            raw_rewards = outer.reward_restorer()
            go_on = True
            if observed:
                self.resets.mark()
                callback.update_locals(shown | {"new_obs": new_obs, "rewards": rewards, "dones": dones, "infos": infos})
                go_on = callback.on_step()

                if model.env is not env:  # the callback has set another, which the next rollout uses
                    return go_on

            if window.started:  # or the callback emptied it
                window.add(actions, log_probs, raw_rewards(rewards), dones, raw_obs, finals)
            model._update_info_buffer(infos, dones)
            pace.age += n_envs
            self.last_obs = new_obs
            state["_last_obs"] = None if model._last_obs is None else new_obs  # a callback's set_env() asks for a reset
            state["_last_episode_starts"], state["_mid_step"] = dones, False
            if not observed and n_steps == n_rollout_steps - 1:
                self.resets.mark()
            if not go_on:
                return False

        if observed:
            with backends.lock, th.no_grad():
                values = policy.predict_values(obs_as_tensor(new_obs, model.device))
            ends = {"n_steps": n_rollout_steps, "values": values, "idx": n_envs - 1, "done": dones[-1]}
            callback.update_locals(ends | {"actions": actions.reshape(-1, 1) if actions.ndim == 1 else actions})
            callback.on_rollout_end()
        return True

    def _age_sde(self, policy: Any, sample_freq: int, n_rollout_steps: int) -> None:
        period = sample_freq if sample_freq > 0 else max(n_rollout_steps, SHORTEST_SDE_PERIOD)
        if self.sde_age >= period or len(policy.action_dist.exploration_matrices) != self.env.num_envs:
            with th.no_grad(), torch_draws_from(self.rng, policy.device):
                policy.reset_noise(self.env.num_envs)
            self.sde_age = 0
        self.sde_age += 1

    def _follow_resets(self, model: Any) -> None:
        """Start new episodes in the window if the env was reset since our last step, by learn() or by someone else."""
        if model._last_obs is None or self.resets.happened():  # as in evaluate_policy(model, model.get_env())
            model._last_obs, model._last_episode_starts = self.env.reset(), np.ones(self.env.num_envs, bool)
            self.note_reset()
        if model._last_obs is not self.last_obs or not self.window.started:
            self.window.start_episodes(self.outer.raw_observations(model._last_obs, None))
            self.last_obs = model._last_obs

    def note_reset(self) -> None:
        """The model itself has reset the env, and holds the observation."""
        self.last_obs = None
        self.resets.mark()

    def _final_observations(self, dones: np.ndarray, infos: list[dict[str, Any]]) -> dict[int, Any]:
        # Only where done: an env that reuses its info dict keeps a stale terminal_observation.
        return {
            index: self.outer.raw_final(infos[index].get("terminal_observation"), index)
            for index, done in enumerate(dones.tolist())
            if done and infos[index].get("TimeLimit.truncated", False)
        }
