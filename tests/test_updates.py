"""The linear policy's eligibilities, and the update rules, against closed forms."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

from sb3_reinforce import REINFORCE, LinearPolicy
from sb3_reinforce.updates import fisher
from tests.enumeration import softmax
from tests.envs import ACTION_SPACES, Bandit, Masked, Noise, Scripted, box
from tests.helpers import flat, one_update, score_weights, shake

STATE = np.array([0.5, -1.0, 2.0], np.float32)


def eligibilities(action_space, action):
    th.manual_seed(0)
    policy = LinearPolicy(box(3), action_space, lambda _: 0, ortho_init=False, log_std_init=-0.4)
    policy.get_distribution(th.tensor(STATE)[None]).log_prob(th.tensor([action])).backward()
    return policy, policy.action_net(th.tensor(STATE)).detach().numpy()


@pytest.mark.parametrize("action", range(3))
def test_softmax_eligibilities(action):
    policy, logits = eligibilities(spaces.Discrete(3), action)
    surprise = np.eye(3)[action] - softmax(logits)
    assert_allclose(policy.action_net.weight.grad, np.outer(surprise, STATE), atol=1e-6)
    assert_allclose(policy.action_net.bias.grad, surprise, atol=1e-6)


def test_gaussian_eligibilities():
    policy, mean = eligibilities(box(2), [0.7, -1.9])
    error, sigma = [0.7, -1.9] - mean, np.exp(-0.4)
    assert_allclose(policy.action_net.weight.grad, np.outer(error, STATE) / sigma**2, rtol=1e-5)
    assert_allclose(policy.action_net.bias.grad, error / sigma**2, rtol=1e-5)
    assert_allclose(policy.log_std.grad.numpy() / sigma, (error**2 - sigma**2) / sigma**3, rtol=1e-5)


def test_williams_gaussian_step_by_hand():
    alpha, reward, state, sigma = 0.01, 3.0, 2.0, 0.5
    env = Bandit(lambda _: reward, box(1), state)
    options = dict(
        n_episodes=1, baseline=None, update="williams", policy_kwargs={"log_std_init": np.log(sigma)}, seed=0
    )
    model = REINFORCE("LinearPolicy", env, alpha, **options)
    mean = state * model.policy.action_net.weight.item()
    _, theta_step, mu_step = one_update(model)
    error = model.rollout_buffer.actions.item() - mean
    assert theta_step == pytest.approx(alpha * reward * error * state / sigma**2, 1e-4)
    assert mu_step == pytest.approx(alpha * reward * error, 1e-4)
    assert model.policy.log_std.exp().item() == pytest.approx(
        sigma + alpha * reward * (error**2 - sigma**2) / sigma, 1e-5
    )


def test_williams_keeps_sigma_positive():
    env = Bandit(lambda action: -100 * action[0] ** 2, box(1, bound=9))
    model = REINFORCE("LinearPolicy", env, 1.0, n_episodes=200, baseline=None, update="williams", seed=0).learn(1)
    assert model.policy.log_std.exp().item() == pytest.approx(1e-3)


def test_williams_on_a_softmax_is_plain_ascent():
    options = dict(n_episodes=3, baseline=None, seed=0)
    williams = REINFORCE("LinearPolicy", Noise(), 0.1, update="williams", **options)
    sgd = REINFORCE("LinearPolicy", Noise(), 0.1, policy_kwargs={"optimizer_class": th.optim.SGD}, **options)
    assert_allclose(one_update(williams), one_update(sgd), atol=1e-7)


def softmax_terms(parameters, states, actions):
    """Each step's score and the mean Fisher matrix, from the textbook formulas."""
    probabilities = softmax(states @ parameters[:9].reshape(3, 3).T + parameters[9:])
    surprises = np.eye(3) - probabilities[:, None]
    scores = np.concatenate([np.einsum("nab,ns->nabs", surprises, states).reshape(-1, 3, 9), surprises], axis=2)
    fisher = np.einsum("na,nai,naj->ij", probabilities, scores, scores) / len(states)
    return scores[np.arange(len(states)), actions], fisher


