"""REINFORCE for Stable-Baselines3: Monte Carlo policy gradients from whole episodes."""

from sb3_reinforce.baselines import Baseline
from sb3_reinforce.collecting.gymnasium_adapter import GymnasiumVecEnv
from sb3_reinforce.collecting.masks import VecActionMasks
from sb3_reinforce.collecting.sequences import SequenceEnv
from sb3_reinforce.episodes import Episode, Episodes
from sb3_reinforce.policies.memory import MemoryPolicy, Steps
from sb3_reinforce.policies.named import LinearPolicy
from sb3_reinforce.policies.pointer import PointerPolicy
from sb3_reinforce.reinforce import REINFORCE
from sb3_reinforce.symptoms import NotLearningWarning

__version__ = "0.1.0"
__all__ = [
    "REINFORCE",
    "Baseline",
    "Episode",
    "Episodes",
    "GymnasiumVecEnv",
    "LinearPolicy",
    "MemoryPolicy",
    "NotLearningWarning",
    "PointerPolicy",
    "SequenceEnv",
    "Steps",
    "VecActionMasks",
]
