"""Every default, on seeds that played no part in choosing them."""

import gymnasium as gym
import numpy as np
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from benchmarks.common import publish, run_all
from sb3_reinforce import REINFORCE

# The env, the factor on its rewards, the evaluated return that counts as learned, and the number of seeds.
CASES = [
    ("CartPole-v1", 1, 475, 20),
    ("CartPole-v1", 1e-6, 475, 5),
    ("CartPole-v1", 1e6, 475, 5),
    ("Acrobot-v1", 1, -100, 5),
    ("InvertedPendulum-v5", 1, 950, 5),
    ("FrozenLake-v1", 1, 0.6, 5),
]


def evaluated(env_id, scale, seed):
    env = gym.make(env_id)
    if scale != 1:
        env = gym.wrappers.TransformReward(env, lambda reward: scale * reward)
    model = REINFORCE("MlpPolicy", env, seed=seed).learn()
    eval_env = Monitor(gym.make(env_id))
    eval_env.reset(seed=seed)
    return evaluate_policy(model, eval_env, 200 if "Frozen" in env_id else 20)[0]


def main():
    rows = []
    for env_id, scale, threshold, n_seeds in CASES:
        returns = np.array(run_all(evaluated, [(env_id, scale, 1000 + seed) for seed in range(n_seeds)]))
        name = env_id if scale == 1 else f"{env_id}, rewards times {scale:g}"
        rows.append(
            [
                name,
                threshold,
                f"{(returns >= threshold).sum()} of {n_seeds}",
                f"{np.median(returns):.4g}",
                f"{returns.min():.4g}",
            ]
        )
    publish("defaults", ["env", "threshold", "seeds that reach it", "median return", "worst"], rows)
