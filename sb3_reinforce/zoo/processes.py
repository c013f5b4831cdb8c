"""A Zoo run on several cores. The Zoo's own process evaluates, saves and logs, and the others only train."""

import importlib
from copy import copy
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist
from rl_zoo3 import exp_manager
from rl_zoo3.exp_manager import ExperimentManager
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnv

from sb3_reinforce import argument_checks as check
from sb3_reinforce.compat.callbacks import ProgressBar
from sb3_reinforce.zoo import register

_zoo_create_callbacks = ExperimentManager.create_callbacks
_zoo_learn = ExperimentManager.learn


def install(algo: str, n_processes: int) -> None:
    check.count("--processes", n_processes)
    several = n_processes > 1

    def create_callbacks(self: ExperimentManager) -> None:
        if several and (self.algo != algo or self.optimize_hyperparameters):
            raise ValueError(f"--processes is for one run of {algo}. To try several settings at once, use --n-jobs.")
        # These callbacks count the steps of their own process alone.
        self.eval_freq, self.save_freq = (
            -(-steps // n_processes) if steps > 0 else steps for steps in (self.eval_freq, self.save_freq)
        )
        if self.algo == algo and self.show_progress:  # so would the Zoo's bar, which also counts envs that wait
            self.callbacks, self.show_progress = [ProgressBar(), *self.callbacks], False
        _zoo_create_callbacks(self)

    def learn(self: ExperimentManager, model: Any) -> None:
        without_callbacks = copy(self)
        without_callbacks.callbacks, without_callbacks.verbose = [], 0
        learn = partial(model.learn, n_processes=n_processes, make_env=partial(_helpers_envs, without_callbacks))
        _zoo_learn(self, SimpleNamespace(learn=learn, env=model.env))  # type: ignore[arg-type]

    ExperimentManager.create_callbacks = create_callbacks  # type: ignore[method-assign]
    ExperimentManager.learn = learn if several else _zoo_learn  # type: ignore[method-assign]


def _helpers_envs(manager: ExperimentManager) -> VecEnv:
    """Runs in a further process. Its Monitor files are numbered on from those of the ranks before it."""
    register()
    for package in getattr(manager.args, "gym_packages", ()):
        importlib.import_module(package)
    vars(exp_manager)["make_vec_env"] = partial(make_vec_env, start_index=dist.get_rank() * manager.n_envs)
    return manager.create_envs(manager.n_envs)
