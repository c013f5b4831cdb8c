"""Checks on what an env returns, with errors that name the env and the step."""

import traceback
import warnings
from collections.abc import Callable
from math import isfinite
from typing import Any

import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_reinforce.episodes import Episodes
from sb3_reinforce.observations import by_key


def finite_check(env: VecEnv) -> Callable[[Any, np.ndarray, int], None]:
    """A function of (observations, rewards, step) that raises on NaN and inf, cheap enough for every step."""
    normalizer = unwrap_vec_normalize(env)
    vdot = np.vdot

    def search(observations: Any, rewards: np.ndarray, step: int) -> None:
        for key, array in (("reward", rewards), *by_key(observations).items()):
            finite = np.isfinite(array).all(axis=tuple(range(1, array.ndim)))
            if not finite.all():
                name = "reward" if array is rewards else "observation" + ("" if key is None else f"[{key!r}]")
                index = finite.argmin()
                value = next(value for value in np.ravel(array[index]) if not isfinite(value))
                raise ValueError(f"Non-finite {name} ({value}) from env {index} at step {step} of the batch.")

    def check(observations: Any, rewards: np.ndarray, step: int) -> None:
        # A sum is finite only if every number is. Python adds a few numbers fastest, and a dot product many.
        total = 0.0
        for array in (rewards, *observations.values()) if isinstance(observations, dict) else (rewards, observations):
            if array.size <= 32:
                total += sum(array.ravel().tolist())
            elif array.dtype.kind == "f":
                total += vdot(array, array)
        if not isfinite(total):
            search(observations, rewards, step)

    if normalizer is None:
        return check

    def check_raw_too(observations: Any, rewards: np.ndarray, step: int) -> None:
        # Normalising spreads a NaN to every env, and can clip an inf away.
        check(normalizer.old_obs, normalizer.old_reward if rewards.size else rewards, step)
        check(observations, rewards, step)

    return check_raw_too


def reward_as_number(reward: Any) -> float:
    """A reward may be any single number, also in an array or a tensor."""
    try:
        return float(reward.item() if hasattr(reward, "item") else reward)
    except TypeError, ValueError, RuntimeError:
        raise _bad_reward(reward) from None


def explain_bad_reward(error: Exception) -> None:
    """SB3's ``Monitor`` sees a reward before we do, and fails on a bad one without saying what it was."""
    frame, _ = list(traceback.walk_tb(error.__traceback__))[-1]
    if frame.f_code is Monitor.step.__code__ and "reward" in frame.f_locals:
        raise _bad_reward(frame.f_locals["reward"]) from error


def _bad_reward(reward: Any) -> ValueError:
    return ValueError(f"The env's step() returned the reward {reward!r}. Return one number, such as float(reward).")


def warn_of_unshared_starts(episodes: Episodes) -> None:
    assert episodes.groups is not None
    leaders = episodes.references or episodes
    leader_rows = leaders.first_steps[np.searchsorted(leaders.groups, episodes.groups)]  # type: ignore[arg-type]
    for key, array in by_key(episodes.observations).items():
        if not np.array_equal(array[episodes.first_steps], by_key(leaders.observations)[key][leader_rows]):
            warnings.warn(
                "The baseline compares episodes from one start, but reset(seed=...) gave different first observations "
                "for one seed. The gradient is still unbiased, but noisier. Draw the start from the env's np_random.",
                stacklevel=1,
            )
