"""The KL penalty from a reference policy."""

import io

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from sb3_contrib import MaskablePPO
from stable_baselines3 import DQN, PPO

from sb3_reinforce import REINFORCE, SequenceEnv
from sb3_reinforce.policies.sampling import Softmax
from tests.enumeration import MDPS, Fate, expected_update, slopes, softmax, tabular_model
from tests.envs import Bandit, Masked, Noise, Picks, box
from tests.helpers import flat, one_update, sgd_model, shake, weights
from tests.test_memory import SMALL, chances_step_by_step, value
from tests.test_objectives import expected_statistic

BETA = 0.7


def with_reference(mdp):
    """Options with a tabular reference, and the function from logits to the KL from it over whole episodes."""
    reference, its_logits = tabular_model(mdp), np.random.default_rng(5).normal(size=mdp.logits().shape)
    reference.policy.action_net.weight.data = th.tensor(its_logits.T, dtype=th.float32)

    def kl(logits, gamma=1.0):
        ratios = np.log(softmax(logits) / softmax(its_logits))
        episodes = mdp.trajectories(logits=logits)
        return sum(p * gamma**t * ratios[s, a] for p, steps in episodes for t, (s, a, _) in enumerate(steps))

    return dict(reference_policy=reference, kl_coef=BETA), kl


@pytest.mark.parametrize(
    ("mdp", "options"),
    [
        ("ladder", dict(gamma=None)),
        ("ladder", dict(estimator="trajectory", baseline="greedy")),
        ("ladder", dict(estimator="discounted", gamma=0.8, baseline="leave_one_out")),
        ("fork", dict(baseline="linear")),
    ],
    ids=str,
)
def test_the_expected_update_is_the_gradient_of_the_return_less_the_kl(mdp, options):
    mdp, gamma = MDPS[mdp], options.get("gamma") or 1.0
    reference, kl = with_reference(mdp)
    of_kl = slopes(lambda logits: kl(logits, gamma), mdp.logits())
    assert np.abs(of_kl).max() > 0.05
    update = expected_update(mdp, n_episodes=2, **reference, **options)
    assert_allclose(update, mdp.true_gradient(gamma) - BETA * of_kl, atol=1e-5)


def test_an_objective_ranks_the_rewards_and_pays_the_whole_kl():
    mdp = MDPS["ladder"]
    reference, kl = with_reference(mdp)
    update = expected_update(mdp, n_episodes=3, objective="best_of", objective_kwargs={"k": 2}, **reference)
    assert_allclose(
        update, slopes(lambda x: expected_statistic(mdp, x, 2, max) - BETA * kl(x), mdp.logits()), atol=1e-5
    )


@pytest.mark.parametrize("policy", SMALL)
def test_policies_with_memory_and_masks(policy, monkeypatch):
    fate = Fate()

    def choose_actions(_, logits, std):
        return np.array([row.nonzero()[0][fate.choose(row[row > 0])] for row in softmax(logits.astype(float))])

    def build(seed, **options):
        return shake(sgd_model(Picks(3, choose=lambda _: 0), policy, SMALL[policy], seed=None, **options), 0.2, seed)

    def kl(actions):
        if actions and (actions[-1] == 0 or len(actions) == 2):
            return 0
        ours, theirs = (chances_step_by_step(each.policy, 0, actions) for each in (model, reference))
        return sum(p * ((p / theirs[a]).log() + kl([*actions, a])) for a, p in enumerate(ours) if p > 0)

    monkeypatch.setattr(Softmax, "choose", choose_actions)
    reference = build(1)
    model = build(2, n_episodes=1, reference_policy=reference, kl_coef=3.0)
    parameters, start = model.actor.parameters, model.policy.parameters_to_vector()
    of_return, of_kl = (
        flat([part.contiguous() for part in th.autograd.grad(each, parameters)])
        for each in (value(model.policy, 0, [], 1.0), kl([]))
    )

    def update():
        model.policy.load_from_vector(start.copy())
        return one_update(model)

    update()
    assert np.abs(of_kl).max() > 0.01
    assert_allclose(fate.expectation(update), of_return - 3 * of_kl, atol=3e-5)


def test_a_gaussian_against_its_closed_form(monkeypatch):
    """KL(N(m, s^2) || N(0, 1)) = (m^2 + s^2 - 1) / 2 - log s."""
    mean, log_std, expected = 0.6, -0.4, 0
    for node, mass in zip(*np.polynomial.hermite_e.hermegauss(5), strict=True):
        monkeypatch.setattr(
            "sb3_reinforce.policies.sampling.Gaussian.draw_noise", lambda _, __, n, z=node: np.full(n, z)
        )
        model = sgd_model(Bandit(lambda _: 0, box(1, bound=99)), "LinearPolicy", n_episodes=1)
        model.reference_policy, model.kl_coef = model, BETA
        model.policy.action_net.bias.data.fill_(mean)
        model.policy.log_std.data.fill_(log_std)
        expected += mass / np.sqrt(2 * np.pi) * one_update(model)
    assert_allclose(expected, -BETA * np.array([np.exp(2 * log_std) - 1, 0, mean]), atol=1e-5)


