"""The interface of an update rule."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch as th

from sb3_reinforce.distributed import Ranks
from sb3_reinforce.experience import Experience
from sb3_reinforce.loss import Loss
from sb3_reinforce.policies.actors import Actor


@dataclass
class UpdateInputs:
    actor: Actor
    loss: Loss
    gradient: th.Tensor  # of the loss, summed over the ranks
    learning_rate: float
    progress_remaining: float
    experience: Experience
    ranks: Ranks


class UpdateRule(ABC):
    memory: Any = None  # what it keeps of earlier steps, as plain data

    @abstractmethod
    def step(self, inputs: UpdateInputs) -> dict[str, float]:
        """Change the weights so that the loss falls, and return the values to log."""
