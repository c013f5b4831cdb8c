"""Tells the user why a run is not learning. docs/not-learning.md has a section for each warning.

The best possible return is unknown, so returns count as poor only where the run's own episodes show that they are.
"""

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
UNIT_GAUSSIAN_ENTROPY = 0.5 * np.log(2 * np.pi * np.e)
MOST_STEPS = 0.6  # an env that takes a step to reset wastes up to half, whatever the user does
ROUNDING = 1e-9  # as a share of a return


class NotLearningWarning(UserWarning):
    """Says why a run is not learning, or learns far more slowly than it could, and what to try."""


class Outcomes(NamedTuple):
    """What became of some episodes. Each array has one entry per episode."""

    totals: np.ndarray  # NaN where the true return is unknown
    timings: np.ndarray  # the sum of reward * step index, since under a discount an earlier reward is a better one
    lengths: np.ndarray
    steps_on_bounds: np.ndarray  # for the part of the action that was there most often

    @classmethod
    def of(cls, episodes: Episodes, true_totals: np.ndarray, actor: Actor) -> "Outcomes":
        # Under VecNormalize the rewards' scale drifts, so their timing is judged by their signs.
        signs = np.sign(episodes.rewards) * (episodes.gamma < 1)
        timings = np.add.reduceat(signs * episodes.times, episodes.first_steps)
        return cls(true_totals, timings, episodes.lengths, _steps_on_bounds(episodes, actor))

    @classmethod
    def joined(cls, parts: Sequence["Outcomes"]) -> "Outcomes":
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
    n_not_exploring: float  # the steps of the batches whose policy was all but deterministic

    @classmethod
    def joined(cls, parts: Sequence["Batches"]) -> "Batches":
        outcomes, *counts = zip(*parts, strict=True)
        return cls(Outcomes.joined(outcomes), *map(sum, counts))

    @property
    def not_exploring(self) -> bool:
        return self.n_not_exploring >= NEARLY_ALL * self.n_steps

    @property
    def on_bounds(self) -> bool:
        return self.outcomes.steps_on_bounds.sum() >= NEARLY_ALL * self.outcomes.lengths.sum()


