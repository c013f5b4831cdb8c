"""The travelling salesman problem: a batched env, and exact solutions."""

from itertools import combinations

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components


class Tours(VectorEnv):
    """Many tours of cities in the unit square. The policy sees their coordinates and nothing else."""

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP, "seeds_each_copy": True}

    def __init__(self, num_envs, n_cities):
        self.num_envs, self.n_cities = num_envs, n_cities
        self.single_observation_space = spaces.Dict(candidates=spaces.Box(0, 1, (n_cities, 2)))
        self.single_action_space = spaces.Discrete(n_cities)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(self, *, seed=None, options=None):
        if seed is None:
            self.cities = self.np_random.random((self.num_envs, self.n_cities, 2), np.float32)
        else:
            distinct, copies = np.unique(seed, return_inverse=True)
            self.cities = np.array([cities(self.n_cities, each) for each in distinct])[copies]
        self.tours, self.open = [], np.ones((self.num_envs, self.n_cities), bool)
        return {"candidates": self.cities}, {}

    def action_masks(self):
        return self.open

    def step(self, actions):
        self.tours.append(actions)
        self.open[np.arange(self.num_envs), actions] = False
        over, rewards = len(self.tours) == self.n_cities, np.zeros(self.num_envs)
        if over:
            rewards = -lengths(self.cities, np.transpose(self.tours))
            self.reset()
        return {"candidates": self.cities}, rewards, np.full(self.num_envs, over), np.zeros(self.num_envs, bool), {}


def cities(n_cities, seed):
    return np.random.default_rng(seed).random((n_cities, 2), np.float32)


def lengths(instances, tours):
    points = np.take_along_axis(instances, tours[..., None], axis=1).astype(float)
    return np.linalg.norm(points - np.roll(points, 1, axis=1), axis=2).sum(1)


def optimal_length(points):
    """Choose two edges at each city, and forbid each subtour that turns up until there is one tour."""
    n = len(points)
    edges = np.array(list(combinations(range(n), 2)))
    costs = np.linalg.norm(np.subtract(*points[edges.T].astype(float)), axis=1)
    constraints = [LinearConstraint((edges == np.arange(n)[:, None, None]).any(2), 2, 2)]
    while True:
        found = milp(costs, constraints=constraints, integrality=1, bounds=Bounds(0, 1), options={"mip_rel_gap": 0})
        n_tours, tour_of = connected_components(coo_array((np.ones(n), edges[found.x > 0.5].T), (n, n)), directed=False)
        if n_tours == 1:
            return found.fun
        inside = (tour_of[edges] == np.arange(n_tours)[:, None, None]).all(2)
        constraints.append(LinearConstraint(inside, ub=np.bincount(tour_of) - 1))
