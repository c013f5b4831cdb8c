"""What a run has seen of its rewards, and the discount and the step size that suit it by default.

These follow the steps that have been learned from, and not the progress of one call to ``learn``. So a run in many
short calls is the same as one long run. From the second batch on, the discount is fixed before the batch is played.
"""

from dataclasses import dataclass, replace
from math import inf

import numpy as np

from sb3_reinforce.distributed import Ranks
from sb3_reinforce.episodes import Episodes

# The horizon is 1 / (1 - gamma), in steps.
FIRST_HORIZON = 12
STEPS_PER_HORIZON = 3_400  # the horizon grows by 1 in this many steps of training
SURVIVAL_HORIZON = 100  # for episodes whose length the policy decides
HORIZON_DECAY = 0.9  # the weight that earlier batches keep in the rewards' horizon

BATCH_STEPS = 2_000
FIRST_KL = 0.05
STEPS_TO_HALVE_KL = 100_000
LARGEST_KL = 0.1


@dataclass(frozen=True)
class Experience:
    n_steps: int = 0  # in the batches that had something to learn from
    reward_horizon: float = 0.0  # how many steps after an action its reward may come; 0 before the first batch
    common_total: float | None = None  # the sum of rewards that all episodes of the last batch had, if they had one

    @property
    def gamma(self) -> float:
        """A short horizon has little noise, which suits a poor policy. A long one is true to the task."""
        return 1 - 1 / max(FIRST_HORIZON + self.n_steps / STEPS_PER_HORIZON, self.reward_horizon)

    def target_kl(self, batch_steps: float) -> float:
        """It falls as the policy improves. A larger batch has less noise, and so can take a larger step."""
        batch_factor = max(1, batch_steps / (2 * BATCH_STEPS))
        return min(LARGEST_KL, FIRST_KL * batch_factor / (1 + self.n_steps / STEPS_TO_HALVE_KL))

    def after(self, episodes: Episodes, ranks: Ranks) -> Experience:
        own = episodes.totals, episodes.lengths, [_moments(episodes.rewards)]
        totals, lengths, moments = map(np.concatenate, zip(*ranks.gather(own), strict=True))
        common_total = float(totals[0]) if totals.min() == totals.max() else None
        # While all episodes are alike the discount stands still, so that the baseline can predict them exactly.
        all_alike = common_total is not None and (len(totals) > 1 or common_total == self.common_total)
        if all_alike and self.reward_horizon:
            return replace(self, common_total=common_total)

        # If one step in n has a reward and the others have none, the rewards' kurtosis is about n.
        horizon = min(_kurtosis(moments), lengths.mean())
        if lengths.min() < lengths.max():
            horizon = max(horizon, min(2 * lengths.mean(), SURVIVAL_HORIZON))
        horizon = (self.reward_horizon or horizon) ** HORIZON_DECAY * horizon ** (1 - HORIZON_DECAY)
        return Experience(self.n_steps + (0 if all_alike else int(lengths.sum())), float(horizon), common_total)


def _moments(rewards: np.ndarray) -> list[float]:
    """Their number, their mean, and their second to fourth central moments."""
    mean = rewards[0] + (rewards - rewards[0]).mean()  # exact if all are equal
    deviations = rewards - mean
    squares = deviations**2
    return [len(rewards), mean, squares.mean(), (squares * deviations).mean(), (squares**2).mean()]


def _kurtosis(moments: np.ndarray) -> float:
    """Of all ranks' rewards together. It is infinite if they are all equal."""
    counts, means, second, third, fourth = moments.T
    shares, offsets = counts / counts.sum(), means - means[0]
    offsets -= shares @ offsets
    variance = shares @ (second + offsets**2)
    fourth_moment = shares @ (fourth + 4 * third * offsets + 6 * second * offsets**2 + offsets**4)
    return fourth_moment / variance**2 if variance**2 else inf
