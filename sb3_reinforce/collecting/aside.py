"""Plays episodes that are only looked at, and that training must not notice."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from stable_baselines3.common.utils import check_for_correct_spaces

from sb3_reinforce.collecting import random_states
from sb3_reinforce.collecting.collector import Collector
from sb3_reinforce.collecting.gymnasium_adapter import takes_one_seed
from sb3_reinforce.collecting.plan import Plan, Quota, even_quotas, playable_groups
from sb3_reinforce.collecting.temporary_changes import left_as_found
from sb3_reinforce.collecting.wrapping import as_vec_env
from sb3_reinforce.episodes import Episodes
from sb3_reinforce.options import Options
from sb3_reinforce.policies.actors import Actor
from sb3_reinforce.policies.pointer import PointerPolicy
from sb3_reinforce.policies.sampling import action_converter


@dataclass
class Aside:
    """Its episodes follow from ``rng``, and afterwards the env's generators are put back."""

    env: Any
    actor: Actor
    options: Options
    use_masks: bool
    rng: np.random.Generator

    def __post_init__(self) -> None:
        if self.env is None:
            raise ValueError("This model has no env to play in. Pass env=.")
        self.env, policy = as_vec_env(self.env), self.actor.policy
        if not isinstance(policy, PointerPolicy):  # which takes any number of candidates
            check_for_correct_spaces(self.env, policy.observation_space, policy.action_space)

    def as_in_training(self, counts: list[int], group_size: int | None, greedy_reference: bool) -> list[Episodes]:
        """One batch for each count of groups."""
        env = self.env
        batches = [
            even_quotas(playable_groups(count, group_size, env), group_size, greedy_reference, env.num_envs, self.rng)
            for count in counts
        ]
        with self._playing(self.options, group_size is not None, raw_rewards=False) as play:
            return [play(quotas) for quotas in batches]

    def run(self, n_episodes: int, deterministic: bool, same_start: bool) -> Episodes:
        """Exactly this many episodes, with their actions and rewards as the env has them."""
        if same_start and takes_one_seed(self.env) and self.env.num_envs > 1:
            raise ValueError(
                "same_start needs one start in all copies of the env, but this one takes a single seed and gives each "
                "copy another start. Pass env= a single env or, if its reset() takes a list of seeds, set "
                'metadata["seeds_each_copy"] = True.'
            )
        n_groups, size = (1, n_episodes) if same_start else (n_episodes, None)
        [quota] = even_quotas(n_groups, size, False, self.env.num_envs, self.rng)
        with self._playing(replace(self.options, bootstrap_truncated=False), same_start, raw_rewards=True) as play:
            episodes = play([replace(quota, greedy=deterministic)])
        return replace(episodes, actions=action_converter(self.actor.policy)(episodes.actions))

    @contextmanager
    def _playing(
        self, options: Options, shares_starts: bool, raw_rewards: bool
    ) -> Iterator[Callable[[list[Quota]], Episodes]]:
        def play(quotas: list[Quota]) -> Any:
            return collector.collect(Plan(options, quotas, 0, None), self.actor, self.use_masks, self.rng)

        with left_as_found(self.env, raw_rewards):
            states = random_states.draw_new(self.env, self.rng)
            if not states:  # the generators are out of reach
                self.env.seed(int(self.rng.integers(2**30)))
            collector = Collector(self.env, shares_starts, states)
            yield play
