"""Reads a config's values as people mean them. YAML takes ``1e-3`` and ``None`` for text."""

import ast
import re
from typing import Any

from rl_zoo3.utils import linear_schedule

from sb3_reinforce import argument_checks as check
from sb3_reinforce.options import OPTION_NAMES, overridden
from sb3_reinforce.reinforce import DEFAULT_TIMESTEPS

WORDS = {"none": None, "null": None, "true": True, "false": False}
NUMBER = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
COUNTS = re.compile(r"n_\w+|\w+_(steps|size|iterations|minibatches)|frame_stack")
# These go to the user's own code, for which "1e-3" may really be text.
UNTOUCHED = {"env_kwargs", "env_wrapper", "vec_env_wrapper", "callback", "monitor_kwargs"}


def clean(entry: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """One env's settings as plain values, with the changes from the command line or from a study's trial."""
    entry, changes = ({key: _value(key, value) for key, value in each.items()} for each in (entry, changes))
    entry = overridden({"policy": "MlpPolicy", "n_timesteps": DEFAULT_TIMESTEPS, **entry}, changes)
    for name in ("n_timesteps", "n_envs"):
        check.count(name, entry.get(name, 1))
    check.that(isinstance(entry["policy"], str), "policy", "the name of a policy", entry["policy"])
    return entry


def with_schedules(entry: dict[str, Any]) -> dict[str, Any]:
    """``lin_0.01`` as a schedule, in all our options and not only in the Zoo's four keys."""
    return {key: _schedule(key, value) if key in OPTION_NAMES else value for key, value in entry.items()}


def _value(key: str, value: Any) -> Any:
    if isinstance(value, str):
        text = value.strip()
        if text.lower() in WORDS:
            return WORDS[text.lower()]
        if key in ("baseline_kwargs", "update_kwargs"):
            value = _literal_dict(key, text)
        elif NUMBER.fullmatch(text) and key not in UNTOUCHED:
            value = float(text)
    if isinstance(value, dict) and key not in UNTOUCHED:
        return {name: _value(str(name), item) for name, item in value.items()}
    if isinstance(value, float) and value.is_integer() and COUNTS.fullmatch(key):
        return int(value)
    return value


def _literal_dict(key: str, text: str) -> dict[str, Any]:
    """Both ``dict(a=1)``, the Zoo's habit, and ``{"a": 1}``."""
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
    if isinstance(value, dict):
        return {name: _schedule(name, item) for name, item in value.items()}
    if isinstance(value, str) and (value.startswith("lin_") or key == "learning_rate"):
        if not NUMBER.fullmatch(value.removeprefix("lin_")):
            raise ValueError(f"{key} must be a number, or a linear schedule such as lin_0.001, not {value!r}.")
        rate = float(value.removeprefix("lin_"))
        return f"lin_{rate}" if key == "learning_rate" else linear_schedule(rate)  # the Zoo converts that one
    return value
