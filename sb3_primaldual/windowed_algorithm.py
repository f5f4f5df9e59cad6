"""The SB3 plumbing around ``PrimalDualAC.train()``: set-up, collection into the window, saving and loading."""

import inspect
import io
import math
import pathlib
from collections.abc import Iterable
from typing import Any, TypeVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback
from stable_baselines3.common.distributions import DiagGaussianDistribution
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule
from stable_baselines3.common.utils import FloatSchedule, check_for_correct_spaces, obs_as_tensor
from stable_baselines3.common.vec_env import VecEnv
from torch import nn

from sb3_primaldual import archive, settings
from sb3_primaldual.autograd import AutogradNetworks, split_parameters
from sb3_primaldual.buffers import WindowBuffer
from sb3_primaldual.compiled.networks import CompiledNetworks
from sb3_primaldual.noise import FadingNoise
from sb3_primaldual.policies import ScaledPolicy, default_shape, with_scales
from sb3_primaldual.resets import ResetWatch
from sb3_primaldual.vec_normalize import OuterScales

Self = TypeVar("Self", bound="WindowedAlgorithm")

# Unless its size is given, the window grows with the run: old steps mislead while π moves fast, and steady it later.
FIRST_WINDOW, WINDOW_SHARE = 5_000, 0.25
SMALL_MLP = 1_000_000  # parameters
SHORTEST_SDE_PERIOD = 16  # steps; gSDE's noise would be white if short rollouts resampled it


