"""Checks on what an env returns, with errors that name the env and the step."""

import traceback
import warnings
from collections.abc import Callable
from math import isfinite
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_reinforce.collecting.gymnasium_adapter import has_reset_steps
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


class MaskReader:
    """Fetches the allowed actions as an (envs, logits) array."""

    def __init__(self, env: VecEnv) -> None:
        if not env.has_attr("action_masks"):
            raise ValueError(
                "A maskable policy needs an env with an action_masks() method. Wrap the env in "
                "sb3_contrib.common.wrappers.ActionMasker, or call learn(use_masking=False)."
            )
        self.env = env
        space = env.action_space
        if isinstance(space, spaces.MultiBinary):
            sizes = np.full(space.n, 2)
        else:
            sizes = np.atleast_1d(space.nvec if isinstance(space, spaces.MultiDiscrete) else space.n)  # type: ignore[attr-defined]
        self.width, self.offsets = int(sizes.sum()), np.cumsum(sizes) - sizes

    def read(self, envs: list[int], step: int) -> np.ndarray:
        """One row for each of these envs."""
        found = self.env.env_method("action_masks", indices=None if len(envs) == self.env.num_envs else envs)
        try:
            masks = np.array(found, dtype=bool).reshape(len(envs), self.width)
        except ValueError:  # perhaps one array for each part of the action, of different sizes
            masks = np.array([self._joined(mask, env) for mask, env in zip(found, envs, strict=True)])
        possible = np.logical_or.reduceat(masks, self.offsets, axis=1)
        if np.count_nonzero(possible) < possible.size:
            for row in np.flatnonzero(~possible.all(axis=1)).tolist():
                if not (has_reset_steps(self.env) and self.env.unwrapped.awaiting_reset[envs[row]]):  # type: ignore[attr-defined]
                    raise ValueError(
                        f"The action mask of env {envs[row]} allows no action at step {step} of the batch."
                    )
                masks[row] = True  # its episode is over, and it will ignore the action
        return masks

    def _joined(self, mask: Any, env: int) -> np.ndarray:
        parts = mask if isinstance(mask, list | tuple | np.ndarray) else [mask]
        joined = np.concatenate([np.zeros(0), *map(np.ravel, parts)]).astype(bool)
        if len(joined) != self.width:
            raise ValueError(
                f"action_masks() of env {env} gave {len(joined)} entries; {self.env.action_space} needs {self.width}."
            )
        return joined


def reward_as_number(reward: Any) -> float:
    """A reward may be any single number, also in an array or a tensor."""
    try:
        return float(reward.item() if hasattr(reward, "item") else reward)
    except (TypeError, ValueError, RuntimeError):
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
