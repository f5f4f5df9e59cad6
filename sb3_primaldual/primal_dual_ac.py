"""The algorithm: its settings, its update, and its place in SB3."""

import inspect
import io
import math
import pathlib
from collections.abc import Iterable
from typing import Any, ClassVar, Self

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule
from stable_baselines3.common.utils import FloatSchedule, check_for_correct_spaces
from stable_baselines3.common.vec_env import VecEnv
from torch import nn

from sb3_primaldual import lagrangian, saving, settings
from sb3_primaldual.backends import Backends, CompiledBackend
from sb3_primaldual.backends.autograd import split_parameters
from sb3_primaldual.buffers import WindowBuffer, observation_bytes
from sb3_primaldual.collector import Collector, OuterScales
from sb3_primaldual.policies import CnnPolicy, MlpPolicy, MultiInputPolicy, ScaledPolicy, default_shape, with_scales
from sb3_primaldual.settings import Derived, refuse_unknown

# Unless its size is given, the window grows with the run: old steps mislead while π moves fast, and steady it later.
FIRST_WINDOW, WINDOW_SHARE = 5_000, 0.25
SMALL_MLP = 1_000_000  # parameters


class PrimalDualAC(OnPolicyAlgorithm):
    """Primal-dual actor-critic (Cho and Wang, 2017): V descends a penalised Lagrangian of the Bellman LP, π ascends it.

    :param policy: ``"MlpPolicy"``, ``"CnnPolicy"``, ``"MultiInputPolicy"`` or any ``ActorCriticPolicy`` class.
    :param env: The environment, or its id.
    :param learning_rate: The rate of π and of any features extractor that it shares with V. A number, or a function of
        the progress remaining (from 1 to 0).
    :param value_learning_rate: The rate of V, likewise.
    :param rate_decay_steps: After t steps, a rate that is a number is divided by √(1 + t / ``rate_decay_steps``). None
        keeps it constant. A schedule does not decay further.
    :param n_steps: Steps of each env between calls of ``train()``. Unset, 32 over all envs.
    :param gamma: The discount.
    :param gae_lambda: λ of the residual δ^λ in the loss of V. 0 gives the paper's one-step δ.
    :param linear_coef: The weight of the linear terms, (1−γ) E[V(s₀)] + E[δ], in the loss of V.
    :param penalty_coef: c, the weight of the penalty E[δ²].
    :param next_value_grad: The share of the penalty's gradient that passes through later states: 0 is semi-gradient TD,
        1 the whole gradient.
    :param discount_occupancy: Weigh step t of an episode by γᵗ in the linear terms, which keeps V unbiased. If False all
        steps weigh the same, as in the paper.
    :param kl_coef: The weight of KL(π_old ‖ π), where π_old is the policy at the start of ``train()``.
    :param window_size: How many recent transitions to train on, over all envs; at least one rollout is kept. Unset,
        the last quarter of the run: at least 5,000, and at most 65,536 or as many as fit in 1 GiB.
    :param gradient_steps: Updates in each ``train()``. Unset, one for every 4 new transitions.
    :param batch_size: Steps in a minibatch, rounded down to whole sequences. None is the whole window.
    :param sequence_length: Consecutive steps in each sequence of a minibatch: the furthest that δ^λ looks ahead.
    :param ent_coef: The weight of π's entropy. Unset, 0.02 for continuous actions, and otherwise 0.
    :param max_grad_norm: The gradients of V, of π and of what they share are each clipped to this norm.
    :param normalize_advantage: Standardise δ^λ in each minibatch for the step of π.
    :param normalize_observation: Standardise observations, other than images and discrete ones, inside the policy.
    :param normalize_reward: Learn V in units of the running deviation of the return. ``predict_values`` is in reward
        units either way.
    :param noise_decay_steps: To explore further, the noise on up to five continuous actions starts correlated in time, and
        on a single one wider too. The width fades by a factor of e in this many steps, and the correlation in 5/3 as
        many, or 100 times as many on several actions. None gives π's own noise. gSDE replaces it.
    :param use_sde: Explore with generalised state-dependent exploration (gSDE).
    :param sde_sample_freq: Steps between draws of gSDE's noise. -1 is once a rollout, but at most every 16 steps.
    :param rollout_buffer_class: A subclass of ``WindowBuffer``.
    :param rollout_buffer_kwargs: Its further arguments.
    :param stats_window_size: How many episodes the logged means cover.
    :param tensorboard_log: The folder for TensorBoard logs, if any.
    :param policy_kwargs: Arguments of the policy.
    :param verbose: 1 prints the logs, and which path trains and why.
    :param seed: Seeds the networks, the sampling and the environment.
    :param device: ``"auto"`` keeps MLPs of under a million parameters on the CPU, and otherwise takes a GPU if there is one.
    :param advantage_lambda: λ of δ^λ in the step of π, where a shorter sum has less noise. Unset, ``gae_lambda ** 7``.
    :param barrier_coef: The weight of a term that keeps π from saturating, where it could no longer learn: KL(uniform ‖ π)
        for discrete actions, and twice the squared mean, in half ranges from the middle, for bounded continuous ones.
    :param min_std: Training takes the deviation of a continuous action no lower than this, in the units of ``log_std_init``.
        gSDE ignores it.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": MlpPolicy,
        "CnnPolicy": CnnPolicy,
        "MultiInputPolicy": MultiInputPolicy,
    }
    n_steps: Any = Derived(lambda model: max(1, 32 // model.n_envs))
    gradient_steps: Any = Derived(lambda model: math.ceil(model.n_steps * model.n_envs / 4))
    window_size: Any = Derived(lambda model: max(1, min(65_536, 2**30 // observation_bytes(model.observation_space))))
    advantage_lambda: Any = Derived(lambda model: model.gae_lambda**7)
    ent_coef: Any = Derived(lambda model: 0.02 if isinstance(model.action_space, spaces.Box) else 0.0)
    policy: ScaledPolicy
    rollout_buffer: WindowBuffer
    _default_shape: dict[str, Any] | None = None  # saved, so that a model keeps its shape whatever the defaults become
    _n_collected = 0  # transitions in the model's life; ``num_timesteps`` restarts with each learn()
    _mid_step = False  # the env has moved, or may have, and ``_last_obs`` has not

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule = 8e-4,
        value_learning_rate: float | Schedule = 1.3e-3,
        rate_decay_steps: int | None = 2000,
        n_steps: int | None = None,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        linear_coef: float = 0.1,
        penalty_coef: float = 1.0,
        next_value_grad: float = 0.4,
        discount_occupancy: bool = True,
        kl_coef: float = 2.0,
        window_size: int | None = None,
        gradient_steps: int | None = None,
        batch_size: int | None = 128,
        sequence_length: int = 16,
        ent_coef: float | None = None,
        max_grad_norm: float = 1.0,
        normalize_advantage: bool = True,
        normalize_observation: bool = True,
        normalize_reward: bool = True,
        noise_decay_steps: int | None = 2000,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        rollout_buffer_class: type[WindowBuffer] | None = None,
        rollout_buffer_kwargs: dict[str, Any] | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        advantage_lambda: float | None = None,
        barrier_coef: float = 0.03,
        min_std: float = 0.1,
        **unknown: Any,
    ) -> None:
        refuse_unknown(unknown, inspect.signature(PrimalDualAC).parameters)
        super().__init__(
            policy,
            env,
            learning_rate=learning_rate,
            n_steps=n_steps,  # type: ignore[arg-type]
            gamma=gamma,
            gae_lambda=gae_lambda,
            ent_coef=ent_coef,  # type: ignore[arg-type]
            vf_coef=1.0,
            max_grad_norm=max_grad_norm,
            use_sde=use_sde,
            sde_sample_freq=sde_sample_freq,
            rollout_buffer_class=rollout_buffer_class,
            rollout_buffer_kwargs=rollout_buffer_kwargs,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            policy_kwargs=policy_kwargs,
            verbose=verbose,
            seed=seed,
            device=device,
            _init_setup_model=False,
        )
        self.value_learning_rate = value_learning_rate
        self.rate_decay_steps = rate_decay_steps
        self.linear_coef = linear_coef
        self.penalty_coef = penalty_coef
        self.next_value_grad = next_value_grad
        self.discount_occupancy = discount_occupancy
        self.kl_coef = kl_coef
        self.window_size = window_size
        self.gradient_steps = gradient_steps
        self.batch_size = batch_size
        self.sequence_length = sequence_length
        self.normalize_advantage = normalize_advantage
        self.normalize_observation = normalize_observation
        self.normalize_reward = normalize_reward
        self.noise_decay_steps = noise_decay_steps
        self.advantage_lambda = advantage_lambda
        self.barrier_coef = barrier_coef
        self.min_std = min_std
        self._automatic_device = device == "auto"
        if _init_setup_model:
            self._setup_model()

    def train(self) -> None:
        """Take ``gradient_steps`` primal-dual steps on minibatches of the window. ``lagrangian.py`` defines each term."""
        self._update_learning_rates()
        networks = self._backends.for_training(self.verbose)
        gamma, unit = float(self.gamma), float(self.policy.scales.value_unit)
        gae_lambda, advantage_lambda = float(self.gae_lambda), float(self.advantage_lambda)
        batches = self.rollout_buffer.sample_batches(
            self.gradient_steps, self.batch_size, self.sequence_length, gamma, unit, not self.discount_occupancy, self._rng
        )
        n = len(batches[0].steps)  # the same in each minibatch
        d_kl, d_entropy, d_barrier = self.kl_coef / n, -self.ent_coef / n, self.barrier_coef / n
        log_std_floor = self.policy.log_std_floor(self.min_std)
        # π_old on each minibatch, taken before π moves. On the first, it is π itself.
        old_policies = [
            None,
            *(networks.old_policy(self._collector.observations(slots), actions) for _, actions, slots in batches[1:]),
        ]

        for (steps, actions, slots), old_policy in zip(batches, old_policies, strict=True):
            values, log_prob, old_log_prob, kl, entropy = networks.evaluate(
                self._collector.observations(slots), actions, old_policy
            )
            delta, weight = lagrangian.residuals(steps, values, old_log_prob)
            delta_lambda = lagrangian.lambda_sums(steps, delta, weight, gae_lambda)

            # Primal: V descends  linear_coef × ((1−γ) E[V(s₀)] + E[δ])  +  c × E[δ²].
            initial_value, residual, d_linear = lagrangian.linear_terms(
                steps, values, delta, weight, gamma, self.discount_occupancy
            )
            penalty, d_penalty = lagrangian.penalty_term(
                steps, len(values), delta_lambda, weight, gae_lambda, float(self.next_value_grad)
            )
            d_values = self.linear_coef * d_linear + self.penalty_coef * d_penalty

            # Dual: π ascends  E[δ]  −  kl_coef × KL(π_old ‖ π)  +  ent_coef × entropy  −  barrier_coef × barrier.
            advantage = lagrangian.lambda_sums(steps, delta, weight, advantage_lambda)
            gain, d_gain = lagrangian.dual_term(steps, log_prob, old_log_prob, advantage, self.normalize_advantage)
            networks.descend(d_values, -d_gain, d_kl, d_entropy, d_barrier, self.max_grad_norm)
            self._n_updates += 1
        if log_std_floor is not None:
            self.policy.log_std.data.clamp_(min=log_std_floor)

        logs = {
            "initial_value": initial_value,
            "residual": residual,
            "penalty": penalty,
            "dual_gain": gain,
            "value_unit": unit,
        }
        logs |= zip(lagrangian.DIAGNOSTICS, lagrangian.diagnostics(values, delta_lambda, weight, kl, entropy), strict=True)
        for name, value in logs.items():
            self.logger.record(f"train/{name}", value)
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")

    def learn(
        self,
        total_timesteps: int = 100_000,
        callback: MaybeCallback = None,
        log_interval: int = 64,
        tb_log_name: str = "PrimalDualAC",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """Train for ``total_timesteps``, rounded up to whole rollouts, and log every ``log_interval`` rollouts."""
        return super().learn(total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar)

    def _setup_model(self) -> None:
        # Checked here, since load() sets attributes without the constructor.
        settings.check_spaces(self.observation_space, self.action_space)
        settings.check_settings(self)
        if not hasattr(self, "primal_dual_format"):  # new, not loaded
            self._default_shape = default_shape(self.policy_class, self.observation_space, self.policy_kwargs)  # type: ignore[arg-type]
        self.primal_dual_format = saving.FORMAT_VERSION
        self._setup_lr_schedule()
        self.set_random_seed(self.seed)
        self._rng = np.random.default_rng(np.random.randint(2**31) if self.seed is None else self.seed)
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
        actor, critic, shared = split_parameters(self.policy)
        self.policy.to(self.device)
        build, options = self.policy.optimizer_class, self.policy.optimizer_kwargs
        self.policy.optimizer = build([{"params": actor + shared}], lr=self.lr_schedule(1), **options)  # type: ignore[call-arg]
        self.policy.value_optimizer = build([{"params": critic}], lr=self.value_lr_schedule(1), **options)  # type: ignore[call-arg]
        if self.use_sde:
            self._collector.redraw_sde(self.policy)
        self._backends = Backends(self.policy, shared)

    def _setup_lr_schedule(self) -> None:
        super()._setup_lr_schedule()
        self.value_lr_schedule = FloatSchedule(self.value_learning_rate)

    def _setup_window(self) -> None:
        buffer_class = self.rollout_buffer_class or WindowBuffer
        if not issubclass(buffer_class, WindowBuffer):
            raise ValueError(f"rollout_buffer_class must extend WindowBuffer, which {buffer_class.__name__} does not.")
        self.rollout_buffer = buffer_class(
            1 if self.env is None else max(self.n_steps, self.window_size // self.n_envs),
            self.observation_space,
            self.action_space,
            device=self.device,
            gamma=self.gamma,
            gae_lambda=self.gae_lambda,
            n_envs=self.n_envs,
            float_keys=tuple(OuterScales(self.env).shapes),
            **self.rollout_buffer_kwargs,
        )
        self._collector = Collector(self.env, self.rollout_buffer, self.use_sde, self._rng)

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

    def collect_rollouts(self, env: VecEnv, callback: BaseCallback, rollout_buffer: Any, n_rollout_steps: int) -> bool:
        if not self._collector.collect(self, callback, n_rollout_steps):
            return False
        self._update_scales(n_rollout_steps)
        if vars(self)["window_size"] is None:
            span = int(max(FIRST_WINDOW, WINDOW_SHARE * self._n_collected))
            rollout_buffer.span = max(n_rollout_steps, span // env.num_envs)
        return True

    def predict(self, observation: Any, state: Any = None, episode_start: Any = None, deterministic: bool = False) -> Any:
        backend = self._backends.for_acting()
        if isinstance(backend, CompiledBackend) and (actions := backend.predict(observation, deterministic)) is not None:
            return actions, state
        return self.policy.predict(observation, state, episode_start, deterministic)

    def _update_scales(self, n_steps: int) -> None:
        normalize_reward = self.normalize_reward or self._collector.outer.scales_rewards
        if self.normalize_observation or normalize_reward:
            observations, rewards, starts = self.rollout_buffer.recent(n_steps)
            if self.normalize_observation:
                self.policy.scales.update_observations(self._collector.outer.current_observations(observations))
            if normalize_reward:
                self.policy.scales.update_returns(rewards, starts, self._collector.discounted_sums, float(self.gamma))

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
        rebuilt = ["_rng", "_collector", "_backends", "_automatic_device", "lr_schedule", "value_lr_schedule"]
        return [*super()._excluded_save_params(), *rebuilt]

    def save(
        self,
        path: str | pathlib.Path | io.BufferedIOBase,
        exclude: Iterable[str] | None = None,
        include: Iterable[str] | None = None,
    ) -> None:
        """Save as SB3 does, without the window. If this fails or is killed, the previous file stays whole."""
        content = io.BytesIO()
        super().save(content, exclude, include)
        saving.write_whole(path, content)

    @classmethod
    def load(
        cls,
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
        content, version = saving.read_checked(path)
        model = super().load(content, env, device, custom_objects, print_system_info, force_reset, **kwargs)
        for name, value in saving.missing_settings(model, version).items():
            setattr(model, name, kwargs.get(name, value))
        return model
