"""What works with PPO or A2C works with REINFORCE."""

import inspect
import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3 import A2C, PPO
from stable_baselines3.common import callbacks
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecNormalize
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sb3_reinforce import REINFORCE
from sb3_reinforce.observations import map_arrays
from tests.envs import ACTION_SPACES, IMAGE, OBSERVATION_SPACES, Noise, Scripted, box
from tests.helpers import Hooks, flat, one_update, sgd_model, weights


@pytest.mark.slow
def test_the_defaults_solve_cartpole():
    model = REINFORCE("MlpPolicy", gym.make("CartPole-v1"), seed=0).learn()
    assert isinstance(model, OnPolicyAlgorithm) and isinstance(model.rollout_buffer, RolloutBuffer)
    assert evaluate_policy(model, model.get_env(), 5)[0] >= 475


@pytest.mark.parametrize("algorithm", [PPO, A2C])
def test_every_keyword_is_taken_with_at_most_one_warning(algorithm):
    defaults = {
        name: p.default for name, p in inspect.signature(algorithm).parameters.items() if p.default is not p.empty
    }
    with pytest.warns(UserWarning, match="REINFORCE ignores .*vf_coef") as caught:
        model = REINFORCE("MlpPolicy", Noise(), **defaults)
    assert len(caught) == 1 and caught[0].filename == __file__
    assert ("clip_range" in str(caught[0].message)) == (algorithm is PPO)
    assert isinstance(model.policy.optimizer, th.optim.RMSprop) == (algorithm is A2C)
    assert model.learn(1)._n_updates == 1


def test_keywords_with_a_natural_meaning_need_no_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model = REINFORCE("MlpPolicy", Noise(), gae_lambda=1.0, n_epochs=1, update="natural", target_kl=0.03)
    assert model.update_kwargs == {"target_kl": 0.03}


@pytest.mark.parametrize(
    ("observations", "actions"),
    [*((name, "discrete") for name in OBSERVATION_SPACES), *(("box", name) for name in ACTION_SPACES)],
)
def test_callbacks_find_what_they_find_under_ppo(observations, actions):
    names = ["rewards", "actions", "clipped_actions", "new_obs", "infos", "dones", "obs_tensor", "values", "log_probs"]
    names += ["n_steps", "n_rollout_steps", "iteration", "total_timesteps"]

    def shape(value):
        return {key: shape(item) for key, item in value.items()} if isinstance(value, dict) else tuple(np.shape(value))

    def seen_under(algorithm):
        seen = {}

        def step(hooks):
            found = hooks.locals
            assert (
                found["self"] is model and found["env"] is model.env and found["rollout_buffer"] is model.rollout_buffer
            )
            seen.update({name: shape(found.get(name)) for name in names if name in found})

        def rollout_end(_):
            buffer = model.rollout_buffer
            assert buffer.full and buffer.pos == buffer.size() == len(buffer.rewards)
            for name in (
                "observations",
                "actions",
                "rewards",
                "episode_starts",
                "returns",
                "advantages",
                "values",
                "log_probs",
            ):
                seen[f"buffer.{name}"] = map_arrays(lambda array: array.shape[2:], getattr(buffer, name))
            samples = next(buffer.get(4))
            seen["samples"] = [shape(field) for field in samples], samples.advantages.dtype

        env = make_vec_env(lambda: Noise(OBSERVATION_SPACES[observations], ACTION_SPACES[actions]), 2)
        model = algorithm("MultiInputPolicy" if observations == "dict" else "MlpPolicy", env, n_steps=32)
        model.learn(1, Hooks(step, rollout_end))
        return seen

    assert seen_under(REINFORCE) == seen_under(PPO)


def test_lazy_log_probs_are_those_of_the_sampled_actions():
    sampled = []
    model = sgd_model(Noise(action_space=box(2)), learning_rate=0.0, n_steps=10)
    model.learn(1, Hooks(lambda hooks: sampled.append(hooks.locals["log_probs"].item())))
    assert_allclose(model.rollout_buffer.log_probs.ravel(), sampled, atol=1e-5)


def add_to_advantages(hooks):
    hooks.model.rollout_buffer.advantages += [[2], [1]]
    hooks.model.rollout_buffer.returns = hooks.model.rollout_buffer.returns + np.array([[2], [1]])


def add_to_stored_rewards(hooks):
    hooks.model.rollout_buffer.rewards += 1
    hooks.model.rollout_buffer.compute_returns_and_advantage(last_values=None, dones=None)


def add_to_step_rewards(hooks):
    hooks.locals["rewards"] += 1


