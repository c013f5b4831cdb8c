"""Measures the noise in a model's gradient, to choose a baseline and a batch size by."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import GymEnv

from sb3_reinforce import argument_checks as check
from sb3_reinforce import options
from sb3_reinforce.baselines import Baseline, ValueBaseline
from sb3_reinforce.baselines.ranked import ranked_advantages
from sb3_reinforce.collecting.aside import Aside
from sb3_reinforce.distributed import Ranks
from sb3_reinforce.episodes import Episodes
from sb3_reinforce.loss import Loss, advantages, episode_gradients
from sb3_reinforce.objectives import Ranking
from sb3_reinforce.policies.actors import Actor
from sb3_reinforce.reinforce import REINFORCE
from sb3_reinforce.returns import ESTIMATORS

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_CACHED_NUMBERS = 2**23  # beyond this, gradients are computed twice rather than kept
USUAL_BASELINES = (None, "mean", "time", "leave_one_out", "optimal", "linear", "value")
N_FITTING_BATCHES = 4
NO_SIGNAL = "Not ranked: the sample shows no signal. The policy may be at an optimum, or n_episodes too small."
CRITIC_PASSES = 8  # a new critic needs more steps than one pass gives


class Estimate(NamedTuple):
    """A measured value with its approximate 95% interval."""

    value: float  #: What was measured.
    low: float  #: The lower end of the interval.
    high: float  #: The upper end.

    def __str__(self) -> str:
        return f"{self.value:.3g} ({self.low:.3g} to {self.high:.3g})"


@dataclass(frozen=True)
class GradientStatistics:
    """Of the gradient g that one episode gives, before any entropy bonus, normalisation or clipping."""

    #: The trace of g's covariance over the policy's parameters.
    variance: Estimate
    #: The squared norm of g's expectation, over the variance. A batch of K episodes has K times this.
    signal_to_noise: Estimate
    #: The batch size at which signal and noise are equal; infinite if no signal shows.
    break_even_episodes: Estimate


def gradient_statistics(
    model: REINFORCE, n_episodes: int = 100, env: GymEnv | None = None, seed: int = 0
) -> GradientStatistics:
    """Sample episodes and measure their gradients, with the model's objective, estimator and present baseline.

    The model is left unchanged, and the env's ``np_random`` is put back.

    :param model: The model to measure.
    :param n_episodes: The number of episodes to sample, rounded up to whole groups.
    :param env: Where to sample. The training env by default.
    :param seed: Selects the sample.
    """
    baseline = deepcopy(model.fitted_baseline)
    baseline.bind(model.actor, Ranks())
    size = baseline.group_size or 1
    ranking = model.training_options.ranking
    check.count("n_episodes", n_episodes, least=max(3 * size, ranking.fewest_episodes if ranking else 1))
    [episodes] = _sample(model, env, seed, [-(-n_episodes // size)], baseline.group_size, baseline.greedy_reference)
    return _measure(model.actor, episodes, baseline, ranking)


@dataclass(frozen=True)
class Comparison:
    """The result of :func:`compare_baselines`. Print it for a table."""

    #: The statistics of each (estimator, baseline).
    results: dict[tuple[str, str], GradientStatistics]
    #: Whether the sampled episodes differed in their returns at all.
    episodes_differ: bool = True

    @property
    def shows_signal(self) -> bool:
        """Whether any mean gradient stands out from its noise. If none does, the table is not ranked."""
        return self.episodes_differ and any(result.signal_to_noise.low > 0 for result in self.results.values())

    def __str__(self) -> str:
        if not self.episodes_differ:
            return "No baseline is ranked: all episodes had the same return, so the sample shows no signal."
        rows = [("estimator", "baseline", "variance", "break-even episodes")]
        ranked = sorted(self.results.items(), key=lambda item: item[1].variance.value)
        for names, result in ranked if self.shows_signal else self.results.items():
            rows.append((*names, str(result.variance), str(result.break_even_episodes)))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = "\n".join("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows)
        return table if self.shows_signal else f"{NO_SIGNAL}\n{table}"

    def plot(self, ax: "Axes | None" = None) -> "Axes":  # noqa: UP037 - so that inspect.signature works
        """Draw the variances with their intervals. Needs the ``[plot]`` extra."""
        from sb3_reinforce.plotting import plot_estimates

        variances = {key: result.variance for key, result in self.results.items()}
        caveat = "" if self.shows_signal else " (the sample shows no signal)"
        return plot_estimates(variances, f"variance of one episode's gradient{caveat}", ax)


def compare_baselines(
    model: REINFORCE,
    baselines: Sequence[str | Baseline | type[Baseline] | None] = USUAL_BASELINES,
    estimators: Sequence[str] = ESTIMATORS,
    n_episodes: int = 100,
    env: GymEnv | None = None,
    seed: int = 0,
) -> Comparison:
    """Score estimators and baselines on the same episodes, each baseline newly fitted to as many other episodes.

    The model is left unchanged, and the env's ``np_random`` is put back.

    :param model: The policy to measure.
    :param baselines: As the model's ``baseline`` takes them.
    :param estimators: As the model's ``estimator`` takes them.
    :param n_episodes: The number of episodes to score on.
    :param env: Where to sample; the training env by default.
    :param seed: Selects the sample.
    """
    check.count("n_episodes", n_episodes, least=N_FITTING_BATCHES)
    check.that(model.objective == "mean", "objective", '"mean" for there to be a choice of baseline', model.objective)
    for estimator in estimators:
        check.choice("estimator", estimator, ESTIMATORS)
    named: dict[str, Baseline] = {}
    for choice in baselines:
        baseline = options.make_baseline(choice, None)
        size = baseline.group_size or 1
        check.that(size == 1, "group_size", "1 for baselines to share episodes", size)
        name = type(baseline).__name__ if options.is_custom(choice) else str(choice)
        named[f"{name} #{len(named) + 1}" if name in named else name] = baseline

    greedy = any(baseline.greedy_reference for baseline in named.values())
    counts = [n_episodes, *[n_episodes // N_FITTING_BATCHES] * N_FITTING_BATCHES]
    scored, *fitting = _sample(model, env, seed, counts, 1 if greedy else None, greedy)
    results = {}
    critic = {parameter: parameter.detach().clone() for parameter in model.actor.critic_parameters}
    for estimator in estimators:
        batches = [_with_estimator(estimator, batch) for batch in fitting]
        for name, template in named.items():
            baseline = deepcopy(template)
            baseline.bind(model.actor, Ranks())
            try:
                for batch in batches * (CRITIC_PASSES if isinstance(baseline, ValueBaseline) else 1):
                    baseline.fit(batch)
                results[estimator, name] = _measure(model.actor, _with_estimator(estimator, scored), baseline)
            finally:
                for parameter, values in critic.items():
                    parameter.data.copy_(values)
    first_returns = _with_estimator("trajectory", scored).returns[scored.first_steps]
    return Comparison(results, bool(advantages(first_returns, first_returns[:1]).any()))


class GradientStatisticsCallback(BaseCallback):
    """Logs :func:`gradient_statistics` under ``gradient/`` during training.

    :param every: The number of updates between measurements.
    :param n_episodes: Sampled for each measurement. They are not learned from and do not count as steps.
    :param env: Where to sample; the training env by default.
    """

    model: REINFORCE

    def __init__(self, every: int = 50, n_episodes: int = 50, env: GymEnv | None = None) -> None:
        super().__init__()
        check.count("every", every)
        self.every, self.n_episodes, self.env = every, n_episodes, env

    def _on_step(self) -> bool:
        return True

    def _on_rollout_end(self) -> None:
        if (self.model.n_batches - 1) % self.every == 0:
            for name, estimate in vars(gradient_statistics(self.model, self.n_episodes, self.env)).items():
                for suffix, number in zip(("", "_low", "_high"), estimate, strict=True):
                    self.logger.record(f"gradient/{name}{suffix}", number)


def _sample(
    model: REINFORCE, env: Any, seed: int, counts: list[int], group_size: int | None, greedy: bool
) -> list[Episodes]:
    """One batch for each count of groups."""
    rng = np.random.default_rng(np.random.SeedSequence(model.n_batches, spawn_key=(seed,)))
    aside = Aside(model.env if env is None else env, model.actor, model.current_options, model.use_masking, rng)
    return aside.as_in_training(counts, group_size, greedy)


def _with_estimator(estimator: str, episodes: Episodes) -> Episodes:
    references = episodes.references and _with_estimator(estimator, episodes.references)
    return replace(episodes, estimator=estimator, references=references)


def _measure(
    actor: Actor, episodes: Episodes, baseline: Baseline, ranking: Ranking | None = None
) -> GradientStatistics:
    if ranking:
        loss = Loss(episodes, ranked_advantages(ranking, baseline, episodes)[1])
    else:
        loss = Loss(episodes, advantages(episodes.returns, baseline.checked_prediction(episodes)))
    size = baseline.group_size or 1
    n = episodes.n_episodes // size

    def gradients() -> Iterator[th.Tensor]:
        """Episodes of a group depend on each other, so the independent samples are the groups' means."""
        each = episode_gradients(actor, loss)
        return (sum(gradient.double() for (gradient,) in islice(each, size)) / size for _ in range(n))  # type: ignore[misc]

    cached = list(gradients()) if n * actor.n_weights <= MAX_CACHED_NUMBERS else None
    mean: Any = sum(cached or gradients()) / n
    deviations = (gradient - mean for gradient in cached or gradients())
    squared_deviations, dot_products = np.array([(float(d @ d), float(d @ mean)) for d in deviations]).T
    return _jackknife(float(mean @ mean), squared_deviations, dot_products, size)