class WindowedAlgorithm(OnPolicyAlgorithm):
    """An on-policy algorithm with a window of past rollouts, running scales, and one optimiser for π and one for V."""

    policy: ScaledPolicy
    rollout_buffer: WindowBuffer
    value_learning_rate: float | Schedule
    rate_decay_steps: int | None
    noise_decay_steps: int | None
    window_size: int
    normalize_observation: bool
    normalize_reward: bool
    primal_dual_format: int
    _automatic_device: bool
    _default_shape: dict[str, Any] | None = None  # saved, so that a model keeps its shape whatever the defaults become
    _n_collected = 0  # transitions in the model's life; ``num_timesteps`` restarts with each learn()
    _mid_step = False  # the env has moved, or may have, and ``_last_obs`` has not

    def _setup_model(self) -> None:
        # Checked here, since load() sets attributes without the constructor.
        settings.check_spaces(self.observation_space, self.action_space)
        settings.check_settings(self)
        if not hasattr(self, "primal_dual_format"):  # new, not loaded
            self._default_shape = default_shape(self.policy_class, self.observation_space, self.policy_kwargs)  # type: ignore[arg-type]
        self.primal_dual_format = archive.FORMAT_VERSION
        self._setup_lr_schedule()
        self.set_random_seed(self.seed)
        self._setup_window()

        if not issubclass(self.policy_class, ActorCriticPolicy) or hasattr(self.policy_class, "_process_sequence"):
            raise ValueError(
                f"The policy must be a feed-forward ActorCriticPolicy, which {self.policy_class.__name__} is not."
            )
        policy_kwargs = (self._default_shape or {}) | self.policy_kwargs
        self.policy = with_scales(self.policy_class)(
            self.observation_space, self.action_space, self.lr_schedule, use_sde=self.use_sde, **policy_kwargs
        )
        convolutional = any(isinstance(module, nn.modules.conv._ConvNd) for module in self.policy.modules())
        if self._automatic_device and not convolutional and sum(p.numel() for p in self.policy.parameters()) < SMALL_MLP:
            self.device = th.device("cpu")
        actor, critic, self._shared_parameters = split_parameters(self.policy)
        self.policy.to(self.device)
        build, options = self.policy.optimizer_class, self.policy.optimizer_kwargs
        self.policy.optimizer = build([{"params": actor + self._shared_parameters}], lr=self.lr_schedule(1), **options)  # type: ignore[call-arg]
        self.policy.value_optimizer = build([{"params": critic}], lr=self.value_lr_schedule(1), **options)  # type: ignore[call-arg]
        if self.use_sde:
            self._reset_noise()
        self._path = ""

    def _setup_lr_schedule(self) -> None:
        super()._setup_lr_schedule()
        self.value_lr_schedule = FloatSchedule(self.value_learning_rate)

    def _setup_window(self) -> None:
        buffer_class = self.rollout_buffer_class or WindowBuffer
        if not issubclass(buffer_class, WindowBuffer):
            raise ValueError(f"rollout_buffer_class must extend WindowBuffer, which {buffer_class.__name__} does not.")
        self._outer_scales = OuterScales(self.env)
        self.rollout_buffer = buffer_class(
            1 if self.env is None else max(self.n_steps, self.window_size // self.n_envs),
            self.observation_space,
            self.action_space,
            device=self.device,
            gamma=self.gamma,
            gae_lambda=self.gae_lambda,
            n_envs=self.n_envs,
            float_keys=tuple(self._outer_scales.shapes),
            **self.rollout_buffer_kwargs,
        )
        continuous = isinstance(self.action_space, spaces.Box) and not self.use_sde
        self._noise = FadingNoise(self.n_envs, self.rollout_buffer.action_dim if continuous else 0)
        self._resets = ResetWatch(self.env)
        self._discounted_sums = np.zeros(self.n_envs)
        self._window_obs: Any = None  # the observation that the window will store the next step from

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        """As in SB3, but the number of envs may change. The window is emptied: its transitions came from the old env."""
        env = self._wrap_env(env, self.verbose)
        check_for_correct_spaces(env, self.observation_space, self.action_space)
        OuterScales(env)  # may refuse it, while the model is still unchanged
        force_reset, self.n_envs = force_reset or env.num_envs != self.n_envs, env.num_envs
        super().set_env(env, force_reset)
        self._setup_window()

    def _setup_learn(self, total_timesteps: int, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        if self.env is None:
            raise ValueError("The model has no environment to learn from. Pass env to load(), or call set_env().")
        if not 0 <= total_timesteps < math.inf:
            raise ValueError(f"total_timesteps must be a finite number of at least 0, not {total_timesteps!r}.")
        settings.check_settings(self)
        if self._mid_step or (self._last_obs is not None and len(self._last_episode_starts) != self.n_envs):  # type: ignore[arg-type]
            self._last_obs = None
        self._mid_step = True  # in case the reset is interrupted
        result = super()._setup_learn(total_timesteps, *args, **kwargs)
        self._mid_step = False
        return result

    def _networks(self) -> CompiledNetworks | AutogradNetworks:
        """The compiled path if it computes exactly what the policy and its optimisers now would, else the general path."""
        found = self.policy.path_cache.trainable_networks(self.policy)
        path = f"general path: {found}" if isinstance(found, str) else "compiled path: the policy is a plain MLP on the CPU"
        if path != self._path and self.verbose >= 1:
            print(f"Using the {path}")
        self._path = path
        return AutogradNetworks(self.policy, self._shared_parameters) if isinstance(found, str) else found

    def _actor(self) -> CompiledNetworks | AutogradNetworks:
        found = self.policy.path_cache.networks(self.policy)
        return AutogradNetworks(self.policy, self._shared_parameters) if isinstance(found, str) else found

    @th.no_grad()
    def _reset_noise(self) -> None:
        self.policy.reset_noise(self.n_envs)
        self._sde_age = 0

    def collect_rollouts(self, env: VecEnv, callback: BaseCallback, rollout_buffer: Any, n_rollout_steps: int) -> bool:
        """Add ``n_rollout_steps`` true transitions of each env to the window. Return False if a callback stopped training."""
        outer = self._outer_scales
        # SB3 stands in an empty ConvertCallback for no callback. Nobody then reads the locals, which cost a pass of V.
        observed = type(callback) is not ConvertCallback or callback.callback is not None
        sde_period = self.sde_sample_freq if self.sde_sample_freq > 0 else max(n_rollout_steps, SHORTEST_SDE_PERIOD)
        gaussian = type(self.policy.action_dist) is DiagGaussianDistribution
        callback.on_rollout_start()

        networks = self._actor()
        for n_steps in range(n_rollout_steps):
            if observed or n_steps == 0:
                self._follow_resets(env)
            if self.use_sde:
                if self._sde_age >= sde_period or len(self.policy.action_dist.exploration_matrices) != env.num_envs:  # type: ignore[attr-defined]
                    self._reset_noise()
                self._sde_age += 1
            drawn = self._noise.draw(self._n_collected, self.noise_decay_steps) if gaussian else None
            noise, log_density_over_policy = drawn or (None, None)
            actions, clipped_actions, behaviour_log_probs, values = networks.act(self._last_obs, noise, observed)
            if noise is not None:
                behaviour_log_probs += log_density_over_policy
            if observed:
                obs_tensor = obs_as_tensor(self._last_obs, self.device)  # type: ignore[arg-type]
                log_probs = th.from_numpy(behaviour_log_probs).to(self.device)

            self._mid_step = True
            new_obs, rewards, dones, infos = env.step(clipped_actions)
            self.num_timesteps += env.num_envs
            self._resets.mark()
            go_on = True
            if observed:
                callback.update_locals(locals())
                go_on = callback.on_step()
                networks = self._actor()  # the callback may have changed the policy

            raw_rewards, raw_obs = outer.raw_rewards(rewards), outer.raw_observations(new_obs)
            rollout_buffer.add(
                actions, behaviour_log_probs, raw_rewards, dones, raw_obs, self._final_observations(dones, infos)
            )
            self._update_info_buffer(infos, dones)
            self._n_collected += env.num_envs
            self._last_obs = self._window_obs = new_obs  # type: ignore[assignment]
            self._last_episode_starts, self._mid_step = dones, False
            if not go_on:
                return False

        if observed:
            callback.update_locals(locals())
            callback.on_rollout_end()
        self._update_scales(n_rollout_steps)
        if vars(self)["window_size"] is None:
            rollout_buffer.span = max(
                n_rollout_steps, int(max(FIRST_WINDOW, WINDOW_SHARE * self._n_collected)) // env.num_envs
            )
        return True

    def _follow_resets(self, env: VecEnv) -> None:
        """Start new episodes in the window if the env was reset since our last step, by learn() or by someone else."""
        if self._last_obs is self._window_obs and self._resets.happened():  # as in evaluate_policy(model, model.get_env())
            self._last_obs, self._last_episode_starts = env.reset(), np.ones(env.num_envs, bool)  # type: ignore[assignment]
        if self._last_obs is not self._window_obs:
            self.rollout_buffer.start_episodes(self._outer_scales.raw_observations(self._last_obs))
            self._window_obs = self._last_obs
            self._resets.mark()

    def _final_observations(self, dones: np.ndarray, infos: list[dict[str, Any]]) -> dict[int, Any]:
        finals = {}
        for index, done in enumerate(dones.tolist()):
            # Only where done: an env that reuses its info dict keeps a stale terminal_observation.
            if done and infos[index].get("TimeLimit.truncated", False):
                if infos[index].get("terminal_observation") is None:
                    raise ValueError(f"Env {index} truncated an episode without a terminal_observation in its info.")
                finals[index] = self._outer_scales.raw_observations(infos[index]["terminal_observation"])
        return finals

    def _update_scales(self, n_steps: int) -> None:
        normalize_reward = self.normalize_reward or self._outer_scales.scales_rewards
        if self.normalize_observation or normalize_reward:
            observations, rewards, starts = self.rollout_buffer.recent(n_steps)
            if self.normalize_observation:
                self.policy.scales.update_observations(self._outer_scales.current_observations(observations))
            if normalize_reward:
                self.policy.scales.update_returns(rewards, starts, self._discounted_sums, float(self.gamma))

    def _observations(self, slots: np.ndarray) -> Any:
        return self._outer_scales.current_observations(self.rollout_buffer.observations_at(slots))

    def _update_learning_rates(self) -> None:
        progress = max(self._current_progress_remaining, 0.0)  # the last rollout overshoots the budget
        # While a window that load() or set_env() emptied refills, full rates would overfit its few steps.
        window = self.rollout_buffer
        refilled = min(1.0, window.size() / min(self._n_collected / self.n_envs, window.span, window.buffer_size))
        for name, optimizer, schedule in (
            ("learning_rate", self.policy.optimizer, self.lr_schedule),
            ("value_learning_rate", self.policy.value_optimizer, self.value_lr_schedule),
        ):
            rate = refilled * settings.checked_rate(name, float(schedule(progress)))
            if self.rate_decay_steps and not callable(getattr(self, name)):
                rate /= math.sqrt(1 + self._n_collected / self.rate_decay_steps)
            self.logger.record(f"train/{name}", rate)
            for group in optimizer.param_groups:
                group["lr"] = rate

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer", "policy.value_optimizer"], []

    def _excluded_save_params(self) -> list[str]:
        with_window = ["_outer_scales", "_noise", "_resets", "_discounted_sums", "_window_obs"]
        with_policy = ["_shared_parameters", "_path", "_automatic_device", "lr_schedule", "value_lr_schedule"]
        return [*super()._excluded_save_params(), *with_window, *with_policy]

    def save(
        self,
        path: str | pathlib.Path | io.BufferedIOBase,
        exclude: Iterable[str] | None = None,
        include: Iterable[str] | None = None,
    ) -> None:
        """Save as SB3 does, without the window. If this fails or is killed, the previous file stays whole."""
        content = io.BytesIO()
        super().save(content, exclude, include)
        archive.write_whole(path, content)

    @classmethod
    def load(
        cls: type[Self],
        path: str | pathlib.Path | io.BufferedIOBase,
        env: GymEnv | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> Self:
        """Load as SB3 does. The file holds pickles, so loading it runs its code: load only files that you trust."""
        known = [name for base in cls.__mro__ for name in inspect.signature(base.__init__).parameters]  # type: ignore[misc]
        settings.refuse_unknown(kwargs, known)
        content, version = archive.read_checked(path)
        model = super().load(content, env, device, custom_objects, print_system_info, force_reset, **kwargs)
        for name, value in archive.missing_settings(model, version).items():
            setattr(model, name, kwargs.get(name, value))
        return model
