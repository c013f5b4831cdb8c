"""The algorithm: collect whole episodes, weigh each step's score, update."""

from math import ceil
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch as th
from gymnasium.vector import VectorEnv
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule
from stable_baselines3.common.utils import FloatSchedule
from stable_baselines3.common.vec_env import VecEnv

from sb3_reinforce import keywords, options, prediction, reporting
from sb3_reinforce import requirements as require
from sb3_reinforce.baselines import Baseline
from sb3_reinforce.budget import Budget
from sb3_reinforce.callback_support import StepLocals, does_nothing, step_hook
from sb3_reinforce.gradients import Objective, policy_gradient
from sb3_reinforce.observations import by_key
from sb3_reinforce.persistence import SavableAlgorithm
from sb3_reinforce.policies import POLICY_ALIASES
from sb3_reinforce.updates import Step

Self = TypeVar("Self", bound="REINFORCE")

DEFAULT_TIMESTEPS = 300_000


class REINFORCE(SavableAlgorithm):
    """The Monte Carlo policy gradient of Williams (1992), from whole episodes.

    Each update ascends ``sum(step_weight * (target - baseline) * log_prob) / n_episodes``.

    :param policy: ``"MlpPolicy"``, ``"CnnPolicy"``, ``"MultiInputPolicy"``, ``"LinearPolicy"``,
        ``"Maskable{Mlp,Cnn,MultiInput}Policy"``, ``"{Mlp,Cnn,MultiInput}LstmPolicy"``, or a policy class.
    :param env: An env id, a Gymnasium env, an SB3 ``VecEnv``, or a Gymnasium or EnvPool vector env.
    :param learning_rate: A number, or a function of the remaining progress (1 to 0).
    :param n_steps: Each env runs episodes until it has this many steps for the update; the last is finished.
    :param n_episodes: Exactly this many episodes per update, over all envs, in place of ``n_steps``.
    :param gamma: The discount.
    :param estimator: ``"reward_to_go"`` (G_t), ``"discounted"`` (gamma^t G_t) or ``"trajectory"`` (G_0).
    :param baseline: ``None``, ``"mean"``, ``"time"``, ``"linear"``, ``"value"``, ``"leave_one_out"``,
        ``"optimal"``, ``"greedy"``, ``"remaining_reward"``, or a :class:`Baseline` class or instance.
    :param baseline_kwargs: Arguments of the baseline.
    :param update: ``"gradient"`` (the policy's optimizer), ``"natural"`` or ``"williams"``.
    :param update_kwargs: Arguments of the update rule.
    :param average_over: Divide the loss by the number of ``"episodes"`` or of ``"steps"``.
    :param normalize_advantage: Standardise the advantages of each batch.
    :param bootstrap_truncated: Let a critic complete the returns of episodes that a time limit ended.
    :param max_episode_steps: An episode that outlasts this is an error.
    :param ent_coef: The weight of the entropy bonus, in units of reward; a number or a schedule.
    :param max_grad_norm: Clip the policy's gradient to this norm.
    :param use_sde: Let sigma depend on the state (gSDE, with new noise at every step).
    :param distributed: Under ``torchrun``, let all ranks train one model.
    :param stats_window_size: The number of episodes behind the ``rollout/`` means.
    :param tensorboard_log: The folder for TensorBoard logs.
    :param policy_kwargs: Arguments of the policy.
    :param verbose: 0 for silence, 1 for a table after each update.
    :param seed: Seeds the weights, the actions and the envs.
    :param device: Where the policy runs. ``"auto"`` keeps small MLPs on the CPU, where they are faster.
    :param kwargs: Any other keyword of PPO or A2C. One warning names those that mean nothing here.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = POLICY_ALIASES

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: GymEnv | VectorEnv | str | None,
        learning_rate: float | Schedule = 3e-3,
        n_steps: int = 512,
        *,
        n_episodes: int | None = None,
        gamma: float = 0.99,
        estimator: str = "reward_to_go",
        baseline: str | Baseline | type[Baseline] | None = "linear",
        baseline_kwargs: dict[str, Any] | None = None,
        update: str = "gradient",
        update_kwargs: dict[str, Any] | None = None,
        average_over: str = "episodes",
        normalize_advantage: bool = False,
        bootstrap_truncated: bool = False,
        max_episode_steps: int = 100_000,
        ent_coef: float | Schedule = 0.0,
        max_grad_norm: float | None = None,
        use_sde: bool = False,
        distributed: bool = False,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        **kwargs: Any,
    ) -> None:
        require.known_keywords("REINFORCE", kwargs, [*keywords.BORROWED, *options.parameters_of(REINFORCE)])
        if not (isinstance(policy, type) and issubclass(policy, BasePolicy)):
            require.choice("policy", policy, self.policy_aliases, ", or a policy class")
        require.that(env is not None or not _init_setup_model, "env", "an env, a vector env or an env id", env)
        super().__init__(
            policy,  # type: ignore[arg-type]
            env,  # type: ignore[arg-type]
            learning_rate,
            n_steps,
            gamma,
            gae_lambda=1.0,
            ent_coef=ent_coef,  # type: ignore[arg-type]
            vf_coef=0.0,
            max_grad_norm=max_grad_norm,  # type: ignore[arg-type]
            use_sde=use_sde,
            sde_sample_freq=1,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            policy_kwargs=policy_kwargs,
            verbose=verbose,
            seed=seed,
            device=device,
            _init_setup_model=False,
        )
        self.n_episodes = n_episodes
        self.estimator = estimator
        self.baseline, self.baseline_kwargs = baseline, baseline_kwargs
        self.update, self.update_kwargs = update, update_kwargs
        self.average_over = average_over
        self.normalize_advantage = normalize_advantage
        self.bootstrap_truncated = bootstrap_truncated
        self.max_episode_steps = max_episode_steps
        self.distributed = distributed
        self.typical_length = 0.0  # of the episodes of earlier batches
        self._auto_device = device == "auto"
        self._use_masking = True
        options.check_values(vars(self))
        keywords.adopt(vars(self), kwargs)
        if _init_setup_model:
            self._setup_model()

    def learn(
        self: Self,
        total_timesteps: int = DEFAULT_TIMESTEPS,
        callback: MaybeCallback = None,
        log_interval: int | None = 1,
        tb_log_name: str = "REINFORCE",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
        use_masking: bool = True,
    ) -> Self:
        """Train for at least ``total_timesteps`` steps; the last batch is finished.

        :param total_timesteps: The number of steps, over all envs and ranks.
        :param callback: Called at every step, as under PPO.
        :param log_interval: The number of updates between logs, or None for no logs.
        :param tb_log_name: The name of the run in TensorBoard.
        :param reset_num_timesteps: False to go on counting from earlier training.
        :param progress_bar: Show a progress bar.
        :param use_masking: False to let a maskable policy ignore the env's masks.
        """
        holds = require.is_number(total_timesteps) and total_timesteps >= 0
        require.that(holds, "total_timesteps", "a number of 0 or more", total_timesteps)
        if self.env is None:
            raise ValueError("This model has no env to learn in. Pass env= to load(), or call set_env().")
        self._use_masking = use_masking
        with self._ranks.together():
            total_timesteps, callback = self._setup_learn(
                total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
            )
            iteration = 0
            with self._collector_for(self.env).attach(callbacks=not does_nothing(callback)):
                callback.on_training_start(StepLocals(locals()), globals())
                while self.num_timesteps < total_timesteps:
                    # Schedules are read where the batch starts. Its end can lie beyond the total.
                    self._update_current_progress_remaining(self.num_timesteps, total_timesteps)
                    callback.update_locals({"iteration": iteration})
                    if not self.collect_rollouts(self.env, callback, self.rollout_buffer, self.n_steps):
                        break
                    iteration += 1
                    if log_interval and iteration % log_interval == 0:
                        self.dump_logs(iteration)
                    with self._threads_for_update():
                        self.train()
            callback.on_training_end()
        return self

    def collect_rollouts(self, env: VecEnv, callback: BaseCallback, rollout_buffer: Any, n_rollout_steps: int) -> bool:
        """Fill the buffer with whole episodes, their returns and their advantages. False if a callback stopped that."""
        self._refresh_parts()
        collector = self._collector_for(env)
        with collector.attach(callbacks=not does_nothing(callback)):
            rollout_buffer.reset()
            callback.update_locals({"env": env, "rollout_buffer": rollout_buffer, "n_rollout_steps": n_rollout_steps})
            callback.on_rollout_start()
            budget, rng, start = self._budget(n_rollout_steps), self._batch_rng(), self.num_timesteps
            self.n_batches += 1
            on_step = step_hook(self, callback)
            episodes = collector.collect(budget, rng, self._seeded, on_step, self.gamma, self.estimator)

            n_stopped, n_stepped = self._ranks.total(episodes is None, self.num_timesteps - start)
            self.num_timesteps = start + int(n_stepped)
            collector.normalizer.pool(self._ranks)
            if episodes is None or n_stopped:
                return False
            reporting.record_rollout(self.logger, episodes, n_stepped, self._ranks)
            self._update_info_buffer(
                *reporting.summaries(episodes, self._stats_window_size, self.n_envs, rng, self._ranks)
            )
            with self._threads_for_update():
                rollout_buffer.fill(episodes, self.fitted_baseline.checked_prediction(episodes), self.actor.log_probs)
            callback.on_rollout_end()
        return True

    def train(self) -> None:
        """Make one update from what the buffer holds."""
        buffer, ranks, progress = self.rollout_buffer, self._ranks, self._current_progress_remaining
        episodes = buffer.episodes
        episodes.returns, advantages = (np.asarray(x, np.float64).ravel() for x in (buffer.returns, buffer.advantages))
        n_episodes, n_steps = ranks.total(episodes.n_episodes, episodes.n_steps)
        if self.normalize_advantage and n_steps > 1:
            mean, spread = ranks.moments(advantages)
            advantages = (advantages - mean) / spread if spread > 1e-12 * abs(mean) else 0 * advantages

        weights = episodes.step_weights / self._divisor(n_episodes, n_steps)
        ent_coef = FloatSchedule(self.ent_coef)(progress)
        objective = Objective(episodes, weights * advantages, weights * ent_coef if ent_coef else None)
        self.policy.set_training_mode(False)  # the mode in which the actions were sampled
        gradient, score, entropy = policy_gradient(self.actor, objective)
        gradient = ranks.sum(gradient)
        score, entropy, total_return = ranks.total(score, entropy, episodes.returns.sum())
        norm = gradient.norm().item()
        if not np.isfinite(norm + total_return):
            raise ValueError(
                "The gradient is not finite, so no update was made. Look for enormous rewards or observations, or "
                "for a NaN from the policy, the baseline or a callback."
            )
        if self.max_grad_norm is not None and norm > self.max_grad_norm:
            gradient *= self.max_grad_norm / norm

        # Before the step, since a baseline may need the policy that sampled these episodes.
        for learner in filter(None, (self.fitted_baseline, self._critic)):
            learner.fit(episodes)
        if self._n_updates == 1 and self.fitted_baseline.learns:
            # The first gradient had no fitted baseline. Its size would haunt Adam's moments for hundreds of updates.
            self.policy.optimizer.state.clear()
        step = Step(self.actor, objective, gradient, self.lr_schedule(progress), progress, ranks)
        figures = self._update_rule.apply(step)

        self._n_updates += 1
        self.typical_length = (n_steps / n_episodes + (self.typical_length or n_steps / n_episodes)) / 2
        figures.update(policy_loss=-score, entropy=entropy / n_steps, grad_norm=norm)
        reporting.record_update(self.logger, figures, step, buffer.values.ravel(), self._n_updates)

    # Under n_steps, long episodes make their own count small. To divide by that count, or to compare each episode
    # with the others, would be biased. Both use the count that earlier batches predict.

    def _budget(self, n_steps: int) -> Budget:
        """This rank's share of the next batch."""
        baseline, n_episodes = self.fitted_baseline, self.n_episodes
        size = baseline.group_size or 1
        if n_episodes is None and (baseline.compares_episodes or baseline.group_size):
            n_episodes = max(2, size * self._predicted_count(n_steps / size))
        own = n_episodes and size * self._ranks.share(n_episodes // size)
        return Budget(n_steps, own, baseline.group_size, baseline.greedy_reference, first=self.n_batches == 0)

    def _divisor(self, n_episodes: float, n_steps: float) -> float:
        if self.average_over == "steps":
            return n_steps
        counted_on_the_way = self._budget(self.n_steps).n_episodes is None
        return self._predicted_count(self.n_steps) if counted_on_the_way and self.typical_length else n_episodes

    def _predicted_count(self, n_steps: float) -> int:
        return ceil(n_steps / (self.typical_length or n_steps)) * self.n_envs * self._ranks.count

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """The policy's action, and for an LSTM its next state.

        :param observation: One observation, or a batch.
        :param state: An LSTM's state, as last returned.
        :param episode_start: Where True, an LSTM's state is cleared.
        :param deterministic: Take the likeliest action.
        :param action_masks: The allowed actions, for a maskable policy.
        """
        if isinstance(self.policy, MaskableActorCriticPolicy):
            if action_masks is None and hasattr(observation, "action_masks"):
                action_masks = observation.action_masks()  # from the Zoo, which never passes masks
            return prediction.predict(self.policy, observation, state, episode_start, deterministic, action_masks)
        require.that(action_masks is None, "action_masks", "None unless the policy is maskable", action_masks)
        if self.use_sde and not deterministic:
            first = next(iter(by_key(self.policy.obs_to_tensor(observation)[0]).values()))
            self.policy.reset_noise(len(first))  # new noise at every step, as in training
        return prediction.predict(self.policy, observation, state, episode_start, deterministic)
