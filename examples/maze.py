"""A robot finds the cheese in a maze. Draws the policy that it learns."""

import sys

import gymnasium as gym
import numpy as np
import torch as th
from matplotlib import pyplot as plt

from sb3_reinforce import REINFORCE

LAYOUT = np.array([list(row) for row in ["R..#...", ".#.#.#.", ".#...#.", ".####..", "...#C.#"]])
MOVES = np.array([(-1, 0), (0, 1), (1, 0), (0, -1)])
FREE = np.argwhere((LAYOUT != "#") & (LAYOUT != "C"))


class Maze(gym.Env):
    """The robot starts anywhere. Only the cheese pays, so the discount is what makes short paths better."""

    observation_space = gym.spaces.Discrete(LAYOUT.size)
    action_space = gym.spaces.Discrete(len(MOVES))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = tuple(options["start"] if options else self.np_random.choice(FREE))
        return self.observe(), {}

    def observe(self):
        return self.place[0] * LAYOUT.shape[1] + self.place[1]

    def step(self, action):
        row, column = MOVES[action] + self.place
        if 0 <= row < LAYOUT.shape[0] and 0 <= column < LAYOUT.shape[1] and LAYOUT[row, column] != "#":
            self.place = row, column
        found = LAYOUT[self.place] == "C"
        return self.observe(), float(found), bool(found), False, {}


def main(path="maze.png", n_steps=100_000):
    env = gym.wrappers.TimeLimit(Maze(), 100)
    model = REINFORCE("MlpPolicy", env, gamma=0.95, seed=0).learn(n_steps)

    observation, _ = env.reset(options={"start": np.argwhere(LAYOUT == "R")[0]})
    route, found, gave_up = [env.unwrapped.place], False, False
    while not (found or gave_up):
        observation, _, found, gave_up, _ = env.step(model.predict(observation, deterministic=True)[0])
        route.append(env.unwrapped.place)
    print(f"From the corner, the robot {'finds the cheese' if found else 'gives up'} after {len(route) - 1} steps.")

    cells = th.tensor(np.ravel_multi_index(FREE.T, LAYOUT.shape))
    chances = model.policy.get_distribution(cells).distribution.probs.detach().numpy()
    figure, ax = plt.subplots(figsize=(5.6, 4.3), layout="constrained")
    ax.imshow(LAYOUT == "#", cmap="Greys", vmax=1.4)
    ax.plot(*np.array(route).T[::-1], color="C0", alpha=0.2, linewidth=14)
    for (down, right), chance in zip(MOVES, chances.T, strict=True):
        ax.quiver(*FREE.T[::-1], right * chance, down * chance, angles="xy", scale_units="xy", scale=2, minlength=0)
    for mark, label in (("R", "robot"), ("C", "cheese")):
        row, column = np.argwhere(mark == LAYOUT)[0]
        ax.text(column, row - 0.25, label, ha="center", color="C1", weight="bold")
    ax.set(title="The learned policy: an arrow's length is its chance", xticks=[], yticks=[])
    figure.savefig(path)
    return len(route) - 1


if __name__ == "__main__":
    main(*sys.argv[1:])
