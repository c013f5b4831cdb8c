"""Each piece of advice in docs/options.md, run beside the defaults on a task that it is meant for."""

from functools import partial

import numpy as np
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.common import Progress, publish, run_all
from benchmarks.defaults import number
from benchmarks.tasks import TASKS
from examples.routing import Tour
from sb3_reinforce import REINFORCE

SEEDS = range(1000, 1003)
ENVS = {
    "Swimmer": partial(make_vec_env, "Swimmer-v5"),
    "Taxi": partial(make_vec_env, TASKS["Taxi"]),
    "20 cities": partial(make_vec_env, Tour, 32),
    "CartPole": partial(make_vec_env, "CartPole-v1"),
}
# The case, the task with its policy, and the advice as it is printed.
ADVICE = [
    ("rewards are dense, but the real payoff comes hundreds of steps later", "Swimmer", "MlpPolicy", "gamma=0.999"),
    ("the env says which actions are allowed", "Taxi", "MlpPolicy", 'policy="MaskableMlpPolicy"'),
    (
        "each episode is a new problem instance",
        "20 cities",
        "PointerPolicy",
        'baseline="leave_one_out", baseline_kwargs={"group_size": 8}',
    ),
    (
        "you want the textbook's estimator, which is slower",
        "CartPole",
        "MlpPolicy",
        'estimator="discounted", baseline=None, n_episodes=1, learning_rate=0.0003',
    ),
]


def final_return(task, policy, advice, seed):
    model = REINFORCE(**{"policy": policy, "env": ENVS[task](), "seed": seed, **eval(f"dict({advice})")})
    model.learn(callback=(progress := Progress()))
    _, steps, returns = np.transpose(progress.episodes)
    return returns[steps > 0.9 * steps[-1]].mean()


def main():
    rows = []
    for case, task, policy, advice in ADVICE:
        returns = run_all(final_return, [(task, policy, options, seed) for options in ("", advice) for seed in SEEDS])
        rows.append([case, f"`{advice}`", task, *map(number, np.reshape(returns, (2, -1)).mean(1))])
    publish("advice", ["If", "Pass", "Run on", "Without", "With"], rows)
