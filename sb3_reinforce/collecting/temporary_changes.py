"""Every change that training makes to the user's envs and wrappers. Each is undone when its ``with`` block ends."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecEnvWrapper, VecNormalize

from sb3_reinforce.collecting import random_states
from sb3_reinforce.observations import by_key

_ABSENT = object()


class Replaced:
    """Sets attributes, given as (object, name, value). It can be entered again, and is cheap enough for each step."""

    def __init__(self, *changes: tuple[Any, str, Any]) -> None:
        self.changes = [(vars(owner), name, value) for owner, name, value in changes]

    def __enter__(self) -> None:
        self.before = [(attributes, name, attributes.get(name, _ABSENT)) for attributes, name, _ in self.changes]
        for attributes, name, value in self.changes:
            attributes[name] = value

    def __exit__(self, *_: Any) -> None:
        for attributes, name, value in self.before:
            if value is _ABSENT:
                del attributes[name]
            else:
                attributes[name] = value


def wrappers_of(env: VecEnv) -> list[VecEnvWrapper]:
    """From the outside in."""
    return [env, *wrappers_of(env.venv)] if isinstance(env, VecEnvWrapper) else []


class _DrivenVecEnv:
    """What the innermost wrapper sees: its ``VecEnv``, with a driver's reset and step."""

    def __init__(self, driver: Any) -> None:
        self._base, self.reset, self.step = driver.base, driver.reset, driver.step

    def __getattr__(self, name: str) -> Any:
        return getattr(self._base, name)

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> Any:
        return self.step(self._actions)


def driven_by(env: VecEnv, driver: Any, count_observations: bool = True) -> Replaced:
    """Put the driver beneath the wrappers, and keep the rows of waiting envs out of ``VecNormalize``'s statistics."""
    wrappers = wrappers_of(env)
    if driver is None or not wrappers:
        return Replaced()

    def update(statistics: RunningMeanStd, rows: Callable[[], list[int]], batch: np.ndarray) -> None:
        if counted := rows():
            type(statistics).update(statistics, batch if len(counted) == len(batch) else batch[counted])

    def observed() -> list[int]:
        return driver.playing if count_observations else []

    changes: list[tuple[Any, str, Any]] = [(wrappers[-1], "venv", _DrivenVecEnv(driver))]
    for wrapper in wrappers:
        if isinstance(wrapper, VecNormalize):
            changes.append((wrapper.ret_rms, "update", partial(update, wrapper.ret_rms, lambda: driver.rewarded)))
            for each in by_key(vars(wrapper).get("obs_rms", {})).values():
                changes.append((each, "update", partial(update, each, observed)))
    return Replaced(*changes)


@contextmanager
def early_resets_allowed(base: VecEnv, envs: set[int]) -> Iterator[None]:
    """These envs may be in the middle of an episode, where a strict ``Monitor`` would refuse to reset them."""
    strict = []
    if envs and isinstance(base, DummyVecEnv | SubprocVecEnv):
        monitored = np.flatnonzero(base.env_is_wrapped(Monitor)).tolist()
        allowed = base.get_attr("allow_early_resets", monitored)
        strict = [env for env, allows in zip(monitored, allowed, strict=True) if not allows]
    if strict:
        base.env_method("set_wrapper_attr", "allow_early_resets", True, indices=strict)
    try:
        yield
    finally:
        if strict:
            base.env_method("set_wrapper_attr", "allow_early_resets", False, indices=strict)


class _ReportingMethod:
    """A method that reports its calls. A copy or a pickle of it is the plain method."""

    def __init__(self, method: Callable[..., Any], report: Callable[..., None]) -> None:
        self.method, self.report = method, report

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.report(*args, **kwargs)
        return self.method(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (self.method,)


def calls_reported(base: VecEnv, reports: dict[str, Callable[..., None]]) -> Replaced:
    """Report the calls of the VecEnv's methods of these names."""
    return Replaced(*((base, name, _ReportingMethod(getattr(base, name), report)) for name, report in reports.items()))


@contextmanager
def left_as_found(env: VecEnv, raw_rewards: bool = False) -> Iterator[None]:
    """For episodes that are only measured, and that later training must not notice."""
    switched_off = ("training", "norm_reward") if raw_rewards else ("training",)
    normalizers = [each for each in wrappers_of(env) if isinstance(each, VecNormalize)]
    attributes: dict[Any, Any] = vars(env.unwrapped)
    pending = {name: list(attributes[name]) for name in ("_seeds", "_options") if name in attributes}
    states = random_states.read(env)
    try:
        with Replaced(*((each, name, False) for each in normalizers for name in switched_off)):
            yield
    finally:
        attributes.update(pending)
        random_states.restore(env, states)
