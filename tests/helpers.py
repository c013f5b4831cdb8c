import numpy as np
import pytest
import torch as th
from stable_baselines3.common.callbacks import BaseCallback

from sb3_reinforce import REINFORCE


def sgd_model(env, policy="MlpPolicy", policy_kwargs=None, **options):
    """A model whose update is the gradient itself."""
    options = {"learning_rate": 1.0, "baseline": None, "gamma": 1.0, "seed": 0, "device": "cpu", **options}
    return REINFORCE(policy, env, policy_kwargs={"optimizer_class": th.optim.SGD, **(policy_kwargs or {})}, **options)


def flat(parameters):
    return th.nn.utils.parameters_to_vector(parameters).detach().cpu().double().numpy()


def weights(model):
    return flat(model.policy.parameters())


def one_update(model, callback=None):
    """The change that one batch makes to the policy proper."""
    before = flat(model.actor.parameters)
    model.learn(1, callback)
    return flat(model.actor.parameters) - before


def shake(model, size=0.5, seed=0):
    """Move the weights off the nearly uniform policy that they start as."""
    generator = th.Generator().manual_seed(seed)
    with th.no_grad():
        for parameter in model.policy.parameters():
            parameter += size * th.randn(parameter.shape, generator=generator).to(parameter.device)
    return model


def fix_critic(model, value):
    with th.no_grad():
        model.policy.value_net.weight.zero_()
        model.policy.value_net.bias.fill_(value)
    return model


def score_weights(model):
    buffer = model.rollout_buffer
    return buffer.advantages.ravel() * buffer.episodes.step_weights


def split(episodes, array):
    return np.split(array, episodes.first_steps[1:])


class Hooks(BaseCallback):
    """Calls the given functions with itself, and keeps each batch."""

    def __init__(self, step=None, rollout_end=None, rollout_start=None):
        super().__init__()
        self.step, self.rollout_end, self.rollout_start = step, rollout_end, rollout_start
        self.batches = []

    def _on_rollout_start(self):
        if self.rollout_start:
            self.rollout_start(self)

    def _on_step(self):
        return self.step is None or self.step(self) is not False

    def _on_rollout_end(self):
        self.batches.append(getattr(self.model.rollout_buffer, "episodes", None))
        if self.rollout_end:
            self.rollout_end(self)


def slow(*case):
    """A case of a parametrised test that only ``pytest -m slow`` runs."""
    return pytest.param(*case, marks=pytest.mark.slow)
