"""Turns whatever is passed as ``env`` into an SB3 ``VecEnv``."""

import sys
from typing import Any

import gymnasium
from gymnasium.vector import VectorEnv
from stable_baselines3.common.base_class import BaseAlgorithm, maybe_make_env
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize
from stable_baselines3.common.vec_env.patch_gym import _patch_env

from sb3_reinforce.collecting.gymnasium_adapter import GymnasiumVecEnv
from sb3_reinforce.collecting.tuples import is_tuple_of_arrays, without_tuples
from sb3_reinforce.policies.spaces import check_spaces


def as_vec_env(env: Any, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
    env = GymnasiumVecEnv(env) if isinstance(env, VectorEnv) else maybe_make_env(env, verbose)
    # An env of the old gym package is converted first, because the check below knows only Gymnasium's spaces.
    if isinstance(env, getattr(sys.modules.get("gym"), "Env", ())):
        env = _patch_env(env)
    if not isinstance(env, gymnasium.Env | VecEnv):
        raise ValueError(f"env must be a Gymnasium env, a vector env or an env id, not {env!r}. {_advice_for(env)}")
    seen = env.observation_space
    check_spaces(gymnasium.spaces.flatten_space(seen) if is_tuple_of_arrays(seen) else seen, env.action_space)
    return without_tuples(BaseAlgorithm._wrap_env(env, verbose, monitor_wrapper))


def outline(env: Any) -> dict[str, Any]:
    """What the envs of all ranks must have in common."""
    return {
        "copies": env.num_envs,
        "observation_space": env.observation_space,
        "action_space": env.action_space,
        "VecNormalize": unwrap_vec_normalize(env) is not None,
    }


def _advice_for(not_an_env: Any) -> str:
    if callable(not_an_env):
        return "Call it, and pass the env that it returns."
    if isinstance(not_an_env, list | tuple):
        return "For several envs, pass SB3's DummyVecEnv(functions), where each function returns one env."
    if hasattr(not_an_env, "possible_agents"):
        return (
            "A PettingZoo env has several agents, and REINFORCE trains one. Write a gymnasium.Env around it that has "
            "one agent's spaces, observations and rewards, and that plays the other agents' moves itself, "
            "as examples/self_play.py does."
        )
    return "The class of your own env must inherit from gymnasium.Env."
