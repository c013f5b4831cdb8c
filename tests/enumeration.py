"""Exact expectations: run the real collector and update once for every way that chance can fall."""

from copy import deepcopy
from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_reinforce.policies.sampling import Sampler
from tests.envs import Unknown
from tests.helpers import sgd_model


@dataclass
class Mdp:
    """States are numbered so that they only increase. ``moves[s][a]`` lists (chance, reward, next state or None)."""

    starts: list
    moves: list

    def logits(self):
        return np.random.default_rng(1).normal(size=(len(self.moves), 2)) * 0.7

    def action_values(self, policy, gamma):
        values = np.zeros(policy.shape)
        for state in reversed(range(len(values))):
            for action, outcomes in enumerate(self.moves[state]):
                for chance, reward, after in outcomes:
                    future = 0 if after is None else policy[after] @ values[after]
                    values[state, action] += chance * (reward + gamma * future)
        return values

    def start_value(self, logits, gamma):
        policy = softmax(logits)
        return self.starts @ (policy * self.action_values(policy, gamma)).sum(1)[: len(self.starts)]

    def true_gradient(self, gamma):
        """Of the discounted return, by central differences: no score function is involved."""
        return slopes(lambda logits: self.start_value(logits, gamma), self.logits())

    def conventional_gradient(self, gamma):
        """sum_s visits(s) sum_a Q(s, a) grad pi(a|s), with undiscounted visits."""
        policy = softmax(self.logits())
        values = self.action_values(policy, gamma)
        visits = np.zeros(len(policy))
        visits[: len(self.starts)] = self.starts
        for state, actions in enumerate(self.moves):
            for action, outcomes in enumerate(actions):
                for chance, _, after in outcomes:
                    if after is not None:
                        visits[after] += visits[state] * policy[state, action] * chance
        return visits[:, None] * policy * (values - (policy * values).sum(1, keepdims=True))

    def trajectories(self, state=None, logits=None):
        """Every (probability, [(state, action, reward), ...])."""
        if state is None:
            return [
                (p * q, steps) for start, p in enumerate(self.starts) for q, steps in self.trajectories(start, logits)
            ]
        policy = softmax(self.logits() if logits is None else logits)
        return [
            (policy[state, action] * chance * q, [(state, action, reward), *rest])
            for action, outcomes in enumerate(self.moves[state])
            for chance, reward, after in outcomes
            for q, rest in ([(1, [])] if after is None else self.trajectories(after, logits))
        ]


MDPS = {
    # Stopping early or going on: the length is 1, 2 or 3, as the policy chooses.
    "ladder": Mdp(
        [1.0],
        [
            [[(1, 2.0, None)], [(1, -1.0, 1)]],
            [[(1, 0.5, None)], [(1, 1.0, 2)]],
            [[(1, 7.0, None)], [(1, -2.0, None)]],
        ],
    ),
    # Two starts and a random transition.
    "fork": Mdp(
        [0.3, 0.7],
        [
            [[(1, 1.0, 2)], [(0.4, 3.0, None), (0.6, 0.0, 2)]],
            [[(1, 5.0, None)], [(1, -1.0, None)]],
            [[(1, 4.0, None)], [(1, -3.0, None)]],
        ],
    ),
}


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)


def slopes(function, logits):
    """Its gradient, by central differences."""
    nudges = 1e-6 * np.eye(logits.size).reshape(-1, *logits.shape)
    return np.reshape([function(logits + h) - function(logits - h) for h in nudges], logits.shape) / 2e-6


