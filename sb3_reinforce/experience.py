"""What a run has seen of its rewards, and the discount and the step size that suit it by default.

These follow the steps that have been learned from, and not the progress of one call to ``learn``. So a run in many
short calls is the same as one long run. They use earlier batches alone, which keeps the gradient unbiased.
"""

from dataclasses import dataclass
from math import exp, inf, log

import numpy as np

from sb3_reinforce.distributed import Ranks
from sb3_reinforce.episodes import Episodes

FIRST_HORIZON, STEPS_PER_HORIZON = 12, 3_400  # 1 / (1 - gamma) starts here, and grows by 1 in this many steps
SURVIVAL_HORIZON = 100  # for episodes whose length the policy decides
BATCH_STEPS = 2_000
FIRST_KL, STEPS_TO_HALVE_KL, LARGEST_KL = 0.05, 100_000, 0.1


@dataclass(frozen=True)
class Experience:
    n_steps: int = 0  # in the batches that had something to learn from
    reward_horizon: float = 0.0  # how many steps after an action its reward may come; 0 before the first batch

    @property
    def gamma(self) -> float:
        """A short horizon has little noise, which suits a poor policy. A long one is true to the task."""
        return 1 - 1 / max(FIRST_HORIZON + self.n_steps / STEPS_PER_HORIZON, self.reward_horizon)

    def target_kl(self, batch_steps: float) -> float:
        """It falls as the policy improves. A larger batch has less noise, and so can take a larger step."""
        return min(
            LARGEST_KL, FIRST_KL * max(1, batch_steps / 2 / BATCH_STEPS) / (1 + self.n_steps / STEPS_TO_HALVE_KL)
        )

    def after(self, episodes: Episodes, ranks: Ranks) -> "Experience":
        totals, lengths = np.add.reduceat(episodes.rewards, episodes.first_steps), episodes.lengths
        own = _moments(episodes.rewards), len(lengths), totals.min(), totals.max(), lengths.min(), lengths.max()
        moments, n_episodes, worst, best, shortest, longest = map(np.array, zip(*ranks.gather(own), strict=True))
        n_steps, all_alike = int(moments[:, 0].sum()), n_episodes.sum() > 1 and worst.min() == best.max()
        if all_alike and self.reward_horizon:
            return self

        length = n_steps / int(n_episodes.sum())
        # If one step in n has a reward and the others have none, the rewards' kurtosis is about n.
        horizon = min(_kurtosis(moments), length)
        if shortest.min() < longest.max():
            horizon = max(horizon, min(2 * length, SURVIVAL_HORIZON))
        horizon = exp(0.1 * log(horizon) + 0.9 * log(self.reward_horizon or horizon))
        return Experience(self.n_steps + (0 if all_alike else n_steps), horizon)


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
    return (
        shares @ (fourth + 4 * third * offsets + 6 * second * offsets**2 + offsets**4) / variance**2
        if variance**2
        else inf
    )
