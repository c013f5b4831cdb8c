"""Compiled policies, layers with running statistics, and networks that expect what PPO gives them."""

import io
import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_reinforce import REINFORCE
from sb3_reinforce.distributed import Ranks
from tests.envs import Masked, Noise, box
from tests.helpers import Hooks, score_weights, weights


def extractor(make_network, n_features):
    class Extractor(BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, n_features)
            self.network = make_network()

        def forward(self, observations):
            return self.network(observations)

    return {"features_extractor_class": Extractor}


def reloaded(model, env=None):
    file = io.BytesIO()
    model.save(file)
    return REINFORCE.load(file, env, model.device)


@pytest.mark.parametrize(
    ("policy", "make_env", "options"),
    [
        ("MaskableMlpPolicy", Masked, {}),
        ("MlpLstmPolicy", Noise, {"policy_kwargs": {"lstm_hidden_size": 4}}),
        ("MlpPolicy", lambda: Noise(action_space=box(2)), {"use_sde": True}),
    ],
    ids=["masks", "lstm", "gsde"],
)
def test_a_compiled_policy_trains_predicts_and_saves_as_the_plain_one(policy, make_env, options, monkeypatch):
    # Compiling switches off the distributions' checks for the whole process. This restores them after the test.
    monkeypatch.setattr(th.distributions.Distribution, "_validate_args", th.distributions.Distribution._validate_args)
    plain, compiled = (REINFORCE(policy, make_env(), n_steps=10, seed=0, **options).learn(20) for _ in range(2))
    compiled.policy = th.compile(compiled.policy, backend="eager")
    assert_array_equal(weights(compiled.learn(30)), weights(plain.learn(30)))
    assert_array_equal(weights(reloaded(compiled)), weights(plain))

    def action(model):
        th.manual_seed(0)
        masks = {"action_masks": np.array([False, False, True])} if make_env is Masked else {}
        return model.predict(np.ones(3, np.float32), **masks)[0]

    assert_array_equal(action(compiled), action(plain))


class NearAThousand(gym.Env):
    """One step, which pays 1 for telling whether the first input is above 1,000."""

    observation_space, action_space = box(3, bound=np.inf), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation = self.np_random.normal(1000, 1, 3).astype(np.float32)
        return self.observation, {}

    def step(self, action):
        return self.observation, float(action == (self.observation[0] > 1000)), True, False, {}


def batch_norm_model(make_network=lambda: nn.BatchNorm1d(3), policy="MlpPolicy", env=None, **options):
    options = {"n_steps": 32, "seed": 0, "device": "cpu", "policy_kwargs": extractor(make_network, 3), **options}
    model = REINFORCE(policy, env or NearAThousand(), **options)
    return model, model.policy.features_extractor.network


@pytest.mark.parametrize("activation", [nn.Tanh, nn.ReLU])
@pytest.mark.parametrize(
    ("make_network", "n_features"),
    [(lambda: nn.BatchNorm1d(3), 3), (lambda: nn.Sequential(nn.Linear(3, 16), nn.BatchNorm1d(16)), 16)],
    ids=["on the input", "after a layer"],
)
def test_batch_norm_learns_from_inputs_near_a_thousand(make_network, n_features, activation):
    policy_kwargs = {**extractor(make_network, n_features), "activation_fn": activation}
    model = REINFORCE("MlpPolicy", NearAThousand(), n_steps=48, policy_kwargs=policy_kwargs, seed=0).learn(1000)
    observations = np.random.default_rng(0).normal(1000, 1, (500, 3)).astype(np.float32)
    assert np.mean(model.predict(observations, deterministic=True)[0] == (observations[:, 0] > 1000)) > 0.85


