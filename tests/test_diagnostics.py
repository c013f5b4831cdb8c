import numpy as np
import pytest
import torch as th
from matplotlib import pyplot as plt
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_reinforce import REINFORCE, diagnostics
from sb3_reinforce.diagnostics import GradientStatisticsCallback, compare_baselines, gradient_statistics
from sb3_reinforce.plotting import plot_learning_curves
from tests.enumeration import MDPS, softmax, tabular_model
from tests.envs import Bandit, Noise, box
from tests.helpers import sgd_model, weights


def covers(estimate, truth):
    return estimate.low <= truth <= estimate.high


def uniform_bandit(**options):
    """The observation is 0, so only the two biases matter. g is 0 or (-1/2, 1/2) with equal chance."""
    return sgd_model(Bandit(float), "LinearPolicy", **options)


def test_a_bandit_against_its_closed_form():
    statistics = gradient_statistics(uniform_bandit(), 2000)
    assert statistics.variance.value == pytest.approx(0.125, abs=0.001)
    assert covers(statistics.signal_to_noise, 1) and covers(statistics.break_even_episodes, 1)
    assert statistics.break_even_episodes.high < 1.2


def test_groups_give_the_variance_that_training_sees():
    """A pair with different actions has the mean (-1/2, 1/2), and any other 0: the same variance from two episodes."""
    model = uniform_bandit(baseline="leave_one_out", baseline_kwargs={"group_size": 2})
    assert gradient_statistics(model, 1000).variance.value == pytest.approx(0.25, abs=0.005)


def exact_statistics(mdp, estimator, gamma, baseline=0.0):
    policy, chances, gradients = softmax(mdp.logits()), [], []
    for chance, steps in mdp.trajectories():
        gradient = np.zeros(policy.shape)
        for t, (state, action, _) in enumerate(steps):
            first = 0 if estimator == "trajectory" else t
            target = sum(gamma**k * reward for k, (*_, reward) in enumerate(steps[first:]))
            gradient[state] += (
                (gamma**t if estimator == "discounted" else 1)
                * (target - baseline)
                * (np.eye(2)[action] - policy[state])
            )
        chances.append(chance)
        gradients.append(gradient.ravel())
    mean = np.array(chances) @ gradients
    variance = chances @ np.square(gradients - mean).sum(1)
    return variance, mean @ mean / variance


@pytest.mark.parametrize("name", MDPS)
def test_enumerated_mdps(name):
    results = compare_baselines(tabular_model(MDPS[name], gamma=0.8), [None], n_episodes=1500, seed=1).results
    for (estimator, _), statistics in results.items():
        variance, ratio = exact_statistics(MDPS[name], estimator, 0.8)
        assert covers(statistics.variance, variance) and statistics.variance.high < 1.4 * variance
        assert covers(statistics.signal_to_noise, ratio)


@pytest.mark.slow
def test_the_intervals_cover_the_truth_about_as_often_as_they_claim():
    model = tabular_model(MDPS["fork"], gamma=0.8)
    variance, ratio = exact_statistics(MDPS["fork"], "reward_to_go", 0.8)
    samples = [gradient_statistics(model, 80, seed=seed) for seed in range(60)]
    assert np.mean([covers(sample.variance, variance) for sample in samples]) >= 0.85
    assert np.mean([covers(sample.signal_to_noise, ratio) for sample in samples]) >= 0.85
    error = np.std([np.log(sample.variance.value) for sample in samples])
    assert np.mean([np.log(sample.variance.high / sample.variance.value) for sample in samples]) == pytest.approx(
        1.96 * error, 0.3
    )


@pytest.mark.slow
def test_the_optimal_baseline_minimises_the_exact_variance():
    model = tabular_model(MDPS["ladder"], learning_rate=0.0, gamma=0.8, baseline="optimal", n_episodes=4500).learn(1)
    candidates = np.linspace(-5, 5, 201)
    best = candidates[np.argmin([exact_statistics(MDPS["ladder"], "reward_to_go", 0.8, b)[0] for b in candidates])]
    assert model.fitted_baseline.total / model.fitted_baseline.weight == pytest.approx(best, abs=0.15)


