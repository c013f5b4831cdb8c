"""A batch of whole episodes."""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from sb3_reinforce import returns
from sb3_reinforce.observations import Observations, map_arrays, take


@dataclass(frozen=True, eq=False)
class Episode:
    """One episode of a batch. Each array has one row per step."""

    observations: Observations | None  #: None if :attr:`REINFORCE.best_episode` had too many to keep.
    actions: np.ndarray  #: The actions.
    rewards: np.ndarray  #: The rewards.
    total: float  #: The undiscounted return.
    final_observation: Any  #: What the last step led to, or None if the env does not report that.


class Census(NamedTuple):
    """The size of a batch over all ranks, and where one rank's part of it begins."""

    n_episodes: int
    n_steps: int
    lengths: np.ndarray  # each length that an episode has, once, in ascending order
    first_episode: int = 0
    first_step: int = 0

    @classmethod
    def pooled(cls, parts: Sequence[Census], rank: int) -> Census:
        ends = np.cumsum([(0, 0), *(part[:2] for part in parts)], axis=0).tolist()
        lengths = np.concatenate([part.lengths for part in parts])
        return cls(ends[-1][0], ends[-1][1], np.unique(lengths), *ends[rank])


@dataclass(eq=False)
class Episodes:
    """Whole episodes, one after another in the order in which they started, with no padding.

    It is also a sequence: ``episodes[i]`` is an :class:`Episode`, and a slice or an array of indices gives a list.

    :param observations: One row per step, or a dict of such arrays.
    :param actions: One row per step, as sampled: before any clipping or squashing. ``reward_fn`` and the caller of
        ``run_episodes`` get them as the env did instead.
    :param rewards: One per step: the env's, plus those of any ``reward_fn``.
    :param lengths: The number of steps in each episode.
    :param gamma: The discount.
    :param estimator: Selects :attr:`returns` and :attr:`step_weights`.
    :param masks: The allowed actions at each step, for a maskable policy.
    :param groups: For each episode, a number that it shares with the episodes that had its start.
    :param references: The deterministic policy's episodes, one for each group, in order.
    :param final_values: For each episode, the value of what a time limit cut off, if that is bootstrapped.
    :param statistics: For each episode, its last ``info``'s ``"episode"`` and ``"is_success"``.
    :param endings: For each episode, its final observation or None.
    :param log_ratios: For each step, log pi(action) - log pi_reference(action), if there is a reference policy.
    :param kl_coef: The returns are those of the rewards less this times the ``log_ratios``.
    :param of_all_ranks: In distributed training, the size of the whole batch.
    :param truncated: For each episode, whether a time limit ended it.
    """

    observations: Observations
    actions: np.ndarray
    rewards: np.ndarray
    lengths: np.ndarray
    gamma: float = 1.0
    estimator: str = "reward_to_go"
    masks: np.ndarray | None = None
    groups: np.ndarray | None = None
    references: Episodes | None = None
    final_values: np.ndarray | None = None
    statistics: list[tuple[dict | None, bool | None]] = field(default_factory=list)
    endings: list[Any] | None = None
    log_ratios: np.ndarray | None = None
    kl_coef: float = 0.0
    of_all_ranks: Census | None = None
    truncated: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice) or np.ndim(index):
            return [self[number] for number in np.arange(len(self))[index]]
        index = operator.index(index)
        rows = slice(self.first_steps[index], self.last_steps[index] + 1)
        arrays = take(self.observations, rows), self.actions[rows], self.rewards[rows]
        return Episode(*arrays, float(self.totals[index]), self.endings[index] if self.endings else None)

    def __iter__(self) -> Iterator[Episode]:
        return map(self.__getitem__, range(len(self)))

    @property
    def n_episodes(self) -> int:
        """The number of episodes."""
        return len(self.lengths)

    @property
    def n_steps(self) -> int:
        """The number of steps in all episodes."""
        return len(self.rewards)

    @property
    def census(self) -> Census:
        return self.of_all_ranks or Census(self.n_episodes, self.n_steps, np.flatnonzero(np.bincount(self.lengths)))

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
    def totals(self) -> np.ndarray:
        """Each episode's sum of rewards, with no discount and no KL penalty."""
        return np.add.reduceat(self.rewards, self.first_steps)

    @property
    def final_observations(self) -> Observations:
        """One row per episode: the observation that its last step led to."""
        return self.final_observations_of(range(len(self)))

    def final_observations_of(self, which: Any) -> Observations:
        endings = [self.endings[number] if self.endings else None for number in which]
        if any(ending is None for ending in endings):
            raise ValueError(
                "The final observations are needed, but at the end of an episode the env's info has no "
                '"terminal_observation" (or, from a Gymnasium vector env, "final_obs").'
            )
        return map_arrays(lambda *rows: np.stack(rows), *endings)

    def padded_actions(self, filler: int = -1) -> np.ndarray:
        """The actions with one row per episode, in which ``filler`` follows the end of a short one."""
        shape = len(self), self.lengths.max(), *self.actions.shape[1:]
        padded = np.full(shape, filler, np.result_type(self.actions, np.min_scalar_type(filler)))
        padded[np.arange(shape[1]) < self.lengths[:, None]] = self.actions
        return padded

    @cached_property
    def returns(self) -> np.ndarray:
        """Each step's target, which a baseline predicts."""
        rewards = self.rewards if self.log_ratios is None else self.rewards - self.kl_coef * self.log_ratios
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
