"""A causal transformer of your own as the policy: cached keys and values while it acts, one pass when it learns."""

import torch as th
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as attention

from examples.memory import Recall
from sb3_reinforce import REINFORCE, MemoryPolicy

WIDTH, N_LAYERS, MAX_STEPS = 32, 2, 8


class Transformer(MemoryPolicy):
    def build(self):
        self.read = nn.Linear(self.observation_space.shape[0], WIDTH)
        self.actions, self.positions = nn.Embedding(self.action_space.n, WIDTH), nn.Embedding(MAX_STEPS, WIDTH)
        self.projections = nn.ModuleList(nn.Linear(WIDTH, 3 * WIDTH) for _ in range(N_LAYERS))
        self.mixers = nn.ModuleList(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU()) for _ in range(N_LAYERS))
        self.head = nn.Linear(WIDTH, self.action_space.n)

    def network(self, steps, attend):
        x = self.read(steps.observations) + 0.1 * (self.actions(steps.last_actions) + self.positions(steps.times))
        for layer, (project, mix) in enumerate(zip(self.projections, self.mixers, strict=True)):
            x = x + mix(attend(layer, *project(x).chunk(3, -1)))
        return self.head(x)

    def replay(self, steps):
        return self.network(steps, lambda _, queries, keys, values: attention(queries, keys, values, is_causal=True))

    def initial_state(self, observations):
        return tuple(th.zeros(2, len(observations), N_LAYERS, MAX_STEPS, WIDTH, device=self.device))

    def step(self, steps, state):
        (keys, values), envs = state, th.arange(len(steps.times), device=self.device)
        is_past = th.arange(MAX_STEPS, device=self.device) <= steps.times[:, None, None]

        def attend(layer, query, key, value):
            keys[envs, layer, steps.times], values[envs, layer, steps.times] = key, value
            return attention(query[:, None], keys[:, layer], values[:, layer], is_past)[:, 0]

        return self.network(steps, attend), state


def main(n_steps=40_000):
    model = REINFORCE(Transformer, env := make_vec_env(Recall, 32), seed=0).learn(n_steps)
    score, _ = evaluate_policy(model, env, n_eval_episodes=512)
    print(f"The transformer recalls {score:.0%} of the cues")
    return score


if __name__ == "__main__":
    main()
