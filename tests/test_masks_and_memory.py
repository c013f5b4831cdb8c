import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from numpy.testing import assert_allclose
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv

from sb3_reinforce import REINFORCE
from sb3_reinforce.observations import take
from sb3_reinforce.policies.sampling import Gaussian
from tests.envs import ACTION_SPACES, IMAGE, Bandit, Masked, Noise, box
from tests.helpers import flat, one_update, score_weights, sgd_model, shake

INPUTS = {"Mlp": box(3), "Cnn": IMAGE, "MultiInput": spaces.Dict(image=IMAGE, state=spaces.Discrete(3))}


@pytest.mark.parametrize("actions", ["discrete", "multi_discrete", "multi_binary"])
@pytest.mark.parametrize("kind", INPUTS)
def test_masked_training_and_evaluation(kind, actions):
    """The env itself fails on a masked action."""
    env = make_vec_env(lambda: Masked(INPUTS[kind], ACTION_SPACES[actions]), 2)
    model = REINFORCE(f"Maskable{kind}Policy", env, n_steps=10, baseline="value", ent_coef=0.1, seed=0)
    eval_env = model._wrap_env(Masked(INPUTS[kind], ACTION_SPACES[actions]))
    evaluation = MaskableEvalCallback(eval_env, eval_freq=10, n_eval_episodes=2, verbose=0)
    model.learn(40, evaluation)
    assert np.isfinite([evaluation.last_mean_reward, evaluate_policy(model, eval_env, deterministic=False)[0]]).all()


def test_the_score_is_that_of_the_masked_distribution():
    env = ActionMasker(Bandit(lambda _: 1, spaces.Discrete(3)), lambda _: [True, False, True])
    model = sgd_model(env, "MaskableMlpPolicy", {"net_arch": []}, n_episodes=1)
    bias_step = one_update(model)[-3:]
    assert_allclose(bias_step, np.eye(3)[model.rollout_buffer.actions.item()] - [0.5, 0, 0.5])


def test_992_actions_mostly_masked():
    env = Masked(action_space=spaces.Discrete(992), share=0.01)
    model = shake(REINFORCE("MaskableMlpPolicy", env, n_steps=200, ent_coef=0.01, seed=0), 1.0).learn(600)
    chunk = next(model.actor.chunks(model.rollout_buffer.episodes))
    assert not model.actor.distribution(chunk).distribution.probs[~th.tensor(chunk.masks)].any()


def test_action_masker_in_subprocesses():
    env = SubprocVecEnv(
        [lambda: ActionMasker(Bandit(float, spaces.Discrete(3)), lambda _: np.array([1, 1, 0]))] * 2, "fork"
    )
    model = REINFORCE("MaskableMlpPolicy", env, n_steps=50, seed=0).learn(1)
    env.close()
    assert set(model.rollout_buffer.actions.ravel()) == {0, 1}


@pytest.mark.parametrize("kind", INPUTS)
def test_an_lstm_is_scored_as_it_sampled_and_through_the_whole_episode(kind, monkeypatch):
    monkeypatch.setattr(Gaussian, "draw_noise", lambda _, rng, shape: np.ones(shape))
    env = make_vec_env(lambda: Noise(INPUTS[kind], box(1), lengths=[1, 3, 4, 9]), 3)
    model, twin = (
        shake(sgd_model(env, f"{kind}LstmPolicy", {"lstm_hidden_size": 8}, n_episodes=7), 0.05) for _ in range(2)
    )
    update = one_update(model)

    # The answer: sb3-contrib's own evaluation of the episodes as one sequence, which it cuts at their starts.
    episodes, blank = model.rollout_buffer.episodes, (th.zeros(1, 1, 8),) * 2
    observations = twin.actor.tensors(take(episodes.observations, slice(None)))
    starts = th.tensor(episodes.times == 0).float()
    _, log_probs, _ = twin.policy.evaluate_actions(
        observations, th.tensor(episodes.actions), RNNStates(blank, blank), starts
    )
    one_sigma_away = -0.5 - twin.policy.log_std.item() - 0.5 * np.log(2 * np.pi)
    assert_allclose(log_probs.detach(), one_sigma_away, atol=1e-5)
    objective = log_probs @ th.tensor(score_weights(model)).float() / 7
    assert_allclose(update, flat(th.autograd.grad(objective, twin.actor.parameters)), atol=1e-4)


def test_an_lstm_critic_bootstraps_from_the_whole_episode():
    env = gym.wrappers.TimeLimit(Noise(lengths=[2, 9]), 4)
    model, twin = (
        shake(sgd_model(env, "MlpLstmPolicy", {"lstm_hidden_size": 8}, n_episodes=6, bootstrap_truncated=True))
        for _ in range(2)
    )
    finals = []
    model.learn(
        1, lambda found, _: finals.extend(i["terminal_observation"] for i in found["infos"] if "episode" in i) or True
    )
    episodes = model.rollout_buffer.episodes
    assert set(episodes.lengths) == {2, 4}
    for first, length, final, value in zip(
        episodes.first_steps, episodes.lengths, finals, episodes.final_values, strict=True
    ):
        sequence = th.tensor(np.vstack([episodes.observations[first : first + length], final]))
        expected = twin.policy.predict_values(sequence, (th.zeros(1, 1, 8),) * 2, th.zeros(length + 1))[-1].item()
        assert value == pytest.approx(expected if length == 4 else 0, abs=1e-5)
