"""A sigma that is prescribed, and not learned."""

import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose

from sb3_reinforce import REINFORCE
from sb3_reinforce.updates import UPDATES
from tests.envs import Bandit, Noise, box
from tests.helpers import Hooks, one_update, sgd_model, shake

HALF_WIDTHS = np.array([2, 0.5])
SPACE = spaces.Box(np.float32([-1, 0]), np.float32([3, 1]))


def sigma(model):
    return model.policy.log_std.exp().detach().numpy()


def test_each_batch_is_drawn_with_the_scheduled_share_of_the_bounds():
    env, hooks = Bandit(lambda action: action[0], SPACE), Hooks()
    REINFORCE("MlpPolicy", env, n_steps=1000, action_std=lambda progress: 0.4 * progress, seed=0).learn(2000, hooks)
    assert_allclose([batch.actions.std(0) for batch in hooks.batches], np.outer([0.4, 0.2], HALF_WIDTHS), rtol=0.08)


@pytest.mark.parametrize(
    ("policy", "update"), [*(("MlpPolicy", update) for update in UPDATES), ("MlpLstmPolicy", "adaptive")]
)
def test_no_rule_moves_it_until_it_is_cleared(policy, update):
    model = REINFORCE(policy, Noise(action_space=SPACE), n_steps=20, update=update, action_std=0.3, seed=0).learn(40)
    assert one_update(model).any()
    assert_allclose(sigma(model), 0.3 * HALF_WIDTHS, rtol=1e-6)
    model.action_std = None
    assert not np.allclose(sigma(model.learn(40)), 0.3 * HALF_WIDTHS, rtol=1e-6)


def test_the_other_weights_get_the_gradient_that_they_get_beside_a_learned_sigma():
    env = Noise(action_space=box(1, bound=2))
    learned = sgd_model(env, policy_kwargs={"log_std_init": np.log(0.6)}, n_episodes=5)
    expected = one_update(learned)[1:]  # log_std comes first
    assert_allclose(one_update(sgd_model(env, action_std=0.3, n_episodes=5)), expected, atol=1e-5)


def test_a_natural_step_spends_its_whole_kl_on_the_mean():
    env = Bandit(lambda action: -((action[0] - 1) ** 2), box(1, bound=2))
    options = {"update": "natural", "update_kwargs": {"target_kl": 0.02, "damping": 0.01}, "n_episodes": 200}
    model = shake(REINFORCE("LinearPolicy", env, action_std=0.25, seed=0, **options), 0.1)
    # Moving a Gaussian's mean by d has a KL of d^2 / (2 sigma^2), and sigma is 0.5.
    assert one_update(model)[-1] == pytest.approx(0.5 * (2 * 0.02) ** 0.5, rel=0.01)


@pytest.mark.parametrize("bounds", [(1000, 1001), (-1000, 1000), (-0.001, 0.001)])
def test_bounds_that_do_not_suit_an_optimizer_get_a_warning_under_it_alone(bounds, recwarn):
    env = Bandit(lambda action: action[0], spaces.Box(*bounds, (1,)))
    REINFORCE("MlpPolicy", env, n_steps=4, action_std=0.01).learn(1)
    assert not [warning for warning in recwarn if "RescaleAction" in str(warning.message)]
    with pytest.warns(UserWarning, match="suit actions of a size near 1"):
        REINFORCE("MlpPolicy", env, 0.001, n_steps=4, action_std=0.3).learn(1)


def test_it_holds_from_construction_and_from_load(tmp_path):
    model = REINFORCE("MlpPolicy", Noise(action_space=SPACE), action_std=0.1)
    assert_allclose(sigma(model), 0.1 * HALF_WIDTHS, rtol=1e-6)
    model.save(tmp_path / "model")
    assert_allclose(sigma(REINFORCE.load(tmp_path / "model", action_std=0.9)), 0.9 * HALF_WIDTHS, rtol=1e-6)


@pytest.mark.parametrize(
    ("space", "options", "message"),
    [
        (spaces.Discrete(2), {"action_std": 0.5}, "needs continuous actions"),
        (SPACE, {"action_std": 0.5, "use_sde": True}, "no use_sde"),
        (SPACE, {"action_std": 0}, "action_std must be a number above 0"),
        (SPACE, {"action_std": lambda progress: progress - 1}, "action_std must be a number above 0"),
    ],
)
def test_bad_settings_are_named(space, options, message):
    with pytest.raises(ValueError, match=message):
        REINFORCE("MlpPolicy", Noise(action_space=space), **options).learn(1)
