"""The variance of one episode's gradient, by estimator and baseline, early and late in training."""

import gymnasium as gym
from matplotlib import pyplot as plt

from benchmarks.common import publish, run_all, save_figure
from sb3_reinforce import REINFORCE
from sb3_reinforce.diagnostics import compare_baselines
from sb3_reinforce.returns import ESTIMATORS

# Steps of training with the defaults, before the early and the late measurement.
STAGES = {
    "CartPole-v1": (3000, 20_000),
    "Pendulum-v1": (5000, 200_000),
    "Hopper-v5": (5000, 100_000),
    "LunarLander-v3": (5000, 150_000),
}
REFERENCE = ("trajectory", "None")


def comparisons(env_id):
    model = REINFORCE("MlpPolicy", gym.make(env_id), seed=1000)
    return [
        compare_baselines(model.learn(steps - model.num_timesteps, reset_num_timesteps=False), n_episodes=100)
        for steps in STAGES[env_id]
    ]


def main():
    results = run_all(comparisons, [(env_id,) for env_id in STAGES])
    figure, axes = plt.subplots(2, len(STAGES), figsize=(14, 7), sharey=True, layout="constrained")
    columns = {}
    for column, (env_id, pair) in enumerate(zip(STAGES, results, strict=True)):
        for ax, stage, comparison in zip(axes[:, column], ("early", "late"), pair, strict=True):
            comparison.plot(ax).set_title(f"{env_id}, {stage}")
            if ax is not axes[0, 0]:
                ax.get_legend().remove()
            columns[f"{env_id.split('-')[0]}, {stage}"] = {
                key: found.variance.value for key, found in comparison.results.items()
            }
    save_figure(figure, "variance")

    def factor(column, key):
        return f"{float(f'{column[REFERENCE] / column[key]:.2g}'):,.10g}"

    keys = sorted(
        next(iter(columns.values())), key=lambda key: ["trajectory", "reward_to_go", "discounted"].index(key[0])
    )
    publish(
        "variance",
        ["estimator", "baseline", *columns],
        [[*key, *(factor(c, key) for c in columns.values())] for key in keys],
    )
    rows = [
        [
            estimator,
            *(
                f"{each.results[estimator, 'linear'].break_even_episodes.value:,.1f}"
                for pair in results
                for each in pair
            ),
        ]
        for estimator in ESTIMATORS
    ]
    publish("break-even", ["estimator", *columns], rows)
