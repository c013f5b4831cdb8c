"""The interface of an update rule."""

from dataclasses import dataclass
from typing import Protocol

import torch as th

from sb3_reinforce.distributed import Ranks
from sb3_reinforce.loss import Loss
from sb3_reinforce.policies.actors import Actor


@dataclass
class UpdateInputs:
    actor: Actor
    loss: Loss
    gradient: th.Tensor  # of the loss, summed over the ranks
    learning_rate: float
    progress_remaining: float
    ranks: Ranks


class UpdateRule(Protocol):
    def step(self, inputs: UpdateInputs) -> dict[str, float]:
        """Change the weights so that the loss falls, and return the values to log."""
