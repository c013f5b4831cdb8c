"""Steps learned from per second, beside the peers and the env alone."""

import time
from functools import partial
from importlib.util import find_spec

import gymnasium as gym
import numpy as np
import torch as th
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from benchmarks import peers, rejax_peer
from benchmarks.common import preset, publish, run_all
from benchmarks.envs import ATARI, Cheap
from benchmarks.timing import learning, rates
from examples.routing import Tour
from sb3_reinforce import REINFORCE, GymnasiumVecEnv

MLP = [("CartPole-v1", 1), ("CartPole-v1", 8), ("Pendulum-v1", 64), ("Hopper-v5", 1), ("Hopper-v5", 8)]  # and copies


def stepping(env):
    env.reset()
    actions = [np.array([env.action_space.sample() for _ in range(env.num_envs)]) for _ in range(200)]

    def work():
        for action in actions:
            env.step(action)
        return len(actions) * env.num_envs

    return work


def share_in_env(model):
    """The share of further training's time that goes to stepping the env."""
    stepper = model._collector.stepper
    step, spent = stepper.step, []

    def timed_step(actions):
        start = time.perf_counter()
        result = step(actions)
        spent.append(time.perf_counter() - start)
        return result

    stepper.step, work = timed_step, learning(model, 20_000)
    start = time.perf_counter()
    work()
    return sum(spent) / (time.perf_counter() - start)


def a2c(env, **options):
    """Long rollouts are A2C's fastest setting."""
    return learning(A2C("MlpPolicy", env, n_steps=max(16, 2048 // env.num_envs), seed=0, **options))


def mlp(env_id, n_envs):
    env = partial(make_vec_env, partial(gym.make, env_id), n_envs)
    tuned = {key: value for key, value in preset("ppo", env_id).items() if key in ("batch_size", "n_epochs")}
    tuned["n_steps"] = max(16, 1024 // n_envs)
    ours = REINFORCE("MlpPolicy", env(), seed=0)
    contestants = {
        "REINFORCE": learning(ours),
        "Adam": learning(REINFORCE("MlpPolicy", env(), n_steps=max(200, 2048 // n_envs), update="gradient", seed=0)),
        "A2C": a2c(env()),
        "PPO": learning(PPO("MlpPolicy", env(), seed=0, **tuned)),
        "env": stepping(env()),
    }
    if find_spec("tianshou"):
        contestants["Tianshou"] = peers.tianshou(env_id, n_envs, max(16, 1024 // n_envs))
    if find_spec("sbx"):
        contestants["SBX"] = learning(peers.sbx(env(), seed=0, **tuned))
    found = rates(contestants)
    return {**found, "share": share_in_env(ours)}


class Layers(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 64)
        self.layers = th.nn.Sequential(th.nn.Linear(space.shape[0], 64), th.nn.LayerNorm(64), th.nn.ReLU())

    def forward(self, observations):
        return self.layers(observations)


class Arithmetic(Layers):
    """Its forward does more than call its layers in turn, so all of it goes through torch."""

    def forward(self, observations):
        return self.layers[1](self.layers[0](observations)).relu()


def own_network(**policy_kwargs):
    ours = REINFORCE("MlpPolicy", "CartPole-v1", policy_kwargs=policy_kwargs, seed=0)
    return rates({"REINFORCE": learning(ours), "A2C": a2c(make_vec_env("CartPole-v1"), policy_kwargs=policy_kwargs)})


def native():
    def env():
        return GymnasiumVecEnv(gym.make_vec("CartPole-v1", 1024))

    contestants = {"REINFORCE": learning(REINFORCE("MlpPolicy", env(), n_steps=1024, update="gradient", seed=0))}
    if find_spec("rejax"):
        contestants |= {f"rejax's PPO, one epoch of {n} minibatches": rejax_peer.one_epoch(1024, n) for n in (16, 64)}
    contestants["A2C through our adapter"] = a2c(env())
    return rates(contestants, turns=5)


def masked():
    env = partial(make_vec_env, lambda: gym.wrappers.FlattenObservation(Tour(10)), 8)
    peer = MaskablePPO("MlpPolicy", env(), n_steps=256, batch_size=256, seed=0)
    return rates({"REINFORCE": learning(REINFORCE("MaskableMlpPolicy", env(), seed=0)), "MaskablePPO": learning(peer)})


def recurrent():
    env, shape = partial(make_vec_env, "CartPole-v1", 8), {"policy_kwargs": {"lstm_hidden_size": 64}, "seed": 0}
    tuned = {key: preset("ppo_lstm", "CartPoleNoVel-v1")[key] for key in ("n_steps", "batch_size", "n_epochs")}
    peer = RecurrentPPO("MlpLstmPolicy", env(), **tuned, **shape)
    return rates({"REINFORCE": learning(REINFORCE("MlpLstmPolicy", env(), **shape)), "RecurrentPPO": learning(peer)})


def convolutional():
    env = partial(make_vec_env, partial(Cheap, ATARI, length=128), 8)
    peer = learning(A2C("CnnPolicy", env(), seed=0), 256)
    return rates({"REINFORCE": learning(REINFORCE("CnnPolicy", env(), n_steps=128, seed=0)), "A2C": peer})


OTHERS = {
    "GELU layers, CartPole-v1, 1 env": partial(own_network, activation_fn=th.nn.GELU),
    "an extractor of your own: Linear, LayerNorm, ReLU": partial(own_network, features_extractor_class=Layers),
    "the same with arithmetic in its forward": partial(own_network, features_extractor_class=Arithmetic),
    "native vector CartPole-v1, 1,024 envs, with Adam": native,
    "masked MLP, routing, 8 envs": masked,
    "LSTM of 64, CartPole-v1, 8 envs": recurrent,
    "CNN, 4x84x84 images, 8 envs": convolutional,
}


def other(setting):
    return OTHERS[setting]()


def main():
    rows, names = [], ["A2C", "PPO", "SBX", "Tianshou"]
    for (env_id, n_envs), found in zip(MLP, run_all(mlp, MLP), strict=True):
        ours, best = found["REINFORCE"], max(found.get(name, 0) for name in names)
        peer_rates = [f"{found[name]:,.0f}" if name in found else "" for name in names]
        rows.append(
            [
                f"{env_id}, {n_envs}",
                f"{ours:,.0f}",
                f"{found['Adam']:,.0f}",
                *peer_rates,
                f"{ours / best:.1f}x, {found['Adam'] / best:.1f}x",
                f"{ours / found['env']:.0%}",
                f"{found['share']:.0%}",
            ]
        )
    header = [
        "env, copies",
        "REINFORCE",
        "with Adam",
        *names,
        "times the best peer",
        "of VecEnv.step alone",
        "time spent in the env",
    ]
    publish("throughput", header, rows)

    rows = []
    for setting, found in zip(OTHERS, run_all(other, [(setting,) for setting in OTHERS]), strict=True):
        ours = found.pop("REINFORCE")
        for number, (name, rate) in enumerate(found.items()):
            rows.append(
                [
                    *([setting, f"{ours:,.0f}"] if number == 0 else ["", ""]),
                    name,
                    f"{rate:,.0f}",
                    f"{ours / rate:.{1 if ours > 2 * rate else 2}f}x",
                ]
            )
    publish("throughput-other", ["setting", "REINFORCE", "peer", "its steps a second", "ratio"], rows)
