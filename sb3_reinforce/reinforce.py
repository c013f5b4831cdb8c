"""The algorithm: collect whole episodes, compute the gradient of the loss, take a step, fit the baseline."""

import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import count
from math import ceil
from types import SimpleNamespace
from typing import Any, ClassVar, Self

import numpy as np
import torch as th
from gymnasium import spaces
from gymnasium.vector import VectorEnv
from stable_baselines3.common.callbacks import BaseCallback, CallbackList
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.save_util import recursive_getattr, recursive_setattr
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule
from stable_baselines3.common.utils import FloatSchedule, get_system_info, set_random_seed
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_reinforce import argument_checks as check
from sb3_reinforce import scoring
from sb3_reinforce.baselines import Baseline, ValueBaseline
from sb3_reinforce.baselines.ranked import ranked_advantages
from sb3_reinforce.collecting import masks, normalization, random_states, tuples
from sb3_reinforce.collecting.aside import Aside
from sb3_reinforce.collecting.best import best_so_far
from sb3_reinforce.collecting.collector import Collector
from sb3_reinforce.collecting.history import History
from sb3_reinforce.collecting.loop import EnvStep, StepHook
from sb3_reinforce.collecting.normalization import NormalizerSnapshot, comparable_totals
from sb3_reinforce.collecting.plan import Plan, plan_batch, warn_of_few_updates, with_default_batch
from sb3_reinforce.collecting.temporary_changes import Replaced
from sb3_reinforce.collecting.wrapping import as_vec_env, outline
from sb3_reinforce.compat import keywords, logs, saved_file, saving
from sb3_reinforce.compat.buffer import DictEpisodeBuffer, EpisodeBuffer
from sb3_reinforce.compat.callbacks import (
    ProgressBar,
    StepLocals,
    call_on_step,
    is_empty_callback,
    warn_of_unscored_evaluation,
)
from sb3_reinforce.compat.other_python import LostFunction
from sb3_reinforce.compat.saved_file import Checkpoint, Location
from sb3_reinforce.compat.weight_watch import WeightWatch
from sb3_reinforce.distributed import Ranks, TorchRanks
from sb3_reinforce.episodes import Census, Episode, Episodes
from sb3_reinforce.experience import Experience
from sb3_reinforce.loss import Loss, standardized
from sb3_reinforce.observations import n_rows
from sb3_reinforce.options import (
    KL_RULES,
    LEARNING_RATE,
    OPTION_NAMES,
    Options,
    is_custom,
    make_baseline,
    make_update_rule,
    option,
    overridden,
    rule_of,
    sets_optimizer,
)
from sb3_reinforce.policies import new_weights, numpy_sampler, reference
from sb3_reinforce.policies.actors import Actor, make_actor, uncompiled
from sb3_reinforce.policies.fast_tanh import tanh_replacements
from sb3_reinforce.policies.named import POLICY_ALIASES, takes_masks
from sb3_reinforce.policies.running_statistics import updating_running_statistics
from sb3_reinforce.policies.sampling import action_converter
from sb3_reinforce.policies.spaces import check_policy_fits
from sb3_reinforce.processes import helpers_running
from sb3_reinforce.symptoms import Outcomes, Symptoms
from sb3_reinforce.threads import SMALL_UPDATE, one_thread
from sb3_reinforce.updates import UpdateInputs, UpdateRule
from sb3_reinforce.updates.optimizer import needs_optimizer, tune_adam

DEFAULT_TIMESTEPS = 300_000
SEEDS_PER_RANK = 2**20  # so that no two envs of a job get the same seed
# torch initialises weights from its global generator, so threads must seed it and build their policies in turn.
_BUILDING = threading.RLock()