class Fate:
    """Makes every random choice, and walks through all their combinations depth first."""

    def __init__(self):
        self.path, self.rng = [], np.random.default_rng(0)
        self.depth, self.probability, self.start_of_seed = 0, 1.0, {}

    def choose(self, chances):
        if self.rng is not None or len(chances) == 1:
            return self.rng.choice(len(chances), p=chances) if self.rng else 0
        if self.depth == len(self.path):
            self.path.append([0, len(chances)])
        choice = self.path[self.depth][0]
        self.depth += 1
        self.probability *= chances[choice]
        return choice

    def expectation(self, experiment):
        self.rng, self.path, total, mass = None, [], 0, 0
        while True:
            self.depth, self.probability, self.start_of_seed = 0, 1.0, {}
            outcome = experiment()
            total, mass = total + self.probability * outcome, mass + self.probability
            while self.path and self.path[-1][0] + 1 == self.path[-1][1]:
                self.path.pop()
            if not self.path:
                assert abs(mass - 1) < 1e-9
                return total
            self.path[-1][0] += 1


class MdpEnv(gym.Env):
    """With no ``fate``, an ordinary env."""

    action_space = spaces.Discrete(2)

    def __init__(self, mdp, fate=None):
        self.mdp, self.fate = mdp, fate
        self.observation_space = spaces.Discrete(len(mdp.moves))

    def choose(self, chances):
        return self.fate.choose(chances) if self.fate else self.np_random.choice(len(chances), p=chances)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        starts = self.fate.start_of_seed if self.fate and seed is not None else {}
        if seed not in starts:
            starts[seed] = self.choose(self.mdp.starts)
        self.state = starts[seed]
        return self.state, {}

    def step(self, action):
        outcomes = self.mdp.moves[self.state][action]
        _, reward, after = outcomes[self.choose([outcome[0] for outcome in outcomes])]
        self.state = after or 0
        return self.state, reward, after is None, False, {}


class FatedSampler(Sampler):
    def __init__(self, policy, fate):
        self.policy, self.fate = policy, fate

    def sample(self, observations, masks, envs):
        return np.array([self.fate.choose(self.policy[state]) for state in observations])


def tabular_model(mdp, fate=None, n_envs=1, can_wait=True, **options):
    """A linear policy on one-hot states with no bias, whose weights are thus the MDP's logits."""
    env = DummyVecEnv([lambda: MdpEnv(mdp, fate)] * n_envs)
    model = sgd_model(env if can_wait else Unknown(env), "LinearPolicy", **options)
    model.policy.action_net.bias.requires_grad_(False)
    model.policy.action_net.weight.data = th.tensor(mdp.logits().T, dtype=th.float32)
    return model


def expected_update(mdp, n_envs=1, earlier_batches=3, **options):
    """The mean change of the logits in one update, after the baseline has seen a few batches."""
    fate = Fate()
    model = tabular_model(mdp, fate, n_envs, **options)
    _, callback = model._setup_learn(1)
    model._collector.stepper.require_reset()
    real_sampler = model._collector._sampler
    # Only the source of chance is replaced. The real samplers are held against torch in their own tests.
    model._collector._sampler = lambda actor, rng: (
        FatedSampler(softmax(mdp.logits()), fate) if rng else real_sampler(actor, None)
    )
    logits = model.policy.action_net.weight

    def update():
        before = logits.detach().clone()
        model.collect_rollouts(model.env, callback, model.rollout_buffer, model.n_steps)
        model.train()
        change = (logits - before).detach().double().numpy().T
        logits.data = before
        return change

    for _ in range(earlier_batches):
        update()
    state = deepcopy((model.policy.state_dict(), model.fitted_baseline.state_dict()))
    counts = model._history, model.n_batches

    def put_envs_back():
        """Env 0 begins an episode. The others are in the middle of one, which an earlier policy began."""
        stepper, envs = model._collector.stepper, model.env.unwrapped.envs
        stepper._observations = np.array([envs[0].reset()[0]] + [len(mdp.starts)] * (n_envs - 1))
        stepper._at_start = [0]
        for env in envs[1:]:
            env.state = len(mdp.starts)

    def experiment():
        model.policy.load_state_dict(state[0])
        model.fitted_baseline.load_state_dict(deepcopy(state[1]))
        model._history, model.n_batches = counts
        if not options.get("can_wait", True) and not model.fitted_baseline.group_size:
            put_envs_back()
        return update()

    return fate.expectation(experiment)
