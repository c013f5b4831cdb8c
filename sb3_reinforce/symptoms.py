"""Tells the user why a run is not learning. docs/not-learning.md has a section for each warning.

The best possible return is unknown, so returns count as poor only where the run's own episodes show that they are.
"""

import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_reinforce.episodes import Episodes
from sb3_reinforce.policies.actors import Actor
from sb3_reinforce.policies.sampling import action_converter
from sb3_reinforce.policies.units import range_of

# Batches are judged together, once they have this many steps and episodes.
WINDOW_STEPS, WINDOW_EPISODES = 5_000, 20
# A symptom must last this many steps. Equal returns get longer, since a good run may be slow to find a rare goal.
PATIENCE, PATIENCE_WITH_EQUAL_RETURNS = 30_000, 100_000
PATIENCE_IN_BATCHES = 15  # for large batches

NEARLY_ALL = 0.9
LOW_ENTROPY = 0.02  # of discrete actions, where the likeliest then has a probability of over 99.7%
LOW_SIGMA = 0.05  # in half-widths of the bounds
UNIT_GAUSSIAN_ENTROPY = 0.5 * math.log(2 * math.pi * math.e)
MOST_STEPS = 0.6  # an env that takes a step to reset wastes up to half, whatever the user does
ROUNDING = 1e-9  # as a share of a return
DRIFT = 0.05  # by which VecNormalize's scale may change during a window, after the first


class NotLearningWarning(UserWarning):
    """Says why a run is not learning, or learns far more slowly than it could, and what to try."""


class Outcomes(NamedTuple):
    """What became of some episodes. Each array has one entry per episode."""

    totals: np.ndarray  # before any normalisation, or NaN where that is unknown
    learned_totals: np.ndarray  # of the rewards that are learned from
    timings: np.ndarray  # when the rewards came, since under a discount an earlier one is a better one
    last_rewards: np.ndarray
    truncated: np.ndarray
    lengths: np.ndarray
    steps_on_bounds: np.ndarray  # for the part of the action that was there most often

    @classmethod
    def of(cls, episodes: Episodes, totals: np.ndarray, actor: Actor) -> Outcomes:
        assert episodes.truncated is not None
        timings = np.add.reduceat(np.sign(episodes.rewards) * episodes.times, episodes.first_steps) * (
            episodes.gamma < 1
        )
        last_rewards, on_bounds = episodes.rewards[episodes.last_steps], _steps_on_bounds(episodes, actor)
        return cls(totals, episodes.totals, timings, last_rewards, episodes.truncated, episodes.lengths, on_bounds)

    @classmethod
    def joined(cls, parts: Sequence[Outcomes]) -> Outcomes:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    @property
    def mean(self) -> float:
        return float(self.totals.mean())

    @property
    def margin(self) -> float:
        """By how much the mean may be off: three standard errors."""
        return 3 * self.totals.std() / len(self.totals) ** 0.5 + ROUNDING * abs(self.mean)

    def like(self, total: float) -> np.ndarray:
        return np.abs(self.totals - total) <= ROUNDING * abs(total)


class Batches(NamedTuple):
    """One batch, or several in a row."""

    outcomes: Outcomes
    n_steps: float  # that the envs took
    n_discarded: float
    n_not_exploring: float = 0  # the steps of the batches whose policy was all but deterministic

    @classmethod
    def joined(cls, parts: Sequence[Batches]) -> Batches:
        outcomes, *counts = zip(*parts, strict=True)
        return cls(Outcomes.joined(outcomes), *map(sum, counts))

    @property
    def not_exploring(self) -> bool:
        return self.n_not_exploring >= NEARLY_ALL * self.n_steps

    @property
    def on_bounds(self) -> bool:
        return self.outcomes.steps_on_bounds.sum() >= NEARLY_ALL * self.outcomes.lengths.sum()