class REINFORCE(OnPolicyAlgorithm):
    """The Monte Carlo policy gradient of Williams (1992), from whole episodes.

    Each update ascends ``sum(step_weight * (return - baseline) * log_prob) / n_episodes``.
    The arguments from ``learning_rate`` to ``kl_coef`` are attributes too, and assigning one takes effect.

    :param policy: ``"MlpPolicy"``, ``"CnnPolicy"``, ``"MultiInputPolicy"``, ``"LinearPolicy"``,
        ``"Maskable{Mlp,Cnn,MultiInput}Policy"``, ``"{Mlp,Cnn,MultiInput}LstmPolicy"``,
        ``"Maskable{Mlp,Cnn,MultiInput}LstmPolicy"``, ``"PointerPolicy"``, or a policy class.
    :param env: An env id, a Gymnasium env, an SB3 ``VecEnv``, or a Gymnasium or EnvPool vector env.
    :param learning_rate: A number, or a function of the remaining progress (1 to 0). Giving one selects Adam.
    :param n_steps: Each env runs episodes until it has this many steps for the update; the last is finished.
        By default the envs share 2,000 steps, or 512 under an optimizer.
    :param n_episodes: This many episodes per update, over all envs, in place of ``n_steps``.
    :param gamma: The discount. By default it suits the rewards, and grows during training.
    :param estimator: ``"reward_to_go"`` (G_t), ``"discounted"`` (gamma^t G_t) or ``"trajectory"`` (G_0).
    :param baseline: ``None``, ``"mean"``, ``"time"``, ``"linear"``, ``"value"``, ``"leave_one_out"``,
        ``"optimal"``, ``"greedy"``, ``"remaining_reward"``, or a :class:`Baseline` class or instance.
    :param baseline_kwargs: Arguments of the baseline.
    :param update: ``"adaptive"`` (a natural step in any units), ``"gradient"`` (the policy's optimizer),
        ``"natural"`` or ``"williams"``. By default the first, or the second if you set an optimizer or its rate.
    :param update_kwargs: Arguments of the update rule.
    :param average_over: Divide the loss by the number of ``"episodes"`` or of ``"steps"``.
    :param normalize_advantage: Standardise the advantages of each batch.
    :param bootstrap_truncated: Let a critic complete the returns of episodes that a time limit ended.
    :param max_episode_steps: An episode that outlasts this is an error.
    :param ent_coef: The weight of the entropy bonus, in units of reward; a number or a schedule.
    :param action_std: The sigma of continuous actions, in half-widths of their bounds; a number or a schedule.
        By default it is learned.
    :param max_grad_norm: Clip the policy's gradient to this norm.
    :param reward_fn: A function from a batch of :class:`Episodes` to one number per episode or per step, which is
        added to the env's rewards. It is not saved.
    :param objective: What to maximise: the ``"mean"`` return, the ``"best_of"`` k episodes, or the mean of the
        ``"top"`` or the ``"worst"`` fraction.
    :param objective_kwargs: ``{"k": 4}`` for ``"best_of"``; ``{"fraction": 0.1}`` for ``"top"`` and ``"worst"``.
    :param reference_policy: A model or a policy to stay near. It is copied, frozen, and saved with this model.
    :param kl_coef: The weight of the KL divergence from it, in units of reward; a number or a schedule.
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
    rollout_buffer: EpisodeBuffer
    actor: Actor
    fitted_baseline: Baseline
    #: The :class:`Episode` with the highest total that training has met, or None. Assign None to forget it.
    best_episode: Episode | None = None
    _history: History
    _experience = Experience()
    _as_built: dict[str, int] | None  # the checksums of the new policy's weights, until its first update
    _stock_optimizer: th.optim.Optimizer | None = None  # the policy's, unless the user or the policy has chosen it
    _stock_schedule: Schedule | None = None  # the lr_schedule that was made from learning_rate
    _ranks = Ranks()
    _mask_source: str | None = None  # where the masks of the last batch came from
    _has_warned_of_masks = False
    _resuming: bool  # True from load() until training goes on
    _weight_watch: WeightWatch | None = None  # while any rank has a callback
    _collector: Collector | None = None
    _tuple_space: spaces.Tuple | None = None  # of the env's observations, if they are flattened for the policy
    _symptoms: Symptoms
    _policy: Any = None  # until _setup_model has built it

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: GymEnv | VectorEnv | str | None,
        learning_rate: float | Schedule | None = None,
        n_steps: int | None = None,
        *,
        n_episodes: int | None = None,
        gamma: float | None = None,
        estimator: str = "reward_to_go",
        baseline: str | Baseline | type[Baseline] | None = "linear",
        baseline_kwargs: dict[str, Any] | None = None,
        update: str | None = None,
        update_kwargs: dict[str, Any] | None = None,
        average_over: str = "episodes",
        normalize_advantage: bool = False,
        bootstrap_truncated: bool = False,
        max_episode_steps: int = 100_000,
        ent_coef: float | Schedule = 0.0,
        action_std: float | Schedule | None = None,
        max_grad_norm: float | None = None,
        reward_fn: scoring.RewardFunction | None = None,
        objective: str = "mean",
        objective_kwargs: dict[str, Any] | None = None,
        reference_policy: OnPolicyAlgorithm | BasePolicy | None = None,
        kl_coef: float | Schedule = 0.0,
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
        arguments = locals()
        check.known_keywords("REINFORCE", kwargs, [*keywords.PPO_AND_A2C_KEYWORDS, *check.parameters_of(REINFORCE)])
        if not (isinstance(policy, type) and issubclass(policy, BasePolicy)):
            check.choice("policy", policy, self.policy_aliases, ", or a policy class")
        check.that(env is not None or not _init_setup_model, "env", "an env, a vector env or an env id", env)
        check.mapping("policy_kwargs", policy_kwargs)
        settings = keywords.apply_to_settings(arguments, kwargs)
        self._options = options = Options.from_settings(settings)
        options.warn_of_ignored_rate()
        super().__init__(
            policy,  # type: ignore[arg-type]
            env,  # type: ignore[arg-type]
            learning_rate,  # type: ignore[arg-type]
            n_steps,  # type: ignore[arg-type]
            gamma,  # type: ignore[arg-type]
            gae_lambda=1.0,
            ent_coef=ent_coef,  # type: ignore[arg-type]
            vf_coef=0.0,
            max_grad_norm=max_grad_norm,  # type: ignore[arg-type]
            use_sde=use_sde,
            sde_sample_freq=1,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            policy_kwargs=settings["policy_kwargs"],
            verbose=verbose,
            seed=seed,
            device=device,
            _init_setup_model=False,
        )
        self._options = options  # again, because SB3's constructor assigned n_steps, which cleared n_episodes
        self.distributed = distributed
        self._env_id = env if isinstance(env, str) else None  # from which further processes can make their own
        self.use_masking = True
        self._auto_device = device == "auto"
        if _init_setup_model:
            self._setup_model()
            self._apply_action_std()

    # Learning

    def learn(
        self,
        total_timesteps: int = DEFAULT_TIMESTEPS,
        callback: MaybeCallback = None,
        log_interval: int | None = 1,
        tb_log_name: str = "REINFORCE",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
        use_masking: bool = True,
        n_processes: int = 1,
        make_env: Callable[[], GymEnv | VectorEnv | str] | None = None,
    ) -> Self:
        """Train for at least ``total_timesteps`` steps; the last batch is finished.

        :param total_timesteps: The number of steps, over all envs and ranks.
        :param callback: Called at every step, as under PPO.
        :param log_interval: The number of updates between logs, or None for no logs.
        :param tb_log_name: The name of the run in TensorBoard.
        :param reset_num_timesteps: False to go on counting from earlier training.
        :param progress_bar: Show a progress bar.
        :param use_masking: False to ignore the env's masks.
        :param n_processes: Train on this many cores, in this process and in new ones, each with envs of its own.
            Callbacks run in this one.
        :param make_env: For the new processes, a function that makes an env like the model's. It is not needed if
            the model was given an env id.
        """
        holds = check.is_number(total_timesteps) and total_timesteps >= 0
        check.that(holds, "total_timesteps", "a number of 0 or more", total_timesteps)
        if self.env is None:
            raise ValueError("This model has no env to learn in. Pass env= to load(), or call set_env().")
        self.use_masking = use_masking
        helpers = self._with_helpers(n_processes, make_env, total_timesteps, reset_num_timesteps)
        with helpers, self._ranks.failing_together():
            total_timesteps, callback = self._setup_learn(
                total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
            )
            iteration, first_step = 0, self.num_timesteps
            budget = 0 if self._n_updates else total_timesteps - first_step
            if budget:
                self._symptoms = Symptoms(self._as_built == new_weights.checksums(self.policy))
            self._symptoms.budget = budget
            warned = warn_of_few_updates(budget, 1 if self.n_episodes else self.n_steps * self._n_envs_in_all)
            with self._watching_for_resets(self.env, callback):
                callback.on_training_start(StepLocals(locals()), globals())
            while self.num_timesteps < total_timesteps:
                # Schedules are read at the start of the batch, since its end can lie beyond the total.
                self._update_current_progress_remaining(self.num_timesteps, total_timesteps)
                callback.update_locals({"iteration": iteration})
                if not self.collect_rollouts(self.env, callback, self.rollout_buffer, self.n_steps):
                    break
                iteration += 1
                if iteration == 1 and not warned:  # only now is it known how long the episodes are
                    warn_of_few_updates(budget, self.num_timesteps - first_step)
                if log_interval and iteration % log_interval == 0:
                    self.dump_logs(iteration)
                if self._batch_is_on_policy():
                    with self._threads_for_update(), Replaced(*tanh_replacements(self.policy)):
                        self.train()
            self._redraw_sde_noise()
            callback.on_training_end()
        return self

    def collect_rollouts(self, env: VecEnv, callback: BaseCallback, rollout_buffer: Any, n_rollout_steps: int) -> bool:
        """Fill the buffer with whole episodes, their returns and their advantages. False if a callback stopped that."""
        overrides_n_steps = n_rollout_steps != self.n_steps  # as a subclass may
        rollout_buffer.reset()
        callback.update_locals({"env": env, "rollout_buffer": rollout_buffer, "n_rollout_steps": n_rollout_steps})
        with self._watching_for_resets(env, callback):
            callback.on_rollout_start()
        self._obey_a_replaced_optimizer()
        if self._as_built and self.update == "adaptive":
            new_weights.start_neutral(self.actor.units, self._as_built, keep_sigma="log_std_init" in self.policy_kwargs)
        self._apply_action_std()
        self._sync_ranks_and_record_weights()

        # Each batch has its own random stream, so a saved model needs only the batch's number to go on exactly.
        rng = np.random.default_rng([self._stream_seed, self.rank, self.n_batches])
        self.n_batches += 1
        with self._watching_for_resets(env, callback):
            collector = self._collector_for(env)
            self._plan = self._plan_batch(collector, rng, n_rollout_steps if overrides_n_steps else None)
            episodes = self._collect_episodes(collector, callback, rng)
            if episodes is None:
                return False
            with self._threads_for_update():
                self._fill(rollout_buffer, episodes)
            callback.on_rollout_end()
        return True

    def train(self) -> None:
        """Make one update from the batch in the buffer."""
        options, ranks, progress = self.training_options, self._ranks, self._current_progress_remaining

        # The advantages are the returns less the baseline's predictions.
        episodes, advantages = self.rollout_buffer.episodes_and_advantages()
        if options.normalize_advantage and episodes.census.n_steps > 1:
            advantages = standardized(advantages, ranks)

        # The gradient of the loss.
        self.policy.set_training_mode(False)  # the mode in which the actions were sampled
        self._adapt_to_units(episodes)
        ent_coef = FloatSchedule(options.ent_coef)(progress)
        divisor = self._plan.divisor(episodes.census.n_episodes, episodes.census.n_steps)
        loss = Loss(episodes, advantages, divisor, ent_coef, self.rollout_buffer.ranking_weights)
        gradient, *sums = loss.gradient(self.actor)
        summary = logs.update_summary(sums, episodes.returns, self.rollout_buffer.values.ravel())
        gradient, summaries = ranks.sum_and_gather(gradient, summary)
        norm = gradient.norm().item()
        if not np.isfinite(norm + logs.mean_return(summaries)):
            raise ValueError(
                "The gradient is not finite, so no update was made. Look for enormous rewards or observations, or "
                "for a NaN from the policy, the baseline or a callback."
            )
        if self.update not in KL_RULES and norm > (options.max_grad_norm or np.inf):
            gradient *= options.max_grad_norm / norm

        # The step.
        self.fitted_baseline.before_step(episodes)
        inputs = UpdateInputs(self.actor, loss, gradient, self.lr_schedule(progress), progress, self._experience, ranks)
        with updating_running_statistics(self.actor, episodes, ranks):
            logged = self._update_rule.step(inputs)
        self._n_updates += 1

        # The baseline is fitted for later batches. Had it seen this one before predicting it, that would be a bias.
        for baseline in filter(None, (self.fitted_baseline, self._critic)):
            baseline.fit(episodes)
        if self.update == "adaptive":
            self._experience = self._experience.after(episodes, ranks)

        logs.record_update(self.logger, logged | {"grad_norm": norm}, summaries, loss, self.policy, self._n_updates)
        if self.rank == 0:
            aim = None if self.rollout_buffer.rewards_were_edited else options.objective
            self._symptoms.after_update(self.actor, logs.mean_entropy(summaries), aim)

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """The policy's action, and for a policy with memory its next state.

        :param observation: One observation, or a batch.
        :param state: The state of a policy with memory, as last returned.
        :param episode_start: Where True, that state is cleared.
        :param deterministic: Take the likeliest action.
        :param action_masks: The allowed actions, for a maskable policy.
        """
        if self._tuple_space and isinstance(observation, tuple):
            observation = tuples.flattened(self._tuple_space, observation)
        if self.actor.masked:
            if action_masks is None:
                action_masks = self._masks_in(observation)
            return self.policy.predict(observation, state, episode_start, deterministic, action_masks)
        check.that(action_masks is None, "action_masks", "None unless the policy is maskable", action_masks)
        if self.use_sde and not deterministic:
            n_envs = n_rows(self.policy.obs_to_tensor(observation)[0])
            self.policy.reset_noise(n_envs)  # new noise at every step, as in training
        return self.policy.predict(observation, state, episode_start, deterministic)

    def run_episodes(
        self,
        n_episodes: int,
        env: GymEnv | VectorEnv | str | None = None,
        seed: int | None = None,
        deterministic: bool = False,
        same_start: bool = False,
    ) -> Episodes:
        """Play a batch as training would, with the env's masks and any ``reward_fn``, and learn nothing from it.

        The model is left unchanged. In a ``DummyVecEnv`` or ``SubprocVecEnv``, so are the envs' ``np_random``.

        :param n_episodes: Exactly this many are played to their ends.
        :param env: Where to play. The training env by default.
        :param seed: Selects the starts and the actions. Without it, each call gives new ones.
        :param deterministic: Take the likeliest actions.
        :param same_start: Begin all episodes from one ``reset(seed=...)``, to take the best of them for one instance.
        """
        check.count("n_episodes", n_episodes)
        if seed is not None:
            check.count("seed", seed, least=0)
        check.flag("deterministic", deterministic)
        check.flag("same_start", same_start)
        env, rng = self.env if env is None else env, np.random.default_rng(seed)
        aside = Aside(env, self.actor, self.current_options, self.use_masking, rng)
        return aside.run(n_episodes, deterministic, same_start)

    def _masks_in(self, observation: Any) -> np.ndarray | None:
        found = masks.carried_by(observation)
        if found is None and self._mask_source and not self._has_warned_of_masks:
            self._has_warned_of_masks = True
            warnings.warn(
                f"This policy was trained with the masks of the env's {self._mask_source}, and without them it may "
                "choose forbidden actions. Pass predict() action_masks, or wrap the env in VecActionMasks.",
                stacklevel=3,
            )
        return found

    def _apply_action_std(self) -> None:
        if self.action_std is not None:
            std = FloatSchedule(self.action_std)(self._current_progress_remaining)
            check.positive("action_std", std)
            self.actor.set_std(std)

    def _adapt_to_units(self, episodes: Episodes) -> None:
        """Take in the batch's observations, and fit a new network to them. No action's probability changes."""
        adaptive = self.update == "adaptive"
        if adaptive:
            self.actor.units.observe(episodes.observations, self._ranks)
        if self._as_built is not None:
            new_weights.fit_to_first_batch(self.actor, self._as_built, episodes, self._ranks, adaptive)
            self._as_built = None

    # Collecting

    def _plan_batch(self, collector: Collector, rng: np.random.Generator, n_steps: int | None = None) -> Plan:
        baseline, history, ranks = self.fitted_baseline, self._history, self._ranks
        options = replace(self.current_options, n_steps=n_steps or self.training_options.n_steps)
        take_turns = collector.idle_envs_are_free and not baseline.group_size and ranks.count == 1
        options = with_default_batch(options, Options.batch_steps(self.update), history, self.n_envs, ranks, take_turns)
        return plan_batch(options, baseline, history, collector.env, ranks, rng)

    def _collect_episodes(
        self, collector: Collector, callback: BaseCallback, rng: np.random.Generator
    ) -> Episodes | None:
        """Play the planned batch, and combine the ranks' step counts and statistics. None if any rank was stopped."""
        ranks, start, normalizer = self._ranks, self.num_timesteps, NormalizerSnapshot(collector.env)
        on_step = None if is_empty_callback(callback) else self._step_hook(callback)
        self._mask_source = collector.mask_source(self.actor) if self.use_masking and self.actor.masked else None
        try:
            episodes = collector.collect(self._plan, self.actor, self.use_masking, rng, on_step)
        except ValueError:  # a NaN from the env may have reached the statistics
            normalizer.restore()
            raise
        finally:
            self.num_timesteps = start + collector.n_steps
        normalizer.pool(ranks)

        best = self.best_episode
        if episodes and self._plan.options.reward_fn == self.reward_fn:  # a callback may have replaced that
            best = best_so_far(best, episodes, collector.env, action_converter(self.policy))
        n_logged = ceil(self._stats_window_size / ranks.count)
        summary = episodes and logs.rollout_summary(episodes, n_logged, self.n_envs, rng)
        outcome = episodes and Outcomes.of(episodes, comparable_totals(episodes, collector.env), self.actor)
        own = collector.report(self.seed is not None), summary, outcome, None if best is self.best_episode else best
        reports, summaries, outcomes, new_bests = zip(*ranks.gather(own), strict=True)
        self.best_episode = max(filter(None, new_bests), key=lambda episode: episode.total, default=self.best_episode)
        self._history, n_steps = self._history.after(reports), sum(report.n_steps for report in reports)
        self.num_timesteps = start + n_steps
        if episodes is None or not all(report.played for report in reports):
            return None
        episodes.of_all_ranks = Census.pooled([each.census for each in summaries], ranks.index)
        if self.update == "adaptive" and not self._experience.reward_horizon:
            # No earlier batch has shown how late the rewards come, so the first must do that for itself.
            gamma = self.training_options.discount(self.update, self._experience.after(episodes, ranks))
            for batch in filter(None, (episodes, episodes.references)):
                batch.gamma = gamma
        logs.record_rollout(self.logger, summaries, episodes.census, n_steps)
        self._symptoms.after_playing(outcomes, n_steps, logs.n_used_steps(summaries))
        self._update_info_buffer(*logs.episode_infos(summaries))
        return episodes

    def _fill(self, rollout_buffer: EpisodeBuffer, episodes: Episodes) -> None:
        baseline, ranking = self._plan.baseline, self._plan.options.ranking  # a callback may have changed the model's
        assert baseline is not None
        rank = partial(ranked_advantages, ranking, baseline) if ranking else None
        rollout_buffer.fill(episodes, baseline.checked_prediction, self.actor.log_probs, rank)

    def _collector_for(self, env: VecEnv, states: random_states.States | None = None) -> Collector:
        shares_starts = self.fitted_baseline.group_size is not None
        if self._collector is None or (self._collector.env, self._collector.shares_starts) != (env, shares_starts):
            self._collector = Collector(env, shares_starts, states)
        return self._collector

    def _watching_for_resets(self, env: VecEnv, callback: BaseCallback) -> AbstractContextManager[None]:
        """A block in which the collector notices if a callback resets the training env."""
        return nullcontext() if is_empty_callback(callback) else self._collector_for(env).watch.watching(callback)

    def _step_hook(self, callback: BaseCallback) -> StepHook:
        """What SB3's own loop does after each step: count it, and show it to the callback."""
        self._last_episode_starts, numbers = np.ones(self.n_envs, bool), count()

        def call_back(step: EnvStep, n_steps: int) -> bool:
            self.num_timesteps += n_steps
            self._last_obs = step.obs
            go_on = call_on_step(callback, next(numbers), step)
            self._last_obs, self._last_episode_starts = step.new_obs, step.dones
            return go_on

        return call_back

    def _threads_for_update(self) -> AbstractContextManager[None]:
        """One thread for a small MLP. The planned size decides, so that all ranks choose and round alike."""
        if th.get_num_threads() == 1 or is_custom(self.baseline) or not numpy_sampler.is_small_mlp(self.policy):
            return nullcontext()
        return one_thread(self._plan.expected_steps * self.actor.n_weights <= SMALL_UPDATE)

    # Callbacks and ranks must not make the policy that is updated differ from the one that played

    def _sync_ranks_and_record_weights(self) -> None:
        """Before a batch. A callback may have changed the weights or the options, perhaps on one rank alone."""
        if self._weight_watch and len(set(self._gather_and_sync_options(self._weight_watch.record(self.actor)))) > 1:
            self._follow_rank_zero()
            self._weight_watch.record(self.actor)

    def _batch_is_on_policy(self) -> bool:
        watch = self._weight_watch
        return watch is None or watch.accept_batch(
            changed=any(self._gather_and_sync_options(watch.saw_change(self.actor)))
        )

    def _gather_and_sync_options(self, item: Any) -> tuple[Any, ...]:
        """Take on rank 0's options, frozen weights and ``VecNormalize`` settings, and return every rank's item."""
        if self._ranks.count == 1:
            return (item,)
        parameters, normalizer = list(self.policy.parameters()), self.get_vec_normalize_env()
        settings = {name: getattr(normalizer, name) for name in normalization.SETTINGS} if normalizer else {}
        own = self.training_options.plain_values() | {"update": self.update}  # a schedule may have selected the rule
        trainable = [parameter.requires_grad for parameter in parameters]
        items, options, flags, settings_by_rank = zip(
            *self._ranks.gather((item, own, trainable, settings)), strict=True
        )
        for parameter, flag in zip(parameters, flags[0], strict=True):
            parameter.requires_grad_(flag)
        if normalizer:
            vars(normalizer).update(settings_by_rank[0])
        if options[self.rank] != options[0]:
            self.training_options = replace(self.training_options, **options[0])
        return items

    def _follow_rank_zero(self) -> None:
        """Give every rank the whole state of rank 0."""
        if self._ranks.count > 1 and self.env is not None:
            self._gather_and_sync_options(None)
            normalizer = NormalizerSnapshot(self.env)
            names = "num_timesteps", "_n_updates", "_resuming", "best_episode"
            counters = {name: getattr(self, name) for name in names}
            own = self.get_parameters(), self._training_state(), normalizer.before, counters
            parameters, state, statistics, counters = self._ranks.broadcast(own)
            vars(self).update(counters)
            self.set_parameters(parameters)
            self._load_training_state(state)
            normalizer.restore(statistics)

    # More processes on this machine

    @contextmanager
    def _with_helpers(self, n_processes: int, make_env: Any, total_timesteps: int, reset: bool) -> Iterator[None]:
        """A block in which this model is rank 0, and copies of it learn in the other processes."""
        check.count("n_processes", n_processes)
        if n_processes == 1:
            yield
            return
        check.that(self.device.type == "cpu", "device", '"cpu" for n_processes (use torchrun for GPUs)', self.device)
        if make_env is None and self._env_id:
            make_env = partial(str, self._env_id)
        check.that(callable(make_env), "make_env", "a function that makes an env for each further process", make_env)
        self.training_options.check_combinations(self.fitted_baseline, self.actor, False, n_processes)

        twin = object.__new__(type(self))
        vars(twin).update(vars(self), env=None, _vec_normalize_env=None, _logger=None, _weight_watch=None)
        twin.rollout_buffer = self._new_buffer()
        work = partial(REINFORCE._help, twin, make_env, outline(self.env), total_timesteps, reset)
        with helpers_running(work, n_processes) as ranks:
            try:
                self._become(ranks)
                yield
            finally:
                self._become(Ranks())

    def _help(self, make_env: Any, wanted: dict[str, Any], total_timesteps: int, reset: bool, ranks: Ranks) -> None:
        """What a further process does. Its seed differs from those of other ranks, and of earlier calls."""
        seed = int(np.random.default_rng([self._stream_seed, ranks.index, self.n_batches, 1]).integers(2**31))
        set_random_seed(seed)
        env = as_vec_env(make_env())
        with closing(env):
            check.that(outline(env) == wanted, "The env from make_env", f"like the model's, {wanted}", outline(env))
            env.seed(seed)
            self.env, self._vec_normalize_env = env, unwrap_vec_normalize(env)
            self._become(ranks)
            REINFORCE.learn(self, total_timesteps, reset_num_timesteps=reset, use_masking=self.use_masking)

    def _become(self, ranks: Ranks) -> None:
        self._ranks, self._history = ranks, self._history.fitted_to(self.n_envs, ranks.count)
        for baseline in filter(None, (self.fitted_baseline, self._critic)):
            baseline.ranks = ranks

    # Options, and the parts that are built from them

    learning_rate = option("learning_rate", lambda _: LEARNING_RATE)
    n_steps = option("n_steps", lambda model: ceil(Options.batch_steps(model.update) / model._n_envs_in_all))
    n_episodes = option("n_episodes")
    gamma = option("gamma", lambda model: model._options.discount(model.update, model._experience))
    estimator = option("estimator")
    baseline = option("baseline")
    baseline_kwargs = option("baseline_kwargs")
    update = option("update", lambda model: rule_of(vars(model._options), own_optimizer=not model._stock_optimizer))
    update_kwargs = option("update_kwargs")
    average_over = option("average_over")
    normalize_advantage = option("normalize_advantage")
    bootstrap_truncated = option("bootstrap_truncated")
    max_episode_steps = option("max_episode_steps")
    ent_coef = option("ent_coef")
    action_std = option("action_std")
    max_grad_norm = option("max_grad_norm")
    reward_fn = option("reward_fn")
    objective = option("objective")
    objective_kwargs = option("objective_kwargs")
    reference_policy = option("reference_policy")
    kl_coef = option("kl_coef")

    @property
    def current_options(self) -> Options:
        """The options for a batch that is played now, with ``gamma`` and ``kl_coef`` as numbers."""
        if isinstance(self.reward_fn, scoring.Unsaved):
            self.reward_fn()  # which raises
        kl_coef = FloatSchedule(self.kl_coef)(self._current_progress_remaining)
        return replace(self.training_options, gamma=self.gamma, kl_coef=kl_coef)

    @property
    def training_options(self) -> Options:
        """All options as one value. To change several at once, assign ``model.training_options.overridden({...})``."""
        return self._options

    @training_options.setter
    def training_options(self, options: Options) -> None:
        if self._policy is None:
            self._options = options
        else:
            if self._ranks.count > 1 and not self.distributed:
                options.check_same_objects_as(self._options)
            self._build_parts(self._policy, options)

    @property
    def policy(self) -> Any:
        return self._policy

    @policy.setter
    def policy(self, policy: Any) -> None:
        self._build_parts(policy, self._options)

    @property
    def rank(self) -> int:
        """This process's number in distributed training; otherwise 0."""
        return self._ranks.index

    @property
    def _n_envs_in_all(self) -> int:
        return self.n_envs * self._ranks.count

    def _obey_a_replaced_optimizer(self) -> None:
        """Assigning ``policy.optimizer`` or ``lr_schedule``, as one can in SB3, selects the optimizer's steps."""
        replaced = self.policy.optimizer is not self._stock_optimizer or self.lr_schedule is not self._stock_schedule
        if replaced and self.update == "adaptive" and self._options.update is None:
            self.update = "gradient"

    def _build_parts(self, policy: Any, options: Options) -> None:
        """Adopt this policy and these options, keeping the parts that they leave valid. An error changes nothing."""
        policy = uncompiled(policy)
        same_policy = policy is self._policy
        same_baseline = same_policy and options.same_baseline_as(self._options)
        actor = self.actor if same_policy else make_actor(policy)
        baseline = (
            self.fitted_baseline if same_baseline else make_baseline(options.baseline_in_use, options.baseline_kwargs)
        )
        is_new = not same_policy or options.reference_policy is not self._options.reference_policy
        if is_new and options.reference_policy is not None:
            options = replace(options, reference_policy=reference.frozen_copy(options.reference_policy, actor.device))
        options.check_combinations(baseline, actor, "optimizer_class" in self.policy_kwargs, self._ranks.count)
        if same_policy:
            own_optimizer = not self._stock_optimizer
        else:
            own_optimizer = sets_optimizer(self.policy_kwargs) or needs_optimizer(actor)
        if own_optimizer:
            options = keywords.without_target_kl(options)
        rule = make_update_rule(rule_of(vars(options), own_optimizer), options.update_kwargs)

        if same_policy and type(rule) is type(self._update_rule):
            rule.memory = self._update_rule.memory
        self._update_rule: UpdateRule = rule
        if not same_policy:
            self._stock_optimizer, self._stock_schedule = None if own_optimizer else policy.optimizer, self.lr_schedule
            self._fresh_optimizer_state = {**policy.optimizer.state_dict(), "state": {}}
            tune_adam(policy.optimizer, self.policy_kwargs.get("optimizer_kwargs") or {})
            self._critic: Baseline | None = None
        if options.learning_rate is not self._options.learning_rate:
            self.lr_schedule = FloatSchedule(LEARNING_RATE if options.learning_rate is None else options.learning_rate)
            self._stock_schedule = self.lr_schedule
            options.warn_of_ignored_rate()
        # Bootstrapping needs a trained critic, whichever baseline is in use.
        needs_critic = options.bootstrap_truncated and not isinstance(baseline, ValueBaseline)
        self._critic = (self._critic or ValueBaseline()) if needs_critic else None
        if is_custom(options.baseline):  # the fitted instance is stored, so that save() pickles what it has learned
            options = replace(options, baseline=baseline, baseline_kwargs=None)
        if not scoring.is_same(self._options.reward_fn, options.reward_fn):
            self.best_episode, self._symptoms = None, Symptoms()  # their totals are of other rewards
        actor.learns_std = options.action_std is None
        self._policy, self._options, self.actor, self.fitted_baseline = policy, options, actor, baseline
        self._bind_baselines()

    def _bind_baselines(self) -> None:
        for baseline in filter(None, (self.fitted_baseline, self._critic)):
            if getattr(baseline, "actor", None) is not self.actor:
                baseline.bind(self.actor, self._ranks)

    # SB3's life cycle

    _wrap_env = staticmethod(as_vec_env)

    def _setup_model(self) -> None:
        check.flag("use_sde", self.use_sde)
        check.flag("distributed", self.distributed)
        both_spaces = self.observation_space, self.action_space
        check_policy_fits(self.policy_class, self.policy_kwargs, self.use_sde, *both_spaces)
        self._ranks = TorchRanks() if self.distributed else Ranks()
        self._history = History.blank(self.n_envs, self._ranks.count)
        self._watch_new_env()
        self._setup_lr_schedule()
        sde: Any = {} if takes_masks(self.policy_class) else {"use_sde": self.use_sde}
        # Building a policy calls the schedule, but a model whose schedule was lost must still open and predict.
        schedule = FloatSchedule(0.0) if isinstance(self.learning_rate, LostFunction) else self.lr_schedule
        with _BUILDING:
            self.set_random_seed(self.seed)
            policy = self.policy_class(*both_spaces, schedule, **sde, **self.policy_kwargs)
        small = self._auto_device and numpy_sampler.is_small_mlp(policy)
        self.device = self._ranks.claim_device(th.device("cpu") if small else self.device)
        self.policy = policy.to(self.device)
        self._as_built = new_weights.checksums(self.policy)
        self.rollout_buffer = self._new_buffer()

    def _new_buffer(self) -> EpisodeBuffer:
        buffer_class: Any = DictEpisodeBuffer if isinstance(self.observation_space, spaces.Dict) else EpisodeBuffer
        return buffer_class(0, self.observation_space, self.action_space, self.device, gamma=self.gamma)

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        super().set_env(env, force_reset)
        self._env_id = env if isinstance(env, str) else None
        self._watch_new_env()

    def _watch_new_env(self) -> None:
        self._symptoms = Symptoms()
        if space := tuples.tuple_space_of(self.env):
            self._tuple_space = space

    def set_random_seed(self, seed: int | None = None) -> None:
        """Seed SB3's generators and the envs' next reset, and start this model's own random streams anew."""
        if seed is not None:
            check.count("seed", seed, least=0)
            super().set_random_seed(int(seed) + self.rank)
        self.seed, self.n_batches, self._resuming = seed, 0, False
        self._stream_seed = int(np.random.randint(2**31) if seed is None else seed)
        if self.env is not None and (seed is not None or self._ranks.count > 1):
            self.env.seed(self._env_seed)

    @property
    def _env_seed(self) -> int:
        """Of this rank's first env. The others count on from it."""
        return self._stream_seed + self.rank * SEEDS_PER_RANK

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        assert self.env is not None
        self._follow_rank_zero()
        if self.rank > 0:
            self.set_logger(Logger(folder=None, output_formats=[]))
        collector = self._prepare_collector(self.env)

        # The collector has reset the envs, once and for all. SB3 would do so again, so it gets a stand-in.
        stand_in = SimpleNamespace(num_envs=self.n_envs, reset=lambda: collector.first_observations)
        with Replaced((self, "env", stand_in)):
            total_timesteps, _ = super()._setup_learn(total_timesteps, None, reset_num_timesteps, tb_log_name)
        if progress_bar and self.rank == 0:
            callback = CallbackList([self._init_callback(callback), bar := ProgressBar()])
            callback.model = self
            bar.init_callback(self)
        else:
            callback = self._init_callback(callback)
        if self.reward_fn is not None:
            warn_of_unscored_evaluation(callback)
        self._weight_watch = WeightWatch() if any(self._ranks.gather(not is_empty_callback(callback))) else None
        return total_timesteps, callback

    def _prepare_collector(self, env: VecEnv) -> Collector:
        """The collector of earlier training, or a new one, which gives the envs their first reset."""
        states, normalizer = None, NormalizerSnapshot(env)
        pending_seed = vars(env.unwrapped).get("_seeds", [None])[0]
        if pending_seed not in (None, self._env_seed):
            self._resuming = False  # the user has seeded the env since
        if self._resuming and self.n_batches:  # with its first seed alone, a loaded model would replay its episodes
            seed = (self._env_seed + self.num_timesteps) % 2**32
            states = random_states.to_resume(env, self._history.random_states[self.rank], seed)
        elif self._resuming:
            set_random_seed(self._stream_seed + self.rank)
        if self._collector is not None:
            self._collector.resume()
        collector, self._resuming = self._collector_for(env, states), False
        normalizer.pool(self._ranks)
        return collector

    def _redraw_sde_noise(self) -> None:
        """``policy.predict`` uses gSDE's stored noise, which must have the sigma that has been learned or loaded."""
        if self.use_sde:
            with th.no_grad(), suppress(ValueError):  # torch refuses a sigma that has shrunk to 0
                self.policy.reset_noise()

    def __getstate__(self) -> dict[str, Any]:
        """A copy is a model on its own."""
        alone = {"_ranks": Ranks(), "distributed": False, "_history": self._history.fitted_to(self.n_envs, 1)}
        return {**vars(self), "_collector": None, **alone}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._bind_baselines()

    # Saving and loading

    def save(self, path: Location, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """Save the model as an SB3 zip. If anything fails, a file that was at the path is left as it was.

        In distributed training only rank 0 writes.

        :param path: A path, to which ``.zip`` is added if it has no suffix, or an open binary file.
        :param exclude: Attributes to leave out.
        :param include: Attributes to save that are left out by default.
        """
        if self.rank > 0:
            return
        modules, variables = self._get_torch_save_params()
        left_out = {*self._excluded_save_params(), *(exclude or ())} - set(include or ())
        left_out |= {name.split(".")[0] for name in modules + variables}
        settings = {
            name: value for name, value in (vars(self) | vars(self.training_options)).items() if name not in left_out
        }
        tensors = {name: recursive_getattr(self, name) for name in variables}
        saved_file.write(path, Checkpoint(settings, self.get_parameters(), tensors, self._training_state()), self.gamma)

    @classmethod
    def load(
        cls,
        path: Location,
        env: GymEnv | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> Self:
        """Load a model saved by REINFORCE, or the network of one saved by PPO, A2C or their relatives.

        The file contains pickles: load only files that you trust.

        :param path: A path or an open binary file.
        :param env: The env to go on training in, with any number of copies. Not needed for ``predict``.
        :param device: Where the policy runs.
        :param custom_objects: Values to use in place of saved ones, by name.
        :param print_system_info: Print the versions that saved the file and those that load it.
        :param force_reset: Has no effect, since training always starts with new episodes.
        :param kwargs: Options to change, as the constructor takes them.
        """
        if print_system_info:
            print("== CURRENT SYSTEM INFO ==")
            get_system_info()
        if kwargs.get("distributed") is True and TorchRanks().index > 0:
            saved_file.wait_for(path)
        saved = saved_file.read(path, custom_objects or {}, print_system_info)
        env_id = env if isinstance(env, str) else None
        if env is not None:
            env = cls._wrap_env(env, saved.settings.get("verbose", 0))
            saving.fit_to_env(saved.settings, saved.state, env)
        model = cls(policy=saved.settings["policy_class"], env=env, device=device, _init_setup_model=False)

        before = vars(model) | vars(model.training_options) | saved.settings
        if saved.state is None and (kwargs.get("kl_coef") or kwargs.get("objective", "mean") != "mean"):
            before["gamma"] = None  # another algorithm's discount was not chosen for these
        if "learning_rate" in (custom_objects or {}):  # as from the Zoo's scripts; it may select another rule
            before = overridden(before | {"learning_rate": None}, {"learning_rate": before["learning_rate"]})
        known = {*before, *check.parameters_of(cls), *keywords.PPO_AND_A2C_KEYWORDS}
        check.known_keywords("load()", kwargs, sorted(name for name in known if not name.startswith("_")))
        settings = keywords.apply_to_settings(saving.settings_after_load(before, kwargs), kwargs)
        vars(model).update({name: value for name, value in settings.items() if name not in OPTION_NAMES})
        model.training_options = options = Options.from_settings(settings)
        model._env_id = env_id
        # The policy is built from the seed, since it may hold random constants that are not among its weights.
        with _BUILDING, saving.global_generators_kept(model.seed is not None and "seed" not in kwargs):
            model._setup_model()
        model._resuming = model.seed is not None and model.seed == before["seed"]
        if settings["policy_kwargs"] != before["policy_kwargs"]:  # only the optimizer can differ
            saved.parameters["policy.optimizer"].pop(saving.OUR_OPTIMIZER, None)  # it would bring the old settings

        model.set_parameters(saved.parameters)
        if "action_std" in kwargs:
            model._apply_action_std()
        for name, value in saved.variables.items():
            if value is not None:
                recursive_setattr(model, f"{name}.data", value.data.to(model.device))
        if saved.state is not None:
            blank = model.fitted_baseline.state_dict()
            if (
                not options.same_baseline_as(Options.from_settings(before))
                or saved.state["baseline"].keys() != blank.keys()
            ):
                saved.state["baseline"] = blank  # what was saved belongs to another baseline
            if rule_of(settings) != rule_of(before):
                saved.state["update_rule"] = None
            model._load_training_state(saved.state)
        return model

    def get_parameters(self) -> dict[str, dict]:
        """The weights and the optimizer's state, for the ``set_parameters`` of REINFORCE, PPO or A2C."""
        parameters = super().get_parameters()
        # Adam's moments at the scale of our gradients would stall PPO. It gets an empty state, and skips ours.
        optimizer = {**deepcopy(self._fresh_optimizer_state), saving.OUR_OPTIMIZER: parameters["policy.optimizer"]}
        return {**parameters, "policy.optimizer": optimizer}

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: th.device | str = "auto"
    ) -> None:
        """Take the weights from a file, or from the result of ``get_parameters``.

        The optimizer's state comes along unless it belongs to another algorithm or another kind of optimizer.
        """
        if isinstance(load_path_or_dict, dict):
            parameters = dict(load_path_or_dict)
        else:
            parameters = saved_file.read(load_path_or_dict, {}, skip_settings=True).parameters
        if "policy.optimizer" in parameters:
            own = self.policy.optimizer.state_dict()
            parameters["policy.optimizer"] = saving.optimizer_state_to_load(own, parameters["policy.optimizer"])
        super().set_parameters(parameters, exact_match)
        self._redraw_sde_noise()

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), *saving.NOT_SAVED]

    def _training_state(self) -> dict[str, Any]:
        """What a run needs, besides its parameters, to go on exactly where it was."""
        return {
            "n_batches": self.n_batches,
            "history": vars(self._history),
            "experience": vars(self._experience),
            "input_statistics": self.actor.units.statistics,
            "as_built": self._as_built,
            "mask_source": self._mask_source,
            "update_rule": self._update_rule.memory,
            "baseline": self.fitted_baseline.state_dict(),
            "critic": self._critic and self._critic.state_dict(),
        }

    def _load_training_state(self, state: dict[str, Any]) -> None:
        self.n_batches = state["n_batches"]
        self._history = History(**state["history"]).fitted_to(self.n_envs, self._ranks.count)
        self._experience, self._as_built = Experience(**state["experience"]), state["as_built"]
        self.actor.units.statistics, self._mask_source = state["input_statistics"], state["mask_source"]
        self._update_rule.memory = state["update_rule"] or self._update_rule.memory
        self.fitted_baseline.load_state_dict(state["baseline"])
        if self._critic and state["critic"]:
            self._critic.load_state_dict(state["critic"])
