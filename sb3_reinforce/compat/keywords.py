"""The keywords of PPO and A2C that REINFORCE does not have itself."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch as th
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer

from sb3_reinforce import argument_checks as check
from sb3_reinforce.options import KL_RULES, Options, rule_of

# Each with the values that describe what REINFORCE does anyway, and so need no warning.
PPO_AND_A2C_KEYWORDS: dict[str, tuple[Any, ...]] = {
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


def apply_to_settings(settings: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings, with those of the given keywords that have a meaning here. One warning names the others."""
    settings = dict(settings)
    keywords = {name: value for name, value in given.items() if name in PPO_AND_A2C_KEYWORDS}
    if keywords.get("target_kl") is not None and rule_of(settings, bool(keywords.get("use_rms_prop"))) in KL_RULES:
        check.mapping("update_kwargs", settings["update_kwargs"])
        settings["update_kwargs"] = {**(settings["update_kwargs"] or {}), "target_kl": keywords.pop("target_kl")}
    check.flag("use_rms_prop", keywords.get("use_rms_prop", False))
    if settings["update"] in (None, "gradient") and keywords.pop("use_rms_prop", False):
        optimizer_kwargs = {"alpha": 0.99, "eps": keywords.pop("rms_prop_eps", 1e-5)}
        if "optimizer_class" not in (policy_kwargs := settings["policy_kwargs"] or {}):
            optimizer = {"optimizer_class": th.optim.RMSprop, "optimizer_kwargs": optimizer_kwargs}
            settings["policy_kwargs"] = {**policy_kwargs, **optimizer}
    _warn_of([name for name, value in keywords.items() if value not in PPO_AND_A2C_KEYWORDS[name]])
    return settings


def without_target_kl(options: Options) -> Options:
    """For a policy that needs its optimizer, which shows only once it is built. A rule that is given is left alone."""
    if options.update is not None or "target_kl" not in (options.update_kwargs or {}):
        return options
    _warn_of(["target_kl"])
    others = {name: value for name, value in (options.update_kwargs or {}).items() if name != "target_kl"}
    return replace(options, update_kwargs=others or None)


def _warn_of(ignored: list[str]) -> None:
    if ignored:
        warnings.warn(
            f"REINFORCE ignores {', '.join(ignored)}: it makes one update from each batch of Monte Carlo returns.",
            stacklevel=4,
        )
