"""The advantages under an objective that ranks episodes, which brings its own baseline."""

from dataclasses import replace

import numpy as np

from sb3_reinforce.baselines.base import Baseline
from sb3_reinforce.episodes import Episodes
from sb3_reinforce.objectives import Ranking, Weighing


def ranked_advantages(ranking: Ranking, leave_one_out: Baseline, episodes: Episodes) -> Weighing:
    """Each step's weight and advantage. Rewards alone are ranked: a KL penalty counts for all episodes alike."""
    weights, advantages = ranking.weigh(episodes, leave_one_out.group_size, leave_one_out.ranks)
    if episodes.kl_coef:
        penalties = replace(episodes, rewards=np.zeros(episodes.n_steps))
        advantages += penalties.returns - leave_one_out.predict(penalties)
    return weights, advantages
