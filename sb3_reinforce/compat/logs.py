"""What is logged about a batch and its update. Each rank sums up its own part, and the parts are pooled."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.logger import Logger

from sb3_reinforce.distributed import moments, pooled_mean_and_std
from sb3_reinforce.episodes import Census, Episodes
from sb3_reinforce.loss import Loss


class RolloutSummary(NamedTuple):
    census: Census
    n_reference_steps: int
    log_ratio: float | None  # the sum over all steps
    statistics: list[tuple[dict | None, bool | None]]  # of some of the episodes


def rollout_summary(episodes: Episodes, n_kept: int, n_envs: int, rng: np.random.Generator) -> RolloutSummary:
    own = episodes.statistics
    # With several envs, the last episodes to start or to end are the longer ones, so the choice is random.
    own = [own[index] for index in rng.permutation(len(own))[:n_kept]] if n_envs > 1 else own[-n_kept:]
    log_ratio = None if episodes.log_ratios is None else float(episodes.log_ratios.sum())
    return RolloutSummary(episodes.census, episodes.references.n_steps if episodes.references else 0, log_ratio, own)


def episode_infos(summaries: Sequence[RolloutSummary]) -> tuple[list[dict[str, Any]], np.ndarray]:
    """The ``infos`` and ``dones`` from which SB3 takes its means."""
    rows = [row for turn in zip_longest(*(summary.statistics for summary in summaries)) for row in turn if row]
    return [{"episode": summary, "is_success": success} for summary, success in rows], np.ones(len(rows), bool)


def n_used_steps(summaries: Sequence[RolloutSummary]) -> int:
    return sum(summary.census.n_steps + summary.n_reference_steps for summary in summaries)


def record_rollout(logger: Logger, summaries: Sequence[RolloutSummary], census: Census, n_stepped: float) -> None:
    logger.record("rollout/episodes_per_update", census.n_episodes)
    logger.record("rollout/discarded_fraction", 1 - n_used_steps(summaries) / n_stepped)
    if log_ratios := [summary.log_ratio for summary in summaries if summary.log_ratio is not None]:
        logger.record("rollout/reference_kl", sum(log_ratios) / census.n_episodes)


def update_summary(sums: Sequence[float], returns: np.ndarray, predictions: np.ndarray) -> list[float]:
    """``sums`` are those that come with the loss's gradient."""
    with np.errstate(all="ignore"):  # returns that are not finite get an error of their own
        return [*sums, *moments(returns), *moments(returns - predictions)]


def mean_return(summaries: np.ndarray) -> float:
    _, of_returns, _ = np.hsplit(summaries, 3)
    with np.errstate(all="ignore"):
        return pooled_mean_and_std(of_returns)[0]


def mean_entropy(summaries: np.ndarray) -> float:
    _, entropy, n_entropies = summaries[:, :3].sum(0).tolist()
    return entropy / n_entropies


def record_update(
    logger: Logger, values: dict[str, float], summaries: np.ndarray, loss: Loss, policy: Any, n_updates: int
) -> None:
    sums, of_returns, of_errors = np.hsplit(summaries, 3)
    entropy = mean_entropy(summaries)
    values = values | {"policy_loss": sums[:, 0].sum().item(), "entropy": entropy, "entropy_loss": -entropy}
    values["gamma"] = loss.episodes.gamma
    if loss.ranking_weights is None:  # otherwise nothing predicts the returns
        (_, std), (bias, error) = pooled_mean_and_std(of_returns), pooled_mean_and_std(of_errors)
        values |= {"value_loss": bias**2 + error**2, "explained_variance": 1 - (error / std) ** 2 if std else np.nan}
    if hasattr(policy, "log_std"):
        values["std"] = policy.log_std.exp().mean().item()
    for name, value in values.items():
        logger.record(f"train/{name}", value)
    logger.record("train/n_updates", n_updates, exclude="tensorboard")
