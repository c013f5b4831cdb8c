"""Tuple observations, which SB3's policies cannot read, as flat vectors."""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, unwrap_vec_wrapper

ARRAY_SPACES = spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary


def is_tuple_of_arrays(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Tuple) and len(space) > 0 and all(isinstance(part, ARRAY_SPACES) for part in space)


def flattened(space: spaces.Tuple, observation: tuple) -> np.ndarray:
    """As Gymnasium's ``FlattenObservation`` would, for one observation or for a tuple of batches."""
    if len(observation) != len(space):
        raise ValueError(f"The observation has {len(observation)} parts, and must be from {space}.")
    if np.shape(observation[0]) == space[0].shape:
        return np.asarray(spaces.flatten(space, observation))
    return np.array([spaces.flatten(space, row) for row in zip(*observation, strict=True)])


class VecFlattenTuples(VecEnvWrapper):
    lets_envs_wait = True

    def __init__(self, venv: VecEnv) -> None:
        super().__init__(venv, spaces.flatten_space(venv.observation_space))
        self.tuple_space: Any = venv.observation_space

    def reset(self) -> np.ndarray:
        return flattened(self.tuple_space, self.venv.reset())  # type: ignore[arg-type]

    def step_wait(self) -> Any:
        observations, rewards, dones, infos = self.venv.step_wait()
        for env in np.flatnonzero(dones):
            if (last := infos[env].get("terminal_observation")) is not None:
                infos[env]["terminal_observation"] = flattened(self.tuple_space, last)
        return flattened(self.tuple_space, observations), rewards, dones, infos  # type: ignore[arg-type]


def without_tuples(env: VecEnv) -> VecEnv:
    return VecFlattenTuples(env) if is_tuple_of_arrays(env.observation_space) else env


def tuple_space_of(env: VecEnv | None) -> spaces.Tuple | None:
    wrapper = env and unwrap_vec_wrapper(env, VecFlattenTuples)
    return wrapper.tuple_space if wrapper else None  # type: ignore[attr-defined]