def test_large_networks_are_measured_without_keeping_gradients(monkeypatch):
    model = REINFORCE("MlpPolicy", Noise(), seed=0)
    kept = gradient_statistics(model, 10)
    monkeypatch.setattr(diagnostics, "MAX_CACHED_NUMBERS", 0)
    assert gradient_statistics(model, 10) == kept


def test_measuring_changes_nothing():
    plain, measured = (
        REINFORCE(
            "MlpPolicy",
            VecNormalize(make_vec_env(lambda: Noise(action_space=box(1)), 2)),
            n_steps=20,
            baseline="value",
            seed=0,
        )
        for _ in range(2)
    )
    plain.learn(100).learn(100)
    measured.learn(100, GradientStatisticsCallback(every=1, n_episodes=5), log_interval=None)
    assert (
        measured.logger.name_to_value["gradient/variance_high"] > measured.logger.name_to_value["gradient/variance"] > 0
    )
    global_state = th.get_rng_state()
    gradient_statistics(measured, 5)
    compare_baselines(measured, ["value", "greedy"], n_episodes=8)
    assert th.get_rng_state().equal(global_state)
    assert_array_equal(weights(measured.learn(100)), weights(plain))


def test_the_comparison_as_a_table_and_a_plot():
    comparison = compare_baselines(REINFORCE("MlpPolicy", "CartPole-v1", seed=0), n_episodes=40)
    header, *rows = str(comparison).splitlines()
    assert header.split()[:3] == ["estimator", "baseline", "variance"] and len(rows) == 21
    assert rows[-1].split()[:2] == ["trajectory", "None"]
    assert [label.get_text() for label in comparison.plot().get_yticklabels()][-1] == "value"
    plt.close()


@pytest.mark.parametrize(("update", "extra"), [("gradient", "learning_rate"), ("natural", "kl")])
def test_what_is_always_logged(update, extra):
    model = REINFORCE("MlpPolicy", Bandit(float), n_episodes=8, baseline="remaining_reward", update=update, seed=0)
    logged = model.learn(1, log_interval=None).logger.name_to_value
    expected = {"rollout/episodes_per_update": 8, "rollout/discarded_fraction": 0, "train/entropy": np.log(2)}
    expected |= {"train/explained_variance": 1, "train/value_loss": 0, "train/policy_loss": 0, "train/grad_norm": 0}
    assert {name: logged[name] for name in expected} == pytest.approx(expected)
    assert f"train/{extra}" in logged


def test_learning_curves_from_monitor_files(tmp_path):
    for seed, reward in enumerate([1, 2, 6]):
        env = make_vec_env(lambda reward=reward: Bandit(lambda _: reward), monitor_dir=tmp_path / f"run_{seed}")
        REINFORCE("MlpPolicy", env, n_steps=10).learn(1)
    ax = plot_learning_curves({"_costs $5 or $\\x": tmp_path, "one": [tmp_path / "run_0"]})
    ax.figure.canvas.draw()
    assert_allclose(ax.lines[0].get_ydata(), 3)
    assert set(ax.collections[0].get_paths()[0].vertices[:, 1]) == {1, 6}
    assert len(ax.get_legend().get_texts()) == 2
    plt.close()
    with pytest.raises(ValueError, match="needs Monitor files"):
        plot_learning_curves({"none": tmp_path / "missing"})


def test_baselines_are_not_ranked_where_all_returns_are_equal():
    comparison = compare_baselines(REINFORCE("MlpPolicy", "MountainCar-v0", seed=0), n_episodes=8)
    assert not comparison.shows_signal
    assert "all episodes had the same return" in str(comparison) and "linear" not in str(comparison)


def test_baselines_are_not_ranked_on_pure_noise():
    rng = np.random.default_rng(0)
    for reward, ranked in ((lambda _: 10 + rng.normal(), False), (lambda action: 10 + 5 * action + rng.normal(), True)):
        comparison = compare_baselines(REINFORCE("MlpPolicy", Bandit(reward), seed=0), [None, "mean"], ["trajectory"])
        lines = str(comparison).splitlines()
        assert comparison.shows_signal == ranked != lines[0].startswith("Not ranked")
        assert [line.split()[1] for line in lines[-2:]] == (["mean", "None"] if ranked else ["None", "mean"])
