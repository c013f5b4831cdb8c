"""Hooks REINFORCE into the installed Zoo. Other algorithms pass through unchanged."""

import sys
import warnings
from collections import OrderedDict
from pathlib import Path
from pprint import pformat
from typing import Any

import optuna
import rl_zoo3
from rl_zoo3 import hyperparams_opt, utils
from rl_zoo3.exp_manager import ExperimentManager
from stable_baselines3.common.vec_env import VecEnv

from sb3_reinforce.collecting.masks import VecActionMasks
from sb3_reinforce.collecting.tuples import without_tuples
from sb3_reinforce.options import overridden
from sb3_reinforce.policies.named import POLICY_ALIASES, takes_masks
from sb3_reinforce.reinforce import REINFORCE
from sb3_reinforce.zoo import PRESETS, config, processes, search_space

NAME = "reinforce"
_zoo_read_hyperparameters = ExperimentManager.read_hyperparameters
_zoo_create_envs = ExperimentManager.create_envs
_zoo_maybe_normalize = ExperimentManager._maybe_normalize
_zoo_objective = ExperimentManager.objective
_zoo_create_test_env = utils.create_test_env


def install(n_processes: int) -> None:
    processes.install(NAME, n_processes)
    utils.ALGOS[NAME] = REINFORCE
    hyperparams_opt.HYPERPARAMS_SAMPLER[NAME] = search_space.sample
    hyperparams_opt.HYPERPARAMS_CONVERTER[NAME] = search_space.convert
    # The methods are replaced on the class, so that scripts which have already imported it get them too.
    ExperimentManager.read_hyperparameters = _read_hyperparameters  # type: ignore[method-assign]
    ExperimentManager.create_envs = _create_envs  # type: ignore[method-assign]
    ExperimentManager._maybe_normalize = _maybe_normalize  # type: ignore[method-assign]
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
    entry_name, entry = config.read_entry(self.config, self.env_name.gym_id, self._is_atari)
    settings = config.clean(entry, changes)
    if "env_kwargs" in settings and self.env_kwargs:
        settings["env_kwargs"] = self.env_kwargs  # As in the Zoo, --env-kwargs replaces them whole.
    if self.trained_agent:
        settings |= _earlier_normalization(Path(self.trained_agent).parent / self.env_name, settings)
    vars(self)["policy_name"] = settings["policy"]
    print(f"Settings from the entry {entry_name} of {self.config}:\n{pformat(settings)}")
    return config.for_training(settings), OrderedDict(sorted(config.for_saving(settings).items()))


def _earlier_normalization(folder: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """The Zoo goes on with an earlier run's statistics whatever the config says, but saves them only if it says so."""
    normalize = utils.get_saved_hyperparams(str(folder))[0].get("normalize") or (folder / "vecnormalize.pkl").exists()
    if normalize and not settings.get("normalize", True):
        warnings.warn("normalize stays on, because the model to continue was trained with it.", stacklevel=1)
    return {"normalize": normalize} if normalize else {}


def _create_envs(self: ExperimentManager, n_envs: int, eval_env: bool = False, no_log: bool = False) -> VecEnv:
    env = _zoo_create_envs(self, n_envs, eval_env, no_log)
    # The training env is wrapped too, because EvalCallback expects the same wrappers around both envs.
    return _with_masks(env, vars(self).get("policy_name")) if self.algo == NAME else env


def _maybe_normalize(self: ExperimentManager, env: VecEnv, eval_env: bool) -> VecEnv:
    """The Zoo calls this after the config's wrappers and before its own, which cannot take tuples."""
    return _zoo_maybe_normalize(self, without_tuples(env) if self.algo == NAME else env, eval_env)


def _objective(self: ExperimentManager, trial: optuna.Trial) -> float:
    try:
        return _zoo_objective(self, trial)
    except ValueError as error:
        if self.algo != NAME:
            raise
        # A sampled option may conflict with the config. The Zoo prunes a trial only for errors during training.
        raise optuna.TrialPruned(str(error)) from error


def _create_test_env(*args: Any, **kwargs: Any) -> VecEnv:
    settings = kwargs.get("hyperparams") or {}
    if settings:  # tuples are flattened at the same place as in training
        own, flatten = settings.get("vec_env_wrapper") or [], f"{without_tuples.__module__}.{without_tuples.__name__}"
        settings["vec_env_wrapper"] = [*(own if isinstance(own, list) else [own]), flatten]
    return _with_masks(_zoo_create_test_env(*args, **kwargs), settings.get("policy"))


def _with_masks(env: VecEnv, policy_name: Any) -> VecEnv:
    """The Zoo never passes masks to ``predict``. Those in an info show only after a reset, so the name decides."""
    is_maskable = takes_masks(POLICY_ALIASES.get(policy_name, object))
    return VecActionMasks(env) if is_maskable or env.has_attr("action_masks") else env
