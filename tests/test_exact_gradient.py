"""The expected update equals the gradient that the docs name."""

import numpy as np
import pytest
import torch as th
from numpy.testing import assert_allclose
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_reinforce import Baseline
from sb3_reinforce.returns import ESTIMATORS
from tests.enumeration import MDPS, expected_update
from tests.envs import Bandit, box
from tests.helpers import one_update, sgd_model

GAMMA = 0.8
UNBIASED = [
    (None, None),
    ("mean", None),
    ("time", None),
    ("linear", None),
    ("value", None),
    ("optimal", None),
    ("leave_one_out", None),
    ("leave_one_out", {"group_size": 2}),
    ("greedy", {"group_size": 2}),
]


def claimed_gradient(mdp, estimator):
    return mdp.conventional_gradient(GAMMA) if estimator == "reward_to_go" else mdp.true_gradient(GAMMA)


def is_exact(update, gradient):
    return np.abs(update - gradient).max() < 1e-5


@pytest.mark.parametrize("mdp", MDPS)
def test_the_two_reference_gradients_agree_only_without_discount(mdp):
    assert is_exact(MDPS[mdp].conventional_gradient(1.0), MDPS[mdp].true_gradient(1.0))
    assert not is_exact(MDPS[mdp].conventional_gradient(GAMMA), MDPS[mdp].true_gradient(GAMMA))


@pytest.mark.parametrize(("baseline", "kwargs"), UNBIASED, ids=str)
@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("mdp", MDPS)
def test_two_episodes_a_batch(mdp, estimator, baseline, kwargs):
    mdp = MDPS[mdp]
    options = dict(estimator=estimator, baseline=baseline, baseline_kwargs=kwargs)
    assert is_exact(expected_update(mdp, n_episodes=2, gamma=GAMMA, **options), claimed_gradient(mdp, estimator))


@pytest.mark.parametrize(
    ("n_envs", "n_episodes", "baseline"),
    [
        (1, 1, "mean"),
        (1, 1, "greedy"),
        (1, 3, "leave_one_out"),
        (2, 1, None),
        (2, 2, "greedy"),
        (2, 3, "leave_one_out"),
    ],
)
def test_other_counts_of_envs_and_episodes(n_envs, n_episodes, baseline):
    mdp = MDPS["ladder"]
    update = expected_update(mdp, n_envs, n_episodes=n_episodes, gamma=GAMMA, estimator="discounted", baseline=baseline)
    assert is_exact(update, mdp.true_gradient(GAMMA))


@pytest.mark.parametrize(
    ("n_envs", "n_steps", "baseline"), [(1, 3, None), (1, 3, "time"), (2, 2, "mean"), (1, 3, "leave_one_out")]
)
def test_a_step_budget_gives_a_positive_multiple(n_envs, n_steps, baseline):
    mdp = MDPS["ladder"]
    update = expected_update(mdp, n_envs, n_steps=n_steps, gamma=GAMMA, estimator="discounted", baseline=baseline)
    gradient = mdp.true_gradient(GAMMA)
    multiple = (update * gradient).sum() / (gradient**2).sum()
    assert 0.5 < multiple < 2
    assert is_exact(update, multiple * gradient)


@pytest.mark.parametrize(
    "options",
    [
        {"n_episodes": 2, "baseline": "linear"},
        {"n_episodes": 2, "baseline": "leave_one_out"},
        {"n_episodes": 2, "baseline": "greedy"},
        {"n_steps": 2, "baseline": "mean"},
    ],
    ids=str,
)
def test_envs_that_cannot_wait(options):
    mdp = MDPS["ladder"]
    update = expected_update(mdp, 2, can_wait=False, gamma=GAMMA, estimator="discounted", **options)
    gradient = mdp.true_gradient(GAMMA)
    multiple = (update * gradient).sum() / (gradient**2).sum() if "n_steps" in options else 1
    assert 0.5 < multiple < 2
    assert is_exact(update, multiple * gradient)


@pytest.mark.parametrize("baseline", ["mean", "optimal", "time", "linear", "value"])
def test_the_first_batch_has_no_earlier_one_to_fit_to(baseline):
    mdp = MDPS["ladder"]
    assert is_exact(expected_update(mdp, earlier_batches=0, n_episodes=2, baseline=baseline), mdp.true_gradient(1.0))


