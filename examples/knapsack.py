"""Pack a knapsack with a pointer policy that sees the room that is left, and beat packing by value for weight."""

import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import make_vec_env

from examples.routing import play
from sb3_reinforce import REINFORCE

N_ITEMS, CAPACITY = 20, 100  # kilograms


class Knapsack(gym.Env):
    """Action i packs item i. An item's value is roughly its weight, so filling the knapsack matters as well."""

    observation_space = gym.spaces.Dict(
        candidates=gym.spaces.Box(0, 100, (N_ITEMS, 2)),  # weight and value
        candidate_state=gym.spaces.Box(-100, 100, (N_ITEMS, 1)),  # the room that packing it would leave
        context=gym.spaces.Box(0, 100, (1,)),  # the room that is left
    )
    action_space = gym.spaces.Discrete(N_ITEMS)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.weights = self.np_random.uniform(5, 50, N_ITEMS)
        self.values = self.weights * self.np_random.uniform(0.5, 1.5, N_ITEMS)
        self.items = np.stack([self.weights, self.values], axis=1, dtype=np.float32)
        self.room, self.value, self.unpacked = CAPACITY, 0.0, np.ones(N_ITEMS, bool)
        return self.observe(), {}

    def observe(self):
        context = np.array([self.room], np.float32)
        return {"candidates": self.items, "candidate_state": context - self.items[:, :1], "context": context}

    def action_masks(self):
        return self.unpacked & (self.weights <= self.room)

    def step(self, action):
        self.room, self.value = self.room - self.weights[action], self.value + self.values[action]
        self.unpacked[action] = False
        over = not self.action_masks().any()
        return self.observe(), self.value if over else 0.0, over, False, {}


def by_value_for_weight(env, seed):
    env.reset(seed=seed)
    while env.action_masks().any():
        env.step(np.argmax(env.action_masks() * env.values / env.weights))
    return env


def main(n_steps=400_000, n_instances=1000):
    groups = {"baseline": "leave_one_out", "baseline_kwargs": {"group_size": 8}, "n_episodes": 128}
    model = REINFORCE(
        "PointerPolicy", make_vec_env(Knapsack, 128), lambda left: 0.004 * left, gamma=1, seed=0, **groups
    )
    model.learn(n_steps)
    unseen = range(2**40, 2**40 + n_instances)
    learned = np.mean([play(model, Knapsack(), seed).value for seed in unseen])
    heuristic = np.mean([by_value_for_weight(Knapsack(), seed).value for seed in unseen])
    print(f"Mean value packed: {learned:.1f} by the pointer, {heuristic:.1f} by value for weight")
    return learned, heuristic


if __name__ == "__main__":
    main()
