"""What is logged about a batch and its update, pooled over the ranks."""

from itertools import zip_longest
from math import ceil
from typing import Any

import numpy as np
from stable_baselines3.common.logger import Logger

from sb3_reinforce.distributed import Ranks
from sb3_reinforce.episodes import Episodes
from sb3_reinforce.updates import Step


def summaries(
    episodes: Episodes, window: int, n_envs: int, rng: np.random.Generator, ranks: Ranks
) -> tuple[list[dict[str, Any]], np.ndarray]:
    """Up to a window of the episodes that are learned from, as the ``infos`` and ``dones`` that SB3 averages."""
    share, own = ceil(window / ranks.count), episodes.statistics
    # With several envs, the last episodes to start or to end are the longer ones, so the choice is random.
    own = [own[index] for index in rng.permutation(len(own))[:share]] if n_envs > 1 else own[-share:]
    rows = [row for turn in zip_longest(*ranks.gather(own)) for row in turn if row]
    return [{"episode": summary, "is_success": success} for summary, success in rows], np.ones(len(rows), bool)


def record_rollout(logger: Logger, episodes: Episodes, n_stepped: float, ranks: Ranks) -> None:
    n_references = episodes.references.n_steps if episodes.references else 0
    n_episodes, n_used = ranks.total(episodes.n_episodes, episodes.n_steps + n_references)
    logger.record("rollout/episodes_per_update", int(n_episodes))
    logger.record("rollout/discarded_fraction", 1 - n_used / n_stepped)


def record_update(
    logger: Logger, figures: dict[str, float], step: Step, predictions: np.ndarray, n_updates: int
) -> None:
    returns, policy = step.objective.episodes.returns, step.actor.policy
    bias, error = step.ranks.moments(returns - predictions)
    _, spread = step.ranks.moments(returns)
    for name, value in figures.items():
        logger.record(f"train/{name}", value)
    logger.record("train/entropy_loss", -figures["entropy"])
    logger.record("train/value_loss", bias**2 + error**2)
    logger.record("train/explained_variance", 1 - (error / spread) ** 2 if spread else np.nan)
    if hasattr(policy, "log_std"):
        logger.record("train/std", policy.log_std.exp().mean().item())
    logger.record("train/n_updates", n_updates, exclude="tensorboard")