class BatchMean(Baseline):
    def predict(self, episodes):
        return np.full(episodes.n_steps, episodes.returns[episodes.first_steps].mean())


def test_a_baseline_that_includes_its_own_episode_halves_the_gradient():
    mdp = MDPS["ladder"]
    update = expected_update(mdp, n_episodes=2, gamma=GAMMA, estimator="trajectory", baseline=BatchMean)
    assert not is_exact(update, mdp.true_gradient(GAMMA))
    assert is_exact(update, mdp.true_gradient(GAMMA) / 2)


@pytest.mark.parametrize(
    "options",
    [
        {"baseline": "remaining_reward"},
        {"average_over": "steps"},
        {"normalize_advantage": True},
        {"max_grad_norm": 0.5},
    ],
    ids=str,
)
def test_what_the_docs_call_biased_points_elsewhere(options):
    mdp = MDPS["ladder"]
    update, gradient = expected_update(mdp, n_episodes=2, **options), mdp.true_gradient(1.0)
    assert np.abs(update / np.linalg.norm(update) - gradient / np.linalg.norm(gradient)).max() > 0.01


@pytest.mark.parametrize("use_sde", [False, True])
def test_a_gaussian_against_its_closed_form(use_sde, monkeypatch):
    """With reward -(a - 2)^2, J = -(m - 2)^2 - sigma^2. Gauss-Hermite nodes make the expectation exact."""
    state, theta, mu, log_std = 1.5, 0.4, -0.3, -0.2
    sigma = np.exp(log_std) * (state if use_sde else 1)
    error = theta * state + mu - 2
    expected = 0
    for node, mass in zip(*np.polynomial.hermite_e.hermegauss(5), strict=True):
        monkeypatch.setattr(
            "sb3_reinforce.policies.sampling.Gaussian.draw_noise", lambda _, rng, shape, z=node: np.full(shape, z)
        )
        env = Bandit(lambda action: -((action[0] - 2) ** 2), box(1, bound=99), state)
        model = sgd_model(env, "LinearPolicy", {"log_std_init": log_std}, n_episodes=1, use_sde=use_sde)
        model.policy.action_net.weight.data.fill_(theta)
        model.policy.action_net.bias.data.fill_(mu)
        expected += mass / np.sqrt(2 * np.pi) * one_update(model)
    assert_allclose(expected, [-2 * sigma**2, -2 * error * state, -2 * error], rtol=1e-4)


class RepeatedBandit(Bandit):
    def reset(self, **kwargs):
        self.time = 0
        return super().reset(**kwargs)

    def step(self, action):
        self.time += 1
        observation, reward, *_ = super().step(action)
        return observation, reward, self.time == 2, False, {}


@pytest.mark.filterwarnings("ignore:REINFORCE ignores")
@pytest.mark.parametrize(("sde_sample_freq", "squash"), [(-1, False), (4, False), (-1, True)])
def test_gsde_estimates_the_true_gradient_of_a_network(sde_sample_freq, squash):
    """Held noise, or features that the score treats as constants, would miss by far more than this tolerance."""
    env = DummyVecEnv([lambda: RepeatedBandit(lambda a: a[0] - a[0] ** 2, box(1, bound=1 if squash else 99), 1.0)] * 8)
    policy_kwargs = {"net_arch": [1], "squash_output": squash}
    model = sgd_model(
        env, policy_kwargs=policy_kwargs, n_episodes=20_000, use_sde=True, sde_sample_freq=sde_sample_freq
    )
    for parameter in model.actor.parameters:
        parameter.data.fill_(0.3)
    log_std, w, b, v, c = (p.flatten() for p in model.actor.parameters)
    hidden = th.tanh(w + b)
    nodes, masses = map(th.tensor, np.polynomial.hermite_e.hermegauss(40))
    actions = v * hidden + c + hidden * log_std.exp() * nodes
    actions = th.tanh(actions) if squash else actions
    objective = 2 * (actions - actions**2) @ masses / np.sqrt(2 * np.pi)
    truth = [gradient.item() for gradient in th.autograd.grad(objective, model.actor.parameters)]
    assert_allclose(one_update(model), truth, atol=0.08 * np.abs(truth).max())
