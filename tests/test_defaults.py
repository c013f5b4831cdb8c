"""What is left open chooses itself, and what is given is obeyed."""

import io

import numpy as np
import pytest
import torch as th
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import kurtosis
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_reinforce import REINFORCE
from sb3_reinforce.experience import BATCH_STEPS, _kurtosis, _moments
from tests.envs import IMAGE, Bandit, Noise, Picks, Scripted, Unknown, box
from tests.helpers import Hooks, flat, one_update, weights
from tests.test_fixtures import FIXTURES, make_env


class OwnDecay(ActorCriticPolicy):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, optimizer_kwargs={"weight_decay": 0.1}, **kwargs)


class OwnOptimizer(ActorCriticPolicy):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, optimizer_class=th.optim.SGD, **kwargs)


@pytest.mark.parametrize(
    ("options", "update"),
    [
        ({}, "adaptive"),
        ({"target_kl": 0.01}, "adaptive"),
        ({"learning_rate": 3e-3}, "gradient"),
        ({"policy_kwargs": {"optimizer_class": th.optim.Adam}}, "gradient"),
        ({"policy_kwargs": {"optimizer_kwargs": {"weight_decay": 0.1}}}, "gradient"),
        ({"use_rms_prop": True}, "gradient"),
        ({"policy": OwnOptimizer}, "gradient"),
        ({"policy": OwnDecay}, "gradient"),
        ({"policy": "CnnPolicy", "env": Noise(IMAGE)}, "gradient"),
        ({"learning_rate": 0.1, "update": "williams"}, "williams"),
    ],
)
@pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
def test_the_rule_follows_from_what_is_given(options, update):
    model = REINFORCE(**{"policy": "MlpPolicy", "env": Noise(), "n_steps": 20, **options}).learn(1)
    assert model.update == update
    assert ("train/kl" in model.logger.name_to_value) == (update == "adaptive")
    assert (model.gamma == 0.99) == (update != "adaptive")


@pytest.mark.parametrize("how", ["given", "assigned", "loaded", "schedule", "optimizer"])
def test_a_learning_rate_is_obeyed_however_it_arrives(how):
    rate = 3e-3 if how == "optimizer" else 0.02
    model = REINFORCE("LinearPolicy", Noise(), rate if how == "given" else None, n_steps=50, seed=0)
    if how == "assigned":
        model.learning_rate = rate
    elif how == "loaded":
        model.save(file := io.BytesIO())
        model = REINFORCE.load(file, Noise(), learning_rate=rate)
    elif how == "schedule":
        model.lr_schedule = lambda _: rate
    elif how == "optimizer":
        model.policy.optimizer = th.optim.Adam(model.policy.parameters())
    assert_allclose(np.abs(one_update(model)), rate, rtol=1e-3)  # Adam's first step has this size in each weight


@pytest.mark.parametrize(
    ("policy", "env"), [("CnnPolicy", Noise(IMAGE)), ("PointerPolicy", Picks(3)), (OwnDecay, Noise())]
)
def test_ppos_target_kl_is_accepted_where_the_policy_needs_its_optimizer(policy, env):
    with pytest.warns(UserWarning, match="ignores target_kl"):
        model = REINFORCE(policy, env, n_steps=5, target_kl=0.01)
    assert model.learn(1).update == "gradient" and not model.update_kwargs


def test_a_rule_that_has_no_use_for_a_learning_rate_says_so():
    with pytest.warns(UserWarning, match="ignores learning_rate"):
        REINFORCE("MlpPolicy", Noise(), 0.1, update="natural")
    with pytest.warns(UserWarning, match="ignores learning_rate"):
        REINFORCE("MlpPolicy", Noise(), update="adaptive").learning_rate = 0.1


@pytest.mark.parametrize(
    ("changes", "update", "update_kwargs"),
    [
        ({"update": "adaptive"}, "adaptive", {"target_kl": 0.01}),
        ({"learning_rate": 0.1}, "gradient", None),
        ({"custom_objects": {"learning_rate": 0.0}}, "gradient", None),  # as the Zoo's enjoy script loads
    ],
    ids=str,
)
def test_a_rule_keeps_its_arguments_for_as_long_as_it_is_in_use(changes, update, update_kwargs):
    REINFORCE("MlpPolicy", Noise(), target_kl=0.01).save(file := io.BytesIO())
    model = REINFORCE.load(file, **changes)
    assert (model.update, model.update_kwargs) == (update, update_kwargs)


def horizons(env, total, **options):
    hooks = Hooks()
    REINFORCE("MlpPolicy", env, seed=0, **options).learn(total, hooks)
    return np.array([1 / (1 - batch.gamma) for batch in hooks.batches])


def test_the_horizon_grows_from_short_for_dense_rewards():
    found = horizons(Noise(lengths=[100]), 6000)
    assert 10 < found[0] < found[-1] < 20 and (np.diff(found) >= 0).all()


@pytest.mark.parametrize(("gain", "bonus"), [(1, 0), (1e-6, 0), (-5, 1e4)])
def test_the_horizon_reaches_a_reward_at_the_end_from_the_first_batch_on(gain, bonus):
    episodes = ([bonus] * 399 + [bonus + gain * reward] for reward in (1, 2, 3))
    assert_allclose(horizons(Scripted(*episodes), 4000), 400, rtol=0.01)


