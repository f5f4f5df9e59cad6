"""From the environment to the window. All that is kept for each env between steps is here."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback
from stable_baselines3.common.distributions import DiagGaussianDistribution
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.common.vec_env import VecEnv

from sb3_primaldual.buffers import WindowBuffer
from sb3_primaldual.collector.noise import FadingNoise
from sb3_primaldual.collector.resets import ResetWatch
from sb3_primaldual.collector.vec_normalize import OuterScales
from sb3_primaldual.randomness import torch_draws_from

SHORTEST_SDE_PERIOD = 16  # steps; gSDE's noise would be white if short rollouts resampled it


class Collector:
    def __init__(self, env: VecEnv, window: WindowBuffer, use_sde: bool, rng: np.random.Generator) -> None:
        self.env, self.window, self.outer, self.resets = env, window, OuterScales(env), ResetWatch(env)
        continuous = isinstance(window.action_space, spaces.Box) and not use_sde
        self.noise = FadingNoise(window.n_envs, window.action_dim if continuous else 0, rng)
        self.rng = rng
        self.discounted_sums, self.sde_age = np.zeros(window.n_envs), 0
        self.last_obs: Any = None  # the observation that the window will store the next step from

    def observations(self, slots: np.ndarray) -> Any:
        """What the policy would now see in these slots of the window."""
        return self.outer.current_observations(self.window.observations_at(slots))

    def collect(self, model: Any, callback: BaseCallback, n_rollout_steps: int) -> bool:
        """Add ``n_rollout_steps`` true transitions of each env to the window. Return False if a callback stopped training."""
        env, outer, rollout_buffer, policy = self.env, self.outer, self.window, model.policy
        # SB3 stands in an empty ConvertCallback for no callback. Nobody then reads the locals, which cost a pass of V.
        observed = type(callback) is not ConvertCallback or callback.callback is not None
        sde_period = model.sde_sample_freq if model.sde_sample_freq > 0 else max(n_rollout_steps, SHORTEST_SDE_PERIOD)
        gaussian = type(policy.action_dist) is DiagGaussianDistribution
        callback.on_rollout_start()

        backend = model._backends.for_acting()
        for n_steps in range(n_rollout_steps):
            if observed or n_steps == 0:
                self._follow_resets(model)
            if model.use_sde:
                if self.sde_age >= sde_period or len(policy.action_dist.exploration_matrices) != env.num_envs:
                    self.redraw_sde(policy)
                self.sde_age += 1
            drawn = self.noise.draw(model._n_collected, model.noise_decay_steps) if gaussian else None
            noise, log_density_over_policy = drawn or (None, None)
            actions, clipped_actions, behaviour_log_probs, values = backend.act(model._last_obs, self.rng, noise, observed)
            if noise is not None:
                behaviour_log_probs += log_density_over_policy
            if observed:
                obs_tensor = obs_as_tensor(model._last_obs, model.device)
                log_probs = th.from_numpy(behaviour_log_probs).to(model.device)

            model._mid_step = True
            new_obs, rewards, dones, infos = env.step(clipped_actions)
            model.num_timesteps += env.num_envs
            self.resets.mark()
            go_on = True
            if observed:
                callback.update_locals(locals() | {"self": model})
                go_on = callback.on_step()
                backend = model._backends.for_acting()  # the callback may have changed the policy

            raw_rewards, raw_obs = outer.raw_rewards(rewards), outer.raw_observations(new_obs)
            rollout_buffer.add(actions, behaviour_log_probs, raw_rewards, dones, raw_obs, self._finals(dones, infos))
            model._update_info_buffer(infos, dones)
            model._n_collected += env.num_envs
            model._last_obs = self.last_obs = new_obs
            model._last_episode_starts, model._mid_step = dones, False
            if not go_on:
                return False

        if observed:
            callback.update_locals(locals() | {"self": model})
            callback.on_rollout_end()
        return True

    @th.no_grad()
    def redraw_sde(self, policy: Any) -> None:
        with torch_draws_from(self.rng, policy.device):
            policy.reset_noise(self.window.n_envs)
        self.sde_age = 0

    def _follow_resets(self, model: Any) -> None:
        """Start new episodes in the window if the env was reset since our last step, by learn() or by someone else."""
        if model._last_obs is self.last_obs and self.resets.happened():  # as in evaluate_policy(model, model.get_env())
            model._last_obs, model._last_episode_starts = self.env.reset(), np.ones(self.env.num_envs, bool)
        if model._last_obs is not self.last_obs:
            self.window.start_episodes(self.outer.raw_observations(model._last_obs))
            self.last_obs = model._last_obs
            self.resets.mark()

    def _finals(self, dones: np.ndarray, infos: list[dict[str, Any]]) -> dict[int, Any]:
        finals = {}
        for index, done in enumerate(dones.tolist()):
            # Only where done: an env that reuses its info dict keeps a stale terminal_observation.
            if done and infos[index].get("TimeLimit.truncated", False):
                if infos[index].get("terminal_observation") is None:
                    raise ValueError(f"Env {index} truncated an episode without a terminal_observation in its info.")
                finals[index] = self.outer.raw_observations(infos[index]["terminal_observation"])
        return finals
