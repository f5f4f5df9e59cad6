"""The algorithm: its settings and its update."""

import inspect
import math
from typing import Any, ClassVar, TypeVar

import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule

from sb3_primaldual import lagrangian
from sb3_primaldual.buffers import WindowBuffer, observation_bytes
from sb3_primaldual.policies import CnnPolicy, MlpPolicy, MultiInputPolicy
from sb3_primaldual.settings import Derived, refuse_unknown
from sb3_primaldual.windowed_algorithm import WindowedAlgorithm

Self = TypeVar("Self", bound="PrimalDualAC")


class PrimalDualAC(WindowedAlgorithm):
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
        networks = self._networks()
        gamma, unit = float(self.gamma), float(self.policy.scales.value_unit)
        gae_lambda, advantage_lambda = float(self.gae_lambda), float(self.advantage_lambda)
        batches = self.rollout_buffer.sample_batches(
            self.gradient_steps, self.batch_size, self.sequence_length, gamma, unit, not self.discount_occupancy
        )
        n = len(batches[0].steps)  # the same in each minibatch
        d_kl, d_entropy, d_barrier = self.kl_coef / n, -self.ent_coef / n, self.barrier_coef / n
        log_std_floor = self.policy.log_std_floor(self.min_std)
        # π_old on each minibatch, taken before π moves. On the first, it is π itself.
        old_policies = [None, *(networks.old_policy(self._observations(slots), actions) for _, actions, slots in batches[1:])]

        for (steps, actions, slots), old_policy in zip(batches, old_policies, strict=True):
            values, log_prob, old_log_prob, kl, entropy = networks.evaluate(self._observations(slots), actions, old_policy)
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
        self: Self,
        total_timesteps: int = 100_000,
        callback: MaybeCallback = None,
        log_interval: int = 64,
        tb_log_name: str = "PrimalDualAC",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """Train for ``total_timesteps``, rounded up to whole rollouts, and log every ``log_interval`` rollouts."""
        return super().learn(total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar)