@pytest.mark.parametrize("options", [{}, {"learning_rate": lambda left: 0.1 * left}], ids=["default", "adam"])
def test_a_trained_bandit_ends_at_the_closed_form(options):
    rewards, prior = np.array([1.0, 0.0, 2.0, 0.5]), np.array([0.2, 0.5, 0.05, 0.25])
    reference = REINFORCE("LinearPolicy", SequenceEnv(4, 1))
    reference.policy.action_net.weight.data.zero_()
    reference.policy.action_net.bias.data = th.tensor(np.log(prior), dtype=th.float32)
    options |= dict(reward_fn=lambda episodes: rewards[episodes.actions], reference_policy=reference, kl_coef=BETA)
    model = REINFORCE("LinearPolicy", SequenceEnv(4, 1), n_episodes=256, seed=0, **options).learn(20_000)

    best = prior * np.exp(rewards / BETA) / (prior @ np.exp(rewards / BETA))
    with th.no_grad():
        assert_allclose(model.policy.get_distribution(th.tensor([4])).distribution.probs[0], best, atol=0.01)
    model.learn(1, log_interval=None, reset_num_timesteps=False)
    assert model.logger.name_to_value["rollout/reference_kl"] == pytest.approx(best @ np.log(best / prior), abs=0.12)
    assert np.mean([info["r"] for info in model.ep_info_buffer]) == pytest.approx(best @ rewards, abs=0.2)


@pytest.mark.parametrize(
    ("policy", "env", "other", "options"),
    [
        ("MlpPolicy", lambda: Noise(action_space=box(2)), (PPO, "MlpPolicy"), {"use_sde": True}),
        ("MlpPolicy", lambda: Noise(action_space=spaces.MultiBinary(2)), (REINFORCE, "MlpLstmPolicy"), {}),
        ("MaskableMlpPolicy", Masked, (MaskablePPO, "MlpPolicy"), {}),
        ("MaskableMlpLstmPolicy", Masked, (REINFORCE, "MlpLstmPolicy"), {}),
    ],
)
def test_any_kind_of_policy_may_be_the_reference_of_any_other(policy, env, other, options):
    reference = shake(other[0](other[1], env(), device="cpu", seed=1), 0.4)
    model = REINFORCE(policy, env(), n_episodes=20, reference_policy=reference.policy, kl_coef=1, seed=0, **options)
    assert model.learn(1).rollout_buffer.episodes.log_ratios.mean() > 0

    model.reference_policy = model
    assert_allclose(model.run_episodes(5).log_ratios, 0, atol=1e-5)


def test_the_reference_is_a_frozen_copy_and_is_saved():
    prior = REINFORCE("MaskableMlpLstmPolicy", Masked(), n_steps=20, policy_kwargs={"lstm_hidden_size": 3}).learn(1)
    before = weights(prior)
    model = REINFORCE(
        "MaskableMlpPolicy", Masked(), n_steps=20, reference_policy=prior, kl_coef=lambda left: left, seed=0
    )
    shake(prior)
    model.learn(40).save(file := io.BytesIO())
    loaded = REINFORCE.load(file, Masked())
    for each in (model, loaded):
        assert_array_equal(flat(each.reference_policy.parameters()), before)
        each.learn(40, reset_num_timesteps=False)
    assert_array_equal(weights(loaded), weights(model))
    assert REINFORCE.load(file, reference_policy=None).kl_coef == 0


def test_fine_tuning_a_ppo_file_does_not_take_on_its_discount():
    (prior := PPO("MlpPolicy", Noise(), device="cpu")).save(file := io.BytesIO())
    assert REINFORCE.load(file, reference_policy=prior, kl_coef=0.1).gamma == 1 > REINFORCE.load(file).gamma


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: dict(kl_coef=0.1), "there is none"),
        (lambda: dict(kl_coef=-1), "kl_coef must be"),
        (lambda: dict(reference_policy="prior.zip"), "reference_policy must be a model.*prior.zip"),
        (lambda: dict(reference_policy=DQN("MlpPolicy", Noise(), buffer_size=1)), "reference_policy must be a model"),
        (lambda: dict(reference_policy=PPO("MlpPolicy", Noise(box(4)))), "has the observation_space"),
    ],
)
def test_what_makes_no_sense_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        REINFORCE("MlpPolicy", Noise(), **options())