def gaussian_terms(parameters, states, actions):
    sigma, inputs = np.exp(parameters[0]), np.column_stack([states, np.ones(len(states))])
    z = (actions[:, 0] - inputs @ parameters[1:]) / sigma
    fisher = np.zeros((5, 5))
    fisher[0, 0], fisher[1:, 1:] = 2, inputs.T @ inputs / len(states) / sigma**2
    return np.column_stack([z**2 - 1, inputs * z[:, None] / sigma]), fisher


@pytest.mark.parametrize("chunk_steps", [2048, 4])
@pytest.mark.parametrize(("space", "terms"), [(spaces.Discrete(3), softmax_terms), (box(1), gaussian_terms)])
def test_the_natural_step_against_an_explicit_fisher_matrix(space, terms, chunk_steps):
    kl, damping = 1e-3, 0.01
    update_kwargs = {"target_kl": kl, "damping": damping, "cg_iterations": 30}
    model = REINFORCE(
        "LinearPolicy", Noise(action_space=space), n_episodes=20, update="natural", update_kwargs=update_kwargs, seed=0
    )
    model.actor.chunk_steps = chunk_steps
    before = flat(shake(model).actor.parameters)
    update = one_update(model)

    episodes = model.rollout_buffer.episodes
    scores, fisher = terms(before, episodes.observations.astype(float), episodes.actions)
    damped = fisher + damping * np.eye(len(fisher))
    direction = np.linalg.solve(damped, score_weights(model) @ scores)
    full_step = direction * np.sqrt(2 * kl / (direction @ damped @ direction))
    assert any(np.allclose(update, share * full_step, atol=2e-5) for share in (1, 0.8))
    assert model.logger.name_to_value["train/kl"] == pytest.approx(update @ fisher @ update / 2, rel=0.05)


def test_momentum_against_explicit_gradients_and_fisher_matrices():
    update_kwargs = {"target_kl": 1e-3, "damping": 0.01, "cg_iterations": 30, "momentum": 0.4}
    env = Noise(action_space=box(1))
    model = shake(REINFORCE("LinearPolicy", env, n_episodes=20, update="natural", update_kwargs=update_kwargs, seed=0))
    velocity = 0
    for _ in range(3):
        before = flat(model.actor.parameters)
        update = one_update(model)
        episodes = model.rollout_buffer.episodes
        scores, fisher = gaussian_terms(before, episodes.observations.astype(float), episodes.actions)
        gradient = score_weights(model) @ scores
        velocity = 0.4 * velocity + gradient / np.linalg.norm(gradient)
        direction = np.linalg.solve(fisher + 0.01 * np.eye(5), velocity)
        assert_allclose(update / np.linalg.norm(update), direction / np.linalg.norm(direction), atol=1e-3)
        assert 5e-4 < model.logger.name_to_value["train/kl"] <= 1e-3


def test_momentum_starts_again_when_a_layer_is_frozen():
    model = REINFORCE("MlpPolicy", Noise(), n_steps=20, update_kwargs={"momentum": 0.5}, seed=0).learn(40)
    model.policy.mlp_extractor.requires_grad_(False)
    assert one_update(model).any()


def test_momentum_is_dropped_with_its_rule_or_when_it_is_switched_off(tmp_path):
    kwargs = {"update_kwargs": {"momentum": 0.5}}
    model = REINFORCE("MlpPolicy", Noise(), n_steps=20, seed=0, **kwargs).learn(40)
    model.save(tmp_path / "model")
    assert "velocity" in REINFORCE.load(tmp_path / "model")._update_rule.memory
    assert "velocity" not in REINFORCE.load(tmp_path / "model", update="natural", **kwargs)._update_rule.memory
    model.update_kwargs = None
    assert "velocity" not in model.learn(1)._update_rule.memory


