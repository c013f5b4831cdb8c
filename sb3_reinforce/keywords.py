"""The keywords of PPO and A2C that REINFORCE does not have itself."""

import warnings
from typing import Any

import torch as th
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer

from sb3_reinforce import requirements as require

# Each with the values that describe what REINFORCE does anyway, and so need no warning.
BORROWED: dict[str, tuple[Any, ...]] = {
    "batch_size": (None,),
    "n_epochs": (1,),
    "gae_lambda": (1,),
    "clip_range": (None,),
    "clip_range_vf": (None,),
    "vf_coef": (),
    "target_kl": (None,),
    "sde_sample_freq": (-1, 1),
    "use_rms_prop": (),
    "rms_prop_eps": (),
    "rollout_buffer_class": (None, RolloutBuffer, DictRolloutBuffer),
    "rollout_buffer_kwargs": (None, {}),
}


def adopt(settings: dict[str, Any], keywords: dict[str, Any]) -> None:
    """Write the keywords that have a natural meaning into ``settings``, and warn once of the others."""
    keywords = dict(keywords)
    update = settings["update"]
    if update == "natural" and keywords.get("target_kl") is not None:
        settings["update_kwargs"] = {**(settings["update_kwargs"] or {}), "target_kl": keywords.pop("target_kl")}
    require.flag("use_rms_prop", keywords.get("use_rms_prop", False))
    if update == "gradient":
        use_rms_prop = keywords.pop("use_rms_prop", None)
        if use_rms_prop:
            optimizer_kwargs = {"alpha": 0.99, "eps": keywords.pop("rms_prop_eps", 1e-5)}
            if "optimizer_class" not in settings["policy_kwargs"]:
                optimizer = {"optimizer_class": th.optim.RMSprop, "optimizer_kwargs": optimizer_kwargs}
                settings["policy_kwargs"] = {**settings["policy_kwargs"], **optimizer}
    ignored = [name for name, value in keywords.items() if value not in BORROWED[name]]
    if ignored:
        warnings.warn(
            f"REINFORCE ignores {', '.join(ignored)}: it makes one update from each batch of Monte Carlo returns.",
            stacklevel=3,
        )