@pytest.mark.parametrize("policy", ["MlpPolicy", "MlpLstmPolicy"])
def test_the_first_statistics_are_the_batchs_own_in_every_layer(policy):
    def make_network():
        return nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(0.5), nn.Linear(3, 3), nn.BatchNorm1d(3))

    model, network = batch_norm_model(make_network, policy, Noise(lengths=[3, 4, 5]))
    observations = th.tensor(model.learn(1).rollout_buffer.observations[:, 0])
    for layer, inputs in (network[0], observations), (network[3], network[:3](observations).detach()):
        assert_allclose(layer.running_mean, inputs.mean(0), atol=1e-5)
        assert_allclose(layer.running_var, inputs.var(0, correction=0), rtol=1e-4)


def test_later_statistics_move_by_the_momentum():
    (model, layer), hooks = batch_norm_model(lambda: nn.BatchNorm1d(3, momentum=0.6), env=Noise()), Hooks()
    model.learn(1, hooks).learn(1, hooks, reset_num_timesteps=False)
    first, second = (batch.observations for batch in hooks.batches)
    mean = 0.4 * first.mean(0) + 0.6 * second.mean(0)
    assert_allclose(layer.running_mean, mean, atol=1e-6)
    assert_allclose(layer.running_var, 0.4 * (first**2).mean(0) + 0.6 * (second**2).mean(0) - mean**2, rtol=1e-4)


def test_every_batch_is_scored_with_the_statistics_that_sampled_it():
    model, layer = batch_norm_model(learning_rate=0.05)
    for _ in range(3):
        sampled = []
        model.learn(1, Hooks(lambda hooks, sampled=sampled: sampled.append(hooks.locals["log_probs"].item())))
        loss = -score_weights(model) @ sampled / 32
        assert model.logger.name_to_value["train/policy_loss"] == pytest.approx(loss, abs=1e-5)
    assert_allclose(layer.running_mean, 1000, atol=0.5)


class AlwaysInEvalMode(nn.BatchNorm1d):
    def train(self, mode=True):
        return super().train(False)


@pytest.mark.parametrize(
    "make_network",
    [
        lambda: nn.BatchNorm1d(3).requires_grad_(False),
        lambda: nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3, affine=False)).requires_grad_(False),
        lambda: nn.BatchNorm1d(3, momentum=0),
        lambda: AlwaysInEvalMode(3),
    ],
    ids=["its weights", "the network around it", "no momentum", "eval mode"],
)
def test_frozen_statistics_stay(make_network):
    model, network = batch_norm_model(make_network)
    model.learn(1)
    assert [buffer.tolist() for buffer in network.buffers()] == [[0] * 3, [1] * 3, 0]