@pytest.mark.parametrize("options", [{"gamma": 0.99}, {"estimator": "discounted"}, {"bootstrap_truncated": True}])
def test_a_gamma_that_is_given_or_is_part_of_the_objective_stays(options):
    assert_allclose(horizons(Noise(), 200, n_steps=50, **options), 100)


def test_the_kurtosis_of_several_ranks_is_that_of_all_their_rewards():
    parts = [np.random.default_rng(size).exponential(size, size) + 1e4 for size in (3, 40, 500)]
    assert _kurtosis(np.array(list(map(_moments, parts)))) == pytest.approx(kurtosis(np.hstack(parts), fisher=False))


def test_many_short_calls_and_a_saved_file_continue_one_run():
    whole, pieces = (REINFORCE("MlpPolicy", Noise(action_space=box(2)), n_steps=30, seed=0) for _ in range(2))
    for _ in range(5):
        pieces.save(file := io.BytesIO())
        pieces = REINFORCE.load(file, Noise(action_space=box(2))).learn(1, reset_num_timesteps=False)
    assert_array_equal(weights(whole.learn(pieces.num_timesteps)), weights(pieces))
    pieces.save(file := io.BytesIO())
    assert PPO.load(file, device="cpu").gamma == pieces.gamma < 0.99


def test_a_model_of_the_first_release_keeps_its_settings():
    model = REINFORCE.load(FIXTURES / "v1/masked.zip", make_env("masked"))
    assert (model.update, model.learning_rate, model.training_options.gamma) == ("gradient", 3e-3, 0.99)


def test_a_solved_task_is_left_alone_and_one_failure_moves_it_little():
    lengths = [*np.random.default_rng(0).integers(1, 20, 40), *[20] * 60, 19, *[20] * 60]
    model = REINFORCE("MlpPolicy", Scripted(*([1] * length for length in lengths)), n_episodes=10, seed=0)
    kls = [model.learn(1, reset_num_timesteps=False).logger.name_to_value["train/kl"] for _ in range(16)]
    assert min(kls[:4]) > 0 and kls[5:10] == [0] * 5 and kls[12:] == [0] * 4
    assert 0 < kls[10] < max(kls[:4]) / 10


def test_a_solved_task_is_left_alone_when_each_batch_is_one_episode():
    lengths = [5, 9, 14, *[20] * 20]
    model = REINFORCE("MlpPolicy", Scripted(*([1] * length for length in lengths)), n_episodes=1, seed=0)
    kls = [model.learn(1, reset_num_timesteps=False).logger.name_to_value["train/kl"] for _ in range(14)]
    assert kls[1] > 0 and kls[-4:] == [0] * 4


@pytest.mark.parametrize("baseline", ["linear", "time"])
def test_one_short_episode_does_not_spoil_the_predictions_for_the_rest(baseline):
    rng = np.random.default_rng(0)
    episodes = [100 + rng.normal(size=49 if number == 35 else 50) for number in range(50)]
    model = REINFORCE("MlpPolicy", Scripted(*episodes), n_episodes=10, gamma=1, baseline=baseline, seed=0)
    assert np.abs(model.learn(2400).rollout_buffer.advantages).mean() < 15  # of returns up to 5,000


def test_an_endless_budget_is_left_to_a_callback():
    class Stop(BaseCallback):
        def _on_step(self):
            return self.n_calls < 5000

    assert REINFORCE("MlpPolicy", Noise()).learn(np.inf, Stop()).num_timesteps == 5000


def test_sigma_stops_at_a_share_of_the_bounds():
    env = Bandit(lambda action: -((action[0] - 3000) ** 2), box(1, bound=1e4))
    model = REINFORCE("LinearPolicy", env, n_steps=50, update_kwargs={"target_kl": 0.2}, seed=0).learn(8000)
    assert_allclose(flat([model.policy.log_std.exp(), model.policy.action_net.bias]), [0.1, 3000], atol=0.05)


@pytest.mark.parametrize("n_envs", [1, 8, 256])
def test_the_batch_has_one_size_for_any_number_of_envs(n_envs):
    envs, hooks = make_vec_env(lambda: Scripted([1] * 25), n_envs), Hooks()
    REINFORCE("MlpPolicy", envs).learn(2 * BATCH_STEPS, hooks)
    assert BATCH_STEPS <= hooks.batches[-1].n_steps <= BATCH_STEPS + 8 * 25


@pytest.mark.parametrize(("options", "n_steps_taken"), [({"n_steps": 512}, 0), ({}, 64 * 100)])
@pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
def test_a_budget_for_a_handful_of_updates_is_pointed_out_at_the_start(options, n_steps_taken):
    model = REINFORCE("MlpPolicy", Unknown(make_vec_env(lambda: Scripted([1] * 100), 64)), **options)
    with pytest.raises(UserWarning, match=r"allow only [14] update"):
        model.learn(25_000)
    assert model.num_timesteps == n_steps_taken
