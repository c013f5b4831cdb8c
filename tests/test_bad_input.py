"""Bad input gets a quick error that names the cause, and nothing is lost."""

from copy import deepcopy

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_reinforce import REINFORCE
from tests.envs import OBSERVATION_SPACES, Bandit, Masked, Noise, box
from tests.helpers import Hooks


class Poisoned(gym.Wrapper):
    def __init__(self):
        super().__init__(Noise(lengths=[9]))
        self.poison, self.countdown = None, 0

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.countdown -= 1
        if self.countdown == 0:
            what, value = self.poison
            observation, reward = (
                (observation, value) if what == "reward" else (observation + np.float32(value), reward)
            )
        return observation, reward, *rest


def learned_state(model):
    return deepcopy(
        [model.policy.state_dict(), model.policy.optimizer.state_dict()["state"], model.fitted_baseline.time_sums]
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("what", ["reward", "observation"])
def test_a_non_finite_number_from_the_env(what, value, normalize):
    envs = DummyVecEnv([Poisoned] * 3)
    model = REINFORCE(
        "MlpPolicy", VecNormalize(envs) if normalize else envs, n_steps=9, baseline="value", seed=0
    ).learn(50)
    before = learned_state(model)
    envs.envs[1].poison, envs.envs[1].countdown = (what, value), 4
    with pytest.raises(ValueError, match=rf"Non-finite {what} \({value}\) from env 1 at step 4"):
        model.learn(50)
    th.testing.assert_close(learned_state(model), before, rtol=0, atol=0)
    assert model.learn(50)._n_updates == 4


@pytest.mark.parametrize("update", ["gradient", "natural", "williams"])
@pytest.mark.parametrize(("field", "value"), [("advantages", np.nan), ("advantages", 1e30), ("returns", np.inf)])
def test_a_non_finite_gradient(update, field, value):
    model = REINFORCE("MlpPolicy", Noise(), n_steps=9, baseline="value", update=update, seed=0).learn(1)
    before = learned_state(model)
    with pytest.raises(ValueError, match="gradient is not finite"):
        model.learn(1, Hooks(rollout_end=lambda _: getattr(model.rollout_buffer, field).fill(value)))
    th.testing.assert_close(learned_state(model), before, rtol=0, atol=0)


def test_an_env_that_never_ends():
    model = REINFORCE("MlpPolicy", DummyVecEnv([Noise, lambda: Noise(lengths=[0])]), max_episode_steps=50)
    with pytest.raises(ValueError, match=r"env 1 has not ended after max_episode_steps=50 .*TimeLimit"):
        model.learn(10)
    assert model.num_timesteps == 100


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(3, start=-1),
        spaces.MultiDiscrete([2, 2], start=[0, 1]),
        spaces.MultiDiscrete([[2, 2], [2, 2]]),
        spaces.MultiBinary([2, 2]),
        spaces.Box(0, 5, (2,), np.int64),
        box(1, bound=np.inf),
        spaces.Tuple([spaces.Discrete(2)]),
    ],
    ids=str,
)
def test_unusable_action_spaces_name_their_wrapper(space):
    with pytest.raises(ValueError, match="TransformAction"):
        REINFORCE("MlpPolicy", Noise(action_space=space))


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(3, start=-1),
        spaces.MultiDiscrete([2, 2], start=[0, 1]),
        spaces.MultiDiscrete([[2, 2], [2, 2]]),
        spaces.Tuple([spaces.Discrete(2), spaces.Tuple([box(1)])]),
        spaces.Text(4),
        box(),
        spaces.Dict(a=box()),
        spaces.Dict(a=spaces.Dict(b=box(1))),
    ],
    ids=lambda space: type(space).__name__,
)
def test_unusable_observation_spaces_name_a_wrapper_that_works(space):
    with pytest.raises(ValueError, match="FlattenObservation"):
        REINFORCE("MlpPolicy", Noise(space))
    assert REINFORCE("MlpPolicy", gym.wrappers.FlattenObservation(Noise(space)), n_steps=5).learn(1)._n_updates == 1


@pytest.mark.parametrize("state", [-1, 4])
def test_a_discrete_observation_outside_its_space(state):
    env = gym.wrappers.TransformObservation(Noise(), lambda _: state, spaces.Discrete(4))
    with pytest.raises(ValueError, match="outside its space"):
        REINFORCE("MlpPolicy", env).learn(1)


