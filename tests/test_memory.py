"""Policies with memory: masked LSTMs, the pointer, and a policy of the user's own."""

import io

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import obs_as_tensor

from examples.memory import Recall
from examples.transformer import Transformer
from sb3_reinforce import REINFORCE, MemoryPolicy, Steps
from sb3_reinforce.policies.sampling import Softmax, TorchSampler
from tests.enumeration import Fate, softmax
from tests.envs import ACTION_SPACES, IMAGE, OBSERVATION_SPACES, Masked, Noise, Picks, Unknown, box
from tests.helpers import flat, sgd_model, shake, split, weights

SMALL = {
    "MaskableMultiInputLstmPolicy": {"lstm_hidden_size": 4, "net_arch": [4]},
    "PointerPolicy": {"width": 4, "n_heads": 2, "n_layers": 1},
}


def chances_step_by_step(policy, instance, actions):
    """The policy's chances after these actions, by its single steps alone: no replay, collector or score function."""
    env, state = Picks(3, choose=lambda _: instance), None
    observation, _ = env.reset()
    for time, last in enumerate([0, *actions]):
        if time:
            observation, *_ = env.step(last)
        tensors, mask = (
            obs_as_tensor({k: v[None] for k, v in observation.items()}, "cpu"),
            th.tensor(env.action_masks()),
        )
        if isinstance(policy, MemoryPolicy):
            steps = Steps(tensors, th.tensor([last]), th.tensor([time]), mask[None])
            logits, state = policy.step(steps, state or policy.initial_state(tensors))
        else:
            distribution, state = policy.get_distribution(tensors, state or (th.zeros(1, 1, 4),) * 2, th.zeros(1))
            logits = distribution.distribution.logits
    return (logits[0].exp() * mask) / (logits[0].exp() * mask).sum()


def value(policy, instance, actions, gamma):
    total = 0
    for action, chance in enumerate(chances_step_by_step(policy, instance, actions)):
        if chance > 0:
            env = Picks(3, choose=lambda _: instance)
            env.reset()
            *_, (_, reward, over, _, _) = map(env.step, [*actions, action])
            total = total + chance * (
                reward + (0 if over else gamma * value(policy, instance, [*actions, action], gamma))
            )
    return total


@pytest.mark.parametrize("policy", SMALL)
@pytest.mark.parametrize(("n_envs", "group_size"), [(1, None), (2, None), (2, 2)])
def test_the_expected_update_is_the_true_gradient(policy, n_envs, group_size, monkeypatch):
    fate = Fate()

    def choose_instance(seed):
        starts = {} if seed is None else fate.start_of_seed
        return starts[seed] if seed in starts else starts.setdefault(seed, fate.choose([0.3, 0.7]))

    def choose_actions(_, logits, std):
        return np.array([row.nonzero()[0][fate.choose(row[row > 0])] for row in softmax(logits.astype(float))])

    monkeypatch.setattr(Softmax, "choose", choose_actions)
    options = dict(baseline="leave_one_out", baseline_kwargs={"group_size": group_size}, estimator="discounted")
    env = make_vec_env(lambda: Picks(3, choose=choose_instance), n_envs)
    model = shake(sgd_model(env, policy, SMALL[policy], n_episodes=2, gamma=0.8, seed=None, **options), 0.2)
    parameters, start = model.actor.parameters, model.policy.parameters_to_vector()
    objective = 0.3 * value(model.policy, 0, [], 0.8) + 0.7 * value(model.policy, 1, [], 0.8)
    gradient = flat([part.contiguous() for part in th.autograd.grad(objective, parameters)])
    before = flat(parameters)

    def update():
        model.policy.load_from_vector(start.copy())
        model.learn(1, log_interval=None, reset_num_timesteps=False)
        return flat(parameters) - before

    update()  # uses up the envs' first reset
    assert np.abs(gradient).max() > 0.05
    assert_allclose(fate.expectation(update), gradient, atol=2e-5)


class Sum(MemoryPolicy):
    """Acts on the running sum of its last actions, for any spaces."""

    def build(self, n_outputs):
        self.head = th.nn.Linear(1, n_outputs)

    def initial_state(self, observations):
        return (th.zeros(len(observations["a"] if isinstance(observations, dict) else observations), 1),)

    def step(self, steps, state):
        assert steps.times.max() < 5  # the longest episode, also for envs that are stepped after their episode's end
        total = state[0] + steps.last_actions.reshape(len(steps.times), -1).sum(1, keepdim=True)
        return self.head(total.tanh()), (total,)

    def replay(self, steps):
        return self.head(steps.last_actions.reshape(*steps.times.shape, -1).sum(2, keepdim=True).cumsum(1).tanh())


class Echo(MemoryPolicy):
    """Needs no state, takes any arguments, and brings its own critic."""

    def build(self, **sizes):
        self.head, self.value_net = th.nn.Linear(3, sizes["n_outputs"]), th.nn.Linear(1, 1)

    def initial_state(self, observations):
        return ()

    def step(self, steps, state):
        return self.replay(steps), state

    def replay(self, steps):
        return self.head(steps.observations * (1 + steps.last_actions[..., None]))

    def replay_values(self, steps):
        return self.value_net(steps.times[..., None].float())[..., 0]


def test_predict_takes_observations_of_another_dtype():
    assert REINFORCE(Echo, Noise(), policy_kwargs={"n_outputs": 3}).predict(np.zeros(3))[0] in range(3)


def test_actions_far_from_a_new_policys_get_a_warning():
    with pytest.warns(UserWarning, match="RescaleAction"):
        REINFORCE(Sum, Noise(action_space=spaces.Box(50, 400, (1,))), n_steps=9, policy_kwargs={"n_outputs": 1}).learn(
            1
        )