class Centring(nn.Module):
    """A running statistic of the user's own, in a layer that also draws random numbers in training mode."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", th.zeros(3))

    def forward(self, inputs):
        if self.training:
            self.mean = inputs.mean(0) + 0 * th.rand(3)
        return inputs - self.mean


class ChannelsLast(nn.BatchNorm1d):
    def forward(self, inputs):
        return super().forward(inputs.transpose(1, 2)).transpose(1, 2)


def channels_last():
    return nn.Sequential(nn.Unflatten(1, (3, 1)), ChannelsLast(1, momentum=1), nn.Flatten())


def instance_norm():
    return nn.Sequential(nn.Unflatten(1, (1, 3)), nn.InstanceNorm1d(1, track_running_stats=True), nn.Flatten())


@pytest.mark.parametrize("make_network", [Centring, channels_last, instance_norm])
def test_other_running_statistics_follow_the_data_and_draw_no_global_numbers(make_network):
    model, network = batch_norm_model(make_network)
    generator = th.get_rng_state()
    model.learn(1)
    assert_allclose(next(network.buffers()), 1000, atol=0.7)
    assert th.get_rng_state().equal(generator)
    assert not any(module.training for module in model.policy.modules())


class ThreadRanks(Ranks):
    """One of two ranks that are threads of this process."""

    count = 2

    def __init__(self, index, items, barrier):
        self.index, self.items, self.barrier = index, items, barrier

    def gather(self, item):
        self.items[self.index] = deepcopy(item)
        self.barrier.wait()
        items = list(self.items)
        self.barrier.wait()
        return items

    def sum(self, tensor):
        return sum(self.gather(tensor))

    def broadcast(self, item):
        return self.gather(item)[0]


def test_all_ranks_end_with_the_statistics_of_all_their_steps(monkeypatch):
    items, barrier = [None, None], threading.Barrier(2, timeout=30)
    ranks = (ThreadRanks(index, items, barrier) for index in range(2))
    monkeypatch.setattr(sys.modules[REINFORCE._setup_model.__module__], "TorchRanks", ranks.__next__)
    models, networks = zip(
        *(batch_norm_model(lambda: nn.Sequential(nn.BatchNorm1d(3), Centring()), distributed=True) for _ in range(2)),
        strict=True,
    )
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda model: model.learn(1), models))
    observations = np.concatenate([model.rollout_buffer.observations[:, 0] for model in models], dtype=float)
    assert_allclose(networks[0][0].running_mean, observations.mean(0), atol=1e-4)
    assert_allclose(networks[0][0].running_var, observations.var(0), rtol=1e-4)
    assert all(map(th.equal, networks[0].buffers(), networks[1].buffers(), strict=True))


class MeanOfTheNonZero(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs) / inputs.count_nonzero(1)[:, None]


@pytest.mark.parametrize("baseline", ["linear", "value"])
def test_a_network_that_cannot_take_zeros_trains_saves_and_loads(baseline):
    policy_kwargs = extractor(lambda: MeanOfTheNonZero(3, 4), 4)
    model = REINFORCE("MlpPolicy", Noise(), 0.03, 20, gamma=0, baseline=baseline, policy_kwargs=policy_kwargs, seed=0)
    model = reloaded(model, Noise()).learn(200)
    assert model.predict(np.ones(3, np.float32), deterministic=True)[0] == 2
    twin = reloaded(reloaded(model), Noise())
    assert_array_equal(*(weights(each.learn(1, reset_num_timesteps=False)) for each in (model, twin)))


@pytest.mark.parametrize(
    ("base", "make_env"),
    [(ActorCriticPolicy, Noise), (MaskableActorCriticPolicy, lambda: Masked(None, spaces.MultiDiscrete([3])))],
    ids=["discrete", "masked"],
)
def test_evaluate_actions_can_index_with_its_actions(base, make_env):
    class Indexing(base):
        def evaluate_actions(self, observations, actions, **masks):
            return super().evaluate_actions(observations, th.arange(3, device=actions.device)[actions], **masks)

    model = REINFORCE(Indexing, make_env(), n_steps=20, baseline=None, average_over="steps", seed=0)
    sampled = []
    model.learn(1, Hooks(lambda hooks: sampled.append(hooks.locals["log_probs"].item())))
    loss = -np.mean(score_weights(model) * sampled)
    assert model.logger.name_to_value["train/policy_loss"] == pytest.approx(loss, 1e-4)


def build_on_a_loaded_model():
    teacher = REINFORCE("MlpPolicy", Noise(), seed=1, device="cpu")
    policy_kwargs = {**extractor(lambda: reloaded(teacher).policy.mlp_extractor.policy_net, 64), "ortho_init": False}
    model = REINFORCE("MlpPolicy", Noise(), policy_kwargs=policy_kwargs, device="cpu")
    network = model.policy.features_extractor.network
    assert network[0].weight.equal(teacher.policy.mlp_extractor.policy_net[0].weight)


def test_an_extractor_can_load_a_model_in_its_constructor():
    # In a process of its own, so that a deadlock fails this test and holds up no other.
    process = multiprocessing.get_context("fork").Process(target=build_on_a_loaded_model)
    process.start()
    process.join(20)
    process.kill()
    assert process.exitcode == 0
