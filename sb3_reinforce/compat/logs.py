"""What is logged about a batch and its update, pooled over the ranks."""

from itertools import zip_longest
from math import ceil
from typing import Any

import numpy as np
from stable_baselines3.common.logger import Logger

from sb3_reinforce.distributed import Ranks
from sb3_reinforce.episodes import Episodes
from sb3_reinforce.updates import UpdateInputs


def episode_infos(
    episodes: Episodes, window: int, n_envs: int, rng: np.random.Generator, ranks: Ranks
) -> tuple[list[dict[str, Any]], np.ndarray]:
    """At most ``window`` episodes of the batch, as the ``infos`` and ``dones`` from which SB3 takes its means."""
    share, own = ceil(window / ranks.count), episodes.statistics
    # With several envs, the last episodes to start or to end are the longer ones, so the choice is random.
    own = [own[index] for index in rng.permutation(len(own))[:share]] if n_envs > 1 else own[-share:]
    rows = [row for turn in zip_longest(*ranks.gather(own)) for row in turn if row]
    return [{"episode": summary, "is_success": success} for summary, success in rows], np.ones(len(rows), bool)


def record_rollout(logger: Logger, episodes: Episodes, n_stepped: float, ranks: Ranks) -> None:
    n_references = episodes.references.n_steps if episodes.references else 0
    log_ratio = 0.0 if episodes.log_ratios is None else episodes.log_ratios.sum()
    n_episodes, n_used, log_ratio = ranks.total(episodes.n_episodes, episodes.n_steps + n_references, log_ratio)
    if episodes.log_ratios is not None:
        logger.record("rollout/reference_kl", log_ratio / n_episodes)
    logger.record("rollout/episodes_per_update", int(n_episodes))
    logger.record("rollout/discarded_fraction", 1 - n_used / n_stepped)


def record_update(
    logger: Logger, values: dict[str, float], inputs: UpdateInputs, predictions: np.ndarray, n_updates: int
) -> None:
    returns, policy = inputs.loss.episodes.returns, inputs.actor.policy
    for name, value in values.items():
        logger.record(f"train/{name}", value)
    logger.record("train/gamma", inputs.loss.episodes.gamma)
    logger.record("train/entropy_loss", -values["entropy"])
    if inputs.loss.ranking_weights is None:  # otherwise nothing predicts the returns
        bias, error = inputs.ranks.mean_and_std(returns - predictions)
        _, std = inputs.ranks.mean_and_std(returns)
        logger.record("train/value_loss", bias**2 + error**2)
        logger.record("train/explained_variance", 1 - (error / std) ** 2 if std else np.nan)
    if hasattr(policy, "log_std"):
        logger.record("train/std", policy.log_std.exp().mean().item())
    logger.record("train/n_updates", n_updates, exclude="tensorboard")
