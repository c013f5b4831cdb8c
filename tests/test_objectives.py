"""The objectives that rank episodes, against enumeration."""

from itertools import combinations, product

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import multinomial
from stable_baselines3.common.env_util import make_vec_env

from sb3_reinforce import REINFORCE, SequenceEnv
from sb3_reinforce.diagnostics import compare_baselines, gradient_statistics
from sb3_reinforce.objectives import BestOf, Top, Worst
from tests.enumeration import MDPS, Mdp, MdpEnv, expected_update, slopes, softmax
from tests.envs import Noise, Scripted
from tests.helpers import Hooks, one_update, sgd_model, shake

# Arm 0 is safe. Arm 1 has the same mean, but wins or loses.
GAMBLE = Mdp([1.0], [[[(1, 1.0, None)], [(0.5, -2.0, None), (0.5, 4.0, None)]]])


def expected_statistic(mdp, logits, n, statistic, start=None, gamma=1.0):
    """The mean of a statistic of n independent episodes' returns."""
    episodes = [
        (p, sum(gamma**t * step[2] for t, step in enumerate(steps))) for p, steps in mdp.trajectories(start, logits)
    ]
    batches = (np.transpose(batch) for batch in product(episodes, repeat=n))
    return sum(chances.prod() * statistic(returns) for chances, returns in batches)


@pytest.mark.parametrize(
    ("mdp", "n_envs", "n_episodes", "k", "gamma"),
    [("ladder", 1, 2, 2, 1), ("ladder", 2, 3, 2, 0.8), ("ladder", 1, 4, 3, 1), ("fork", 1, 2, 2, 1)],
)
def test_best_of_is_the_exact_gradient_of_the_expected_best(mdp, n_envs, n_episodes, k, gamma):
    mdp, options = MDPS[mdp], dict(objective="best_of", objective_kwargs={"k": k}, gamma=gamma)
    gradient = slopes(lambda logits: expected_statistic(mdp, logits, k, max, gamma=gamma), mdp.logits())
    assert np.abs(gradient - mdp.true_gradient(gamma)).max() > 0.05
    assert_allclose(expected_update(mdp, n_envs, n_episodes=n_episodes, **options), gradient, atol=1e-5)


def test_with_shared_starts_the_best_is_that_of_one_start():
    mdp, groups = MDPS["fork"], dict(baseline="leave_one_out", baseline_kwargs={"group_size": 2})
    update = expected_update(mdp, n_episodes=2, objective="best_of", objective_kwargs={"k": 2}, **groups)

    def value(logits):
        return sum(p * expected_statistic(mdp, logits, 2, max, start) for start, p in enumerate(mdp.starts))

    assert_allclose(update, slopes(value, mdp.logits()), atol=1e-5)


@pytest.mark.parametrize(("objective", "part"), [("top", slice(2, None)), ("worst", slice(2))])
def test_a_tail_is_the_exact_gradient_of_its_expected_mean_in_the_batch(objective, part):
    mdp = MDPS["ladder"]
    update = expected_update(mdp, n_episodes=4, objective=objective, objective_kwargs={"fraction": 0.5})
    gradient = slopes(lambda x: expected_statistic(mdp, x, 4, lambda r: np.sort(r)[part].mean()), mdp.logits())
    assert_allclose(update, gradient, atol=1e-5)


@pytest.mark.parametrize(("objective", "sign"), [("top", 1), ("worst", -1)])
def test_the_bias_against_the_distributions_own_tail_shrinks_as_the_batch_grows(objective, sign):
    """The tail of one half holds the gamble's extreme, with chance p / 2, and else the safe 1: its mean is 1 ± 3 p."""
    gradient = slopes(lambda logits: 1 + sign * 3 * softmax(logits)[0, 1], GAMBLE.logits())
    options = dict(objective=objective, objective_kwargs={"fraction": 0.5}, earlier_batches=0)
    biases = [np.abs(expected_update(GAMBLE, n_episodes=n, **options) - gradient).max() for n in (2, 4)]
    assert biases[0] > biases[1] > 0

    # For batches beyond enumeration of every order, only the number of each outcome matters.
    p = softmax(GAMBLE.logits())[0, 1]
    ranking, returns, scores = {"top": Top, "worst": Worst}[objective](0.5), [1, -2, 4], [-p, 1 - p, 1 - p]
    for n in (16, 64):
        counts = np.array([(a, b, n - a - b) for a in range(n + 1) for b in range(n + 1 - a)])
        outcomes = np.array([np.repeat(range(3), row) for row in counts])
        estimates = (ranking(np.take(returns, outcomes).astype(float))[1] * np.take(scores, outcomes)).mean(1)
        biases.append(abs(multinomial.pmf(counts, n, [1 - p, p / 2, p / 2]) @ estimates - gradient[0, 1]))
    assert biases[1] > biases[2] > biases[3] and biases[3] < 0.01 * biases[0]


@pytest.mark.parametrize(("objective", "kwargs", "arm"), [("best_of", None, 1), ("worst", {"fraction": 0.4}, 0)])
def test_best_of_chooses_the_risky_arm_and_worst_the_safe_one(objective, kwargs, arm):
    model = REINFORCE(
        "MlpPolicy", MdpEnv(GAMBLE), objective=objective, objective_kwargs=kwargs, n_episodes=40, seed=0
    ).learn(800)
    assert (model.run_episodes(200, seed=0).actions == arm).mean() > 0.9


