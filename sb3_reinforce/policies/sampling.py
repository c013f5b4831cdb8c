"""Drawing actions with the model's own random stream, from any policy, through torch."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from sb3_contrib.common.maskable import distributions as maskable
from stable_baselines3.common import distributions as sb3

from sb3_reinforce.observations import Observations
from sb3_reinforce.policies.actors import Actor
from sb3_reinforce.policies.distributions import factors

NOISE_BLOCK = 2**14  # numbers drawn in one call, at most


class ActionRule:
    """Turns a network's outputs into actions by adding noise. Without ``rng``, into the likeliest actions."""

    def __init__(self, distribution: Any, rng: np.random.Generator | None) -> None:
        self.rng = rng
        self._drawn, self._n_used = np.empty(0), 0

    def noise(self, outputs: np.ndarray) -> np.ndarray:
        """Of the shape of the outputs. It is drawn for many steps at once, which is faster."""
        start = self._n_used
        self._n_used += len(outputs)
        if self._n_used > len(self._drawn):
            shape = len(outputs) * int(np.clip(NOISE_BLOCK // outputs.size, 1, 128)), outputs.shape[1]
            self._drawn = (self.draw_noise(self.rng, shape) if self.rng else np.zeros(shape)).astype(np.float32)
            start, self._n_used = 0, len(outputs)
        return self._drawn[start : self._n_used]

    def draw_noise(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        raise NotImplementedError

    def choose(self, outputs: np.ndarray, std: Any) -> np.ndarray:
        raise NotImplementedError


class Softmax(ActionRule):
    """The largest of logits plus Gumbel noise is distributed as their softmax."""

    def draw_noise(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        return -np.log(rng.standard_exponential(shape) + np.finfo(float).tiny)

    def choose(self, outputs: np.ndarray, std: Any) -> np.ndarray:
        return (outputs + self.noise(outputs)).argmax(1)


class MultiSoftmax(Softmax):
    def __init__(self, distribution: Any, rng: np.random.Generator | None) -> None:
        super().__init__(distribution, rng)
        self.parts = [slice(*ends) for ends in pairwise(np.cumsum([0, *distribution.action_dims]).tolist())]

    def choose(self, outputs: np.ndarray, std: Any) -> np.ndarray:
        scores = outputs + self.noise(outputs)
        return np.array([scores[:, part].argmax(1) for part in self.parts]).T


class Bernoulli(ActionRule):
    def draw_noise(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        return rng.logistic(size=shape)

    def choose(self, outputs: np.ndarray, std: Any) -> np.ndarray:
        return (outputs > self.noise(outputs)).view(np.int8)


class Gaussian(ActionRule):
    def draw_noise(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        return rng.standard_normal(shape)

    def choose(self, outputs: np.ndarray, std: Any) -> np.ndarray:
        return outputs + std * self.noise(outputs)


ACTION_RULES: dict[type, type[ActionRule]] = {
    sb3.CategoricalDistribution: Softmax,
    sb3.MultiCategoricalDistribution: MultiSoftmax,
    sb3.BernoulliDistribution: Bernoulli,
    sb3.DiagGaussianDistribution: Gaussian,
    # gSDE's likelihood is that of a Gaussian only if the noise is new at every step.
    sb3.StateDependentNoiseDistribution: Gaussian,
    maskable.MaskableCategoricalDistribution: Softmax,
    maskable.MaskableMultiCategoricalDistribution: MultiSoftmax,
    maskable.MaskableBernoulliDistribution: MultiSoftmax,
}


class Sampler:
    """Draws actions. Lasts for one batch, during which the weights do not change."""

    memory: Any = None  # the LSTM states of all envs

    def sample(self, observations: Observations, masks: np.ndarray | None, envs: Any = None) -> np.ndarray:
        """The arguments and the result have one row for each of these envs, or for all if that is None."""
        raise NotImplementedError

    def clear_memory(self, envs: list[int]) -> None:
        """These envs start new episodes."""


class TorchSampler(Sampler):
    def __init__(self, actor: Actor, rng: np.random.Generator | None, n_envs: int = 0) -> None:
        self.actor, self.rng, self.n_envs = actor, rng, n_envs
        self.rule: ActionRule | None = None

    @th.no_grad()
    def sample(self, observations: Observations, masks: np.ndarray | None, envs: Any = None) -> np.ndarray:
        distribution = self._act(self.actor.tensors(observations), masks, envs)
        rule_class = ACTION_RULES.get(type(distribution))
        if rule_class is None:
            return self._sample_custom(distribution).cpu().numpy()
        parts: list[Any] = factors(distribution)
        if rule_class is Gaussian:
            outputs, std = th.stack([parts[0].loc, parts[0].scale]).cpu().numpy()
        else:
            outputs, std = th.cat([part.logits for part in parts], dim=1).cpu().numpy(), None
        self.rule = self.rule or rule_class(distribution, self.rng)
        return self.rule.choose(outputs, std)

    def _act(self, observations: Any, masks: np.ndarray | None, envs: Any) -> sb3.Distribution:
        if envs is None or not self.actor.recurrent:
            distribution, self.memory = self.actor.next_distribution(observations, masks, self.memory)
            return distribution
        distribution, after = self.actor.next_distribution(
            observations, masks, self.memory and [s[:, envs] for s in self.memory]
        )
        self.memory = self.memory or [state.new_zeros(len(state), self.n_envs, state.shape[2]) for state in after]
        for state, new in zip(self.memory, after, strict=True):
            state[:, envs] = new
        return distribution

    def _sample_custom(self, distribution: sb3.Distribution) -> th.Tensor:
        if self.rng is None:
            return distribution.mode()
        device = self.actor.device
        with th.random.fork_rng([device] if device.type == "cuda" else []):
            th.manual_seed(self.rng.integers(2**63))
            return distribution.sample()

    def clear_memory(self, envs: list[int]) -> None:
        for state in self.memory or ():
            state[:, envs] = 0


def action_converter(policy: Any) -> Callable[[np.ndarray], np.ndarray]:
    """A function from sampled actions to valid ones, in a new array that the env may edit."""
    space = policy.action_space
    shape, dtype = (-1, *space.shape), space.dtype
    if not isinstance(space, spaces.Box):
        return lambda actions: actions.astype(dtype)
    low, high = space.low[None], space.high[None]

    def clip(actions: np.ndarray) -> np.ndarray:
        return np.minimum(np.maximum(actions.reshape(shape), low), high, dtype=dtype)

    if not policy.squash_output:
        return clip
    squash = np.tanh if type(policy.action_dist) is sb3.StateDependentNoiseDistribution else np.asarray
    return lambda actions: clip(policy.unscale_action(squash(actions).reshape(shape)))