@pytest.mark.parametrize(
    "edit", [{"rollout_end": add_to_advantages}, {"rollout_end": add_to_stored_rewards}, {"step": add_to_step_rewards}]
)
def test_edits_by_callbacks_are_trained_on(edit):
    edited, paid = (sgd_model(Scripted(rewards), n_episodes=1) for rewards in ([1, 2], [2, 3]))
    assert_array_equal(one_update(edited, Hooks(**edit)), one_update(paid))
    edited.baseline = paid.baseline = "mean"
    edited.learn(1, Hooks(**edit))
    paid.learn(1)
    assert edited.fitted_baseline.total == paid.fitted_baseline.total == 8


def test_the_usual_callbacks_and_tensorboard(tmp_path):
    env, eval_env = (VecNormalize(make_vec_env("CartPole-v1", 2, seed=0)) for _ in range(2))
    stop = callbacks.StopTrainingOnRewardThreshold(100)
    usual = [
        callbacks.EvalCallback(
            eval_env, stop, eval_freq=500, n_eval_episodes=2, best_model_save_path=tmp_path, verbose=0
        ),
        callbacks.CheckpointCallback(400, tmp_path, save_vecnormalize=True),
        callbacks.LogEveryNTimesteps(300),
    ]
    model = REINFORCE("MlpPolicy", env, n_steps=100, tensorboard_log=str(tmp_path), seed=0).learn(
        50_000, usual, progress_bar=True
    )
    assert model.num_timesteps < 50_000
    assert (tmp_path / "best_model.zip").exists()
    n_checkpoints = usual[1].n_calls // 400
    assert len(list(tmp_path.glob("rl_model_*_steps.zip"))) == len(list(tmp_path.glob("*.pkl"))) == n_checkpoints > 0
    tags = EventAccumulator(str(tmp_path / "REINFORCE_1")).Reload().Tags()["scalars"]
    assert {"rollout/ep_rew_mean", "rollout/discarded_fraction", "train/explained_variance", "eval/mean_reward"} <= set(
        tags
    )


def test_stopping_on_episodes_and_by_a_function():
    assert sgd_model(Scripted([0] * 3)).learn(99, callbacks.StopTrainingOnMaxEpisodes(4)).num_timesteps == 12
    assert sgd_model(Scripted([0] * 3)).learn(99, lambda found, _: found["n_steps"] < 4).num_timesteps == 5


class Extractor(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 5)
        self.layer, self.unused = th.nn.Linear(3, 5), th.nn.Linear(1, 1)

    def forward(self, observations):
        return self.layer(observations)


class OwnPolicy(ActorCriticPolicy):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, features_extractor_class=Extractor, net_arch=[7], **kwargs)


PIPELINES = {
    "subprocesses": (
        "MlpPolicy",
        lambda: make_vec_env(Noise, 2, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"}),
    ),
    "frame_stack": ("CnnPolicy", lambda: VecFrameStack(make_vec_env(lambda: Noise(IMAGE), 2), 3)),
    "normalize": ("MlpPolicy", lambda: VecNormalize(make_vec_env(lambda: Noise(OBSERVATION_SPACES["integers"]), 2))),
    "dict_with_image": (
        "MultiInputPolicy",
        lambda: gym.wrappers.TimeLimit(Noise(gym.spaces.Dict(image=IMAGE, vector=box(2))), 3),
    ),
    "own_policy": (OwnPolicy, Noise),
    "env_id": ("MlpPolicy", lambda: "Pendulum-v1"),
}


@pytest.mark.parametrize(
    "options", [{}, {"baseline": "value", "update": "natural", "bootstrap_truncated": True}], ids=["default", "critic"]
)
@pytest.mark.parametrize("pipeline", PIPELINES)
def test_pipelines_train_save_and_predict(pipeline, options, tmp_path):
    policy, make_env = PIPELINES[pipeline]
    model = REINFORCE(policy, make_env(), n_steps=12, seed=0, **options)
    before = flat(model.actor.parameters)
    model.learn(50).save(tmp_path / "model")
    observations = model.env.reset()
    model.env.close()
    loaded = REINFORCE.load(tmp_path / "model")
    assert not np.array_equal(flat(model.actor.parameters), before)
    assert_array_equal(weights(loaded), weights(model))
    assert_array_equal(*(each.predict(observations, deterministic=True)[0] for each in (model, loaded)))


def test_set_env_and_parameters():
    model, other = (REINFORCE("MlpPolicy", Scripted([1]), n_steps=1, seed=seed).learn(3) for seed in (0, 1))
    other.set_parameters(model.get_parameters())
    assert_array_equal(weights(other), weights(model))
    model.set_env(Scripted([5]))
    assert model.learn(1).rollout_buffer.returns.item() == 5


def test_gsde_predicts_with_new_noise_each_time():
    model = REINFORCE("MlpPolicy", Noise(action_space=box(1, bound=99)), use_sde=True, seed=0)
    assert len({model.predict(np.ones(3, np.float32))[0].item() for _ in range(3)}) == 3
