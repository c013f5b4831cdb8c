"""What ``-optimize`` searches over."""

from typing import Any

import optuna

from sb3_reinforce.options import overridden

BATCH_STEPS = 128, 8192  # the fewest and the most, over all envs


def sample(trial: optuna.Trial, n_actions: int, n_envs: int, additional_args: dict[str, Any]) -> dict[str, Any]:
    fewest, most = BATCH_STEPS
    trial.suggest_int("n_steps", max(1, fewest // n_envs), max(2, most // n_envs), log=True)
    trial.suggest_float("one_minus_gamma", 1e-3, 0.1, log=True)
    trial.suggest_categorical("baseline", ["linear", "value"])
    if trial.suggest_categorical("update", ["gradient", "adaptive", "natural"]) == "gradient":
        trial.suggest_float("learning_rate", 3e-4, 3e-2, log=True)
    else:
        trial.suggest_float("target_kl", 2e-3, 0.1, log=True)
        trial.suggest_float("damping", 1e-3, 0.3, log=True)
    return convert(trial.params)


def convert(sampled_params: dict[str, Any]) -> dict[str, Any]:
    """A trial's parameters as constructor arguments, which the Zoo lays over the config's."""
    options: dict[str, Any] = {"learning_rate": None, **sampled_params}
    options["gamma"] = 1 - options.pop("one_minus_gamma")
    options["update_kwargs"] = {name: options.pop(name) for name in ("target_kl", "damping") if name in options}
    options["target_kl"] = None  # One at the top level of the config would override the sampled one.
    # The config is not known here, so both choices count as changed.
    return overridden({"baseline": None, "update": None}, options)