def _jackknife(
    mean_square: float, squared_deviations: np.ndarray, dot_products: np.ndarray, group_size: int
) -> GradientStatistics:
    """Statistics with jackknife intervals. For the mean gradient m and each sample g, the arguments are |m|^2,
    |g - m|^2 and (g - m) . m, from which the statistics without any one sample follow.
    """
    n = len(squared_deviations)
    variance = squared_deviations.sum() / (n - 1)
    variances = (squared_deviations.sum() - squared_deviations * n / (n - 1)) / (n - 2)
    # The squared norm of a mean overstates the signal by the mean's own variance.
    signal = mean_square - variance / n
    signals = mean_square - 2 * dot_products / (n - 1) + squared_deviations / (n - 1) ** 2 - variances / (n - 1)

    def margin(left_out: np.ndarray) -> float:
        return 1.96 * float(np.sqrt((n - 1) * left_out.var()))

    if variance == 0:
        ratios = np.full(3, np.inf if signal > 0 else 0)
        spread = 1.0
    else:
        ratio = signal / variance
        error = margin((signals - ratio * variances) / variance)
        ratios = np.maximum([ratio, ratio - error, ratio + error], 0) / group_size
        spread = np.exp(margin(variances / variance))  # a variance's errors are skewed, so they are taken as factors
    with np.errstate(divide="ignore"):
        return GradientStatistics(
            Estimate(*(group_size * variance * np.array([1, 1 / spread, spread])).tolist()),
            Estimate(*ratios.tolist()),
            Estimate(*(1 / ratios[[0, 2, 1]]).tolist()),
        )
