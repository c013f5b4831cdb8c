"""Finds the best episode that training has met."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_reinforce.collecting.normalization import comparable_totals
from sb3_reinforce.episodes import Episode, Episodes
from sb3_reinforce.observations import by_key

MAX_OBSERVATION_BYTES = 2**22  # every saved model holds this episode, and one of images can take a gigabyte


def best_so_far(
    best: Episode | None, batch: Episodes, env: VecEnv, to_env: Callable[[np.ndarray], np.ndarray]
) -> Episode | None:
    """``best``, unless the batch or its greedy references hold an episode with a higher total."""
    for episodes in filter(None, (batch, batch.references)):
        totals = np.fmax(comparable_totals(episodes, env), -np.inf)  # an unknown total is never the best
        if totals.max() > (best.total if best else -np.inf):
            found = episodes[totals.argmax()]
            if sum(array.nbytes for array in by_key(found.observations).values()) > MAX_OBSERVATION_BYTES:
                found = replace(found, observations=None)
            # A view would keep the whole batch in memory.
            best = deepcopy(replace(found, actions=to_env(found.actions), total=float(totals.max())))
    return best
