"""Which of a model's attributes are saved, and what becomes of them when a file is loaded."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from sb3_reinforce.compat import keywords
from sb3_reinforce.options import overridden, without_optimizer

NOT_SAVED = (
    # Saved in members of their own, or rebuilt from the options.
    *("_options", "_policy", "actor", "fitted_baseline", "_critic", "_update_rule", "_unused_optimizer", "lr_schedule"),
    *("n_batches", "_history", "_stream_seed", "_resuming"),
    # These belong to the running process or to its last batch.
    *("distributed", "use_masking", "_auto_device", "_ranks", "_collector", "_plan"),
    *("_weight_watch"),
    *("_last_obs", "_last_original_obs", "_last_episode_starts"),
    # Unused here. If PPO loads the file, it should keep its own values.
    *("gae_lambda", "vf_coef", "sde_sample_freq", "rollout_buffer_class", "rollout_buffer_kwargs"),
)

# The key under which our optimizer's state travels inside an unused optimizer's. torch ignores it.
OUR_OPTIMIZER = "reinforce"


def settings_after_load(saved: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """The saved attributes and options, overridden by the keywords of ``load``."""
    for name, of_the_network in (("policy_kwargs", without_optimizer), ("use_sde", bool)):
        if of_the_network(changes.get(name, saved[name])) != of_the_network(saved[name]):
            raise ValueError(f"{name}={changes[name]} would not fit the saved network, whose {name} is {saved[name]}.")
    own = {name: value for name, value in changes.items() if name not in keywords.OF_PPO_AND_A2C}
    if "stats_window_size" in own:
        own.update(_stats_window_size=own.pop("stats_window_size"), ep_info_buffer=None)
    if not own.get("policy_kwargs"):
        own.pop("policy_kwargs", None)
    return overridden(saved, own)


def optimizer_state_to_load(own: dict[str, Any], offered: Any) -> dict[str, Any]:
    """Our state from the ``"policy.optimizer"`` entry that is offered, if it has one that fits. Else an empty one."""
    if not (isinstance(offered, Mapping) and {"state", "param_groups"} <= offered.keys()):
        raise ValueError('"policy.optimizer" must be an optimizer\'s state_dict(), with "state" and "param_groups".')
    theirs = offered.get(OUR_OPTIMIZER)
    # Optimizers of one kind have the same settings, apart from those that new versions of torch add.
    telling = {"betas", "alpha", "momentum", "nesterov", "rho", "lr_decay"}
    if theirs and telling & set(theirs["param_groups"][0]) == telling & set(own["param_groups"][0]):
        return deepcopy(theirs)  # torch would share its tensors
    return {**own, "state": {}}