@dataclass
class Symptoms:
    """Watches the batches that a model learns from, and gives each warning once."""

    from_scratch: bool = False  # a policy that has learned before may be at its best from the start
    budget: float = 0  # the steps of the first call to learn; a short run hears of a symptom by its middle

    latest: Batches | None = None  # a batch that has been played, and awaits its update
    window: list[Batches] = field(default_factory=list)
    n_episodes: int = 0  # in the window
    n_steps: float = 0
    start: Batches | None = None  # the first few batches
    varied: bool = False  # whether any two episodes have differed
    peak: float = -np.inf  # the highest mean return so far, less its margin
    longest: int = 0  # the longest episode, which is taken for the time limit
    best_short: float = -np.inf  # the highest return of any shorter episode
    best_longest: float = -np.inf  # and of the longest ones, which a still longer one would make short
    lasted: dict[str, float] = field(default_factory=dict)  # the steps for which each present symptom has lasted
    warned: set[str] = field(default_factory=set)

    def after_playing(self, outcomes_by_rank: Sequence[Outcomes], n_steps: int, n_used: int) -> None:
        self.latest = Batches(Outcomes.joined(outcomes_by_rank), n_steps, n_steps - n_used, 0)

    def after_update(self, actor: Actor, entropy: float, objective: str | None) -> None:
        """``entropy`` is the batch's mean per step. ``objective`` is None if a callback has replaced the returns."""
        batch, self.latest = self.latest, None
        if batch is None:  # a subclass has collected it, or the watch has begun anew since
            return
        self.window.append(batch._replace(n_not_exploring=batch.n_steps * _is_not_exploring(actor, entropy)))
        self.n_episodes, self.n_steps = self.n_episodes + len(batch.outcomes.totals), self.n_steps + batch.n_steps
        if self.n_episodes < WINDOW_EPISODES:
            return
        if self.start is None:
            self.start = Batches.joined(self.window)
            self.peak = self.start.outcomes.mean - self.start.outcomes.margin
        if self.n_steps < WINDOW_STEPS:
            return
        recent = Batches.joined(self.window)
        self.window, self.n_episodes, self.n_steps = [], 0, 0
        self._remember(recent.outcomes, self.start.outcomes)

        present = list(self._diagnose(recent, self.start, objective))
        self.lasted = {name: self.lasted.get(name, 0) + recent.n_steps for name, _, _ in present}
        for name, patience, message in present:
            patience = max(patience, PATIENCE_IN_BATCHES * batch.n_steps)
            if self.budget >= WINDOW_STEPS:
                patience = min(patience, self.budget / 2)
            if self.lasted[name] >= patience and name not in self.warned:
                self.warned.add(name)
                warnings.warn(f'{message} See "Why isn\'t it learning?" in the manual.', NotLearningWarning, 4)

    def _remember(self, recent: Outcomes, start: Outcomes) -> None:
        self.varied |= not (recent.like(start.totals[0]).all() and (recent.timings == start.timings[0]).all())
        self.peak = max(self.peak, recent.mean - recent.margin)
        if recent.lengths.max() > self.longest:
            self.best_short, self.best_longest = max(self.best_short, self.best_longest), -np.inf
            self.longest = recent.lengths.max()
        is_short = recent.lengths < self.longest
        self.best_short = recent.totals[is_short].max(initial=self.best_short)
        self.best_longest = recent.totals[~is_short].max(initial=self.best_longest)

    def _diagnose(self, recent: Batches, start: Batches, objective: str | None) -> Iterator[tuple[str, float, str]]:
        """The name, the patience and the message of each symptom that these batches show."""
        if recent.n_discarded > MOST_STEPS * recent.n_steps:
            message = (
                f"{recent.n_discarded / recent.n_steps:.0%} of the steps are being discarded, because this vector "
                "env cannot pause a copy that has finished its episodes. Give each copy several episodes per batch, "
                "with a larger n_steps or n_episodes or with fewer copies, or use SB3's make_vec_env, whose envs wait."
            )
            yield "discarding", PATIENCE, message
        outcomes = recent.outcomes
        if objective and self.from_scratch and not self.varied:
            message = (
                f"Every episode so far has had the same return, {outcomes.mean:.6g}, so there is no signal to learn "
                "from. Check that the reward depends on the actions. If it comes only at a goal, make that easier to "
                "reach: start near it, reward progress, or hold each action for several steps."
            )
            yield "no signal", PATIENCE_WITH_EQUAL_RETURNS, message
        if objective != "mean":  # the mean return may then rightly fall
            return
        poor = self._why_poor(outcomes, start)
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
        elif self._waits_for_the_time_limit(outcomes):
            message = (
                f"The policy has stopped exploring: nearly every episode lasts {self.longest} steps and returns "
                f"{np.median(outcomes.totals):.6g}, though shorter ones are possible. It may have learned to avoid "
                "penalties without finding the goal. Mask the actions that are penalised, start nearer the goal, or "
                "keep it exploring with ent_coef."
            )
            yield "not exploring", PATIENCE_WITH_EQUAL_RETURNS, message

    def _why_poor(self, recent: Outcomes, start: Batches) -> str | None:
        first = start.outcomes
        half_of_the_gain = max(self.peak - first.mean, 0) / 2
        if recent.mean + recent.margin < self.peak - half_of_the_gain:
            return f"the mean return has fallen to {recent.mean:.4g}, from at least {self.peak:.4g}"
        # The first mean is rough. Only a policy that was stuck from the start is asked to beat it clearly.
        to_beat = first.mean + first.margin * (start.not_exploring or start.on_bounds)
        if self.from_scratch and recent.mean - recent.margin <= to_beat:
            return f"the mean return of {recent.mean:.4g} is no better than at the start"
        if (recent.lengths == self.longest).all() and self.best_short > recent.totals.max():
            return f"every episode runs to the time limit, though a shorter one has returned {self.best_short:.4g}"
        return None

    def _waits_for_the_time_limit(self, recent: Outcomes) -> bool:
        """Paying for every step until the time is up looks random, but visits nothing new."""
        usual = float(np.median(recent.totals))
        waiting = recent.like(usual) & (recent.lengths == self.longest)
        return usual < 0 and self.best_short > -np.inf and waiting.mean() >= NEARLY_ALL


def _is_not_exploring(actor: Actor, entropy: float) -> bool:
    """A sigma that the user has prescribed is not judged."""
    space = actor.policy.action_space
    if not isinstance(space, spaces.Box):
        return entropy < LOW_ENTROPY
    log_unit = 0 if actor.policy.squash_output else range_of(space, th.zeros(0)).half_width.log().mean().item()
    return actor.learns_std and entropy / space.low.size - UNIT_GAUSSIAN_ENTROPY - log_unit < np.log(LOW_SIGMA)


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
