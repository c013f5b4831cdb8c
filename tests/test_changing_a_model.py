"""Freezing, copying, and assigning to a model between or during calls of learn()."""

import pickle
from copy import deepcopy

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.env_util import make_vec_env

from sb3_reinforce import REINFORCE
from sb3_reinforce.baselines import ValueBaseline
from sb3_reinforce.options import overridden
from tests.envs import Noise, Scripted, box
from tests.helpers import Hooks, flat, sgd_model, weights


def small(**options):
    options = {"n_steps": 10, "seed": 0, "policy_kwargs": {"net_arch": [8]}, **options}
    return REINFORCE("MlpPolicy", Noise(action_space=box(1)), **options)


@pytest.mark.parametrize("update", ["gradient", "natural", "williams"])
@pytest.mark.parametrize("part", ["mlp_extractor.policy_net", "value_net", "actor"])
@pytest.mark.parametrize("earlier_steps", [0, 30])
def test_frozen_parameters_stand_still_until_thawed(update, part, earlier_steps):
    model = small(baseline="value", update=update).learn(earlier_steps)
    frozen = model.actor.parameters if part == "actor" else list(model.policy.get_submodule(part).parameters())
    for parameter in frozen:
        parameter.requires_grad_(False)
    before, everything = flat(frozen), weights(model)
    assert not np.array_equal(weights(model.learn(30)), everything)
    assert_array_equal(flat(frozen), before)
    model.policy.requires_grad_(True)
    model.learn(30)
    assert not np.array_equal(flat(frozen), before)


@pytest.mark.parametrize("baseline", ["linear", "value", ValueBaseline])
@pytest.mark.parametrize("way", ["deepcopy", "pickle", "save"])
def test_a_copy_trains_on_as_the_original_does(baseline, way, tmp_path):
    model = small(baseline=baseline).learn(30)
    if way == "save":
        model.save(tmp_path / "model")
        twin = REINFORCE.load(tmp_path / "model", Noise(action_space=box(1)))
    else:
        twin = deepcopy(model) if way == "deepcopy" else pickle.loads(pickle.dumps(model))
    assert_array_equal(weights(twin.learn(30)), weights(model.learn(30)))


def test_a_callback_can_copy_the_policy():
    copies = []
    small().learn(40, Hooks(rollout_start=lambda hooks: copies.append(deepcopy(hooks.model.policy))))
    assert not np.array_equal(*(flat(copy.parameters()) for copy in copies[1:3]))


def test_an_assigned_policy_and_options_take_effect(tmp_path):
    model, meant = small(seed=1).learn(0), small(baseline="value", update="natural", bootstrap_truncated=True)
    model.policy = deepcopy(meant.policy)
    model.baseline, model.update, model.bootstrap_truncated = "value", "natural", True
    model.set_random_seed(0)
    model.save(tmp_path / "model")
    assert_array_equal(weights(model.learn(30)), weights(meant.learn(30)))
    assert REINFORCE.load(tmp_path / "model").update == "natural"


ASSIGNED = {
    "learning_rate": 0.1,
    "n_steps": 25,
    "n_episodes": 2,
    "gamma": 0.5,
    "estimator": "trajectory",
    "baseline": "mean",
    "baseline_kwargs": {"n_features": 3},
    "update": "natural",
    "average_over": "steps",
    "normalize_advantage": True,
    "ent_coef": 0.5,
    "action_std": 0.3,
    "max_grad_norm": 1e-3,
}


@pytest.mark.parametrize("name", ASSIGNED)
def test_an_assigned_option_is_as_good_as_a_given_one(name):
    rule = {"update": "gradient"} if name == "max_grad_norm" else {}  # a natural step ignores the gradient's norm
    assigned = small(**rule)
    setattr(assigned, name, ASSIGNED[name])
    assert_array_equal(weights(assigned.learn(40)), weights(small(**rule, **{name: ASSIGNED[name]}).learn(40)))
    assert not np.array_equal(weights(assigned), weights(small(**rule).learn(40)))


