"""REINFORCE for Stable-Baselines3: Monte Carlo policy gradients from whole episodes."""

from sb3_reinforce.baselines import Baseline
from sb3_reinforce.episodes import Episodes
from sb3_reinforce.policies import LinearPolicy
from sb3_reinforce.reinforce import REINFORCE
from sb3_reinforce.vec_env import GymnasiumVecEnv

__version__ = "0.1.0"
__all__ = ["REINFORCE", "Baseline", "Episodes", "GymnasiumVecEnv", "LinearPolicy"]

# Pickles name a class by its module. The public name outlives any change of our layout.
Baseline.__module__ = Episodes.__module__ = LinearPolicy.__module__ = __name__
