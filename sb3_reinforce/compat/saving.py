"""Which of a model's attributes are saved, and what becomes of them when a file is loaded."""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.utils import check_for_correct_spaces
from stable_baselines3.common.vec_env import VecEnv

from sb3_reinforce import scoring
from sb3_reinforce.compat import keywords
from sb3_reinforce.options import overridden, without_optimizer
from sb3_reinforce.policies.pointer import PointerPolicy

_REBUILT = ["_options", "_policy", "actor", "_update_rule", "lr_schedule", "_stream_seed"]
_REBUILT += ["_fresh_optimizer_state", "_stock_optimizer", "_stock_schedule"]
_IN_THE_TRAINING_STATE = ["fitted_baseline", "_critic", "n_batches", "_history", "_experience", "_as_built"]
_IN_THE_TRAINING_STATE += ["_mask_source"]
_OF_THIS_PROCESS = ["distributed", "use_masking", "_auto_device", "_ranks", "_resuming", "_collector", "_weight_watch"]
_OF_THIS_PROCESS += ["_has_warned_of_masks", "_env_id", "_symptoms"]
_OF_THE_LAST_BATCH = ["_plan", "_last_obs", "_last_original_obs", "_last_episode_starts"]
# If PPO loads the file, it should keep its own values of these.
_UNUSED_HERE = ["gae_lambda", "vf_coef", "sde_sample_freq", "rollout_buffer_class", "rollout_buffer_kwargs"]
NOT_SAVED = _REBUILT + _IN_THE_TRAINING_STATE + _OF_THIS_PROCESS + _OF_THE_LAST_BATCH + _UNUSED_HERE

# The key under which our optimizer's state travels inside that of a fresh optimizer. torch ignores it.
OUR_OPTIMIZER = "reinforce"


def fit_to_env(settings: dict[str, Any], state: dict[str, Any] | None, env: VecEnv) -> None:
    """Edit what was saved so that it goes on in this env, or raise if it cannot."""
    if state and issubclass(settings["policy_class"], PointerPolicy) and env.action_space != settings["action_space"]:
        # Its weights suit any number of candidates, but what the baselines have learned does not.
        settings |= {"observation_space": env.observation_space, "action_space": env.action_space}
        state |= {"baseline": {}, "critic": None}
        settings["best_episode"] = None
    check_for_correct_spaces(env, settings["observation_space"], settings["action_space"])
    settings["n_envs"] = env.num_envs


def settings_after_load(saved: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """The saved attributes and options, overridden by the keywords of ``load``."""
    for name, network_part in (("policy_kwargs", without_optimizer), ("use_sde", bool)):
        if network_part(changes.get(name, saved[name])) != network_part(saved[name]):
            raise ValueError(f"{name}={changes[name]} would not fit the saved network, whose {name} is {saved[name]}.")
    own = {name: value for name, value in changes.items() if name not in keywords.PPO_AND_A2C_KEYWORDS}
    if "stats_window_size" in own:
        own.update(_stats_window_size=own.pop("stats_window_size"), ep_info_buffer=None)
    if not own.get("policy_kwargs"):
        own.pop("policy_kwargs", None)
    if not scoring.is_same(saved["reward_fn"], own.get("reward_fn", saved["reward_fn"])):
        own["best_episode"] = None  # its total is of other rewards
    return overridden(saved, own)


@contextmanager
def global_generators_kept(wanted: bool) -> Iterator[None]:
    """A model may be loaded at any time, as an opponent for instance. That must not restart others' random numbers."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with th.random.fork_rng(range(th.cuda.device_count()) if th.cuda.is_initialized() else [], enabled=wanted):
            yield
    finally:
        if wanted:
            random.setstate(python)
            np.random.set_state(numpy)


def optimizer_state_to_load(own: dict[str, Any], offered: Any) -> dict[str, Any]:
    """Our state from the ``"policy.optimizer"`` entry that is offered, if it has one that fits. Else an empty one."""
    if not (isinstance(offered, Mapping) and {"state", "param_groups"} <= offered.keys()):
        raise ValueError('"policy.optimizer" must be an optimizer\'s state_dict(), with "state" and "param_groups".')
    theirs = offered.get(OUR_OPTIMIZER)
    # A plain state_dict() is taken too, unless it is PPO's Adam, which differs from ours only in its epsilon.
    if not theirs and offered["state"] and offered["param_groups"][0].get("eps") == own["param_groups"][0].get("eps"):
        theirs = offered
    # Optimizers of one kind have the same settings, apart from those that new versions of torch add.
    keys = {"betas", "alpha", "momentum", "nesterov", "rho", "lr_decay"}
    if theirs and keys & set(theirs["param_groups"][0]) == keys & set(own["param_groups"][0]):
        return deepcopy(theirs)  # torch would share its tensors
    return {**own, "state": {}}
