"""Checks of single arguments. Each error names the argument and what it takes."""

import difflib
import inspect
from annotationlib import Format
from collections.abc import Collection, Iterable, Mapping
from math import inf
from numbers import Integral, Real
from typing import Any

import numpy as np


def that(holds: bool, name: str, takes: str, value: Any) -> None:
    if not holds:
        raise ValueError(f"{name} must be {takes}, not {value!r}.")


def is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def positive(name: str, value: Any) -> None:
    that(is_number(value) and 0 < value < inf, name, "a number above 0", value)


def fraction(name: str, value: Any) -> None:
    that(is_number(value) and 0 <= value <= 1, name, "a number from 0 to 1", value)


def count(name: str, value: Any, least: int = 1) -> None:
    holds = is_number(value) and isinstance(value, Integral) and int(value) >= least
    that(holds, name, f"an integer of {least} or more", value)


def flag(name: str, value: Any) -> None:
    that(isinstance(value, bool | np.bool_), name, "True or False", value)


def mapping(name: str, value: Any) -> None:
    that(isinstance(value, Mapping | None), name, "a dict or None", value)


def schedule(name: str, value: Any) -> None:
    holds = callable(value) or (is_number(value) and 0 <= value < inf)
    that(holds, name, "a number of 0 or more, or a function of the remaining progress", value)


def choice(name: str, value: Any, choices: Collection[Any], otherwise: str = "") -> None:
    holds = (value is None or isinstance(value, str)) and value in choices
    that(holds, name, f"one of {', '.join(map(repr, choices))}{otherwise}", value)


def parameters_of(function: Any) -> Mapping[str, inspect.Parameter]:
    """A user's annotations are left as text, since they may name what is imported only for type checking."""
    return inspect.signature(function, annotation_format=Format.STRING).parameters


def keywords_of(function: Any, owner: str, given: Iterable[str]) -> None:
    """That a function or a class takes these keywords."""
    parameters = parameters_of(function)
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        known_keywords(owner, given, parameters)


def known_keywords(owner: str, given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            close = difflib.get_close_matches(str(name), known, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"It takes: {', '.join(known) or 'none'}."
            raise TypeError(f"{owner} got an unexpected keyword {name!r}. {hint}")
