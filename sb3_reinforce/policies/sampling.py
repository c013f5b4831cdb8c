"""Drawing actions with the model's own random stream, from any policy, through torch."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from sb3_contrib.common.maskable import distributions as maskable
from stable_baselines3.common import distributions as sb3

from sb3_reinforce.observations import Observations, by_key, take
from sb3_reinforce.policies.actors import Actor, MemoryActor
from sb3_reinforce.policies.distributions import factors
from sb3_reinforce.policies.memory import Running, State
from sb3_reinforce.policies.stock import is_exactly

NOISE_BLOCK = 2**14  # numbers drawn in one call, at most
FORBIDDEN = np.array(-np.inf, np.float32)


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


class EnvMemories:
    """What a policy with memory remembers of the episode in each env.

    :param shares_starts: Keep each initial state, for the other episodes that will begin with the same observation.
    """

    def __init__(self, actor: MemoryActor, n_envs: int, shares_starts: bool) -> None:
        self.actor, self.running = actor, Running(actor.memory, actor.policy.action_space, actor.device)
        self.starting = np.ones(n_envs, bool)  # for each env, whether its next step is the first of an episode
        self._all = np.arange(n_envs)
        self._envs = self._all  # those that have a row in the running state, which waiting ones do not
        self._initial_states: dict[bytes, State] | None = {} if shares_starts else None

    def step(self, observations: Observations, masks: np.ndarray | None, envs: np.ndarray | None, plain: bool) -> Any:
        envs = self._all if envs is None else envs
        if envs is not self._envs and not np.array_equal(envs, self._envs):
            # An env that has joined gets any row, since it is about to start.
            self.running.keep(np.searchsorted(self._envs, envs).clip(max=len(self._envs) - 1))
        self._envs = envs
        if len(which := self.starting[envs].nonzero()[0]):
            self.running.start(which, self._initial_state(take(observations, which)))
            self.starting[envs] = False
        return self.running.step(self.actor.tensors(observations), masks, plain)

    def rewind(self, between_episodes: np.ndarray | None) -> None:
        """Keep the time of these envs at 0. It would otherwise outgrow any episode, and so any table of positions."""
        if between_episodes is not None and len(self.running.times) and between_episodes.any():
            self.running.times[between_episodes[self._envs]] = 0

    def _initial_state(self, observations: Observations) -> State:
        known = self._initial_states
        if known is None:
            return self.actor.memory.initial_state(self.actor.tensors(observations))
        keys = [b"".join(part.tobytes() for part in row) for row in zip(*by_key(observations).values(), strict=True)]
        if new := {key: row for row, key in enumerate(keys) if key not in known}:
            state = self.actor.memory.initial_state(self.actor.tensors(take(observations, list(new.values()))))
            known.update({key: tuple(tensor[row] for tensor in state) for row, key in enumerate(new)})
        return tuple(th.stack(rows) for rows in zip(*(known[key] for key in keys), strict=True))


class Sampler:
    """Draws actions. Lasts for one batch, during which the weights do not change."""

    memory: EnvMemories | None = None

    def sample(self, observations: Observations, masks: np.ndarray | None, envs: Any = None) -> np.ndarray:
        """The arguments and the result have one row for each of these envs, or for all if that is None."""
        raise NotImplementedError


class TorchSampler(Sampler):
    def __init__(
        self, actor: Actor, rng: np.random.Generator | None, n_envs: int = 0, shares_starts: bool = False
    ) -> None:
        self.actor, self.rng = actor, rng
        self.rule: ActionRule | None = None
        self.plain = False
        if isinstance(actor, MemoryActor):
            self.memory = EnvMemories(actor, n_envs, shares_starts)
            self.plain = actor.memory.has_plain_outputs() and is_exactly(actor.policy.action_dist, *ACTION_RULES)

    @th.no_grad()
    def sample(self, observations: Observations, masks: np.ndarray | None, envs: Any = None) -> np.ndarray:
        if self.memory is None:
            return self._draw(self.actor.distribution_for(self.actor.tensors(observations), masks))
        outputs = self.memory.step(observations, masks, envs, self.plain)
        actions = self._draw_plainly(outputs, masks) if self.plain else self._draw(outputs)
        self.memory.running.record(actions)
        return actions

    def _draw_plainly(self, outputs: th.Tensor, masks: np.ndarray | None) -> np.ndarray:
        policy, array = self.actor.policy, outputs.flatten(1).cpu().numpy()
        if self.rule is None:
            self.rule = ACTION_RULES[type(policy.action_dist)](policy.action_dist, self.rng)
            self.std = policy.log_std.exp().cpu().numpy() if isinstance(self.rule, Gaussian) else None
        return self.rule.choose(array if masks is None else np.where(masks, array, FORBIDDEN), self.std)

    def _draw(self, distribution: sb3.Distribution) -> np.ndarray:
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

    def _sample_custom(self, distribution: sb3.Distribution) -> th.Tensor:
        if self.rng is None:
            return distribution.mode()
        device = self.actor.device
        with th.random.fork_rng([device] if device.type == "cuda" else []):
            th.manual_seed(self.rng.integers(2**63))
            return distribution.sample()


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
