"""Which episodes a batch consists of. That is settled for each before it starts, so length cannot matter."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil

import numpy as np

from sb3_reinforce.baselines import Baseline
from sb3_reinforce.baselines.fitted import FittedBaseline
from sb3_reinforce.distributed import Ranks
from sb3_reinforce.options import Options


@dataclass
class Round:
    """One reset of all envs, and the episodes that follow it."""

    seeds: list[int] | None
    groups: dict[int, int]  # the envs that run an episode, and the group that each belongs to
    # The reset throws away the start that the last autoreset drew. An env that takes turns on each reset (sides,
    # tasks) could thus skip the same turn every time, so half of the batches, at random, skip one more.
    spare_reset: bool = False
    shares_starts: bool = False
    greedy: bool = False
    spare_episodes: int = 0  # handed to whichever env is free
    steps_owed: list[int] | None = None  # by each env

    def claim_another(self, env: int, length: int) -> bool:
        """Whether an env that has just finished an episode of this length runs one more."""
        self.spare_episodes -= 1
        if self.steps_owed is not None:
            self.steps_owed[env] -= length
            return self.steps_owed[env] > 0 or self.spare_episodes >= 0
        return self.spare_episodes >= 0


@dataclass(frozen=True)
class Plan:
    """``n_episodes`` over this rank's envs or, if that is None, at least ``n_steps`` on each."""

    options: Options
    n_episodes: int | None = None
    group_size: int | None = None  # episodes per start state, if starts are to be shared
    greedy_reference: bool = False  # one deterministic episode more per start state
    expected_episodes: int | None = None  # over all ranks; None if nothing predicts their number yet
    expected_steps: float = 0
    least_episodes: int = 1
    first: bool = False  # of the model's batches

    def divisor(self, n_episodes: float, n_steps: float) -> float:
        """K in the loss, for a batch that turned out to have this many episodes and steps."""
        return n_steps if self.options.average_over == "steps" else self.expected_episodes or n_episodes

    def rounds(self, n_envs: int, rng: np.random.Generator, seeded: bool) -> Iterator[Round]:
        first_seed = int(rng.integers(2**30))
        if self.group_size is not None:
            yield from self._grouped_rounds(n_envs, first_seed, self.group_size)
            return
        seeds = list(range(first_seed, first_seed + n_envs)) if seeded else None
        spare_reset = bool(rng.integers(2)) and not self.first
        if self.n_episodes is None:
            yield Round(
                seeds,
                dict.fromkeys(range(n_envs), 0),
                spare_reset,
                steps_owed=[self.options.n_steps] * n_envs,
                spare_episodes=self.least_episodes - n_envs,
            )
            return
        # With fewer episodes than envs, every env gets its turns.
        envs = (
            range(n_envs) if self.n_episodes >= n_envs else sorted(rng.permutation(n_envs)[: self.n_episodes].tolist())
        )
        yield Round(seeds, dict.fromkeys(envs, 0), spare_reset, spare_episodes=self.n_episodes - len(envs))

    def _grouped_rounds(self, n_envs: int, first_seed: int, group_size: int) -> Iterator[Round]:
        """One episode per env and round. Only a reset can seed an env, and a VecEnv resets all at once."""
        assert self.n_episodes is not None
        n_groups = self.n_episodes // group_size
        for greedy, n_repeats in ((False, group_size), (True, int(self.greedy_reference))):
            n_runs = n_groups * n_repeats
            for start in range(0, n_runs, n_envs):
                groups = [(start + env) % n_groups for env in range(n_envs)]
                seeds = [first_seed + group for group in groups]
                yield Round(seeds, dict(enumerate(groups[: n_runs - start])), shares_starts=True, greedy=greedy)


def plan_batch(
    options: Options, baseline: Baseline, typical_length: float, n_envs: int, ranks: Ranks, first: bool
) -> Plan:
    """Under ``n_steps`` the number of episodes depends on their lengths, so dividing by it, or comparing each episode
    with the others, would bias the gradient. Both use the number that earlier batches predict instead."""

    def predicted_count(n_steps: float) -> int:
        return ceil(n_steps / (typical_length or n_steps)) * n_envs * ranks.count

    size, total = baseline.group_size or 1, options.n_episodes
    if total is None and (baseline.compares_episodes or baseline.group_size):
        total = max(2, size * predicted_count(options.n_steps / size))
    own = total and size * ranks.share(total // size)
    expected = total or (predicted_count(options.n_steps) if typical_length else None)
    length = typical_length or 1
    steps = options.n_episodes * length if options.n_episodes else max(options.n_steps, length) * n_envs
    # Until it has been fitted, a baseline compares the episodes with each other.
    least = 2 if first and isinstance(baseline, FittedBaseline) else 1
    return Plan(options, own, baseline.group_size, baseline.greedy_reference, expected, steps, least, first)