def test_a_replay_that_sees_the_future_is_refused():
    class Peeking(Sum):
        def replay(self, steps):
            return super().replay(steps).flip(1)

    model = shake(REINFORCE(Peeking, Noise(lengths=[5]), n_steps=20, policy_kwargs={"n_outputs": 3}, seed=0))
    for _ in range(2):
        with pytest.raises(ValueError, match=r"step\(\) and replay\(\) disagree"):
            model.learn(1)


CASES = {
    "own, no state": (Echo, Noise, {"n_outputs": 3}),
    "lstm": ("MaskableMultiInputLstmPolicy", lambda: Picks(5), {"lstm_hidden_size": 4, "n_lstm_layers": 2}),
    "pointer": ("PointerPolicy", lambda: Picks(5), {}),
    "transformer": (Transformer, Recall, {}),
    "own, Box": (Sum, lambda: Noise(OBSERVATION_SPACES["dict"], box(2, 2)), {"n_outputs": 4}),
    "own, masked": (Sum, lambda: Masked(spaces.Discrete(3), ACTION_SPACES["multi_discrete"]), {"n_outputs": 5}),
}
VECTOR_ENVS = {
    "waiting": lambda make: make_vec_env(make, 3),
    "running on": lambda make: Unknown(make_vec_env(make, 3)),
    "with reset steps": lambda make: gym.vector.VectorWrapper(gym.vector.SyncVectorEnv([make] * 3)),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("kind", VECTOR_ENVS)
@pytest.mark.parametrize("group_size", [None, 2])
@pytest.mark.filterwarnings("ignore:Episodes share their starts")
def test_replayed_log_probabilities_are_the_sampled_ones(case, kind, group_size, monkeypatch):
    policy, make_env, policy_kwargs = CASES[case]
    draw, sampled = TorchSampler._draw_plainly, []

    def recording_draw(sampler, outputs, masks):
        actions, policy = draw(sampler, outputs, masks), sampler.actor.policy
        outputs = outputs if masks is None else outputs.masked_fill(~th.tensor(masks), -1e8)
        log_std = [policy.log_std] if hasattr(policy, "log_std") else []
        sampled.extend(policy.action_dist.proba_distribution(outputs, *log_std).log_prob(th.tensor(actions)).tolist())
        return actions

    monkeypatch.setattr(TorchSampler, "_draw_plainly", recording_draw)
    options = dict(n_episodes=8, baseline="leave_one_out", baseline_kwargs={"group_size": group_size}, learning_rate=0)
    model = shake(sgd_model(VECTOR_ENVS[kind](make_env), policy, policy_kwargs, **options), 0.15)
    for _ in range(2):
        sampled.clear()
        replayed = model.learn(1).rollout_buffer.log_probs.ravel()
        assert replayed.std() > 0.01
        if kind == "waiting":
            assert_allclose(np.sort(replayed), np.sort(sampled), atol=1e-4)
        else:  # some of the sampled steps are not learned from
            assert np.abs(replayed[:, None] - sampled).min(1).max() < 1e-4


@pytest.mark.parametrize("case", CASES)
def test_predict_keeps_the_states_of_episodes_that_start_at_different_times(case):
    policy, make_env, policy_kwargs = CASES[case]
    options = dict(n_episodes=6, baseline="greedy", learning_rate=0)
    model = shake(sgd_model(make_env(), policy, policy_kwargs, **options), 0.3).learn(1)
    greedy = model.rollout_buffer.episodes.references

    # Two envs play those episodes, one forwards and one backwards.
    episodes = split(greedy, np.arange(greedy.n_steps))
    state = None
    for rows in np.transpose([np.concatenate(episodes), np.concatenate(episodes[::-1])]):
        observations = greedy.observations
        batch = {k: v[rows] for k, v in observations.items()} if isinstance(observations, dict) else observations[rows]
        masks = None if greedy.masks is None else greedy.masks[rows]
        actions, state = model.predict(batch, state, greedy.times[rows] == 0, True, masks)
        expected = greedy.actions[rows].clip(-1, 1) if "Box" in case else greedy.actions[rows]
        assert_allclose(actions.reshape(expected.shape), expected, atol=1e-5)


@pytest.mark.parametrize("actions", ["discrete", "multi_discrete", "multi_binary"])
@pytest.mark.parametrize("kind", ["Mlp", "Cnn", "MultiInput"])
def test_masked_lstms_train_and_are_evaluated(kind, actions):
    """The env itself fails on a masked action."""
    inputs = {"Mlp": box(3), "Cnn": IMAGE, "MultiInput": spaces.Dict(image=IMAGE, state=spaces.Discrete(3))}[kind]
    env = make_vec_env(lambda: Masked(inputs, ACTION_SPACES[actions]), 2)
    model = REINFORCE(f"Maskable{kind}LstmPolicy", env, n_steps=5, policy_kwargs={"lstm_hidden_size": 4}, seed=0)
    before = weights(model.learn(10))
    assert not np.array_equal(weights(model.learn(10)), before)
    assert np.isfinite(evaluate_policy(model, model.get_env(), deterministic=False)).all()


@pytest.mark.parametrize("case", CASES)
def test_a_saved_model_resumes_exactly(case):
    policy, make_env, policy_kwargs = CASES[case]
    model = REINFORCE(policy, make_env(), n_steps=20, baseline="value", policy_kwargs=policy_kwargs, seed=0).learn(40)
    model.save(file := io.BytesIO())
    loaded = REINFORCE.load(file, make_env())
    assert_array_equal(*(weights(each.learn(40, reset_num_timesteps=False)) for each in (model, loaded)))
