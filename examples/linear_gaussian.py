"""A linear Gaussian policy learns to steer, with Williams's update, on a task whose answer is known.

The state moves as x' = x + a + WIND and each step costs x'^2, so the best action is a = -x - WIND.
"""

import gymnasium as gym
import numpy as np

from sb3_reinforce import REINFORCE

WIND = 0.5


class Steering(gym.Env):
    observation_space = gym.spaces.Box(-3, 3, (1,))
    action_space = gym.spaces.Box(-5, 5, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-2, 2, 1).astype(np.float32)
        return self.x, {}

    def step(self, action):
        self.x = np.clip(self.x + action + WIND, -3, 3)
        return self.x, -float(self.x[0] ** 2), False, False, {}


def main(n_steps=50_000):
    env = gym.wrappers.TimeLimit(Steering(), 5)
    model = REINFORCE("LinearPolicy", env, 0.005, n_episodes=20, gamma=1, update="williams", seed=0).learn(n_steps)
    theta, mu = model.policy.action_net.weight.item(), model.policy.action_net.bias.item()
    print(
        f"theta = {theta:.3f} (best -1), mu = {mu:.3f} (best {-WIND}), sigma = {model.policy.log_std.exp().item():.3f}"
    )
    return theta, mu


if __name__ == "__main__":
    main()
