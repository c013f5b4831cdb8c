"""Reads a config as people mean it. YAML takes ``1e-3``, ``None`` and ``nn.ReLU`` for text."""

import ast
import importlib
import inspect
import pkgutil
import re
import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml  # type: ignore[import-untyped]
from rl_zoo3.utils import linear_schedule

from sb3_reinforce import argument_checks as check
from sb3_reinforce.compat.keywords import PPO_AND_A2C_KEYWORDS
from sb3_reinforce.options import OPTION_NAMES, overridden
from sb3_reinforce.reinforce import DEFAULT_TIMESTEPS, REINFORCE

WORDS = {"none": None, "null": None, "true": True, "false": False}
NUMBER = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
COUNTS = re.compile(r"n_\w+|\w+_(steps|size|iterations|minibatches)|frame_stack|k")
# The short names that the Zoo offers inside policy_kwargs: "dict(...)".
ZOO_IMPORTS = {
    "nn": "torch.nn",
    "th": "torch",
    "RMSpropTFLike": "stable_baselines3.common.sb2_compat.rmsprop_tf_like.RMSpropTFLike",
}
# These go to the user's own code, for which "1e-3" may really be text.
PASSED_THROUGH = {"env_kwargs", "env_wrapper", "vec_env_wrapper", "callback", "monitor_kwargs"}
OPTIONAL_ZOO_SETTINGS = {*PASSED_THROUGH, "normalize", "frame_stack"}
SETTINGS = {
    *inspect.signature(REINFORCE).parameters,
    *PPO_AND_A2C_KEYWORDS,
    *OPTIONAL_ZOO_SETTINGS,
    "n_timesteps",
    "n_envs",
}


def read_entry(source: str, env_id: str, is_atari: bool) -> tuple[str, dict[str, Any]]:
    """The name and the content of this env's entry in a YAML file, a Python file or a module."""
    entries = _read(source)
    entries = entries if isinstance(entries, dict) else {}
    name = env_id if env_id in entries else "atari" if is_atari else "default"
    entry = entries.get(name)
    # A setting at the top level would have no effect, unless it is there as a YAML anchor that the entry uses.
    used = entry.items() if isinstance(entry, dict) else ()
    stray = [key for key, value in entries.items() if key in SETTINGS and (key, value) not in used]
    if stray or not isinstance(entry, dict):
        raise ValueError(
            f"{source} must map {env_id} or {'atari' if is_atari else 'default'} to its settings, indented below it. "
            + (f"These are not: {', '.join(stray)}." if stray else f"Its entries are {list(entries)}.")
        )
    return name, entry


def clean(entry: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """One env's settings as plain values, with the changes from the command line or from a study's trial."""
    entry, changes = ({key: _value(key, value) for key, value in each.items()} for each in (entry, changes))
    if isinstance(changed := changes.get("update_kwargs"), dict) and "target_kl" in changed:
        entry.pop("target_kl", None)  # It is another spelling of the same setting, and would win over the change.
    entry = overridden({"policy": "MlpPolicy", "n_timesteps": DEFAULT_TIMESTEPS, **entry}, changes)
    # None is the default of these, and the Zoo fails where it is written out.
    optional = {*OPTIONAL_ZOO_SETTINGS, "learning_rate", "gamma"}
    entry = {key: value for key, value in entry.items() if value is not None or key not in optional}
    for name in ("n_timesteps", "n_envs", "frame_stack"):
        check.count(name, entry.get(name, 1))
    check.that(isinstance(entry["policy"], str), "policy", "the name of a policy", entry["policy"])
    return entry


def for_training(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings with the schedules and the classes that their text names."""
    settings = _converted(_schedule, settings, {*OPTION_NAMES, "target_kl"})
    if isinstance(given := settings.get("policy_kwargs"), dict):
        settings["policy_kwargs"] = {key: _class(key, value) for key, value in given.items()}
    return settings


def for_saving(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings for config.yml. A lambda, or a class that a Python config defines, would make it unreadable."""
    return _converted(_yaml_safe, settings, {*OPTION_NAMES, "target_kl", "policy_kwargs"})


def _read(source: str) -> Any:
    suffix = Path(source).suffix.lower()
    if suffix in (".yml", ".yaml"):
        with open(source, "rb") as file:
            return yaml.safe_load(file)
    return (runpy.run_path(source) if suffix == ".py" else vars(importlib.import_module(source))).get("hyperparams")


def _converted(convert: Callable[[str, Any], Any], settings: dict[str, Any], keys: set[str]) -> dict[str, Any]:
    """Applies ``convert(key, value)`` to the values under these keys, and to those in their nested mappings."""

    def visit(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: visit(str(name), item) for name, item in value.items()}
        return convert(key, value)

    return {key: visit(key, value) if key in keys else value for key, value in settings.items()}


def _value(key: str, value: Any) -> Any:
    """The number, constant or mapping that a text spells."""
    if isinstance(value, str):
        text = value.strip()
        if text.lower() in WORDS:
            return WORDS[text.lower()]
        if key in ("baseline_kwargs", "update_kwargs", "objective_kwargs", "env_kwargs"):
            value = _literal_dict(key, text)
        elif NUMBER.fullmatch(text) and key not in PASSED_THROUGH:
            value = float(text)
    if isinstance(value, dict) and key not in PASSED_THROUGH:
        return {name: _value(str(name), item) for name, item in value.items()}
    if isinstance(value, list) and key not in PASSED_THROUGH:
        return [_value(key, item) for item in value]
    if isinstance(value, float) and value.is_integer() and COUNTS.fullmatch(key):
        return int(value)
    return value


def _literal_dict(key: str, text: str) -> dict[str, Any]:
    """Reads ``dict(a=1)``, as Zoo configs write it, and ``{"a": 1}``, without running any code."""
    try:
        node = ast.parse(text, mode="eval").body
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "dict" and not node.args:
            return {str(item.arg): ast.literal_eval(item.value) for item in node.keywords}
        return dict(ast.literal_eval(node))
    except (SyntaxError, TypeError, ValueError) as error:
        raise ValueError(
            f"{key} must be a mapping of plain values, such as dict(group_size=4), not {text!r}."
        ) from error


def _schedule(key: str, value: Any) -> Any:
    if not (isinstance(value, str) and (value.startswith("lin_") or key in ("learning_rate", "target_kl"))):
        return value
    start = value.removeprefix("lin_")
    check.that(bool(NUMBER.fullmatch(start)), key, "a number, or a linear schedule such as lin_0.001", value)
    # The Zoo converts the learning rate itself, and accepts only text or a number for it.
    return f"lin_{float(start)}" if key == "learning_rate" else linear_schedule(float(start))


def _class(key: str, value: Any) -> Any:
    if not (isinstance(value, str) and key in ("activation_fn", "features_extractor_class", "optimizer_class")):
        return value
    first, dot, rest = value.strip().partition(".")
    try:
        found = pkgutil.resolve_name(ZOO_IMPORTS.get(first, first) + dot + rest)
    except (AttributeError, ImportError, ValueError) as error:
        raise ValueError(f"{key} must name a class, as nn.ReLU or my_module.MyClass do, not {value!r}.") from error
    check.that(isinstance(found, type), key, "the name of a class", value)
    return found


def _yaml_safe(key: str, value: Any) -> Any:
    return value if isinstance(value, str | int | float | list | tuple | None) else repr(value)