@dataclass
class Record:
    """What a run's earlier episodes tell about its present ones."""

    start: Outcomes  # the first few
    stuck_at_once: bool  # whether a new policy had stopped exploring, or sat on its bounds, by the end of those
    varied: bool = False  # whether any two episodes have differed
    peak: float = -np.inf  # the highest mean return of a window, less its margin
    n_windows: int = 0
    n_endings: int = 0  # the episodes that ended before any time limit
    ending_rewards: float = 0.0  # the sum of their last rewards

    def add(self, window: Outcomes) -> None:
        self.varied |= not (window.like(self.start.totals[0]).all() and (window.timings == self.start.timings[0]).all())
        if self.n_windows:  # under VecNormalize the totals are a Monitor's, which may sit beneath a shaped reward
            self.varied |= np.ptp(window.learned_totals) > DRIFT * np.abs(window.learned_totals).max()
        self.peak = max(self.peak, *(each.mean - each.margin for each in (self.start, window)))
        self.n_windows += 1
        self.n_endings += int(np.count_nonzero(~window.truncated))
        self.ending_rewards += window.last_rewards[~window.truncated].sum()

    def why_poor(self, recent: Outcomes) -> str | None:
        half_of_the_gain = max(self.peak - self.start.mean, 0) / 2
        if recent.mean + recent.margin < self.peak - half_of_the_gain:
            return f"the mean return has fallen to {recent.mean:.4g}, from at least {self.peak:.4g}"
        if self.stuck_at_once and recent.mean <= self.start.mean + self.start.margin:
            return f"the mean return of {recent.mean:.4g} is no better than at the start"
        if self.misses_a_goal(recent):
            return "its episodes run to the time limit, although earlier ones reached a goal"
        return None

    def misses_a_goal(self, recent: Outcomes) -> bool:
        """An ending is taken for a goal, and not for a crash, if on average it costs less than two steps of waiting."""
        if recent.truncated.mean() < NEARLY_ALL or not self.n_endings or not recent.mean <= 0:
            return False
        return self.ending_rewards / self.n_endings > 2 * recent.last_rewards[recent.truncated].mean()


