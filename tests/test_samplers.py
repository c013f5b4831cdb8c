"""Both samplers draw from the distribution that torch gives for the real policy."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.distributions import CategoricalDistribution, DiagGaussianDistribution
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_reinforce import REINFORCE
from sb3_reinforce.observations import take
from sb3_reinforce.policies import numpy_sampler
from sb3_reinforce.policies.distributions import factors
from sb3_reinforce.policies.numpy_sampler import NumpySampler
from sb3_reinforce.policies.sampling import TorchSampler
from tests.envs import ACTION_SPACES, IMAGE, OBSERVATION_SPACES, Bandit, Masked, Noise, box
from tests.helpers import Hooks, shake, weights


class Squares(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 5)
        self.layer = nn.Linear(3, 5)

    def forward(self, observations):
        return self.layer(observations.view(-1, 3)).square()


class Rows(Squares):
    def forward(self, observations):
        return super().forward(observations)[:, None]


class Chain(Squares):
    def __init__(self, space):
        super().__init__(space)
        self.rest = nn.Sequential(nn.LayerNorm(5), nn.Sequential(nn.Linear(5, 5), nn.ReLU()))

    def forward(self, observations):
        return self.rest(self.layer(observations))


class Residual(Chain):
    def forward(self, observations):
        features = self.layer(observations)
        return features + self.rest(features)


class Discards(Chain):
    def forward(self, observations):
        features = self.layer(observations)
        self.rest(features)
        return features


class Branches(Chain):
    def forward(self, observations):
        features = self.layer(observations)
        return 5 * features if isinstance(features, th.Tensor) else features


class Normed(ActorCriticPolicy):
    """Known and unknown layers in turn."""

    def _build_mlp_extractor(self):
        super()._build_mlp_extractor()
        layers = nn.LayerNorm(3), nn.Linear(3, 9), nn.Linear(9, 8), nn.Tanh(), nn.ReLU(), nn.Linear(8, 64), nn.SiLU()
        self.mlp_extractor.policy_net = nn.Sequential(*layers)


class OwnBody(ActorCriticPolicy):
    def _build_mlp_extractor(self):
        super()._build_mlp_extractor()
        self.mlp_extractor.forward_actor = lambda features: -self.mlp_extractor.policy_net(features)


CASES = [
    *[("MlpPolicy", box(3), space, {}) for space in ACTION_SPACES.values()],
    *[
        ("MultiInputPolicy" if name == "dict" else "MlpPolicy", space, box(2), {})
        for name, space in OBSERVATION_SPACES.items()
    ],
    *[
        ("MaskableMlpPolicy", box(3), ACTION_SPACES[name], {})
        for name in ("discrete", "multi_discrete", "multi_binary")
    ],
    *[("MlpPolicy", box(3), box(2), {"policy_kwargs": {"activation_fn": fn}}) for fn in numpy_sampler.ACTIVATIONS],
    ("MlpPolicy", IMAGE, box(2), {}),
    ("MlpPolicy", box(3), box(2), {"policy_kwargs": {"activation_fn": nn.GELU}, "use_sde": True}),
    ("MaskableMlpPolicy", box(3), spaces.Discrete(4), {"policy_kwargs": {"features_extractor_class": Squares}}),
    ("MaskableMlpPolicy", box(3), spaces.Discrete(4), {"policy_kwargs": {"features_extractor_class": Rows}}),
    *[
        ("MlpPolicy", box(3), box(2), {"policy_kwargs": {"features_extractor_class": cls}})
        for cls in (Chain, Residual, Discards, Branches)
    ],
    ("MlpPolicy", spaces.Discrete(3), box(2), {"policy_kwargs": {"features_extractor_class": Chain}}),
    (Normed, box(3), box(2), {}),
    (OwnBody, box(3), box(2), {}),
    ("MlpPolicy", box(3), box(2), {"use_sde": True}),
    ("LinearPolicy", OBSERVATION_SPACES["dict"], box(2), {}),
]


@pytest.mark.parametrize(("policy", "observation_space", "action_space", "options"), CASES)
def test_the_samplers_agree_with_each_other_and_with_torch(policy, observation_space, action_space, options):
    env_class = Masked if "Maskable" in str(policy) else Noise
    env = make_vec_env(lambda: env_class(observation_space, action_space), 4)
    model = shake(REINFORCE(policy, env, seed=0, **options), 0.2)
    assert numpy_sampler.supports(model.actor)
    n_draws = 4000
    rows = np.repeat(np.arange(4), n_draws)
    observations = take(model.env.reset(), rows)
    masks = np.array(env.env_method("action_masks"))[rows] if model.actor.masked else None

    fast = NumpySampler(model.actor, np.random.default_rng(0)).sample(observations, masks)
    slow = TorchSampler(model.actor, np.random.default_rng(0)).sample(observations, masks)
    assert np.isclose(fast, slow, atol=1e-4).mean() > 0.9999

    with th.no_grad():
        distribution = model.actor.distribution_for(model.actor.tensors(observations), masks)
    parts, draws = factors(distribution), fast.reshape(4, n_draws, -1)
    if isinstance(action_space, spaces.Box):
        z = (draws - parts[0].loc[::n_draws, None].numpy()) / parts[0].scale[::n_draws, None].numpy()
        assert_allclose(z.mean(1), 0, atol=0.06)
        assert_allclose(np.cov(z.reshape(len(rows), -1).T), np.eye(z.shape[2]), atol=0.04)
    elif isinstance(parts[0], th.distributions.Bernoulli):
        assert_allclose(draws.mean(1), parts[0].probs[::n_draws], atol=0.03)
    else:
        for column, part in enumerate(parts):
            probabilities = part.probs[::n_draws].numpy()
            frequencies = np.eye(probabilities.shape[1])[draws[:, :, column]].mean(1)
            assert_allclose(frequencies, probabilities, atol=0.03)
            assert not frequencies[probabilities == 0].any()
    greedy = NumpySampler(model.actor, None).sample(observations, masks)
    assert_allclose(greedy, distribution.mode(), atol=1e-4)


class Contrary(ActorCriticPolicy):
    """Builds its own distribution, in the two methods that PPO calls."""

    def own(self, obs):
        logits = self.action_net(self.mlp_extractor.forward_actor(obs)) + obs.new_tensor([99.0, 0.0])
        return CategoricalDistribution(2).proba_distribution(logits)

    def forward(self, obs, deterministic=False):
        actions = self.own(obs).get_actions(deterministic)
        return actions, self.predict_values(obs), self.own(obs).log_prob(actions)

    def evaluate_actions(self, obs, actions):
        return self.predict_values(obs), self.own(obs).log_prob(actions), None


def test_a_policy_with_its_own_distribution_is_scored_by_it():
    model = REINFORCE(Contrary, Bandit(float), n_steps=5, baseline="value").learn(10)
    assert_allclose(model.rollout_buffer.log_probs, 0)
    with pytest.raises(ValueError, match="must override get_distribution"):
        REINFORCE(Contrary, Bandit(float), update="natural")


def bias_by_hook(model):
    model.policy.action_net.register_forward_hook(lambda module, inputs, output: output + th.tensor([99.0, 0.0]))


def bias_by_patch(model):
    layer = model.policy.action_net
    layer.forward = lambda inputs: nn.Linear.forward(layer, inputs) + th.tensor([99.0, 0.0])


def bias_by_weights(model):
    model.policy.action_net.bias.data = th.tensor([99.0, 0.0])


@pytest.mark.parametrize(
    ("policy", "change"),
    [(Contrary, id), ("MlpPolicy", bias_by_hook), ("MlpPolicy", bias_by_patch), ("MlpPolicy", bias_by_weights)],
)
def test_every_change_to_the_policy_reaches_the_actions(policy, change):
    model = REINFORCE(policy, Bandit(float), n_steps=50, seed=0).learn(1)
    change(model)
    assert not model.learn(1).rollout_buffer.actions.any()


def test_a_policy_with_an_unknown_activation_is_not_taken_for_a_small_mlp():
    assert not numpy_sampler.is_small_mlp(
        REINFORCE("MlpPolicy", Noise(), policy_kwargs={"activation_fn": nn.GELU}).policy
    )


@pytest.mark.parametrize("change", [{}, {"n_lstm_layers": 2}, {"features_extractor_class": Rows}], ids=str)
def test_an_lstms_cells_give_the_actions_of_its_own_distribution(change, monkeypatch):
    model = shake(REINFORCE("MlpLstmPolicy", make_vec_env(Noise, 3), policy_kwargs={"lstm_hidden_size": 4, **change}))
    by_cell = model.run_episodes(30, seed=0).actions
    monkeypatch.setattr("sb3_reinforce.policies.lstm.LstmMemory.has_plain_outputs", lambda _: False)
    assert_array_equal(by_cell, model.run_episodes(30, seed=0).actions)


def test_a_custom_distribution_samples_itself_from_the_models_seed():
    class Own(DiagGaussianDistribution):
        def sample(self):
            return super().sample().abs()

    models = [REINFORCE("MlpPolicy", Noise(action_space=box(2)), n_steps=20, seed=0) for _ in range(2)]
    for model in models:
        model.policy.action_dist = Own(2)
        assert model.learn(40).rollout_buffer.actions.min() >= 0
    assert_array_equal(*map(weights, models))


@pytest.mark.parametrize(("policy", "env_class"), [("MlpPolicy", Noise), ("MaskableMlpPolicy", Masked)])
def test_callbacks_and_a_progress_bar_keep_the_fast_path(policy, env_class, monkeypatch):
    monkeypatch.delattr(TorchSampler, "sample")
    evaluation = EvalCallback(make_vec_env(Noise), eval_freq=20, verbose=0)
    REINFORCE(policy, env_class(), n_steps=20).learn(60, [evaluation, Hooks()], progress_bar=True)
    assert np.isfinite(evaluation.last_mean_reward)
