"""Builds a model's parts from its options, keeps them in step with those, and fits them into SB3's life cycle."""

import threading
from abc import abstractmethod
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from functools import partial
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from gymnasium.vector import VectorEnv
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.callbacks import BaseCallback, CallbackList
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_reinforce import fast_sampler, options
from sb3_reinforce.actors import make_actor
from sb3_reinforce.baselines import ValueBaseline
from sb3_reinforce.budget import Budget
from sb3_reinforce.buffer import DictEpisodeBuffer, EpisodeBuffer
from sb3_reinforce.callback_support import ProgressBar
from sb3_reinforce.collection import Collector
from sb3_reinforce.distributed import Ranks, TorchRanks
from sb3_reinforce.policies import is_stock
from sb3_reinforce.spaces import check_spaces
from sb3_reinforce.threads import SMALL_UPDATE, one_thread
from sb3_reinforce.updates import tune_adam
from sb3_reinforce.vec_env import GymnasiumVecEnv

# torch initialises weights from its global generator, so threads must seed and build in turn.
_BUILDING = threading.Lock()


class AssembledAlgorithm(OnPolicyAlgorithm):
    """The part of ``REINFORCE`` that sets things up."""

    rollout_buffer: EpisodeBuffer
    n_episodes: int | None
    typical_length: float
    baseline: Any
    baseline_kwargs: dict[str, Any] | None
    update: str
    update_kwargs: dict[str, Any] | None
    bootstrap_truncated: bool
    max_episode_steps: int
    distributed: bool
    _auto_device: bool
    _use_masking: bool
    _weights_follow = False  # from a file

    @staticmethod
    def _wrap_env(env: Any, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        env = GymnasiumVecEnv(env) if isinstance(env, VectorEnv) else maybe_make_env(env, verbose)
        check_spaces(env.observation_space, env.action_space)
        return OnPolicyAlgorithm._wrap_env(env, verbose, monitor_wrapper)

    def _setup_model(self) -> None:
        self._ranks = TorchRanks() if self.distributed else Ranks()
        self._check_options()
        self._setup_lr_schedule()
        with _BUILDING:
            self.set_random_seed(self.seed)
            policy = self._build_policy()
        small = self._auto_device and fast_sampler.supports(policy)
        self.device = self._ranks.claim_device(th.device("cpu") if small else self.device)
        self.policy = policy if policy.device == self.device else policy.to(self.device)
        self._sources: dict[str, Any] = {}
        self._collector: Collector | None = None
        self._refresh_parts(already_checked=True)
        buffer_class: Any = DictEpisodeBuffer if isinstance(self.observation_space, spaces.Dict) else EpisodeBuffer
        self.rollout_buffer = buffer_class(0, self.observation_space, self.action_space, self.device, gamma=self.gamma)

    def _build_policy(self) -> Any:
        sde: Any = {} if issubclass(self.policy_class, MaskableActorCriticPolicy) else {"use_sde": self.use_sde}
        build = partial(self.policy_class, self.observation_space, self.action_space, self.lr_schedule, **sde)
        if not (self._weights_follow and is_stock(self.policy_class)):
            return build(**self.policy_kwargs)
        # Orthogonal initialisation would be half of the time that a large MLP takes to load.
        policy = build(**{**self.policy_kwargs, "ortho_init": False})
        policy.ortho_init = self.policy_kwargs.get("ortho_init", True)
        return policy

    def _check_options(self) -> None:
        options.check_values(vars(self))
        baseline = options.make_baseline(self.baseline, self.baseline_kwargs)
        options.check_combinations(vars(self), baseline, self._ranks.count)

    def _current_sources(self) -> dict[str, Any]:
        baseline = (self.policy, self.baseline, copy(self.baseline_kwargs))
        update = (self.update, copy(self.update_kwargs))
        return {
            "actor": self.policy,
            "baseline": baseline,
            "critic": (baseline, self.bootstrap_truncated),
            "update": update,
        }

    def _refresh_parts(self, already_checked: bool = False) -> None:
        """Build each part anew whose options or policy have been assigned since it was built."""
        stale = [part for part, source in self._current_sources().items() if self._sources.get(part) != source]
        if not stale:
            return
        if not already_checked:
            self._check_options()
        if "actor" in stale:
            self.actor = make_actor(self.policy)
            self._new_optimizer = {**self.policy.optimizer.state_dict(), "state": {}}
            tune_adam(self.policy.optimizer, self.policy_kwargs.get("optimizer_kwargs") or {})
        if "baseline" in stale:
            self.fitted_baseline = options.make_baseline(self.baseline, self.baseline_kwargs)
            if options.is_custom(self.baseline):
                self.baseline, self.baseline_kwargs = self.fitted_baseline, None  # so that it is saved as it stands
        if "critic" in stale:
            needs_critic = self.bootstrap_truncated and not isinstance(self.fitted_baseline, ValueBaseline)
            self._critic = ValueBaseline() if needs_critic else None
        self._update_rule = options.make_update(self.update, self.update_kwargs, self.actor)
        self._bind_baselines()
        self._sources = self._current_sources()

    def _bind_baselines(self) -> None:
        for learner in filter(None, (self.fitted_baseline, self._critic)):
            learner.bind(self.actor, self._ranks)

    def _collector_settings(self, env: VecEnv) -> tuple[Any, ...]:
        return (
            env,
            self.actor,
            self.max_episode_steps,
            self.actor.masked and self._use_masking,
            self.bootstrap_truncated,
        )

    def _collector_for(self, env: VecEnv) -> Collector:
        settings = self._collector_settings(env)
        if self._collector is None or self._collector.settings != settings:
            self._collector = Collector(*settings)
        return self._collector

    def _threads_for_update(self) -> AbstractContextManager[None]:
        """One thread for a small MLP's update. Judged by the expected batch, so that all ranks round alike."""
        if th.get_num_threads() == 1 or options.is_custom(self.baseline) or not fast_sampler.supports(self.policy):
            return nullcontext()
        length = self.typical_length or 1
        n_steps = self.n_episodes * length if self.n_episodes else max(self.n_steps, length) * self.n_envs
        return one_thread(n_steps * sum(parameter.numel() for parameter in self.actor.parameters) <= SMALL_UPDATE)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_collector": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._bind_baselines()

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

    @property
    def _seeded(self) -> bool:
        return self.seed is not None or self._ranks.count > 1

    def _batch_rng(self) -> np.random.Generator:
        """Each batch has its own stream, so a saved model needs only their count to go on exactly."""
        return np.random.default_rng([self._entropy, self.rank, self.n_batches])

    @abstractmethod
    def _budget(self, n_steps: int) -> Budget: ...

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        assert self.env is not None
        self._check_options()
        self._refresh_parts(already_checked=True)
        if self.distributed:
            weights = {name: tensor.cpu() for name, tensor in self.policy.state_dict().items()}
            self.policy.load_state_dict(self._ranks.broadcast(weights))
        if self.rank > 0:
            self.set_logger(Logger(folder=None, output_formats=[]))

        # SB3's reset doubles as the first batch's, so a run resets its envs alike however it is cut into pieces.
        self._last_obs = self._collector = None
        collector = self._collector_for(self.env)
        first = next(self._budget(self.n_steps).rounds(self.env.num_envs, self._batch_rng(), self._seeded))
        collector.prepare_reset(first)
        total_timesteps, callback = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, tb_log_name)
        collector.unplayed = (first.seeds, self._last_obs)

        if progress_bar and self.rank == 0:
            bar = ProgressBar()
            bar.init_callback(self)
            callback = CallbackList([callback, bar])
            callback.model = self
        return total_timesteps, callback
