"""The tasks on which the defaults are judged, and default PPO with the usual wrappers as the yardstick."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from minigrid.wrappers import ImgObsWrapper
from stable_baselines3 import PPO
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from benchmarks import everyday


def cartpole_in_other_units():
    scale, shift = np.float32([1e3, 1e-2, 57.3, 1e4]), np.float32([5e4, 0, 90, -300])
    space = spaces.Box(-np.inf, np.inf, (4,))
    return gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda x: scale * x + shift, space)


# The defaults were chosen on these.
TUNED_ON = {
    "CartPole in other units": cartpole_in_other_units,
    "Pendulum": lambda: gym.make("Pendulum-v1"),
    "CliffWalking": lambda: gym.make("CliffWalking-v1", max_episode_steps=100),
    "FrozenLake8x8": lambda: gym.make("FrozenLake8x8-v1"),
    "Hopper": lambda: gym.make("Hopper-v5"),
    "HalfCheetah": lambda: gym.make("HalfCheetah-v5"),
    "Inventory": everyday.Inventory,
    "Fermenter": everyday.Fermenter,
}
HELD_OUT = {
    "Acrobot": lambda: gym.make("Acrobot-v1"),
    "Taxi": lambda: gym.make(next(name for name in gym.registry if name.startswith("Taxi-"))),
    "Reacher": lambda: gym.make("Reacher-v5"),
    "InvertedDoublePendulum": lambda: gym.make("InvertedDoublePendulum-v5"),
    "LunarLander": lambda: gym.make("LunarLander-v3"),
    "MiniGrid DoorKey": lambda: ImgObsWrapper(gym.make("MiniGrid-DoorKey-5x5-v0")),
    "Battery": everyday.Battery,
    "Pricing": everyday.Pricing,
}
TASKS = TUNED_ON | HELD_OUT


def policy_for(env):
    return "MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy"


def wrapped_ppo(task, seed):
    """Default PPO behind RescaleAction and a default VecNormalize, which scales observations and rewards."""
    env = Monitor(TASKS[task]())
    if isinstance(env.action_space, spaces.Box):
        env = gym.wrappers.RescaleAction(env, np.float32(-1), np.float32(1))
    space = env.observation_space
    if isinstance(space, spaces.Dict):
        observations = {"norm_obs_keys": [key for key in space if isinstance(space[key], spaces.Box)]}
    else:
        observations = {"norm_obs": isinstance(space, spaces.Box)}
    return PPO(policy_for(env), VecNormalize(DummyVecEnv([lambda: env]), **observations), seed=seed, device="cpu")
