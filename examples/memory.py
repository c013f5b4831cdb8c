"""A cue is shown once and asked for five steps later. An LSTM remembers it; an MLP can only guess."""

import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_reinforce import REINFORCE


class Recall(gym.Env):
    observation_space = gym.spaces.Box(-1, 1, (2,))  # the cue, and whether it is asked for
    action_space = gym.spaces.Discrete(2)
    delay = 5

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.time = self.np_random.integers(2), 0
        return np.array([2 * self.cue - 1, 0], np.float32), {}

    def step(self, action):
        self.time += 1
        over = self.time > self.delay
        return np.array([0, self.time == self.delay], np.float32), float(over and action == self.cue), over, False, {}


def main(n_steps=40_000):
    scores = {}
    for policy, policy_kwargs in {"MlpPolicy": {}, "MlpLstmPolicy": {"lstm_hidden_size": 32}}.items():
        env = make_vec_env(Recall, 32)
        model = REINFORCE(policy, env, n_episodes=64, gamma=1, policy_kwargs=policy_kwargs, seed=0).learn(n_steps)
        scores[policy], _ = evaluate_policy(model, env, n_eval_episodes=512)
        print(f"{policy} recalls {scores[policy]:.0%} of the cues")
    return scores


if __name__ == "__main__":
    main()
