"""Each shortcut gives what the long way gives, and leaves no trace."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch as th
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn

from sb3_reinforce import REINFORCE, fast_tanh
from sb3_reinforce.observations import take
from sb3_reinforce.threads import one_thread
from tests.envs import IMAGE, Masked, Noise, box
from tests.helpers import Hooks, one_update, shake, weights
from tests.test_samplers import CASES
from tests.user_baselines import Median


def test_tanh_and_its_two_derivatives():
    x = th.linspace(-12, 12, fast_tanh.MIN_ELEMENTS, requires_grad=True)
    y = fast_tanh.tanh(x)
    assert y.grad_fn.name() != x.tanh().grad_fn.name()
    (first,) = th.autograd.grad(y.sum(), x, create_graph=True)
    (second,) = th.autograd.grad(first.sum(), x)
    exact = x.detach().double().numpy()
    assert_allclose(y.detach(), np.sinh(exact) / np.cosh(exact), rtol=3e-7)
    assert_allclose(first.detach(), np.cosh(exact) ** -2, atol=5e-7)
    assert_allclose(second, -2 * np.sinh(exact) * np.cosh(exact) ** -3, atol=1e-6)


@pytest.mark.parametrize(
    "options", [{"update": "williams"}, {"update": "natural", "update_kwargs": {"cg_iterations": 3}}], ids=str
)
@pytest.mark.parametrize("policy", ["MlpPolicy", "MlpLstmPolicy"])
def test_updates_are_those_of_torchs_tanh(policy, options, monkeypatch):
    changes = []
    for least in (0, np.inf):
        monkeypatch.setattr(fast_tanh, "MIN_ELEMENTS", least)
        model = shake(REINFORCE(policy, Noise(), n_steps=40, seed=0, device="cpu", **options), 0.1)
        changes.append(one_update(model))
        assert not any("forward" in vars(module) for module in model.policy.modules())
    assert 0 < np.linalg.norm(changes[0] - changes[1]) < 1e-3 * np.linalg.norm(changes[0])


def test_tanh_of_a_type_that_numpy_lacks():
    x = th.ones(fast_tanh.MIN_ELEMENTS, dtype=th.bfloat16)
    assert fast_tanh.tanh(x).equal(x.tanh())


def test_a_policy_under_torch_func_keeps_torchs_tanh():
    class Mapped(ActorCriticPolicy):
        def get_distribution(self, obs):
            return self._get_action_dist_from_latent(th.func.vmap(self.mlp_extractor.forward_actor)(obs[None])[0])

    assert one_update(REINFORCE(Mapped, Noise(), n_steps=300, seed=0)).any()


def test_a_replaced_tanh_stays_replaced():
    model = REINFORCE("MlpPolicy", Noise(), n_steps=300, update="williams", seed=0)
    model.policy.mlp_extractor.policy_net[-1].forward = lambda x: 0 * x
    assert np.count_nonzero(one_update(model)) == 3  # the last layer's bias


@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize(
    ("policy", "observation_space", "action_space", "options"),
    [*CASES, ("CnnPolicy", IMAGE, box(2), {}), ("MlpLstmPolicy", box(3), box(2), {})],
)
def test_predict_is_sb3s(policy, observation_space, action_space, options, deterministic, monkeypatch):
    env = make_vec_env(lambda: (Masked if "Maskable" in policy else Noise)(observation_space, action_space), 4)
    model = shake(REINFORCE(policy, env, seed=0, **options), 0.2)
    batch = model.env.reset()
    model.policy.eval()
    for rows in (slice(None), 0):
        masks = {"action_masks": np.array(env.env_method("action_masks"))[rows]} if model.actor.masked else {}
        th.manual_seed(0)
        with monkeypatch.context() as patch:
            patch.delattr(nn.Module, "train")
            ours, _ = model.predict(take(batch, rows), deterministic=deterministic, **masks)
        if not model.use_sde:  # whose noise has just been drawn
            th.manual_seed(0)
        theirs, _ = model.policy.predict(take(batch, rows), deterministic=deterministic, **masks)
        assert_array_equal(ours, theirs, strict=True)


def test_a_replaced_predict_is_called():
    model = REINFORCE("MlpPolicy", Noise()).learn(1)
    model.policy.predict = lambda *_: "mine"
    assert model.predict(np.zeros(3)) == "mine"


def test_predict_switches_a_new_layer_to_eval_mode():
    model = REINFORCE("MlpPolicy", Noise()).learn(1)
    model.policy.mlp_extractor.policy_net.append(nn.Dropout())
    model.predict(np.zeros(3), deterministic=True)
    assert not any(module.training for module in model.policy.modules())


@pytest.mark.parametrize("given", [{}, {"ortho_init": False}])
def test_load_skips_the_initialisation_and_keeps_its_setting(given, tmp_path, monkeypatch):
    REINFORCE("MlpPolicy", Noise(), policy_kwargs=given).save(tmp_path / "model")
    monkeypatch.delattr(nn.init, "orthogonal_")
    loaded = REINFORCE.load(tmp_path / "model")
    assert (loaded.policy_kwargs, loaded.policy.ortho_init) == (given, not given)


@pytest.fixture
def two_threads():
    th.set_num_threads(2)
    yield
    th.set_num_threads(1)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, 1),
        ({"policy_kwargs": {"net_arch": [900, 900]}}, 2),
        ({"policy_kwargs": {"activation_fn": nn.GELU}}, 2),
        ({"baseline": Median}, 2),
    ],
)
def test_only_updates_known_to_be_small_give_up_threads(options, expected, two_threads):
    model = REINFORCE("MlpPolicy", Noise(), n_steps=200, **options)
    in_updates, in_callbacks = set(), set()
    model.policy.optimizer.register_step_pre_hook(lambda *_: in_updates.add(th.get_num_threads()))
    model.learn(300, Hooks(*[lambda _: in_callbacks.add(th.get_num_threads())] * 3))
    assert (in_updates, in_callbacks) == ({expected}, {2})
    model.policy.optimizer.register_step_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model.learn(1)
    assert th.get_num_threads() == 2


def test_other_python_threads_keep_their_torch_threads(two_threads):
    with one_thread(), ThreadPoolExecutor() as pool:
        assert (th.get_num_threads(), pool.submit(th.get_num_threads).result()) == (1, 2)


def test_resume_is_exact_on_two_threads_and_large_batches(two_threads, tmp_path):
    model = REINFORCE("MlpPolicy", make_vec_env("CartPole-v1", 64), n_steps=50, baseline="value", seed=0).learn(1)
    model.save(tmp_path / "model")
    loaded = REINFORCE.load(tmp_path / "model", make_vec_env("CartPole-v1", 64))
    assert_array_equal(*(weights(each.learn(5000, reset_num_timesteps=False)) for each in (model, loaded)))


def test_statistics_read_as_a_list_of_pairs():
    episodes = REINFORCE("MlpPolicy", Noise(), n_steps=20).learn(1).rollout_buffer.episodes
    pairs = list(episodes.statistics)
    assert [(summary["l"], success) for summary, success in pairs] == [(n, None) for n in episodes.lengths]
    assert (episodes.statistics[1:], episodes.statistics[-1]) == (pairs[1:], pairs[-1])
