"""Env wrappers that the presets name."""

import gymnasium as gym
from gymnasium.wrappers import TransformObservation


class FirstInputs(TransformObservation):
    """Keeps the first ``n`` entries of a flat observation."""

    def __init__(self, env: gym.Env, n: int) -> None:
        space = env.observation_space
        if not isinstance(space, gym.spaces.Box) or len(space.shape) != 1:
            raise ValueError(f"FirstInputs needs a flat Box of observations, not {space}.")
        kept = gym.spaces.Box(space.low[:n], space.high[:n], dtype=space.dtype.type)
        super().__init__(env, lambda observation: observation[:n], kept)