def test_an_option_assigned_during_training_keeps_what_was_learned():
    model, moves = small(), []
    baseline = model.fitted_baseline

    def stop_learning(_):
        moves.append(weights(model))
        model.learning_rate = 0.0 if len(moves) > 2 else 0.01

    model.learn(100, Hooks(rollout_start=stop_learning))
    assert [np.array_equal(move, moves[-1]) for move in moves[:4]] == [False, False, True, True]
    assert model.fitted_baseline is baseline


def test_a_baseline_class_and_then_its_arguments():
    model = small()
    model.baseline = ValueBaseline
    model.baseline_kwargs = {"n_epochs": 7}
    assert model.fitted_baseline.n_epochs == 7


def test_a_subclass_can_ask_for_a_longer_rollout():
    class Longer(REINFORCE):
        def collect_rollouts(self, env, callback, rollout_buffer, n_rollout_steps):
            return super().collect_rollouts(env, callback, rollout_buffer, 10 * n_rollout_steps)

    assert Longer("MlpPolicy", Scripted([1]), n_steps=3).learn(1).num_timesteps == 30


def test_a_bad_assignment_raises_and_changes_nothing():
    model = small(n_episodes=1, update="natural", update_kwargs={"damping": 0.5})
    before = model.training_options, model.fitted_baseline
    for name, value, reason in [("baseline", "vaule", "must be one of"), ("baseline", "leave_one_out", "2 or more")]:
        with pytest.raises(ValueError, match=reason):
            setattr(model, name, value)
    with pytest.raises(TypeError, match="does not support item assignment"):
        model.update_kwargs["damping"] = 1.0
    assert (model.training_options, model.fitted_baseline) == before


@pytest.mark.parametrize(
    ("changes", "consequences"),
    [
        ({"n_steps": 9}, {"n_episodes": None}),
        ({"n_steps": 9, "n_episodes": 2}, {}),
        ({"baseline": "mean"}, {}),
        ({"baseline": "time"}, {"baseline_kwargs": None}),
        ({"update": "natural"}, {"update_kwargs": None, "policy_kwargs": {"net_arch": [4]}}),
        ({"policy": "LinearPolicy"}, {"policy_kwargs": {"optimizer_class": "SGD"}}),
    ],
    ids=str,
)
def test_the_rules_for_overriding(changes, consequences):
    settings = {"n_episodes": 4, "baseline": "mean", "baseline_kwargs": {"decay": 0.5}, "update": "gradient"}
    settings["policy_kwargs"] = {"net_arch": [4], "optimizer_class": "SGD"}
    assert overridden(settings, changes) == {**settings, **changes, **consequences}


def test_a_callback_can_swap_the_env():
    hooks = Hooks(rollout_end=lambda self: self.model.set_env(Scripted([5])))
    sgd_model(Scripted([1]), n_steps=1).learn(3, hooks)
    assert [batch.rewards.item() for batch in hooks.batches] == [1, 5, 5]


def test_more_envs_after_loading_do_not_enlarge_the_step(tmp_path):
    sgd_model(Scripted([1] * 5), n_steps=10, learning_rate=0.0).learn(30).save(tmp_path / "model")
    model = REINFORCE.load(tmp_path / "model", make_vec_env(lambda: Scripted([1] * 5), 8), n_steps=20).learn(1)
    assert_allclose(model.logger.name_to_value["train/policy_loss"], 15 * np.log(2), rtol=0.01)


def test_overrides_on_loading_win(tmp_path):
    small(n_episodes=2, update="natural", update_kwargs={"target_kl": 0.01}).save(tmp_path / "ours")
    model = REINFORCE.load(tmp_path / "ours", n_steps=99, target_kl=0.1)
    assert (model.n_episodes, model.update_kwargs) == (None, {"target_kl": 0.1})
    A2C("MlpPolicy", Noise()).save(tmp_path / "a2c")
    model = REINFORCE.load(tmp_path / "a2c", custom_objects={"learning_rate": 1e-5}, update="williams")
    assert model.lr_schedule(1) == 1e-5


def test_ppos_parameters_come_without_its_optimizer():
    model, ppo = (
        small(),
        PPO("MlpPolicy", Noise(action_space=box(1)), n_steps=64, policy_kwargs={"net_arch": [8]}).learn(1),
    )
    model.set_parameters(ppo.get_parameters())
    assert_array_equal(weights(model), weights(ppo))
    assert not model.policy.optimizer.state
