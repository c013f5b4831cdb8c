"""With the defaults, the units of observations, actions and rewards do not matter."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3 import PPO
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from sb3_reinforce import REINFORCE
from tests.envs import Bandit, Noise, box
from tests.helpers import Hooks, flat, one_update, score_weights, shake
from tests.test_updates import gaussian_terms

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
OTHER_UNITS = {"scale": [1e4, 1e-3], "shift": [5e4, 0.3], "low": 50, "high": 400, "gain": 1e3, "bonus": 1e7}


class Steering(gym.Env):
    """Steer a point to a goal in ten steps. The arguments change only the units in which the agent sees that."""

    def __init__(self, scale=1, shift=0, low=-1, high=1, gain=1, bonus=0, as_dict=False, discrete=False):
        self.scale, self.shift, self.gain, self.bonus = np.array(scale), np.array(shift), gain, bonus
        self.as_dict, self.discrete = as_dict, discrete
        self.action_space = spaces.Discrete(3) if discrete else spaces.Box(low, high, (1,))
        part = box(1, bound=np.inf)
        parts = spaces.Dict(goal=part, phase=spaces.Discrete(2), point=part)
        self.observation_space = parts if as_dict else box(2, bound=np.inf)

    def observe(self):
        goal, point = both = (self.scale * self.state + self.shift).astype(np.float32)
        return {"goal": goal[None], "phase": self.time % 2, "point": point[None]} if self.as_dict else both

    def action_masks(self):
        return np.array([True, self.time % 2 == 0, True])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.time = self.np_random.uniform(-1, 1, 2), 0
        return self.observe(), {}

    def step(self, action):
        space = self.action_space
        push = action - 1 if self.discrete else (2 * (action - space.low) / (space.high - space.low) - 1).item()
        self.state[1] += 0.3 * push
        self.time += 1
        return self.observe(), self.bonus - self.gain * np.diff(self.state).item() ** 2, self.time == 10, False, {}


def batch_returns(env, policy, n_batches=12, **options):
    model, hooks = REINFORCE(policy, env, n_steps=200, seed=0, **options), Hooks()
    model.learn(200 * n_batches, hooks)
    return model, np.array([(batch.rewards.mean() - env.bonus) / env.gain for batch in hooks.batches])


@pytest.mark.parametrize(
    ("policy", "kind", "options"),
    [
        ("MlpPolicy", {}, {}),
        ("MlpPolicy", {}, {"baseline": "value"}),
        ("MlpPolicy", {}, {"baseline": "time"}),
        ("MlpPolicy", {}, {"max_grad_norm": 0.5}),
        ("LinearPolicy", {}, {}),
        ("MultiInputPolicy", {"as_dict": True}, {}),
        ("MaskableMlpPolicy", {"discrete": True}, {}),
        ("MlpLstmPolicy", {}, {"policy_kwargs": {"lstm_hidden_size": 8, "net_arch": [8]}}),
    ],
    ids=str,
)
def test_a_seeded_run_is_the_same_in_other_units(policy, kind, options):
    _, plain = batch_returns(Steering(**kind), policy, **options)
    _, rescaled = batch_returns(Steering(**kind, **OTHER_UNITS), policy, **options)
    assert_allclose(rescaled[:4], plain[:4], rtol=5e-3)
    assert_allclose(rescaled, plain, atol=0.03)  # rounding errors grow from batch to batch
    assert plain[-3:].mean() > plain[:3].mean() + 0.2


def test_ppo_and_the_bare_layers_act_on_raw_observations(tmp_path):
    env = Steering(**OTHER_UNITS)
    model, _ = batch_returns(env, "MlpPolicy")
    model.save(tmp_path / "model")
    observations = (np.array([[0.5, -0.5], [-0.5, 0.5]]) * env.scale + env.shift).astype(np.float32)
    actions = PPO.load(tmp_path / "model", device="cpu").predict(observations, deterministic=True)[0]
    assert actions[0] > 300 and actions[1] < 150
    layers = th.nn.Sequential(*model.policy.mlp_extractor.policy_net, model.policy.action_net)
    assert_allclose(layers(th.tensor(observations)).detach().clamp(50, 400), actions, rtol=1e-4)


def test_adam_can_go_on_from_the_defaults_in_any_units():
    returns = []
    for env in (Steering(), Steering(**OTHER_UNITS)):
        model, _ = batch_returns(env, "MlpPolicy", 3)
        model.learning_rate, hooks = 1e-3, Hooks()
        model.learn(1000, hooks)
        returns.append([(batch.rewards.mean() - env.bonus) / env.gain for batch in hooks.batches])
    assert_allclose(*returns, rtol=0.02)


@pytest.mark.parametrize("bound", [1e9, np.finfo(np.float32).max])
@pytest.mark.filterwarnings("ignore:overflow")
def test_huge_bounds_stand_for_none(bound):
    env = Bandit(lambda action: -((action[0] - 2) ** 2), box(1, bound=bound))
    assert_allclose(REINFORCE("MlpPolicy", env, seed=0, n_steps=100).learn(4000).rollout_buffer.actions, 2, atol=0.5)


@pytest.mark.parametrize("part", ["action_net", "mlp_extractor.policy_net"])
def test_a_part_of_the_network_may_be_replaced(part):
    model = REINFORCE("MlpPolicy", Steering(), n_steps=50)
    layer = th.nn.Sequential(th.nn.Linear(64, 1), th.nn.Tanh()) if part == "action_net" else th.nn.Linear(2, 64)
    model.policy.set_submodule(part, layer)
    assert model.learn(200).logger.name_to_value["train/kl"] > 0


def test_the_step_against_an_explicit_fisher_matrix_of_standardised_weights():
    kl, damping, middle, half_width = 1e-3, 0.5, 4, 2
    env = Noise(spaces.Box(2, 9, (3,)), spaces.Box(middle - half_width, middle + half_width, (1,)))
    update_kwargs = {"target_kl": kl, "damping": damping, "cg_iterations": 30}
    model = shake(REINFORCE("LinearPolicy", env, n_episodes=20, update_kwargs=update_kwargs, seed=0))
    log_std, *theta, mu = flat(model.actor.parameters)
    change = one_update(model)

    episodes = model.rollout_buffer.episodes
    states = episodes.observations.astype(float)
    mean, std = states.mean(0), states.std(0)
    standard = np.array([log_std - np.log(half_width), *theta * std / half_width, (mu + theta @ mean) / half_width])
    scores, fisher = gaussian_terms(standard, (states - mean) / std, episodes.actions / half_width)
    damped = fisher + damping * np.eye(5)
    direction = np.linalg.solve(damped, score_weights(model) @ scores)
    step = direction * np.sqrt(2 * kl / (direction @ damped @ direction))
    slopes = half_width * step[1:4] / std
    assert_allclose(change, [step[0], *slopes, half_width * step[4] - slopes @ mean], atol=2e-5)


def test_fitting_a_new_network_to_its_first_batch_leaves_that_batch_on_policy():
    model = REINFORCE("MlpPolicy", Steering(**OTHER_UNITS), update_kwargs={"target_kl": 0}, n_steps=50, seed=0)
    sampled = []
    model.learn(1, Hooks(rollout_end=lambda _: sampled.append(model.rollout_buffer.log_probs.ravel())))
    episodes = model.rollout_buffer.episodes
    assert_array_equal(model.actor.log_probs(episodes), sampled[0])
    assert_allclose([episodes.actions.mean(), episodes.actions.std()], [225, 140], rtol=0.25)
    first_layer = model.policy.mlp_extractor.policy_net[0]
    assert_allclose(first_layer(th.tensor(episodes.observations)).detach().mean(0), 0, atol=1e-3)


def still(**options):
    return REINFORCE("MlpPolicy", Steering(scale=5, high=9), update_kwargs={"target_kl": 0}, n_steps=20, **options)


@pytest.mark.parametrize(
    "part", ["mlp_extractor.policy_net.0.weight", "action_net.weight", "action_net.bias", "log_std"]
)
def test_weights_set_by_hand_are_kept(part):
    model = still()
    model.policy.get_parameter(part).data.fill_(0.25)
    assert (model.learn(1).policy.get_parameter(part) == 0.25).all()


def test_loaded_and_frozen_weights_and_a_given_sigma_are_kept(tmp_path):
    PPO("MlpPolicy", Steering(scale=5, high=9), seed=1).save(tmp_path / "ppo")
    loaded, frozen = still(), still()
    loaded.set_parameters(tmp_path / "ppo")
    frozen.policy.mlp_extractor.requires_grad_(False)
    for model, module in (loaded, loaded.policy), (frozen, frozen.policy.mlp_extractor):
        before = flat(module.parameters())
        model.learn(1)
        assert_array_equal(flat(module.parameters()), before)
    assert still(policy_kwargs={"log_std_init": 0}).learn(1).policy.log_std == 0


def test_an_input_that_is_constant_in_the_first_batch_is_learned_from_later():
    env = Bandit(lambda action: action == (env.observation[0] > 5), observation=5.0)
    model = REINFORCE("MlpPolicy", env, n_steps=100, seed=0).learn(1)
    rng = np.random.default_rng(0)
    env.reset = lambda **_: (vars(env).update(observation=rng.uniform(4, 6, 1).astype("f")) or env.observation, {})
    model.learn(3000)
    assert_array_equal(model.predict(np.array([[4.2], [5.8]]), deterministic=True)[0], [0, 1])


class Divides(BaseFeaturesExtractor):
    def __init__(self, observation_space, by):
        super().__init__(observation_space, 2)
        self.by = by

    def forward(self, observations):
        return observations / self.by


def own_extractor(by):
    return {"policy_kwargs": {"features_extractor_class": Divides, "features_extractor_kwargs": {"by": by}}}


@pytest.mark.parametrize(
    ("units", "options", "fix"),
    [
        ({"scale": 1e4}, own_extractor(1), "large.*VecNormalize"),
        ({"scale": 1e-6}, own_extractor(1), "small.*VecNormalize"),
        ({"scale": 1e4}, {"learning_rate": 1e-3}, "VecNormalize"),
        ({"low": 50, "high": 400}, {"learning_rate": 1e-3}, "RescaleAction"),
    ],
)
def test_units_that_cannot_be_corrected_get_one_warning(units, options, fix):
    with pytest.warns(UserWarning, match=fix) as caught:
        REINFORCE("MlpPolicy", Steering(**units), n_steps=20, **options).learn(60)
    assert len(caught) == 1


def test_an_extractor_that_does_its_own_scaling_gets_none():
    assert REINFORCE("MlpPolicy", Steering(**OTHER_UNITS), n_steps=20, **own_extractor(1e5)).learn(60)._n_updates == 3


def test_weights_from_elsewhere_get_a_warning_only_if_they_do_not_suit_the_inputs():
    env = Steering(scale=1e4)
    fitted, initialised = (REINFORCE("MlpPolicy", env, n_steps=50, seed=0) for _ in range(2))
    fitted.set_parameters(batch_returns(env, "MlpPolicy", 2)[0].get_parameters())
    fitted.learn(1)
    for layer in (initialised.policy.mlp_extractor.policy_net[0], initialised.policy.action_net):
        th.nn.init.xavier_uniform_(layer.weight)
    with pytest.warns(UserWarning, match="VecNormalize"):
        initialised.learn(1)