BAD_VALUES = [
    ("gamma", 1.5),
    ("gamma", -1),
    ("gamma", float("nan")),
    ("max_grad_norm", 0),
    ("max_grad_norm", -1),
    ("n_steps", 0),
    ("n_steps", 2.5),
    ("n_steps", True),
    ("n_episodes", 0),
    ("learning_rate", "1e-3"),
    ("learning_rate", -1),
    ("ent_coef", None),
    ("normalize_advantage", "false"),
    ("bootstrap_truncated", 1),
    ("baseline", "vaule"),
    ("baseline", object()),
    ("baseline_kwargs", "dict()"),
    ("estimator", "gae"),
    ("update", "adam"),
    ("average_over", "envs"),
    ("max_episode_steps", None),
    ("seed", -1),
]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "model.zip"
    REINFORCE("MlpPolicy", Noise()).save(path)
    return path


@pytest.mark.parametrize(("name", "value"), BAD_VALUES)
def test_bad_values_are_named_at_once(name, value, saved):
    with pytest.raises(ValueError, match=f"^{name} must be"):
        REINFORCE("MlpPolicy", Noise(), **{name: value})
    with pytest.raises(ValueError, match=f"^{name} must be"):
        REINFORCE.load(saved, **{name: value})


def test_misspelt_keywords(saved):
    with pytest.raises(TypeError, match="Did you mean 'learning_rate'"):
        REINFORCE("MlpPolicy", Noise(), learning_rat=1)
    with pytest.raises(TypeError, match="Did you mean 'learning_rate'"):
        REINFORCE.load(saved, learning_rat=1)
    with pytest.raises(TypeError, match="Did you mean 'group_size'"):
        REINFORCE("MlpPolicy", Noise(), baseline="leave_one_out", baseline_kwargs={"groupsize": 2})
    with pytest.raises(ValueError, match="policy must be one of 'MlpPolicy'"):
        REINFORCE("MLPPolicy", Noise())


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"baseline": "leave_one_out", "n_episodes": 1}, "2 or more"),
        ({"baseline": "leave_one_out", "baseline_kwargs": {"group_size": 1}}, "2 or more"),
        ({"baseline": "greedy", "baseline_kwargs": {"group_size": 2}, "n_episodes": 5}, "multiple"),
        ({"estimator": "trajectory", "bootstrap_truncated": True}, "critic of the rewards to go"),
        ({"update": "natural", "policy_kwargs": {"optimizer_class": th.optim.SGD}}, "ignore optimizer_class"),
        ({"update": "williams", "use_sde": True}, "sigma depends on the state"),
        ({"policy": "MaskableMlpPolicy"}, "discrete actions"),
        ({"policy": "LinearPolicy", "policy_kwargs": {"net_arch": [8]}}, "no hidden layer"),
        ({"policy": "MlpLstmPolicy", "env": Noise(OBSERVATION_SPACES["dict"])}, "MultiInput"),
        ({"policy": "MlpLstmPolicy", "env": Noise(OBSERVATION_SPACES["multi_discrete"])}, "FlattenObservation"),
    ],
)
def test_senseless_combinations(options, reason):
    with pytest.raises(ValueError, match=reason):
        REINFORCE(**{"policy": "MlpPolicy", "env": Noise(action_space=box(1)), **options})


def test_learn_needs_steps_and_an_env(saved):
    with pytest.raises(ValueError, match="total_timesteps must be"):
        REINFORCE("MlpPolicy", Noise()).learn(-5)
    with pytest.raises(ValueError, match="no env"):
        REINFORCE.load(saved).learn()


@pytest.mark.parametrize(
    ("space", "mask"), [(spaces.Discrete(2), [0, 0]), (spaces.MultiDiscrete([2, 2]), [1, 1, 0, 0])]
)
def test_a_mask_that_allows_nothing(space, mask):
    envs = DummyVecEnv([lambda: Masked(action_space=space)] * 2)
    envs.envs[1].action_masks = lambda: mask
    with pytest.raises(ValueError, match="mask of env 1 allows no action at step 0"):
        REINFORCE("MaskableMlpPolicy", envs).learn(1)


def test_a_maskable_policy_needs_masks_unless_told_otherwise():
    model = REINFORCE("MaskableMlpPolicy", Bandit(float), n_steps=5)
    with pytest.raises(ValueError, match="ActionMasker"):
        model.learn(1)
    assert model.learn(1, use_masking=False)._n_updates == 1


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_nan_in_the_first_observation():
    env = VecNormalize(DummyVecEnv([lambda: Bandit(float), lambda: Bandit(float, observation=np.nan)]))
    with pytest.raises(ValueError, match=r"Non-finite observation \(nan\) from env 1 at step 0"):
        REINFORCE("MlpPolicy", env).learn(1)
    assert np.isfinite(env.obs_rms.mean).all()
