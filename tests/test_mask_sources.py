"""Masks are found in a method, in the observation and in the info. The envs fail on any masked action."""

import io
import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv, VectorWrapper
from numpy.testing import assert_array_equal
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize

from sb3_reinforce import REINFORCE, GymnasiumVecEnv, VecActionMasks
from tests.envs import Masked, MasksIn, Noise, Unknown
from tests.helpers import weights

pytestmark = pytest.mark.filterwarnings("error:.*(masks|ignores)")
POLICIES = {"info": "MaskableMlpPolicy", "observation": "MaskableMultiInputPolicy"}
VECTOR_ENVS = {
    "one": lambda make: make_vec_env(make, 1),
    "waiting": lambda make: make_vec_env(make, 3),
    "running on": lambda make: Unknown(make_vec_env(make, 3)),
    "subprocesses": lambda make: SubprocVecEnv([make] * 2, "fork"),
    **{
        mode: lambda make, mode=mode: GymnasiumVecEnv(SyncVectorEnv([make] * 3, autoreset_mode=mode))
        for mode in ("NextStep", "SameStep", "Disabled")
    },
    "with reset steps": lambda make: GymnasiumVecEnv(VectorWrapper(SyncVectorEnv([make] * 3))),
}


@pytest.mark.parametrize("kind", VECTOR_ENVS)
@pytest.mark.parametrize("place", POLICIES)
@pytest.mark.parametrize("baseline", ["linear", "greedy"])
@pytest.mark.filterwarnings("ignore:Episodes share their starts", "ignore:Evaluation environment")
def test_training_and_evaluation_obey_them(kind, place, baseline):
    env = VECTOR_ENVS[kind](lambda: MasksIn(place))
    model = REINFORCE(POLICIES[place], env, n_steps=20, baseline=baseline, seed=0).learn(50).learn(1)
    assert 0.3 < model.rollout_buffer.episodes.masks.mean() < 0.8
    evaluate_policy(model, VecActionMasks(env), deterministic=False)
    model.learn(1)
    env.close()


def test_masks_in_the_info_give_the_same_run_as_a_method():
    models = [REINFORCE("MaskableMlpPolicy", env, n_steps=30, seed=0).learn(100) for env in (MasksIn("info"), Masked())]
    assert_array_equal(*map(weights, models))


@pytest.mark.parametrize(
    ("env", "policy"), [(Masked(), "Mlp"), (MasksIn("info"), "Mlp"), (MasksIn("observation"), "MultiInput")]
)
def test_a_policy_that_ignores_masks_gets_one_warning(env, policy, monkeypatch):
    monkeypatch.setattr(Masked, "step", lambda self, action: super(Masked, self).step(action))
    REINFORCE(f"{policy}Policy", env, n_steps=10).learn(10, use_masking=False)
    with pytest.warns(UserWarning, match="this policy ignores that") as caught:
        REINFORCE(f"{policy}Policy", env, n_steps=10).learn(50).learn(50)
    assert len(caught) == 1


def test_predict_without_masks_gets_one_warning_also_after_loading():
    model = REINFORCE("MaskableMlpPolicy", MasksIn("info"), n_steps=10)
    model.predict(observation := np.zeros(3))
    model.learn(1).predict(observation, action_masks=np.ones(3))
    for _ in range(2):
        with warnings.catch_warnings(record=True, action="always") as caught:
            model.predict(observation), model.predict(observation)
        assert len(caught) == 1 and 'info["action_mask"]' in str(caught[0].message)
        model.save(file := io.BytesIO())
        model = REINFORCE.load(file)


def test_predict_finds_masks_in_the_observation():
    model = REINFORCE("MaskableMultiInputPolicy", MasksIn("observation"))
    for mask in np.eye(3, dtype=np.int8).repeat(5, 0):
        assert mask[model.predict({"observation": np.zeros(3), "action_mask": mask})[0]]


def test_normalised_masks_are_refused_with_advice_that_works():
    def learn(**options):
        env = VecNormalize(make_vec_env(lambda: MasksIn("observation")), **options)
        return REINFORCE("MaskableMultiInputPolicy", env, n_steps=10).learn(50)

    with pytest.raises(ValueError, match="norm_obs_keys"):
        learn()
    assert not learn(norm_obs_keys=["observation"]).rollout_buffer.episodes.masks.all()


def test_an_eval_callback_under_vec_normalize():
    env, eval_env = (VecActionMasks(VecNormalize(make_vec_env(lambda: MasksIn("info"), 2))) for _ in range(2))
    REINFORCE("MaskableMlpPolicy", env, n_steps=10).learn(60, evaluation := EvalCallback(eval_env, eval_freq=5))
    assert np.isfinite(evaluation.last_mean_reward)


@pytest.mark.parametrize("answer", [NotImplementedError, None, [None]])
def test_a_vec_env_whose_get_attr_is_a_stub_has_no_masks(answer):
    class Stubbed(DummyVecEnv):
        def get_attr(self, name, indices=None):
            if name != "action_masks":
                return super().get_attr(name, indices)
            if answer is NotImplementedError:
                raise answer
            return answer

    assert REINFORCE("MlpPolicy", Stubbed([Noise]), n_steps=5).learn(1).rollout_buffer.episodes.masks is None


def test_an_info_that_stops_giving_masks_is_an_error():
    class Forgetful(gym.Wrapper):
        def step(self, action):
            return *super().step(action)[:4], {}

    with pytest.raises(ValueError, match="every step and reset must"):
        REINFORCE("MaskableMlpPolicy", Forgetful(MasksIn("info"))).learn(1)
