"""From rewards to the two factors on each step's log-probability: its return y_t and its step weight w_t.

Arrays hold one entry per step, episode after episode. ``lengths`` has one entry per episode.
"""

import numpy as np

ESTIMATORS = ("reward_to_go", "discounted", "trajectory")


def first_steps(lengths: np.ndarray) -> np.ndarray:
    """The row at which each episode starts."""
    return np.cumsum(lengths) - lengths


def step_indices(lengths: np.ndarray) -> np.ndarray:
    """t: 0, 1, 2, ... within each episode."""
    return np.arange(lengths.sum()) - np.repeat(first_steps(lengths), lengths)


def steps_left(lengths: np.ndarray) -> np.ndarray:
    """T - t: the steps left in the episode, this one included."""
    return np.repeat(np.cumsum(lengths), lengths) - np.arange(lengths.sum())


def rewards_to_go(rewards: np.ndarray, lengths: np.ndarray, gamma: float) -> np.ndarray:
    """G_t = r_t + gamma r_(t+1) + gamma^2 r_(t+2) + ... to the episode's end, in float64."""
    returns = rewards.astype(np.float64)
    left = steps_left(lengths)
    # Each pass doubles the number of rewards summed, so no Python loop runs over steps.
    span, longest = 1, lengths.max()
    while span < longest:
        returns[:-span] += gamma**span * returns[span:] * (left[:-span] > span)
        span *= 2
    return returns


def targets(estimator: str, rewards: np.ndarray, lengths: np.ndarray, gamma: float) -> np.ndarray:
    """What each step is credited with: G_0 for ``"trajectory"``, otherwise G_t."""
    returns = rewards_to_go(rewards, lengths, gamma)
    if estimator == "trajectory":
        return np.repeat(returns[first_steps(lengths)], lengths)
    return returns


def step_weights(estimator: str, lengths: np.ndarray, gamma: float) -> np.ndarray:
    """gamma^t for ``"discounted"``, otherwise 1. It is not part of the return, so no baseline has to learn it."""
    if estimator == "discounted":
        return float(gamma) ** step_indices(lengths)
    return np.ones(lengths.sum())
