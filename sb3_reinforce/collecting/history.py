"""What a run remembers of its earlier batches. It is plain data, the same on every rank, and is saved."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

import numpy as np

from sb3_reinforce.collecting.random_states import States


class Report(NamedTuple):
    """One rank's account of a batch."""

    n_steps: int  # taken, whether learned from or not
    played: list[tuple[int, int]] | None  # each env's steps and episodes that are learned from; None if it was stopped
    random_states: States


@dataclass
class History:
    typical_length: float  # of an episode; 0 before the first batch
    played: list[list[float]]  # for each env of each rank, decaying sums of its steps and of its episodes
    random_states: list[States]  # for each rank, those of its envs after the last batch

    @classmethod
    def blank(cls, n_envs: int, n_ranks: int, typical_length: float = 0.0) -> History:
        return cls(typical_length, [[0.0, 0.0]] * (n_envs * n_ranks), [[]] * n_ranks)

    def fitted_to(self, n_envs: int, n_ranks: int) -> History:
        fits = (len(self.played), len(self.random_states)) == (n_envs * n_ranks, n_ranks)
        return self if fits else self.blank(n_envs, n_ranks, self.typical_length)

    def after(self, reports: Sequence[Report]) -> History:
        states = [report.random_states for report in reports]
        if not all(report.played for report in reports):
            return History(self.typical_length, self.played, states)
        played = np.array([env for report in reports for env in report.played or ()])
        length = float(played[:, 0].sum() / played[:, 1].sum())
        return History(
            (length + (self.typical_length or length)) / 2, (played + np.divide(self.played, 2)).tolist(), states
        )

    def episodes_in(self, n_steps: float) -> int:
        """How many episodes an env is expected to need for this many steps."""
        return ceil(n_steps / (self.typical_length or n_steps))

    def episodes_of_each_env_in(self, n_steps: float) -> np.ndarray:
        steps, episodes = np.array(self.played).T
        # A quarter of a typical episode is added, so that a single short one cannot ask for a huge batch.
        lengths = (steps + (self.typical_length or n_steps) / 4) / (episodes + 1 / 4)
        return np.ceil(n_steps / lengths - 1e-9).astype(int)
