"""What is refused as an env gets advice. Each test follows that advice to the letter, and trains."""

import re
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_reinforce import REINFORCE
from tests.envs import IMAGE, Bandit, Noise, box


def refusal(env, policy="MlpPolicy"):
    with pytest.raises(ValueError) as caught:
        REINFORCE(policy, env)
    return str(caught.value)


def follow(advice, env, **names):
    """Run the code that the advice spells out."""
    code = re.search(r"gymnasium\.wrappers: pass (\w+\(.*?\)+),", advice)
    assert code, advice
    return eval(code[1], {**vars(wrappers), "env": env, **names})


def trained(env, policy="MlpPolicy"):
    model = REINFORCE(policy, env, n_episodes=12, seed=0)
    before = model.policy.action_net.weight.clone()
    assert not model.learn(1).policy.action_net.weight.equal(before)
    return model


def solved(env):
    return REINFORCE("MlpPolicy", env, n_episodes=16, learning_rate=0.05, seed=0).learn(160)


@pytest.mark.parametrize("api", ["0.21", "0.26"])
def test_an_env_of_the_old_gym_is_converted(api):
    old_gym = pytest.importorskip("gym")
    pytest.importorskip("shimmy")

    class Gym26(old_gym.Env):
        observation_space, action_space = old_gym.spaces.Discrete(1), old_gym.spaces.Discrete(3)

        def reset(self, seed=None, options=None):
            return 0, {}

        def step(self, action):
            return 0, float(action == 2), True, False, {}

    class Gym21(Gym26):
        def seed(self, seed=None):
            pass

        def reset(self):
            return 0

        def step(self, action):
            return 0, float(action == 2), True, {}

    with pytest.warns(UserWarning, match="OpenAI Gym"):
        model = solved(Gym21() if api == "0.21" else Gym26())
    assert model.action_space == spaces.Discrete(3) and model.predict(0, deterministic=True)[0] == 2


def minigrid_env():
    pytest.importorskip("minigrid")
    # The agent starts facing the goal, so that one short batch has a reward to learn from.
    return gym.make("MiniGrid-Empty-5x5-v0", max_steps=20, agent_start_pos=(3, 2), agent_start_dir=1)


def test_minigrids_mission():
    env = minigrid_env()
    advice = refusal(env, "MultiInputPolicy")
    assert "Mlp policy" in advice
    assert trained(follow(advice, env)).observation_space.shape == (4 + 7 * 7 * 3,)


@pytest.mark.parametrize("policy", ["CnnPolicy", "MultiInputPolicy"])
def test_minigrids_view_is_too_small_for_the_cnn(policy):
    env = wrappers.FilterObservation(minigrid_env(), ["image"])
    if policy == "CnnPolicy":
        env = wrappers.TransformObservation(env, lambda seen: seen["image"], env.observation_space["image"])
    assert trained(follow(refusal(env, policy), env)).observation_space.shape == (7 * 7 * 3,)


class FirstPlayer(gym.Env):
    """The first agent of a PettingZoo game, against an opponent who always plays action 0."""

    def __init__(self, game):
        self.game, self.agent = game, game.possible_agents[0]
        self.observation_space, self.action_space = game.observation_space(self.agent), game.action_space(self.agent)

    def reset(self, *, seed=None, options=None):
        return tuple(each[self.agent] for each in self.game.reset(seed=seed))

    def step(self, action):
        actions = dict.fromkeys(self.game.agents, 0) | {self.agent: action}
        return tuple(each[self.agent] for each in self.game.step(actions))


def test_a_pettingzoo_env():
    pytest.importorskip("pettingzoo")
    from pettingzoo.classic.rps import rps

    for game in (rps.env(), rps.parallel_env()):
        assert re.search("PettingZoo.*Write a gymnasium.Env around it", refusal(game))
    env = FirstPlayer(rps.parallel_env(max_cycles=1))
    assert solved(env).predict(env.reset()[0], deterministic=True)[0] == 1  # Paper beats rock.


def test_what_is_passed_in_place_of_an_env():
    for make in (Noise, lambda: Noise(), partial(Noise, box(2))):
        assert "Call it" in refusal(make)
        trained(make())
    assert "DummyVecEnv(functions)" in refusal([Noise(), Noise()])
    assert trained(DummyVecEnv([Noise, Noise])).n_envs == 2


def test_an_env_class_with_no_base():
    class Plain:
        observation_space, action_space = box(1), spaces.Discrete(2)

        def reset(self, seed=None, options=None):
            return np.ones(1, np.float32), {}

        def step(self, action):
            return np.ones(1, np.float32), float(action), True, False, {}

    class Derived(Plain, gym.Env):
        pass

    assert "inherit from gymnasium.Env" in refusal(Plain())
    assert solved(Derived()).predict(np.ones(1), deterministic=True)[0] == 1


@pytest.mark.parametrize(
    ("space", "n_features"),
    [
        (spaces.Dict(a=box(2), b=spaces.Dict(text=spaces.Text(4), c=box(1))), 7),
        (spaces.Dict(a=box(2), b=spaces.Sequence(box(1))), 2),
        (spaces.OneOf([box(2), box(1)]), 3),
        (spaces.Graph(box(2), None), 5),
        (spaces.Sequence(box(2)), 5),
        (spaces.Tuple([box(2), spaces.Sequence(box(2))]), 5),
    ],
    ids=["nested_text", "dict_with_sequence", "one_of", "graph", "sequence", "tuple_with_sequence"],
)
def test_observations_that_no_policy_reads(space, n_features):
    env = Noise(space)
    wrapped = follow(refusal(env), env, encode=lambda seen: np.full(5, len(seen), np.float32), space=box(5, bound=99))
    assert trained(wrapped).observation_space.shape == (n_features,)


@pytest.mark.parametrize(
    "make",
    [
        lambda wrap: gym.vector.SyncVectorEnv([lambda: wrap(Noise(spaces.Discrete(3, start=1)))] * 2),
        lambda wrap: make_vec_env(lambda: Noise(spaces.Discrete(3, start=1)), 2, wrapper_class=wrap),
    ],
    ids=["gymnasium", "sb3"],
)
def test_a_vector_env_is_wrapped_copy_by_copy(make):
    advice = refusal(make(lambda env: env))
    assert "each copy" in advice
    assert trained(make(partial(follow, advice))).observation_space.shape == (3,)


def test_an_lstm_and_multi_discrete_observations():
    env = Noise(spaces.Dict(a=box(1), b=spaces.MultiDiscrete([2, 3])))
    advice = refusal(env, "MultiInputLstmPolicy")
    assert "Mlp policy" in advice
    assert trained(follow(advice, env), "MlpLstmPolicy").observation_space.shape == (6,)


def test_a_multi_input_policy_without_a_dict():
    assert "Use an Mlp policy, or a Cnn policy for images" in refusal(Noise(IMAGE), "MultiInputPolicy")
    trained(Noise(IMAGE), "CnnPolicy")


def test_actions_that_start_below_zero():
    env = Bandit(lambda action: action == -1, spaces.Discrete(3, start=-1))
    model = solved(follow(refusal(env), env, decode=lambda action: action - 1, space=spaces.Discrete(3)))
    assert model.predict(env.observation, deterministic=True)[0] == 0