@pytest.mark.parametrize(("objective", "risky"), [("mean", False), ("top", True)])
def test_top_takes_a_rare_prize_that_the_mean_passes_by(objective, risky):
    lottery = Mdp([1.0], [[[(1, 1.0, None)], [(0.9, 0.0, None), (0.1, 5.0, None)]]])
    model = REINFORCE("MlpPolicy", MdpEnv(lottery), objective=objective, n_episodes=100, seed=0).learn(2500)
    assert abs(model.run_episodes(200, seed=0).actions.mean() - risky) < 0.15


@pytest.mark.parametrize("seed", range(5))
def test_best_of_credits_each_episode_with_its_margin_over_every_choice_of_others(seed):
    rng = np.random.default_rng(seed)
    returns, k = rng.integers(5, size=7).astype(float), int(rng.integers(2, 8))
    margins = [
        np.mean([max(own - max(others), 0) for others in combinations(np.delete(returns, i), k - 1)])
        for i, own in enumerate(returns)
    ]
    weights, advantages = BestOf(k)(returns)
    assert_allclose(advantages, k * np.array(margins), atol=1e-12)
    assert weights.mean() == pytest.approx(1)


@pytest.mark.parametrize("ranking", [BestOf(2), BestOf(900), Top(0.05), Worst(0.3)], ids=repr)
def test_rankings_ignore_order_and_shift_and_follow_scale(ranking):
    rng = np.random.default_rng(0)
    returns, order = rng.normal(size=5000), rng.permutation(5000)
    advantages = ranking(returns)[1]
    assert np.isfinite(advantages).all() and advantages.any()
    assert_allclose(ranking(3 * returns[order] + 100)[1], 3 * advantages[order], atol=1e-8)
    assert not ranking(0.1 + 1e-16 * returns)[1].any()


def test_hand_calculated_tails():
    returns = np.array([3.0, 9, 1, 4, 6, 2])
    assert_array_equal(Top(1 / 3)(returns), [[0, 3, 0, 0, 3, 0], [0, 15, 0, 0, 6, 0]])
    assert_array_equal(Worst(1 / 3)(returns), [[0, 0, 3, 0, 0, 3], [0, 0, -6, 0, 0, -3]])


@pytest.mark.parametrize("policy", ["MlpPolicy", "MlpLstmPolicy"])
def test_leaving_out_the_episodes_of_no_weight_changes_nothing(policy, monkeypatch):
    def update():
        small = {"lstm_hidden_size": 4} if "Lstm" in policy else {}
        return one_update(shake(sgd_model(Noise(), policy, small, objective="top", n_episodes=20, ent_coef=0.3)))

    fast = update()
    monkeypatch.setattr("sb3_reinforce.loss.Loss.rows", None)
    assert_allclose(fast, update(), atol=1e-4 * np.abs(fast).max())


@pytest.mark.parametrize("env", [Noise, lambda: make_vec_env(Noise, 40), lambda: SequenceEnv(3, 4, 0, 5)])
def test_a_batch_that_is_left_open_has_enough_episodes_to_rank(env):
    hooks, options = Hooks(), dict(objective="top", objective_kwargs={"fraction": 0.04})
    model = REINFORCE("MlpPolicy", env(), n_steps=2, **options).learn(1, hooks)
    assert len(hooks.batches[0]) >= 200 and model.gamma == 1


def test_rewards_that_a_callback_edits_are_ranked():
    def negate(hooks):
        hooks.model.rollout_buffer.rewards *= -1
        hooks.model.rollout_buffer.compute_returns_and_advantage()

    model = REINFORCE(
        "MlpPolicy", Scripted([1], [2], [4]), n_episodes=3, objective="top", objective_kwargs={"fraction": 0.4}
    )
    assert_array_equal(model.learn(1, Hooks(rollout_end=negate)).rollout_buffer.advantages.ravel(), [3, 0, 0])


def test_the_diagnostics_measure_the_objectives_gradient():
    variances = [
        gradient_statistics(sgd_model(MdpEnv(GAMBLE), objective=name), 40).variance.value for name in ("mean", "top")
    ]
    assert variances[0] > 0 == variances[1]  # a quarter of the episodes tie for the best
    with pytest.raises(ValueError, match='objective must be "mean"'):
        compare_baselines(sgd_model(Noise(), objective="top"))


def test_changing_the_objective():
    model = REINFORCE("MlpPolicy", Noise(), n_episodes=10, objective="best_of", objective_kwargs={"k": 3}).learn(1)
    model.objective = "top"
    assert model.objective_kwargs is None and np.count_nonzero(model.learn(1).rollout_buffer.ranking_weights) <= 5
    model.objective = "mean"
    assert model.learn(1).rollout_buffer.ranking_weights is None
    assert type(model.fitted_baseline).__name__ == "LinearBaseline"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(objective="max"), "objective must be one of"),
        (dict(objective_kwargs={"k": 2}), 'None when objective="mean"'),
        (dict(objective="top", objective_kwargs={"k": 2}), "unexpected keyword 'k'"),
        (dict(objective="top", objective_kwargs={"fraction": 1}), "fraction must be"),
        (dict(objective="best_of", objective_kwargs={"k": 1}), "k must be"),
        (dict(objective="best_of", n_episodes=3), "at least 4 episodes to rank, but n_episodes is 3"),
        (dict(objective="worst", baseline="leave_one_out", baseline_kwargs={"group_size": 8}), "group_size is 8"),
        (dict(objective="top", baseline="value"), "would ignore baseline='value'"),
        (dict(objective="top", estimator="discounted"), "cannot use estimator"),
        (dict(objective="top", bootstrap_truncated=True), "cannot use bootstrap_truncated"),
    ],
)
def test_what_makes_no_sense_is_refused(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        REINFORCE("MlpPolicy", Noise(), **options)
