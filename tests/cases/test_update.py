"""The step is right for any layout of the weights, any optimizer settings, and returns or sigmas near rounding."""

import io
from copy import deepcopy

import numpy as np
import pytest
import torch as th
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3 import PPO
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from sb3_reinforce import REINFORCE
from tests.envs import IMAGE, Bandit, Noise, Scripted, box
from tests.helpers import flat, one_update, sgd_model


def all_weights(model):
    return flat(parameter.contiguous() for parameter in model.policy.parameters())


def transposed(tensor):
    return tensor.t().contiguous().t() if tensor.ndim == 2 else tensor


def sliced(tensor):
    return th.stack([tensor, tensor], dim=-1)[..., 0]


def lay_out(model, layout):
    for parameter in model.policy.parameters():
        parameter.data = layout(parameter.data)
    return model


def small(**options):
    options = {"n_steps": 10, "seed": 0, "device": "cpu", "policy_kwargs": {"net_arch": [5, 4]}, **options}
    return REINFORCE("MlpPolicy", Noise(), **options)


FUSED_ADAMW = {"net_arch": [5], "optimizer_class": th.optim.AdamW, "optimizer_kwargs": {"fused": True}}


@pytest.mark.parametrize("layout", [transposed, sliced])
@pytest.mark.parametrize("earlier_steps", [0, 20])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"baseline": "value", "baseline_kwargs": {"batch_size": 4}},
        {"policy_kwargs": FUSED_ADAMW},
        {"update": "natural", "update_kwargs": {"cg_iterations": 2}},
        {"update": "williams"},
    ],
    ids=["adam", "critic", "adamw", "natural", "williams"],
)
def test_the_layout_of_the_weights_does_not_change_the_update(options, earlier_steps, layout):
    plain, other = (small(**options).learn(earlier_steps) for _ in range(2))
    assert_allclose(all_weights(lay_out(other, layout).learn(20)), all_weights(plain.learn(20)), atol=1e-4)


def test_channels_last_weights_get_the_same_update():
    policy_kwargs = {"features_extractor_kwargs": {"features_dim": 4}}
    plain, other = (
        REINFORCE("CnnPolicy", Noise(IMAGE), n_steps=8, policy_kwargs=policy_kwargs, seed=0) for _ in range(2)
    )
    other.policy.to(memory_format=th.channels_last)
    # Adam turns a gradient that is zero up to rounding into a full step of either sign, so a few weights may differ.
    assert np.isclose(all_weights(other.learn(1)), all_weights(plain.learn(1)), atol=1e-5).mean() > 0.999


def test_loaded_optimizer_state_may_have_another_layout_than_the_weights():
    def saved_and_trained_on(layout):
        model, file = small(baseline="value").learn(20), io.BytesIO()
        for optimizer in model.policy.optimizer, model.fitted_baseline.optimizer:
            for state in optimizer.state.values():
                state.update({name: layout(tensor) for name, tensor in state.items()})
        model.save(file)
        return all_weights(REINFORCE.load(file, Noise(), device="cpu").learn(20))

    assert_allclose(saved_and_trained_on(transposed), saved_and_trained_on(th.clone), atol=1e-5)


@pytest.mark.parametrize("update", ["gradient", "natural"])
def test_leave_one_out_takes_no_step_from_its_own_rounding_errors(update):
    model = REINFORCE("MlpPolicy", Scripted([-1] * 20), n_episodes=7, baseline="leave_one_out", update=update, seed=0)
    assert_array_equal(one_update(model), 0)
    assert (model.rollout_buffer.values != model.rollout_buffer.returns).any()


@pytest.mark.parametrize("baseline", ["mean", "optimal", "time", "linear", "value"])
@pytest.mark.parametrize(
    ("episodes", "estimator"),
    [(([0.1 + 0.2, 1e-3, 0], [0.3, 1e-3, 0]), "reward_to_go"), (([0.1, 0.2, 0], [0.3], [0, 0.3]), "trajectory")],
    ids=["one length", "several lengths"],
)
def test_fitted_baselines_wait_while_returns_are_equal_up_to_rounding(baseline, episodes, estimator):
    options = dict(n_episodes=3, gamma=1, estimator=estimator, baseline=baseline, update="natural", seed=0)
    model = REINFORCE("MlpPolicy", Scripted(*episodes), **options)
    before = flat(model.actor.parameters)
    assert_array_equal(flat(model.learn(25).actor.parameters), before)


def test_the_critic_survives_a_long_run_of_equal_returns():
    options = dict(n_episodes=3, gamma=1, baseline="value", baseline_kwargs={"n_epochs": 1}, seed=0)
    model = REINFORCE("LinearPolicy", Scripted([0, 1], *[[0, 0.1]] * 999), **options).learn(6 * 260, log_interval=None)
    assert_allclose(model.rollout_buffer.values, 0.1, atol=0.05)


