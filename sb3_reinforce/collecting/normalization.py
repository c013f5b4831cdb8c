"""``VecNormalize``'s running statistics: restored after an error, pooled over ranks, and kept out of scores."""

import numpy as np
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_reinforce.distributed import Ranks
from sb3_reinforce.episodes import Episodes
from sb3_reinforce.observations import by_key

SETTINGS = "training", "norm_obs", "norm_reward", "clip_obs", "clip_reward", "gamma", "epsilon"


def comparable_totals(episodes: Episodes, env: VecEnv) -> np.ndarray:
    """Normalised rewards drift in scale, so for those these are the Monitor's returns, or NaN where it has none."""
    normalizer = unwrap_vec_normalize(env)
    if normalizer and normalizer.norm_reward:
        return np.array([summary["r"] if summary else np.nan for summary, _ in episodes.statistics], float)
    return episodes.totals


class NormalizerSnapshot:
    """The statistics as they stood before a batch, if the env has any."""

    def __init__(self, env: VecEnv) -> None:
        self.normalizer = unwrap_vec_normalize(env)
        self.before = [statistics.copy() for statistics in self.live]

    @property
    def live(self) -> list[RunningMeanStd]:
        if self.normalizer is None:
            return []
        return [self.normalizer.ret_rms, *by_key(vars(self.normalizer).get("obs_rms", {})).values()]

    def restore(self, statistics: list[RunningMeanStd] | None = None) -> None:
        for live, before in zip(self.live, statistics or self.before, strict=True):
            vars(live).update(vars(before.copy()))

    def pool(self, ranks: Ranks) -> None:
        """Give every rank the snapshot plus what all ranks have seen since."""
        if ranks.count == 1 or not self.live:
            return
        for live, before, *per_rank in zip(self.live, self.before, *ranks.gather(self.live), strict=True):
            # Each rank's statistics include the snapshot, which must count once.
            parts = [(part, part.count) for part in per_rank] + [(before, (1 - ranks.count) * before.count)]
            count = sum(weight for _, weight in parts)
            mean = sum(weight * part.mean for part, weight in parts) / count
            variance = sum(weight * (part.var + (part.mean - mean) ** 2) for part, weight in parts) / count
            live.mean, live.var, live.count = np.asarray(mean), np.maximum(variance, 0), count
