"""The algorithm: its settings, its update, and its place in SB3."""

import inspect
import io
import math
import warnings
from collections.abc import Iterable
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule
from stable_baselines3.common.utils import check_for_correct_spaces, get_device
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_primaldual import critics, formats, masks, optimizers, policies, saving, settings, updates, upkeep
from sb3_primaldual.backends import Backends
from sb3_primaldual.buffers import WindowBuffer
from sb3_primaldual.collector import Collector, OuterScales
from sb3_primaldual.jit import plain_interrupts
from sb3_primaldual.observations import VecTupleAsDict
from sb3_primaldual.pace import LONGEST_WINDOW, Pace
from sb3_primaldual.policies import CnnPolicy, MlpPolicy, MultiInputPolicy, ScaledPolicy
from sb3_primaldual.randomness import TORCH_GENERATOR
from sb3_primaldual.settings import Derived, ScheduleOf, refuse_unknown

STEPS_A_FOLLOWING_UPDATE = 32  # of V, over Q
LONGEST_Q_WINDOW = 500_000


class PrimalDualAC(OnPolicyAlgorithm):
    """Primal-dual actor-critic (Cho and Wang, 2017): V descends a penalised Lagrangian of the Bellman LP, π ascends it.

    ``critic`` says whether it is written over V or over Q. A setting marked "V only" makes ``"auto"`` take V.

    :param policy: ``"MlpPolicy"``, ``"CnnPolicy"``, ``"MultiInputPolicy"`` or any ``ActorCriticPolicy`` class.
    :param env: The environment, or its id.
    :param learning_rate: The rate of π and of any features extractor that it shares with V. A number, or a function of
        the progress remaining (from 1 to 0). Unset, 8e-4 over V and 1.3e-3 over Q.
    :param value_learning_rate: The rate of V and of Q, likewise. Unset, 1.3e-3.
    :param rate_decay_steps: After t steps, a rate that is a number is divided by √(1 + t / ``rate_decay_steps``). None
        keeps it constant. V's falls further if returns are noisy. A schedule is used as it is. ``"auto"`` is 2,000,
        but 50,000 for Q and its π.
    :param n_steps: Steps of each env between calls of ``train()``. Unset, 32 over all envs.
    :param gamma: The discount.
    :param gae_lambda: λ of the residual δ^λ in the loss of V. 0 gives the paper's one-step δ. Unset, 0.95. V only.
    :param linear_coef: The weight of the linear terms, (1−γ) E[V(s₀)] + E[δ], in the loss of V. In that of Q,
        where they do not cancel, they have a hundredth of it.
    :param penalty_coef: c, the weight of the penalty E[δ²].
    :param next_value_grad: The share of the penalty's gradient that passes through later states: 0 is semi-gradient TD,
        1 the whole gradient. Unset, 0.4 for 12,000 steps and 0 from 16,000, since it biases V where transitions are random.
        V only.
    :param discount_occupancy: Unless False, weigh step t of an episode by γᵗ in the linear terms, which keeps V unbiased.
        Otherwise all steps weigh the same, as in the paper. V only.
    :param kl_coef: The weight of KL(π_old ‖ π), where π_old is the policy at the start of ``train()``. Unset, 2. V only.
    :param window_size: How many recent transitions to train on, over all envs; at least one rollout is kept. Unset,
        the last quarter of the run, or more if returns are noisy: from 5,000 to 65,536, or as many as fit in 1 GiB.
        Q trains on the whole run, up to 500,000 steps or 1 GiB.
    :param gradient_steps: Updates in each ``train()``. Unset, one for every 4 new transitions over V, and every 2 over Q.
    :param batch_size: Steps in a minibatch, rounded down to whole sequences. None is the whole window.
    :param sequence_length: Consecutive steps in each sequence of a minibatch: the furthest that δ^λ looks ahead.
        Unset, 16. V only.
    :param ent_coef: The weight of π's entropy. Unset, 0.02 for continuous actions, and otherwise 0. Over Q it is
        a learnt multiplier unless it is given, and since it means something else there, giving it makes ``"auto"`` take V.
    :param max_grad_norm: The gradients of V, Q, π and what they share are each clipped to this norm. Unset, 1,
        but V's limit rises to 10 as ``next_value_grad`` fades, since clipping biases V where returns are skewed.
    :param normalize_advantage: Unless False, standardise δ^λ in each minibatch for the step of π. V only.
    :param normalize_observation: Standardise observations, other than images and discrete ones, inside the policy.
    :param normalize_reward: Learn V in units of the deviation of the return. ``predict_values`` is in reward
        units either way.
    :param noise_decay_steps: To explore further, the noise on up to five continuous actions starts correlated in time, and
        on a single one wider too. The width fades by a factor of e in this many steps, and the correlation in 5/3 as
        many, or 100 times as many on several actions. None gives π's own noise. gSDE replaces it.
        None also turns off the early search for rare states and untried actions in a small finite task.
    :param use_sde: Explore with generalised state-dependent exploration (gSDE). V only.
    :param sde_sample_freq: Steps between draws of gSDE's noise. -1 is once a rollout, but at most every 16 steps.
    :param rollout_buffer_class: A subclass of ``WindowBuffer``.
    :param rollout_buffer_kwargs: Its further arguments.
    :param stats_window_size: How many episodes the logged means cover.
    :param tensorboard_log: The folder for TensorBoard logs, if any.
    :param policy_kwargs: Arguments of the policy.
    :param verbose: 1 prints the logs, and which critic and which path train, and why.
    :param seed: Seeds the networks, the sampling and the environment.
    :param device: ``"auto"`` keeps MLPs of under a million parameters on the CPU, and otherwise takes a GPU if there is one.
    :param advantage_lambda: λ of δ^λ in the step of π, where a shorter sum has less noise. Unset, ``gae_lambda ** 7``.
        V only.
    :param barrier_coef: The weight of a term that keeps π from saturating, where it could no longer learn: KL(uniform ‖ π)
        for discrete actions, and twice the squared mean, in half ranges from the middle, for bounded continuous ones.
        Unset, 0.03. V only.
    :param min_std: Training takes the deviation of a continuous action no lower than this, in the units of ``log_std_init``.
        gSDE ignores it. Unset, 0.05. V only.
    :param critic: ``"v"``, ``"q"``, or ``"auto"``, which takes Q for four or more bounded continuous actions with this
        package's policies on flat observations, and otherwise V.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": MlpPolicy,
        "CnnPolicy": CnnPolicy,
        "MultiInputPolicy": MultiInputPolicy,
    }
    n_steps: Any = Derived(lambda model: settings.usual_n_steps(model.n_envs))
    learning_rate: Any = Derived(lambda model: 1.3e-3 if model._over_q else 8e-4)
    value_learning_rate: Any = Derived(lambda model: 1.3e-3)
    rate_decay_steps: Any = Derived(lambda model: 50_000 if model._over_q else upkeep.V_DECAY_STEPS, unset="auto")
    gradient_steps: Any = Derived(lambda model: math.ceil(model.n_steps * model.n_envs / (2 if model._over_q else 4)))
    window_size: Any = Derived(
        lambda model: settings.steps_that_fit(LONGEST_Q_WINDOW if model._over_q else LONGEST_WINDOW, model.observation_space)
    )
    gae_lambda: Any = Derived(lambda model: 0.95)
    sequence_length: Any = Derived(lambda model: 16)
    discount_occupancy: Any = Derived(lambda model: True)
    kl_coef: Any = Derived(lambda model: 2.0)
    barrier_coef: Any = Derived(lambda model: 0.03)
    min_std: Any = Derived(lambda model: 0.05)
    normalize_advantage: Any = Derived(lambda model: True)
    advantage_lambda: Any = Derived(lambda model: model.gae_lambda**7)
    next_value_grad: Any = Derived(lambda model: 0.4 * model._pace.early_share)
    ent_coef: Any = Derived(settings.usual_ent_coef)
    max_grad_norm: Any = Derived(lambda model: 1.0)
    lr_schedule: Any = ScheduleOf("learning_rate")
    value_lr_schedule: Any = ScheduleOf("value_learning_rate")
    policy: ScaledPolicy
    rollout_buffer: WindowBuffer
    _pace: Pace
    _collector: Any = None
    _default_shape: dict[str, Any]  # saved, so that a model keeps its shape whatever the defaults become
    _own_optimizers: optimizers.Layout | None = None  # those that the user put in place of ours
    _use_masking, _trained_with_masks, _told_of_masks = True, False, False
    _mid_step = False  # the env has moved, or may have, and ``_last_obs`` has not
    _logged_at: int | None = None
    _built = False

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule | None = None,
        value_learning_rate: float | Schedule | None = None,
        rate_decay_steps: int | Literal["auto"] | None = "auto",
        n_steps: int | None = None,
        gamma: float = 0.99,
        gae_lambda: float | None = None,
        linear_coef: float = 0.1,
        penalty_coef: float = 1.0,
        next_value_grad: float | None = None,
        discount_occupancy: bool | None = None,
        kl_coef: float | None = None,
        window_size: int | None = None,
        gradient_steps: int | None = None,
        batch_size: int | None = 128,
        sequence_length: int | None = None,
        ent_coef: float | None = None,
        max_grad_norm: float | None = None,
        normalize_advantage: bool | None = None,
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
        barrier_coef: float | None = None,
        min_std: float | None = None,
        critic: Literal["auto", "v", "q"] = "auto",
        **unknown: Any,
    ) -> None:
        refuse_unknown(unknown, inspect.signature(PrimalDualAC).parameters)
        if isinstance(policy, str) and "Lstm" in policy:
            raise ValueError(settings.RECURRENT.format(policy))
        if getattr(policy, "__module__", None) == "sb3_contrib.common.maskable.policies":  # ours take masks as they are
            policy = next((name for name in ("Cnn", "MultiInput") if name in policy.__name__), "Mlp") + "Policy"  # type: ignore[union-attr]
        if isinstance(getattr(env := maybe_make_env(env, verbose), "observation_space", None), spaces.Tuple):
            policy = "MultiInputPolicy" if policy == "MlpPolicy" else policy
        super().__init__(
            policy,
            env,
            learning_rate=learning_rate,  # type: ignore[arg-type]
            n_steps=n_steps,  # type: ignore[arg-type]
            gamma=gamma,
            gae_lambda=gae_lambda,  # type: ignore[arg-type]
            ent_coef=ent_coef,  # type: ignore[arg-type]
            vf_coef=1.0,
            max_grad_norm=max_grad_norm,  # type: ignore[arg-type]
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
        self.critic = critic
        self._automatic_device = device == "auto"
        if _init_setup_model:
            self._setup_model()

    def train(self) -> None:
        """Take ``gradient_steps`` primal-dual steps on minibatches of the window. ``updates.py`` has each line of them."""
        if not self.rollout_buffer.size():  # a callback has emptied it
            return
        upkeep.before_updates(self)
        backend, terms = self._backends.for_training(self.policy, self.verbose), upkeep.terms(self)
        if self._over_q:  # V then only follows π, so that ``predict_values`` is true
            logs = updates.over_v(self, backend, terms, math.ceil(self.n_steps * self.n_envs / STEPS_A_FOLLOWING_UPDATE))
            del logs["kl"]
            # The iterates of a saddle point's search circle it, and their mean is nearer.
            with optimizers.averaging(self.policy.optimizer, self._pace.weight_in_mean(self.n_steps * self.n_envs)):
                logs |= updates.over_q(self, backend, terms)
        else:
            logs = updates.over_v(self, backend, terms, self.gradient_steps)
        self._n_updates += self.gradient_steps
        upkeep.after_updates(self, logs["explained_variance"])
        for name, value in (logs | {"value_unit": terms.value_unit}).items():
            self.logger.record(f"train/{name}", value)
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")

    @plain_interrupts
    def learn(
        self,
        total_timesteps: int = 100_000,
        callback: MaybeCallback = None,
        log_interval: int = 64,
        tb_log_name: str = "PrimalDualAC",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
        *,
        use_masking: bool = True,
    ) -> Self:
        """Train for ``total_timesteps``, rounded up to whole rollouts. Log every ``log_interval`` rollouts, and at the end.

        :param use_masking: If the env has ``action_masks()``, play only what that allows.
        """
        self._logged_at, self._use_masking = None, use_masking
        super().learn(total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar)
        if log_interval is not None and self.num_timesteps not in (self._logged_at, self._num_timesteps_at_start):
            last, excluded = dict(self.logger.name_to_value), dict(self.logger.name_to_excluded)
            self.dump_logs(math.ceil((self.num_timesteps - self._num_timesteps_at_start) / (self.n_steps * self.n_envs)))
            for name, value in last.items():  # scripts read them after learn(), as they can with PPO
                self.logger.record(name, value, excluded.get(name))
        return self

    def dump_logs(self, iteration: int = 0) -> None:
        self._logged_at = self.num_timesteps
        super().dump_logs(iteration)

    @plain_interrupts
    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> Any:
        """As in SB3. Any number of threads may call it at once.

        :param action_masks: Which actions are allowed, as in sb3-contrib: one mask, or one for each observation.
        """
        if action_masks is None and self._trained_with_masks:
            action_masks = masks.VecOfferMasks.masks_for(observation)
            if action_masks is None and not self._told_of_masks:
                self._told_of_masks = True
                warnings.warn(masks.UNMASKED, stacklevel=3)
        allowed = None if action_masks is None else masks.Masks(self.action_space).given(action_masks)
        if isinstance(observation, tuple) and isinstance(self.policy, ScaledPolicy):
            observation = self.policy.from_tuple(observation)
        return self._backends.predict(self.policy, observation, state, episode_start, deterministic, allowed)

    def collect_rollouts(self, env: VecEnv, callback: BaseCallback, rollout_buffer: Any, n_rollout_steps: int) -> bool:
        self._follow_changes()
        return self._collector.collect(self, callback, n_rollout_steps)

    # Setting up, and following what the user assigns afterwards

    @property
    def _over_q(self) -> bool:
        if self._built:
            return getattr(self.policy, "q_net", None) is not None
        return (vars(self).get("_default_shape", {}) | self.policy_kwargs).get("critic") == "q"

    @th.inference_mode(False)
    def _setup_model(self) -> None:
        # Checked here, since load() sets attributes without the constructor.
        if new := not hasattr(self, formats.FORMAT_KEY):
            self._pace, self.primal_dual_format = Pace(), formats.FORMAT_VERSION
        settings.check_spaces(self.observation_space, self.action_space)
        settings.check_settings(self)
        settings.check_classes(self.policy_class, self.rollout_buffer_class or WindowBuffer)
        self.policy_class = policies.without_scales(self.policy_class)
        if new:
            critic, reason = critics.choose(self)
            self._default_shape = policies.default_shape(self.policy_class, self.observation_space, self.policy_kwargs, critic)
            if self.verbose >= 1:
                print(f"Using the Lagrangian over {critic.upper()}: {reason}")
        self._backends, self._collector = Backends(), None
        first_rates = {name: settings.first_rate(rate, getattr(self, rate)) for name, rate in upkeep.RATE_OF.items()}
        with TORCH_GENERATOR:
            self._rng = np.random.default_rng(np.random.randint(2**31))
            # A resumed run that began from the seed again would replay its first episodes.
            self.set_random_seed(None if self.seed is None else (self.seed + self._pace.age) % 2**32)
            self.policy = policies.with_scales(self.policy_class)(
                *(self.observation_space, self.action_space, lambda _: first_rates["pi"]),
                use_sde=self.use_sde,
                **self._default_shape | self.policy_kwargs,
            )
        critics.check(self, self.policy)
        self.policy.place_scales()
        if self._automatic_device and policies.quicker_on_cpu(self.policy):
            self.device = th.device("cpu")
        optimizers.build(self.policy.to(self.device), first_rates)
        self._usual_optimizers, self._known_policy = optimizers.layout(self.policy), self.policy
        optimizers.rebuild(self.policy, self._own_optimizers or {})
        if new:
            self._pace.own_weights = upkeep.checksums(self.policy)

        window_class: Any = self.rollout_buffer_class or WindowBuffer
        self.rollout_buffer = window_class(
            *(1, self.observation_space, self.action_space, self.device),
            **{"gae_lambda": self.gae_lambda, "gamma": self.gamma, "n_envs": self.n_envs} | self.rollout_buffer_kwargs,
        )
        self._built = True
        if self.env is not None:
            self._use_env(self.env)

    def _setup_lr_schedule(self) -> None:
        """The schedules follow the rates by themselves."""

    def set_random_seed(self, seed: int | None = None) -> None:
        if seed is not None:
            with TORCH_GENERATOR:
                super().set_random_seed(seed)
            self._rng.bit_generator.state = np.random.PCG64(seed).state

    def __setattr__(self, name: str, value: Any) -> None:
        """A setting that is assigned to a built model is used or refused."""
        if name in settings.WATCHED and self._built:
            settings.check_assignment(self, name, value)
            if name == "env" and value is not None:
                return self.set_env(value, force_reset=value is not self.env)
            if name == "env":
                self._collector = None
            elif name == "seed":
                self.set_random_seed(value)
            elif name == "device":
                optimizers.move(self.policy, value := get_device(value))
            elif name == "stats_window_size":
                self._stats_window_size = value
        super().__setattr__(name, value)

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        wrapped = OnPolicyAlgorithm._wrap_env(env, verbose, monitor_wrapper)
        if isinstance(wrapped.observation_space, spaces.Tuple):
            return OnPolicyAlgorithm._wrap_env(VecTupleAsDict(wrapped), verbose)
        return wrapped

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        """As in SB3, but the number of envs may change. The window is kept."""
        env = self._wrap_env(env, self.verbose)
        check_for_correct_spaces(env, self.observation_space, self.action_space)
        force_reset = force_reset or env.num_envs != self.n_envs
        if env is not self.env:
            self._use_env(env)
        if force_reset:
            self._last_obs = None

    def _use_env(self, env: VecEnv) -> None:
        outer = OuterScales(env)
        self._fit_window(env.num_envs, tuple(outer.shapes))
        self._collector = Collector(env, self.rollout_buffer, outer, self._rng)
        self._collector.use_masks(self._use_masking)
        vars(self).update(env=env, n_envs=env.num_envs, _vec_normalize_env=unwrap_vec_normalize(env))

    def _fit_window(self, n_envs: int, float_keys: tuple[Any, ...], contents: dict[str, np.ndarray] | None = None) -> None:
        n_steps = vars(self)["n_steps"] or settings.usual_n_steps(n_envs)
        window, shape = self.rollout_buffer, (max(n_steps, self.window_size // n_envs), n_envs, float_keys)
        if contents or shape != (window.buffer_size, window.n_envs, window.float_keys):
            window.arrange(*shape, contents or (window.contents() if window.size() else None))

    def _follow_changes(self) -> None:
        """Take up a new policy, window or size of window."""
        if (policy := getattr(self.policy, "_orig_mod", self.policy)) is not self._known_policy:  # torch.compile wraps it
            settings.check_policy(policy, self)
            for name in policies.adopt(policy).network_names:
                vars(policy).setdefault(policies.OPTIMIZERS[name], policy.optimizer)
            policy.place_scales()
            optimizers.separate(policy)
            if (kwargs := policies.recipe(policy, self._default_shape | self.policy_kwargs)) is not None:
                vars(self).update(policy_class=policies.without_scales(type(policy)), policy_kwargs=kwargs, _default_shape={})
            self._known_policy, self._usual_optimizers = policy, {}
        if self._collector:
            self._collector.window = self.rollout_buffer
            self._fit_window(self._collector.env.num_envs, tuple(self._collector.outer.shapes))

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        if self.env is None:
            raise ValueError("The model has no environment to learn from. Pass env to load(), or call set_env().")
        if not 0 <= total_timesteps < math.inf:
            raise ValueError(f"total_timesteps must be a finite number of at least 0, not {total_timesteps!r}.")
        settings.check_settings(self)
        self._follow_changes()
        self.policy.place_scales()
        if self._mid_step or (self._last_obs is not None and len(self._last_episode_starts) != self.n_envs):  # type: ignore[arg-type]
            self._last_obs = None
        resets, self._mid_step = reset_num_timesteps or self._last_obs is None, True  # in case the reset is interrupted
        total_timesteps, _ = super()._setup_learn(total_timesteps, None, reset_num_timesteps, tb_log_name)
        self._mid_step = False
        if resets:
            self._collector.note_reset()
            self._pace.history.begin_call(self._pace.age)
        callback = self._init_callback(callback, progress_bar)
        if self._collector.use_masks(self._use_masking):
            self._trained_with_masks = True
            masks.lend_to_evaluations(callback, self)
        return total_timesteps, callback

    # Saving and loading

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", *(f"policy.{policies.OPTIMIZERS[name]}" for name in self.policy.network_names)], []

    def _excluded_save_params(self) -> list[str]:
        rebuilt = ["_rng", "_collector", "_backends", "_known_policy", "_usual_optimizers", "_automatic_device", "_built"]
        return [*super()._excluded_save_params(), *rebuilt, "_logged_at", "_use_masking", "_told_of_masks"]

    def get_parameters(self) -> dict[str, dict]:
        self._follow_changes()
        self.policy.place_scales()
        optimizers.separate(self.policy)
        return super().get_parameters()

    def set_parameters(self, load_path_or_dict: Any, exact_match: bool = True, device: th.device | str = "auto") -> None:
        """As in SB3. An optimiser keeps its own state if the given one is of another kind or size, as PPO's is."""
        given, own = load_path_or_dict, self.get_parameters()
        if not isinstance(given, dict):
            given = load_from_zip_file(given, device=device, load_data=False)[1]
        unfit = {
            name: own[name]
            for name, optimizer in zip(self._get_torch_save_params()[0][1:], self.policy.optimizers.values(), strict=True)
            if name in given and not optimizers.state_fits(optimizer, given[name])
        }
        if "policy.optimizer" in unfit:  # it may have held V too
            given = {"policy.value_optimizer": own["policy.value_optimizer"]} | given
        super().set_parameters(given | unfit, exact_match, device)

    def save(self, path: Any, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """Save as SB3 does, without the window. If this fails or is killed, the previous file stays whole."""
        self.get_parameters()  # takes up whatever was replaced
        layout = optimizers.layout(self.policy).items()
        self._own_optimizers = {name: each for name, each in layout if each != self._usual_optimizers.get(name)} or None
        content = io.BytesIO()
        super().save(content, exclude, include)
        saving.write_whole(path, ".zip", lambda file: file.write(content.getbuffer()))

    @classmethod
    @th.inference_mode(False)
    def load(
        cls,
        path: Any,
        env: GymEnv | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> Self:
        """Load as SB3 does. The file holds pickles, so loading it runs its code: load only files that you trust."""
        content, data, added = saving.read_model(path, custom_objects or {})
        known = [name for base in cls.__mro__ for name in inspect.signature(base.__init__).parameters]  # type: ignore[misc]
        refuse_unknown(kwargs, [*known, *data])
        if "stats_window_size" in kwargs:
            kwargs["_stats_window_size"] = kwargs.pop("stats_window_size")
        with TORCH_GENERATOR:  # SB3 draws gSDE's noise
            return super().load(content, env, device, data, print_system_info, force_reset, **added | kwargs)

    @property
    def replay_buffer(self) -> WindowBuffer:
        """The window, under the name that SB3's ``CheckpointCallback`` looks for."""
        return self.rollout_buffer

    def save_replay_buffer(self, path: saving.File) -> None:
        """Save the window, which the model's own file leaves out. A failure or a kill leaves the previous file whole."""
        saving.write_window(path, self.rollout_buffer.contents())

    def load_replay_buffer(self, path: saving.File, truncate_last_traj: bool = True) -> None:
        """Replace the window with a saved one, from any number of envs. Its unfinished episodes always count as truncated."""
        self._fit_window(self.n_envs, self.rollout_buffer.float_keys, saving.read_window(path))