@pytest.mark.parametrize("momentum", [1, -0.1, "0.5"])
def test_momentum_must_be_below_one(momentum):
    with pytest.raises(ValueError, match="momentum must be"):
        REINFORCE("MlpPolicy", Noise(), update_kwargs={"momentum": momentum})


def test_backtracking_keeps_to_the_kl_where_the_quadratic_model_fails():
    env = Bandit(lambda action: -(action[0] ** 2), box(1, bound=9))
    update_kwargs = {"target_kl": 1.0, "damping": 1e-6}
    model = REINFORCE(
        "LinearPolicy",
        env,
        n_episodes=500,
        baseline="leave_one_out",
        update="natural",
        update_kwargs=update_kwargs,
        seed=0,
    )
    log_std, _, mean = one_update(model)
    kl = log_std + (1 + mean**2) / (2 * np.exp(2 * log_std)) - 0.5
    # The full step, to log sigma = -1, would have a KL of 2.2.
    assert -0.9 < log_std < 0 and kl <= 1
    assert model.logger.name_to_value["train/kl"] == pytest.approx(kl, 1e-3)


@pytest.mark.parametrize("actions", ACTION_SPACES)
@pytest.mark.parametrize("policy", ["MlpPolicy", "MlpLstmPolicy", "MaskableMlpPolicy"])
def test_natural_steps_have_the_chosen_size_for_every_distribution(policy, actions):
    space = ACTION_SPACES[actions]
    masked = "Maskable" in policy and not isinstance(space, spaces.Box)
    env = (Masked if masked else Noise)(action_space=space)
    policy = policy if masked else policy.removeprefix("Maskable")
    update_kwargs = {"target_kl": 0.005, "damping": 0.01}
    model = REINFORCE(
        policy, env, n_steps=100, update="natural", update_kwargs=update_kwargs, ent_coef=0.01, seed=0
    ).learn(1)
    assert 0.001 < model.logger.name_to_value["train/kl"] <= 0.005


def test_no_gradient_no_natural_step():
    assert_array_equal(one_update(REINFORCE("MlpPolicy", Scripted([0]), n_steps=4, update="natural")), 0)


def test_ctrl_c_in_the_line_search_leaves_the_old_policy(monkeypatch):
    model = REINFORCE("MlpPolicy", Noise(), n_steps=20, update="natural", seed=0)
    before = flat(model.actor.parameters)

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("sb3_reinforce.updates.natural.kl_divergence", interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.learn(1)
    assert_array_equal(flat(model.actor.parameters), before)


@pytest.mark.parametrize("action_space", [spaces.Discrete(3), box(2)], ids=str)
def test_an_lstms_fisher_product_by_differences_is_that_of_autograd(action_space):
    env = Noise(action_space=action_space, lengths=(3, 40))
    model = shake(
        REINFORCE("MlpLstmPolicy", env, 0.0, n_episodes=6, policy_kwargs={"lstm_hidden_size": 8}, seed=0), 0.2
    )
    episodes, before = model.learn(1).rollout_buffer.episodes, flat(model.policy.parameters())
    vector = th.nn.functional.normalize(th.randn(model.actor.n_weights, device=model.device), dim=0)
    found, exact = (
        method(model.actor, episodes, np.arange(episodes.n_steps))(vector)
        for method in (fisher._by_differences, fisher._by_autograd)
    )
    assert (found - exact).norm() < 0.002 * exact.norm()
    assert (flat(model.policy.parameters()) == before).all()


def test_a_natural_step_for_another_family_of_distributions():
    class Laplacian(LinearPolicy):
        def _get_action_dist_from_latent(self, latent):
            own = type("Own", (type(self.action_dist),), {})(1)
            own.distribution = th.distributions.Laplace(self.action_net(latent), self.log_std.exp())
            return own

    env = Bandit(lambda action: -abs(action[0] - 0.5), box(1, bound=9))
    model = REINFORCE(Laplacian, env, n_episodes=50, seed=0).learn(750)
    assert model.predict(env.observation, deterministic=True)[0] == pytest.approx(0.5, abs=0.15)