def test_natural_steps_go_on_when_sigma_is_tiny():
    env = Bandit(lambda action: -np.square(action - 0.5).sum(), box(1), observation=1)
    model = REINFORCE("MlpPolicy", env, n_episodes=64, update="natural", update_kwargs={"target_kl": 0.1}, seed=0)
    model.learn(64 * 140, log_interval=None)
    assert 0.999e-6 < model.policy.log_std.exp().item() < 1e-5
    assert model.predict(env.observation, deterministic=True)[0].item() == pytest.approx(0.5, abs=1e-5)


def test_a_natural_step_leaves_a_sigma_that_starts_below_the_floor():
    env = Bandit(lambda action: -(float(action[0]) ** 2), box(1))
    options = dict(update="natural", policy_kwargs={"log_std_init": -16}, seed=0)
    assert REINFORCE("LinearPolicy", env, n_episodes=99, **options).learn(1).policy.log_std.item() == -16


class Attention(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 4)
        self.layer = th.nn.TransformerEncoderLayer(4, nhead=2, dim_feedforward=8, batch_first=True)

    def forward(self, observations):
        return self.layer(observations).mean(1)


def test_natural_steps_through_attention():
    options = dict(update="natural", policy_kwargs={"features_extractor_class": Attention, "net_arch": []}, seed=0)
    model = REINFORCE("MlpPolicy", Noise(box(3, 4)), n_steps=50, **options).learn(1)
    assert 0.003 < model.logger.name_to_value["train/kl"] <= 0.01
    assert th.backends.cuda.flash_sdp_enabled()


def passing(**optimizer_kwargs):
    class Policy(ActorCriticPolicy):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, optimizer_kwargs=optimizer_kwargs or None, **kwargs)

    return Policy


def building(**optimizer_kwargs):
    class Policy(ActorCriticPolicy):
        def _build(self, lr_schedule):
            super()._build(lr_schedule)
            self.optimizer = th.optim.Adam(self.parameters(), **optimizer_kwargs)

    return Policy


@pytest.mark.parametrize("policy_class", [passing, building])
@pytest.mark.parametrize("eps", [0.1, 1e-5, 1e-8], ids=["its own", "equal to SB3's", "equal to torch's"])
def test_a_policy_class_keeps_its_adam_settings(policy_class, eps):
    model = REINFORCE(policy_class(eps=eps, foreach=True), Noise(), n_steps=5, seed=0).learn(1)
    (group,) = model.policy.optimizer.param_groups
    assert (group["eps"], group["foreach"], group["fused"]) == (eps, True, None)


@pytest.mark.parametrize("policy", ["MlpPolicy", "MaskableMlpPolicy", "MlpLstmPolicy", passing(), building()])
def test_an_eps_that_nobody_chose_is_replaced(policy):
    assert REINFORCE(policy, Noise()).policy.optimizer.param_groups[0]["eps"] == 1e-16


def test_the_default_eps_of_a_loaded_ppo_policy_is_replaced():
    model, file = REINFORCE("MlpPolicy", Noise(), device="cpu"), io.BytesIO()
    PPO("MlpPolicy", Noise(), device="cpu").save(file)
    model.policy = PPO.load(file, device="cpu").policy
    assert model.policy.optimizer.param_groups[0]["eps"] == 1e-16


def test_an_assigned_learning_rate_takes_effect():
    full, quarter = (sgd_model(Noise(), n_episodes=3) for _ in range(2))
    quarter.learning_rate = 0.25
    assert_allclose(one_update(quarter), one_update(full) / 4, atol=1e-6)


def test_rewards_too_small_for_adam_are_pointed_out():
    with pytest.warns(UserWarning, match="multiply them by a constant"):
        REINFORCE("MlpPolicy", Bandit(lambda action: 1e-20 * action), n_steps=9, update="gradient", seed=0).learn(1)


@pytest.mark.parametrize(
    "options", [{}, {"update": "natural"}, {"baseline": "value"}, {"baseline": "optimal"}], ids=str
)
def test_the_policy_can_be_copied_after_ctrl_c_in_any_backward_pass(options, monkeypatch):
    class ValueFromForward(ActorCriticPolicy):
        def predict_values(self, observations):
            return self(observations, deterministic=True)[1]

    def grad(*args, **kwargs):
        if next(interrupts, False):
            raise KeyboardInterrupt
        return real_grad(*args, **kwargs)

    real_grad = th.autograd.grad
    monkeypatch.setattr(th.autograd, "grad", grad)
    for n_passes in range(5):
        interrupts = iter([False] * n_passes + [True])
        model = REINFORCE(ValueFromForward, Noise(), n_episodes=2, seed=0, **options)
        with pytest.raises(KeyboardInterrupt):
            model.learn(999)
        assert_array_equal(flat(deepcopy(model.policy).parameters()), all_weights(model))


def test_a_gsde_policy_can_be_copied_after_an_update():
    model = REINFORCE("MlpPolicy", Noise(action_space=box(1)), n_steps=5, use_sde=True, seed=0).learn(1)
    assert_array_equal(flat(deepcopy(model.policy).parameters()), all_weights(model))
