"""The algorithm: collect whole episodes, weigh each step's score, update."""

import threading
from inspect import signature
from itertools import count, zip_longest
from math import ceil
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch as th
from gymnasium import spaces
from gymnasium.vector import VectorEnv
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.callbacks import BaseCallback, CallbackList
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule
from stable_baselines3.common.utils import FloatSchedule
from stable_baselines3.common.vec_env import VecEnv

from sb3_reinforce import fast_sampler, keywords, options
from sb3_reinforce import requirements as require
from sb3_reinforce.actors import make_actor
from sb3_reinforce.baselines import Baseline, ValueBaseline
from sb3_reinforce.budget import Budget
from sb3_reinforce.buffer import DictEpisodeBuffer, EpisodeBuffer
from sb3_reinforce.callback_support import ProgressBar, StepLocals, does_nothing
from sb3_reinforce.collection import Collector, StepHook
from sb3_reinforce.distributed import Ranks, TorchRanks, local_device
from sb3_reinforce.episodes import Episodes
from sb3_reinforce.gradients import Objective, policy_gradient
from sb3_reinforce.normalization import NormalizerSnapshot
from sb3_reinforce.observations import by_key
from sb3_reinforce.persistence import SavableAlgorithm
from sb3_reinforce.policies import POLICY_ALIASES
from sb3_reinforce.spaces import check_spaces
from sb3_reinforce.updates import Step, tune_adam
from sb3_reinforce.vec_env import GymnasiumVecEnv

Self = TypeVar("Self", bound="REINFORCE")

DEFAULT_TIMESTEPS = 300_000

