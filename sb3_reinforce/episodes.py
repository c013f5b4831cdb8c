"""A batch of whole episodes."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from sb3_reinforce import returns
from sb3_reinforce.observations import Observations


@dataclass(eq=False)
class Episodes:
    """Whole episodes, one after another in the order in which they started, with no padding.

    :param observations: One row per step, or a dict of such arrays.
    :param actions: One row per step, as sampled: before any clipping or squashing.
    :param rewards: One per step, as the env gave them.
    :param lengths: The number of steps in each episode.
    :param gamma: The discount.
    :param estimator: Selects :attr:`returns` and :attr:`step_weights`.
    :param masks: The allowed actions at each step, for a maskable policy.
    :param groups: For each episode, a number that it shares with the episodes that had its start.
    :param references: The deterministic policy's episodes, one for each group, in order.
    :param final_values: For each episode, the value of what a time limit cut off, if that is bootstrapped.
    :param statistics: For each episode, its last ``info``'s ``"episode"`` and ``"is_success"``.
    """

    observations: Observations
    actions: np.ndarray
    rewards: np.ndarray
    lengths: np.ndarray
    gamma: float = 1.0
    estimator: str = "reward_to_go"
    masks: np.ndarray | None = None
    groups: np.ndarray | None = None
    references: "Episodes | None" = None
    final_values: np.ndarray | None = None
    statistics: list[tuple[dict | None, bool | None]] = field(default_factory=list)

    @property
    def n_episodes(self) -> int:
        """The number of episodes."""
        return len(self.lengths)

    @property
    def n_steps(self) -> int:
        """The number of steps in all episodes."""
        return len(self.rewards)

    @cached_property
    def first_steps(self) -> np.ndarray:
        """The row at which each episode starts."""
        return returns.first_steps(self.lengths)

    @cached_property
    def last_steps(self) -> np.ndarray:
        """The row at which each episode ends."""
        return self.first_steps + self.lengths - 1

    @cached_property
    def times(self) -> np.ndarray:
        """Each step's index within its episode."""
        return returns.step_indices(self.lengths)

    @cached_property
    def returns(self) -> np.ndarray:
        """Each step's target, which a baseline predicts."""
        rewards = self.rewards
        if self.final_values is not None:
            rewards = rewards.copy()
            rewards[self.last_steps] += self.gamma * self.final_values
        return returns.targets(self.estimator, rewards, self.lengths, self.gamma)

    @cached_property
    def step_weights(self) -> np.ndarray:
        """Each step's weight in the loss: gamma^t for the ``"discounted"`` estimator, otherwise 1."""
        return returns.step_weights(self.estimator, self.lengths, self.gamma)

    def per_step(self, values: np.ndarray) -> np.ndarray:
        """Repeat one value per episode over that episode's steps."""
        return np.repeat(values, self.lengths)