@dataclass
class Symptoms:
    """Watches the batches that a model learns from, and gives each warning once."""

    from_scratch: bool = False  # a policy that has learned before may be at its best from the start
    budget: float = 0  # during a new model's first call to learn, which hears of a symptom by its middle
    latest: Batches | None = None  # a batch that has been played, and awaits its update
    window: list[Batches] = field(default_factory=list)
    n_episodes: int = 0  # in the window
    n_steps: float = 0
    record: Record | None = None
    lasted: dict[str, float] = field(default_factory=dict)  # the steps for which each present symptom has lasted
    warned: set[str] = field(default_factory=set)

    def after_playing(self, outcomes_by_rank: Sequence[Outcomes], n_steps: int, n_used: int) -> None:
        self.latest = Batches(Outcomes.joined(outcomes_by_rank), n_steps, n_steps - n_used)

    def after_update(self, actor: Actor, entropy: float, objective: str | None) -> None:
        """``entropy`` is the batch's mean per step. ``objective`` is None if a callback has replaced the returns."""
        if self.latest is None:  # a subclass has collected the batch, or the reward_fn has changed since
            return
        batch = self.latest._replace(n_not_exploring=self.latest.n_steps * _is_not_exploring(actor, entropy))
        self.latest = None
        self.window.append(batch)
        self.n_episodes, self.n_steps = self.n_episodes + len(batch.outcomes.totals), self.n_steps + batch.n_steps
        if self.n_episodes < WINDOW_EPISODES:
            return
        if self.record is None:
            stuck = self.from_scratch and (batch.not_exploring or batch.on_bounds)
            self.record = Record(Batches.joined(self.window).outcomes, stuck)
        if self.n_steps >= WINDOW_STEPS:
            recent = Batches.joined(self.window)
            self.window, self.n_episodes, self.n_steps = [], 0, 0
            self.record.add(recent.outcomes)
            self._warn_of_lasting(list(self._diagnose(recent, self.record, objective)), recent.n_steps, batch.n_steps)

    def _warn_of_lasting(self, present: list[tuple[str, float, str]], window_steps: float, batch_steps: float) -> None:
        self.lasted = {name: self.lasted.get(name, 0) + window_steps for name, _, _ in present}
        for name, patience, message in present:
            patience = min(max(patience, PATIENCE_IN_BATCHES * batch_steps), self.budget / 2 or np.inf)
            if self.lasted[name] >= patience and name not in self.warned:
                self.warned.add(name)
                warnings.warn(f'{message} See "Why isn\'t it learning?" in the manual.', NotLearningWarning, 5)

    def _diagnose(self, recent: Batches, record: Record, objective: str | None) -> Iterator[tuple[str, float, str]]:
        """The name, the patience and the message of each symptom that these batches show."""
        outcomes = recent.outcomes
        if recent.n_discarded > MOST_STEPS * recent.n_steps:
            message = (
                f"{recent.n_discarded / recent.n_steps:.0%} of the steps are being discarded, because this vector "
                "env cannot pause a copy that has finished its episodes. Give each copy several episodes per batch, "
                "with a larger n_steps or n_episodes or with fewer copies, or use SB3's make_vec_env, whose envs wait."
            )
            yield "discarding", PATIENCE, message
        if objective and self.from_scratch and not record.varied:
            message = (
                f"Every episode so far has had the same return, {outcomes.mean:.6g}, so there is no signal to learn "
                "from. Check that the reward depends on the actions. If it comes only at a goal, make that easier to "
                "reach: start near it, reward progress, or hold each action for several steps."
            )
            yield "no signal", PATIENCE_WITH_EQUAL_RETURNS, message
        if objective != "mean":  # the mean return may then rightly fall
            return
        poor, usual = record.why_poor(outcomes), float(np.median(outcomes.totals))
        if poor and recent.on_bounds:
            message = (
                f"The actions sit on their bounds, where all that overshoot have the same effect, and {poor}. Check "
                "the bounds of the action space. Leave update and learning_rate at their defaults, or lower the rate, "
                "ent_coef or sigma."
            )
            yield "on bounds", PATIENCE, message
        elif poor and recent.not_exploring:
            message = (
                f"The policy has stopped exploring: it nearly always takes the same action in a state, and {poor}. "
                "Start again with smaller steps (learning_rate or target_kl) or larger batches, or keep it exploring "
                "with ent_coef or action_std."
            )
            yield "not exploring", PATIENCE, message
        elif usual < 0 and outcomes.like(usual).mean() >= NEARLY_ALL and record.misses_a_goal(outcomes):
            message = (
                f"The policy has stopped exploring: nearly every episode runs to the time limit and returns "
                f"{usual:.6g}, although earlier ones reached a goal. It may have learned only to avoid penalties. "
                "Mask the actions that are penalised, start nearer the goal, or keep it exploring with ent_coef."
            )
            yield "not exploring", PATIENCE_WITH_EQUAL_RETURNS, message


def _is_not_exploring(actor: Actor, entropy: float) -> bool:
    """A sigma that the user has prescribed is not judged."""
    space = actor.policy.action_space
    if not isinstance(space, spaces.Box):
        return entropy < LOW_ENTROPY
    log_unit = 0 if actor.policy.squash_output else range_of(space, th.zeros(0)).half_width.log().mean().item()
    return actor.learns_std and entropy / space.low.size - UNIT_GAUSSIAN_ENTROPY - log_unit < math.log(LOW_SIGMA)


def _steps_on_bounds(episodes: Episodes, actor: Actor) -> np.ndarray:
    space = actor.policy.action_space
    if not isinstance(space, spaces.Box):
        return np.zeros(episodes.n_episodes, int)
    half_width = range_of(space, th.zeros(0)).half_width.numpy()
    actions = action_converter(actor.policy)(episodes.actions).reshape(episodes.n_steps, -1)
    # Squashed actions only come near their bounds.
    distances = np.minimum(actions - space.low.ravel(), space.high.ravel() - actions)
    on_bounds = (distances < 1e-3 * half_width) & (space.low < space.high).ravel()
    return np.add.reduceat(on_bounds[:, on_bounds.sum(0).argmax()], episodes.first_steps, dtype=int)
