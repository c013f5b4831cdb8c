"""Train CartPole with every default, and print the evaluated return."""

import gymnasium as gym
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_reinforce import REINFORCE


def main(**learn_options):
    model = REINFORCE("MlpPolicy", gym.make("CartPole-v1"), seed=0).learn(progress_bar=True, **learn_options)
    mean, spread = evaluate_policy(model, model.get_env(), n_eval_episodes=20)
    print(f"Evaluated return: {mean:.1f} +/- {spread:.1f}")
    return mean


if __name__ == "__main__":
    main()
