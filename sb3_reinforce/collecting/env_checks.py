"""Checks on what an env returns, with errors that name the env and the step."""

from collections.abc import Callable
from math import isfinite
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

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
        # One NaN or inf spoils a sum of squares, and a dot product is the cheapest way to get one.
        squares = rewards.dot(rewards)
        for array in observations.values() if isinstance(observations, dict) else (observations,):
            if array.dtype.kind == "f":
                squares += vdot(array, array)
        if not isfinite(squares):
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
        self.env = env
        space = env.action_space
        if isinstance(space, spaces.MultiBinary):
            sizes = np.full(space.n, 2)
        else:
            sizes = np.atleast_1d(space.nvec if isinstance(space, spaces.MultiDiscrete) else space.n)  # type: ignore[attr-defined]
        self.width, self.offsets = int(sizes.sum()), np.cumsum(sizes) - sizes

    def read(self, running: dict[int, int], step: int) -> np.ndarray:
        masks = np.array(self.env.env_method("action_masks"), dtype=bool).reshape(self.env.num_envs, -1)
        if masks.shape[1] != self.width:
            raise ValueError(
                f"action_masks() gave {masks.shape[1]} entries; {self.env.action_space} needs {self.width}."
            )
        possible = np.logical_or.reduceat(masks, self.offsets, axis=1)
        if np.count_nonzero(possible) < possible.size:
            for index in np.flatnonzero(~possible.all(axis=1)).tolist():
                if index in running:
                    raise ValueError(f"The action mask of env {index} allows no action at step {step} of the batch.")
                masks[index] = True  # a finished env that awaits its reset
        return masks
