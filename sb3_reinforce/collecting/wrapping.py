"""Turns whatever is passed as ``env`` into an SB3 ``VecEnv``."""

from typing import Any

from gymnasium.vector import VectorEnv
from stable_baselines3.common.base_class import BaseAlgorithm, maybe_make_env
from stable_baselines3.common.vec_env import VecEnv

from sb3_reinforce.collecting.gymnasium_adapter import GymnasiumVecEnv
from sb3_reinforce.policies.spaces import check_spaces


def as_vec_env(env: Any, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
    env = GymnasiumVecEnv(env) if isinstance(env, VectorEnv) else maybe_make_env(env, verbose)
    check_spaces(env.observation_space, env.action_space)
    return BaseAlgorithm._wrap_env(env, verbose, monitor_wrapper)
