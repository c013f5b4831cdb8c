"""With very many actions or observations, an update's memory is that of a chunk, whatever the size of the batch."""

import tracemalloc
import weakref

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from numpy.testing import assert_allclose
from torch.utils._python_dispatch import TorchDispatchMode

from sb3_reinforce import REINFORCE, Episodes
from tests.envs import Bandit, Noise, box
from tests.helpers import Hooks

CHUNK = 2**22  # numbers
TINY = {"net_arch": [2]}


class LargeTensors(TorchDispatchMode):
    """Records the most numbers that large tensors have held at one time."""

    def __init__(self):
        super().__init__()
        self.peak = 0
        self.alive = weakref.WeakSet()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, th.Tensor) and result.numel() > 1000:
            self.alive.add(result.untyped_storage())
            self.peak = max(self.peak, sum(storage.nbytes() // 4 for storage in self.alive))
        return result


@pytest.mark.parametrize("space", [spaces.Discrete(50_000), spaces.MultiDiscrete([10_000] * 5)], ids=str)
def test_the_logits_of_many_actions_come_a_chunk_at_a_time(space):
    model, n_rows = REINFORCE("MlpPolicy", Bandit(np.sum, space), n_steps=100, policy_kwargs=TINY, seed=0), []
    model.learn(1, Hooks(rollout_end=lambda _: watch(model.policy.action_net, n_rows)))
    assert sum(n_rows) >= 100 and max(n_rows) * 50_000 <= CHUNK


def watch(layer, n_rows):
    layer.register_forward_hook(lambda _, __, outputs: n_rows.append(len(outputs)))


def action_distribution(model):
    logits = model.policy.get_distribution(th.zeros(1, 1, device=model.device)).distribution.logits
    return th.distributions.Categorical(logits=logits.detach().double())


def test_a_natural_step_never_holds_the_distributions_of_a_large_batch():
    update_kwargs = {"fisher_steps": 16, "cg_iterations": 1, "damping": 1e-4}
    options = dict(update="natural", update_kwargs=update_kwargs, policy_kwargs=TINY, seed=0)
    model = REINFORCE("MlpPolicy", Bandit(float, spaces.Discrete(5000)), n_steps=900, **options)
    model.actor.chunk_steps = 50
    before = action_distribution(model)
    with LargeTensors() as tensors:
        model.learn(1)
    assert tensors.peak < 900 * 5000
    kl = th.distributions.kl_divergence(before, action_distribution(model)).item()
    assert 0 < kl == pytest.approx(model.logger.name_to_value["train/kl"], rel=0.02)


@pytest.mark.parametrize("space", [spaces.Discrete(100_000), spaces.MultiDiscrete([50_000] * 2)], ids=str)
def test_the_linear_baseline_encodes_a_chunk_of_observations_at_a_time(space):
    baseline = REINFORCE("MlpPolicy", Noise(space), policy_kwargs=TINY).fitted_baseline
    observations = np.arange(250 * np.prod(space.shape, dtype=int)).reshape(250, *space.shape) % 10
    returns = observations.reshape(250, -1)[:, 0].astype(float)
    episodes = Episodes(observations, np.zeros(250), returns, np.ones(250, int))
    tracemalloc.start()
    try:
        baseline.fit(episodes)
        predictions = baseline.predict(episodes)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 3 * 4 * CHUNK
    assert_allclose(predictions, returns, atol=0.01)


def test_wide_observations_are_reduced_as_in_earlier_releases():
    space = spaces.Dict(a=box(600), b=spaces.Discrete(700), c=spaces.MultiDiscrete([300, 900]))
    model = REINFORCE("MultiInputPolicy", Noise(space), policy_kwargs=TINY)
    model.actor.chunk_steps, model.fitted_baseline.removes_trend = 7, False

    def batch(seed):
        rng = np.random.default_rng(seed)
        observations = dict(a=rng.random((40, 600)), b=rng.integers(700, size=40), c=rng.integers(300, size=(40, 2)))
        return Episodes(observations, np.zeros(40), rng.random(40), np.array([10] * 4))

    model.fitted_baseline.fit(batch(0))
    assert_allclose(model.fitted_baseline.predict(batch(1))[::10], [1.9446, 1.6298, 2.4236, 3.0659], atol=3e-3)