# torch initialises weights from its global generator, so threads must seed and build in turn.
_BUILDING = threading.Lock()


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
    rollout_buffer: EpisodeBuffer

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
        require.known_keywords("REINFORCE", kwargs, [*keywords.BORROWED, *signature(REINFORCE).parameters])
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
        self.typical_count = self.typical_length = 0.0  # of the episodes of earlier batches
        self._auto_device = device == "auto"
        self._use_masking = True
        options.check_values(vars(self))
        keywords.adopt(vars(self), kwargs)
        if _init_setup_model:
            self._setup_model()

    @staticmethod
    def _wrap_env(env: Any, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        env = GymnasiumVecEnv(env) if isinstance(env, VectorEnv) else maybe_make_env(env, verbose)
        check_spaces(env.observation_space, env.action_space)
        return SavableAlgorithm._wrap_env(env, verbose, monitor_wrapper)

    def _setup_model(self) -> None:
        options.check_values(vars(self))
        if self.distributed:
            self.device = local_device(self.device)
        self._ranks = TorchRanks(self.device) if self.distributed else Ranks()
        self._update_rule = options.make_update(self.update, self.update_kwargs)
        self.fitted_baseline = options.make_baseline(self.baseline, self.baseline_kwargs)
        options.check_combinations(vars(self), self.fitted_baseline, self._ranks.count)
        if options.is_custom(self.baseline):
            self.baseline, self.baseline_kwargs = self.fitted_baseline, None  # so that it is saved as it stands

        self._setup_lr_schedule()
        sde: Any = {"use_sde": True} if self.use_sde else {}  # maskable policies have no such argument
        with _BUILDING:
            self.set_random_seed(self.seed)
            policy = self.policy_class(
                self.observation_space, self.action_space, self.lr_schedule, **sde, **self.policy_kwargs
            )
        if self._auto_device and fast_sampler.supports(policy):
            self.device = th.device("cpu")
        self.policy = policy.to(self.device)  # type: ignore[assignment]
        self._new_optimizer = self.policy.optimizer.state_dict()
        tune_adam(self.policy.optimizer, self.policy_kwargs.get("optimizer_kwargs") or {})
        self.actor = make_actor(self.policy)

        needs_critic = self.bootstrap_truncated and not isinstance(self.fitted_baseline, ValueBaseline)
        self._critic = ValueBaseline() if needs_critic else None
        for learner in filter(None, (self.fitted_baseline, self._critic)):
            learner.bind(self.actor, self._ranks)
        buffer_class = DictEpisodeBuffer if isinstance(self.observation_space, spaces.Dict) else EpisodeBuffer
        self.rollout_buffer = buffer_class(0, self.observation_space, self.action_space, self.device, gamma=self.gamma)

    @property
    def rank(self) -> int:
        """This process's number in distributed training; otherwise 0."""
        return self._ranks.index

    def set_random_seed(self, seed: int | None = None) -> None:
        """Seed SB3's generators, and start this model's own random streams from the beginning."""
        super().set_random_seed(None if seed is None else int(seed) + self.rank)
        self.seed = seed
        self._entropy = int(np.random.randint(2**31)) if seed is None else int(seed)
        self.n_batches = 0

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
            with self._collector.attach(callbacks=not does_nothing(callback)):
                callback.on_training_start(StepLocals(self.actor, locals()), globals())
                while self.num_timesteps < total_timesteps:
                    # Schedules are read where the batch starts. Its end can lie beyond the total.
                    self._update_current_progress_remaining(self.num_timesteps, total_timesteps)
                    callback.update_locals({"iteration": iteration})
                    if not self.collect_rollouts(self.env, callback, self.rollout_buffer, self.n_steps):
                        break
                    iteration += 1
                    if log_interval and iteration % log_interval == 0:
                        self.dump_logs(iteration)
                    self.train()
            callback.on_training_end()
        return self

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        assert self.env is not None
        options.check_values(vars(self))
        options.check_combinations(vars(self), self.fitted_baseline, self._ranks.count)
        if self.distributed:
            self.policy.load_state_dict(
                self._ranks.broadcast({name: x.cpu() for name, x in self.policy.state_dict().items()})
            )
        if self.rank > 0:
            self.set_logger(Logger(folder=None, output_formats=[]))
        self._collector = self._make_collector(self.env)
        # SB3's reset doubles as the first batch's, so a run resets its envs alike however it is cut into pieces.
        self._last_obs = None
        seeds = next(self._budget(self.n_steps).rounds(self.env.num_envs, self._batch_rng(), self._seeded)).seeds
        self._collector.seed(seeds)
        self._normalizer = NormalizerSnapshot(self.env)
        total_timesteps, callback = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, tb_log_name)
        self._collector.unplayed = (seeds, self._last_obs)
        if progress_bar and self.rank == 0:
            bar = ProgressBar()
            bar.init_callback(self)
            callback = CallbackList([callback, bar])
            callback.model = self
        return total_timesteps, callback

    def _make_collector(self, env: VecEnv) -> Collector:
        use_masks = self.actor.masked and self._use_masking
        return Collector(env, self.actor, self.max_episode_steps, use_masks, self.bootstrap_truncated)

    @property
    def _seeded(self) -> bool:
        return self.seed is not None or self._ranks.count > 1

    def _batch_rng(self) -> np.random.Generator:
        """Each batch has its own stream, so a saved model needs only their count to go on exactly."""
        return np.random.default_rng([self._entropy, self.rank, self.n_batches])

    def _budget(self, n_steps: int) -> Budget:
        """This rank's share of the next batch."""
        baseline, ranks, n_episodes = self.fitted_baseline, self._ranks, self.n_episodes
        size = baseline.group_size or 1
        if n_episodes is None and (baseline.compares_episodes or baseline.group_size):
            # A count that followed the episodes' lengths would bias such a baseline, so earlier batches set it.
            per_env = ceil(n_steps / self.typical_length / size) if self.typical_length else 1
            n_episodes = max(2, per_env * size * self.n_envs * ranks.count)
        return Budget(
            n_steps,
            n_episodes and ranks.share(n_episodes // size) * size,
            baseline.group_size,
            baseline.greedy_reference,
        )

    def collect_rollouts(self, env: VecEnv, callback: BaseCallback, rollout_buffer: Any, n_rollout_steps: int) -> bool:
        """Fill the buffer with whole episodes, their returns and their advantages. False if a callback stopped that."""
        with self._collector.attach(callbacks=not does_nothing(callback)):
            rollout_buffer.reset()
            callback.update_locals({"env": env, "rollout_buffer": rollout_buffer, "n_rollout_steps": n_rollout_steps})
            callback.on_rollout_start()
            budget, rng = self._budget(n_rollout_steps), self._batch_rng()
            self.n_batches += 1
            start = self.num_timesteps
            episodes = self._collector.collect(
                budget, rng, self._seeded, self._step_hook(callback), self.gamma, self.estimator
            )

            n_stopped, n_stepped = self._ranks.total(episodes is None, self.num_timesteps - start)
            self.num_timesteps = start + int(n_stepped)
            self._normalizer.pool(self._ranks)
            if episodes is None or n_stopped:
                return False
            self._report(episodes, n_stepped, rng)
            rollout_buffer.fill(episodes, self.fitted_baseline.checked_prediction(episodes), self.actor.log_probs)
            callback.on_rollout_end()
        return True

    def _step_hook(self, callback: BaseCallback) -> StepHook:
        n_envs, steps = self.n_envs, count()
        self._last_episode_starts = np.ones(n_envs, bool)

        def count_steps(*_: Any) -> bool:
            self.num_timesteps += n_envs
            return True

        def call_back(
            obs: Any, masks: Any, actions: Any, clipped: Any, new_obs: Any, rewards: Any, dones: Any, infos: Any
        ) -> bool:
            self.num_timesteps += n_envs
            self._last_obs = obs
            step = {
                "obs": obs,
                "action_masks": masks,
                "actions": actions.reshape(clipped.shape),
                "clipped_actions": clipped,
                "n_steps": next(steps),
            }
            step.update(new_obs=new_obs, rewards=rewards, dones=dones, infos=infos)
            callback.update_locals(step)
            go_on = callback.on_step()
            self._last_obs, self._last_episode_starts = new_obs, dones
            return go_on

        return count_steps if does_nothing(callback) else call_back

    def _report(self, episodes: Episodes, n_stepped: float, rng: np.random.Generator) -> None:
        """Training statistics cover the episodes that are learned from, and no others."""
        assert self.ep_info_buffer is not None and self.ep_success_buffer is not None
        window, statistics = ceil(self._stats_window_size / self._ranks.count), episodes.statistics
        if self.n_envs > 1:
            # The last episodes to start or to end are the longer ones, so the window gets a random choice.
            statistics = [statistics[index] for index in rng.permutation(len(statistics))[:window]]
        n_used = episodes.n_steps + (episodes.references.n_steps if episodes.references else 0)
        shares = self._ranks.gather((statistics[-window:], episodes.n_episodes, n_used))
        for row in zip_longest(*(share[0] for share in shares)):
            for summary, success in filter(None, row):
                self.ep_info_buffer.extend([] if summary is None else [summary])
                self.ep_success_buffer.extend([] if success is None else [success])
        self.logger.record("rollout/episodes_per_update", sum(share[1] for share in shares))
        self.logger.record("rollout/discarded_fraction", 1 - sum(share[2] for share in shares) / n_stepped)

    def train(self) -> None:
        """Make one update from what the buffer holds."""
        buffer, ranks, progress = self.rollout_buffer, self._ranks, self._current_progress_remaining
        episodes = buffer.episodes
        returns, advantages = (np.asarray(array, np.float64).ravel() for array in (buffer.returns, buffer.advantages))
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
        score, entropy, returns_sum = ranks.total(score, entropy, returns.sum())
        norm = gradient.norm().item()
        if not np.isfinite(norm + returns_sum):
            raise ValueError(
                "The gradient is not finite, so no update was made. Look for enormous rewards or observations, or "
                "for a NaN from the policy, the baseline or a callback."
            )
        if self.max_grad_norm is not None and norm > self.max_grad_norm:
            gradient *= self.max_grad_norm / norm

        if self._n_updates == 1 and self.fitted_baseline.learns:
            # The first gradient had no fitted baseline. Its size would haunt Adam's moments for hundreds of updates.
            self.policy.optimizer.state.clear()
        # Before the step, since a baseline may need the policy that sampled these episodes.
        episodes.returns = returns
        for learner in filter(None, (self.fitted_baseline, self._critic)):
            learner.fit(episodes)
        logged = self._update_rule.apply(
            Step(self.actor, objective, gradient, self.lr_schedule(progress), progress, ranks)
        )
        self.typical_count += 0.2 * (n_episodes - self.typical_count) if self.typical_count else n_episodes
        self.typical_length = n_steps / n_episodes
        self._n_updates += 1
        self._log_update(returns, policy_loss=-score, entropy=entropy / n_steps, grad_norm=norm, **logged)

    def _divisor(self, n_episodes: float, n_steps: float) -> float:
        if self.average_over == "steps":
            return n_steps
        # Under n_steps, long episodes make the count small. Dividing by it would favour them.
        count_was_fixed = self._budget(self.n_steps).n_episodes is not None
        return n_episodes if count_was_fixed else self.typical_count or n_episodes

    def _log_update(self, returns: np.ndarray, **figures: float) -> None:
        bias, error = self._ranks.moments(returns - self.rollout_buffer.values.ravel())
        _, spread = self._ranks.moments(returns)
        figures["value_loss"] = bias**2 + error**2
        figures["explained_variance"] = 1 - (error / spread) ** 2 if spread else np.nan
        figures["entropy_loss"] = -figures["entropy"]
        if hasattr(self.policy, "log_std"):
            figures["std"] = self.policy.log_std.exp().mean().item()
        for name, value in figures.items():
            self.logger.record(f"train/{name}", value)
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")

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
        if self.actor.masked:
            if action_masks is None and hasattr(observation, "action_masks"):
                action_masks = observation.action_masks()  # from the Zoo, which never passes masks
            return self.policy.predict(observation, state, episode_start, deterministic, action_masks)  # type: ignore[call-arg]
        require.that(action_masks is None, "action_masks", "None unless the policy is maskable", action_masks)
        if self.use_sde and not deterministic:
            first = next(iter(by_key(self.policy.obs_to_tensor(observation)[0]).values()))
            self.policy.reset_noise(len(first))  # new noise at every step, as in training
        return self.policy.predict(observation, state, episode_start, deterministic)
