"""Which episodes a batch consists of. That is settled before each one starts, so its length cannot matter."""

import warnings
from dataclasses import dataclass, replace
from math import ceil

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_reinforce.baselines import Baseline
from sb3_reinforce.baselines.fitted import FittedBaseline
from sb3_reinforce.collecting.gymnasium_adapter import takes_one_seed
from sb3_reinforce.collecting.history import History
from sb3_reinforce.distributed import Ranks
from sb3_reinforce.options import Options

MIN_ENVS_AT_ONCE = 16  # so many share the cost of a call to the policy
FEW_UPDATES, SHORT_RUN = 10, 20_000  # a run of fewer steps than that is taken for a trial, and gets no warning


@dataclass(frozen=True)
class Quota:
    """Each env plays the episodes that are listed for it, and then more until it has ``n_steps`` steps."""

    groups: list[list[int]]  # for each env, the group of each listed episode
    n_steps: int = 0
    first_seed: int | None = None  # if starts are shared, group g starts from this seed plus g
    greedy: bool = False  # True for the deterministic policy's reference episodes

    def next_group(self, env: int, n_episodes: int, n_steps: int) -> int | None:
        """The group of the next episode of an env that has played this much, or None if it has done its part."""
        listed = self.groups[env]
        if n_episodes < len(listed):
            return listed[n_episodes]
        return 0 if n_steps < self.n_steps else None


@dataclass(frozen=True)
class Plan:
    options: Options
    quotas: list[Quota]  # of this rank, played one after the other
    expected_steps: float  # of one rank
    expected_episodes: int | None  # of all ranks; None if there is no earlier batch to predict their number from
    baseline: Baseline | None = None  # for which the episodes were chosen

    def divisor(self, n_episodes: float, n_steps: float) -> float:
        """K in the loss, for a batch that turned out to have this many episodes and steps."""
        return n_steps if self.options.average_over == "steps" else self.expected_episodes or n_episodes


def with_default_batch(
    options: Options, n_steps: int, history: History, n_envs: int, ranks: Ranks, take_turns: bool
) -> Options:
    """Unless they set a size, options for about this many steps in total.

    Each env plays at least one episode. With very many envs that would be far more, so if leaving some idle costs
    nothing, they ``take_turns``.
    """
    if options.n_steps:
        return options
    n_episodes = max(history.episodes_in(n_steps), MIN_ENVS_AT_ONCE, _fewest_episodes(options))
    if take_turns and not options.n_episodes and n_episodes < n_envs:
        options = replace(options, n_episodes=n_episodes)
    return replace(options, n_steps=ceil(n_steps / (n_envs * ranks.count)))


def _fewest_episodes(options: Options) -> int:
    """In a batch whose episodes are compared, if their number is left open."""
    return ranking.usual_episodes if (ranking := options.ranking) else 2


def warn_of_few_updates(total_steps: float, batch_steps: float) -> bool:
    """True if it has warned."""
    if total_steps <= SHORT_RUN or total_steps > (FEW_UPDATES - 1) * batch_steps:
        return False
    n_updates = ceil(total_steps / batch_steps)
    warnings.warn(
        f"A batch has about {batch_steps:,.0f} steps, so {total_steps:,.0f} steps allow only {n_updates} "
        f"update{'s' * (n_updates > 1)}, where most tasks need a hundred or more. Each env plays whole episodes for "
        "each batch. Train for longer, use fewer envs, or lower any n_steps or n_episodes that you have set.",
        stacklevel=3,
    )
    return True


def plan_batch(
    options: Options, baseline: Baseline, history: History, env: VecEnv, ranks: Ranks, rng: np.random.Generator
) -> Plan:
    """The next batch.

    Under ``n_steps`` the number of episodes depends on their lengths, so dividing by it, or comparing each episode
    with the others, would bias the gradient. Both use the number that earlier batches predict instead.
    """
    assert options.n_steps is not None
    n_envs = env.num_envs
    n_steps, length, size = options.n_steps, history.typical_length or 1, baseline.group_size or 1
    expected_steps = options.n_episodes * length / ranks.count if options.n_episodes else max(n_steps, length) * n_envs
    if options.n_episodes or baseline.group_size or options.objective != "mean":
        predicted = size * history.episodes_in(n_steps / size) * n_envs * ranks.count
        total = options.n_episodes or max(predicted, _fewest_episodes(options))
        n_groups = playable_groups(ceil(total / size), baseline.group_size, env, ranks.count)
        if options.n_episodes and n_groups * size >= 2 * total:
            warnings.warn(
                "This env takes one seed for all its copies, so each plays a group, and a batch has "
                f"{n_groups * size:,} episodes in place of {total:,}. Use fewer copies or, if its reset() takes a "
                'list of seeds, set metadata["seeds_each_copy"] = True.',
                stacklevel=1,
            )
        quotas = even_quotas(ranks.share(n_groups), baseline.group_size, baseline.greedy_reference, n_envs, rng)
        return Plan(options, quotas, expected_steps, n_groups * size, baseline)

    # An episode can only be compared with others if there are two. A baseline that has not been fitted does that too.
    compares = baseline.compares_episodes or (isinstance(baseline, FittedBaseline) and not history.typical_length)
    least = 2 if compares and n_envs * ranks.count == 1 else 1
    if baseline.compares_episodes:
        counts = np.maximum(history.episodes_of_each_env_in(n_steps), least)
        own = counts[ranks.index * n_envs :][:n_envs].tolist()
        return Plan(options, [Quota([[0] * count for count in own])], expected_steps, int(counts.sum()), baseline)
    expected_episodes = history.episodes_in(n_steps) * n_envs * ranks.count if history.typical_length else None
    return Plan(options, [Quota([[0] * least] * n_envs, n_steps)], expected_steps, expected_episodes, baseline)


def playable_groups(n_groups: int, group_size: int | None, env: VecEnv, n_ranks: int = 1) -> int:
    """An env that takes one seed plays a group in each copy, by being reset with that seed once for each episode.

    All its copies are stepped in any case, so the number of groups is rounded up to leave none idle.
    """
    at_once = env.num_envs * n_ranks if group_size and takes_one_seed(env) else 1
    return ceil(n_groups / at_once) * at_once


def even_quotas(
    n_groups: int, group_size: int | None, greedy_reference: bool, n_envs: int, rng: np.random.Generator
) -> list[Quota]:
    """Deal the episodes out to the envs like cards. Without a ``group_size``, each episode is a group of its own."""
    first_seed = None if group_size is None else int(rng.integers(2**30))
    # Where the episodes do not come out even, a random env gets the first, so that all get their turns.
    first_env = int(rng.integers(n_envs)) if n_groups % n_envs else 0

    def dealt(n_episodes: int) -> list[list[int]]:
        return [[n % n_groups for n in range((env - first_env) % n_envs, n_episodes, n_envs)] for env in range(n_envs)]

    quotas = [Quota(dealt(n_groups * (group_size or 1)), first_seed=first_seed)]
    if greedy_reference:
        # In a fixed order, an env that changes sides at each reset could give every sampled episode the same side.
        quotas.insert(rng.integers(2), Quota(dealt(n_groups), first_seed=first_seed, greedy=True))
    return quotas
