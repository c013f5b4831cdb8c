"""Hooks REINFORCE into the installed Zoo. Other algorithms pass through unchanged."""

import io
import sys
from collections import OrderedDict
from contextlib import redirect_stdout
from copy import copy
from pathlib import Path
from pprint import pformat
from typing import Any

import optuna
import rl_zoo3
from rl_zoo3 import hyperparams_opt, utils
from rl_zoo3.exp_manager import ExperimentManager
from stable_baselines3.common.vec_env import VecEnv

from sb3_reinforce.options import overridden
from sb3_reinforce.reinforce import REINFORCE
from sb3_reinforce.zoo import PRESETS, config, search_space
from sb3_reinforce.zoo.masks import with_masks

NAME = "reinforce"
_zoo_read_hyperparameters = ExperimentManager.read_hyperparameters
_zoo_create_envs = ExperimentManager.create_envs
_zoo_objective = ExperimentManager.objective
_zoo_create_test_env = utils.create_test_env


def install() -> None:
    utils.ALGOS[NAME] = REINFORCE
    hyperparams_opt.HYPERPARAMS_SAMPLER[NAME] = search_space.sample
    hyperparams_opt.HYPERPARAMS_CONVERTER[NAME] = search_space.convert
    # Changed on the class, so that scripts which imported it earlier follow.
    ExperimentManager.read_hyperparameters = _read_hyperparameters  # type: ignore[method-assign]
    ExperimentManager.create_envs = _create_envs  # type: ignore[method-assign]
    ExperimentManager.objective = _objective  # type: ignore[method-assign]
    # Importing rl_zoo3.enjoy here would slow every command. If it is imported later, it takes the replaced function.
    for module in filter(None, (rl_zoo3, utils, sys.modules.get("rl_zoo3.enjoy"))):
        vars(module)["create_test_env"] = _create_test_env


def _read_hyperparameters(self: ExperimentManager) -> tuple[dict[str, Any], dict[str, Any]]:
    if self.algo != NAME:
        return _zoo_read_hyperparameters(self)
    if Path(self.config) == Path(rl_zoo3.__file__).parent / "hyperparams" / PRESETS.name:
        self.config = str(PRESETS)
    changes = dict(self.custom_hyperparams or {})
    if self.storage and self.study_name and self.trial_id is not None:
        changes = overridden(self.load_trial(self.storage, self.study_name, self.trial_id), changes)
    # The Zoo would merge the changes into the config without our rules for overriding, so it reads the config alone.
    reader = copy(self)
    reader.custom_hyperparams = reader.trial_id = None
    try:
        with redirect_stdout(io.StringIO()):  # it would print the settings without the changes
            entry, _ = _zoo_read_hyperparameters(reader)
    except (AttributeError, TypeError) as error:
        raise ValueError(
            f"{self.config} must map {self.env_name.gym_id} or default to its settings, indented below it."
        ) from error
    self.eval_env_kwargs = reader.eval_env_kwargs
    if self.trained_agent and "normalize" not in entry:
        # The Zoo goes on with the earlier run's statistics whatever the config says, but would not save them.
        earlier, _ = utils.get_saved_hyperparams(str(Path(self.trained_agent).parent / self.env_name))
        if earlier.get("normalize"):
            entry = {**entry, "normalize": earlier["normalize"]}
    entry = config.clean(entry, changes)
    print(f"Settings from {self.config}:\n{pformat(entry)}")
    return config.with_schedules(entry), OrderedDict(sorted(entry.items()))


def _create_envs(self: ExperimentManager, n_envs: int, eval_env: bool = False, no_log: bool = False) -> VecEnv:
    env = _zoo_create_envs(self, n_envs, eval_env, no_log)
    # The training env too, since EvalCallback wants the same wrappers around both.
    return with_masks(env) if self.algo == NAME else env


def _objective(self: ExperimentManager, trial: optuna.Trial) -> float:
    try:
        return _zoo_objective(self, trial)
    except ValueError as error:
        if self.algo != NAME:
            raise
        # A sampled option may not go with the config's. The Zoo prunes for that only once a model is built.
        raise optuna.TrialPruned(str(error)) from error


def _create_test_env(*args: Any, **kwargs: Any) -> VecEnv:
    return with_masks(_zoo_create_test_env(*args, **kwargs))
