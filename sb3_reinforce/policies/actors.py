"""Plain, masked and recurrent SB3 policies behind one interface."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.distributions import Distribution, StateDependentNoiseDistribution
from stable_baselines3.common.torch_layers import CombinedExtractor, NatureCNN

from sb3_reinforce.distributed import Ranks
from sb3_reinforce.episodes import Episodes
from sb3_reinforce.observations import Observations, by_key, map_arrays, take
from sb3_reinforce.policies import distributions
from sb3_reinforce.policies.named import is_stock
from sb3_reinforce.policies.units import Units

MAX_CHUNK_STEPS = 2048  # a small MLP's activations then stay in the CPU's cache
MAX_CHUNK_NUMBERS = 2**22  # in a chunk's inputs and outputs together: 148 Atari frame stacks
GOLDEN_RATIO = (1 + 5**0.5) / 2


@dataclass
class Chunk:
    """Steps that are evaluated in one pass, as tensors on the policy's device."""

    rows: Any  # where they are in the batch: a slice or an index array
    observations: Any
    actions: th.Tensor
    masks: np.ndarray | None
    is_step: th.Tensor | None = None  # (sequences, steps), False on a recurrent chunk's padding

    def unpadded(self, values: th.Tensor) -> th.Tensor:
        return values if self.is_step is None else values[self.is_step.flatten()]

    def select(self, per_step: np.ndarray) -> th.Tensor:
        """This chunk's part of an array over the whole batch."""
        return th.as_tensor(per_step[self.rows], dtype=th.float32, device=self.actions.device)

    def log_probs(self, distribution: Distribution) -> th.Tensor:
        return self.unpadded(distributions.log_prob(distribution, self.actions))

    def entropies(self, distribution: Distribution) -> th.Tensor:
        return self.unpadded(distributions.entropy(distribution))


class Actor:
    """An SB3 policy whose action depends on the current observation alone."""

    recurrent = False

    def __init__(self, policy: Any) -> None:
        self.policy = policy
        self.device = policy.device
        self.units = Units(policy)
        self.masked = isinstance(policy, MaskableActorCriticPolicy)
        n_inputs = sum(int(spaces.flatdim(space)) for space in by_key(policy.observation_space).values())
        self.n_outputs = int(spaces.flatdim(policy.action_space))  # logits or means, for one step
        self.chunk_steps = int(np.clip(MAX_CHUNK_NUMBERS // (n_inputs + self.n_outputs), 16, MAX_CHUNK_STEPS))
        self._first_observation: Observations | None = None
        self.uses_sde = isinstance(policy.action_dist, StateDependentNoiseDistribution)
        if self.uses_sde:
            # By default SB3 treats the features as constants, so the gradient would miss their effect on sigma.
            policy.action_dist.learn_features = True
        # Convolutions run a fifth faster on channels-last tensors, but a custom network may fail to view() them.
        extractors = NatureCNN, CombinedExtractor
        self._channels_last = is_stock(type(policy)) and policy.features_extractor_class in extractors
        # PPO samples through forward() and scores through evaluate_actions(), so a subclass may override only those.
        # Its inherited get_distribution() then describes another policy, and must not be used.
        methods = {"forward", "evaluate_actions", "get_distribution"}
        owner = next(cls for cls in type(policy).__mro__ if methods & set(vars(cls)))
        self.hides_distribution = "get_distribution" not in vars(owner)
        if self.hides_distribution and (self.recurrent or self.uses_sde):
            raise ValueError(f"With an LSTM or use_sde, {owner.__name__} must override get_distribution() as well.")

    def tensors(self, observations: Observations) -> Any:
        if self._first_observation is None:
            self._first_observation = take(observations, [0])
        return map_arrays(self._tensor, observations)

    def _tensor(self, array: np.ndarray) -> th.Tensor:
        tensor = th.as_tensor(array, device=self.device)
        return tensor.contiguous(memory_format=th.channels_last) if self._channels_last and array.ndim == 4 else tensor

    def action_tensor(self, actions: np.ndarray) -> th.Tensor:
        """The actions as PPO and MaskablePPO score them: integers if Discrete or masked, and otherwise floats."""
        dtype = th.int64 if self.masked or isinstance(self.policy.action_space, spaces.Discrete) else th.float32
        return th.as_tensor(actions, dtype=dtype, device=self.device)

    def next_distribution(self, observations: Any, masks: np.ndarray | None, memory: Any) -> tuple[Distribution, Any]:
        """The distribution of the next actions, and the memory for the step after (None at first)."""
        extra = {"action_masks": masks} if self.masked else {}
        if self.hides_distribution:
            return distributions.HiddenDistribution(self.policy, observations, extra), None  # type: ignore[return-value]
        return self.policy.get_distribution(observations, **extra), None

    def distribution(self, chunk: Chunk) -> Distribution:
        return self.next_distribution(chunk.observations, chunk.masks, None)[0]

    def values(self, chunk: Chunk) -> th.Tensor:
        return self.policy.predict_values(chunk.observations).flatten()

    def chunks(self, episodes: Episodes, rows: np.ndarray | None = None) -> Iterator[Chunk]:
        """The batch, or these rows of it, in pieces of bounded memory."""
        for start in range(0, episodes.n_steps if rows is None else len(rows), self.chunk_steps):
            part = slice(start, start + self.chunk_steps)
            yield self._chunk(episodes, part if rows is None else rows[part])

    def _chunk(self, episodes: Episodes, rows: Any) -> Chunk:
        return Chunk(
            rows,
            self.tensors(take(episodes.observations, rows)),
            self.action_tensor(episodes.actions[rows]),
            None if episodes.masks is None else episodes.masks[rows],
        )

    def sampling_keys(self, episodes: Episodes, ranks: Ranks) -> np.ndarray:
        """A number in [0, 1) for each step. The steps with keys in any interval are an even sample of the batch."""
        return evenly_spread(episodes.n_steps, ranks)

    @th.no_grad()
    def log_probs(self, episodes: Episodes) -> np.ndarray:
        result = np.empty(episodes.n_steps, np.float32)
        for chunk in self.chunks(episodes):
            result[chunk.rows] = chunk.log_probs(self.distribution(chunk)).cpu().numpy()
        return result

    @th.no_grad()
    def predict_values(self, episodes: Episodes) -> np.ndarray:
        result = np.empty(episodes.n_steps)
        for chunk in self.chunks(episodes):
            result[chunk.rows] = self.values(chunk).cpu().numpy()
        return result

    def values_after(self, episodes: Episodes, which: np.ndarray, final: Observations) -> np.ndarray:
        """The critic's value of ``final``, the observations that ended the episodes numbered ``which``."""
        return self.predict_values(_observations_only(final, np.ones_like(which)))

    @contextmanager
    def with_gradients(self) -> Iterator[None]:
        """A block that evaluates the policy with autograd. However it ends, the policy can be copied afterwards."""
        try:
            with th.enable_grad():
                yield
        finally:
            distributions.release_graph(self.policy.action_dist)

    @cached_property
    def critic_parameters(self) -> list[th.nn.Parameter]:
        """The parameters that affect the value but not the actions. Autograd finds them, in custom policies too."""
        # A custom network may fail on an input that its env never gives, so a real one is used if there has been any.
        observation, space = self._first_observation, self.policy.observation_space
        if observation is None:
            observation = map_arrays(_placeholder_observation, getattr(space, "spaces", space))
        chunk = next(self.chunks(_observations_only(observation, np.array([1]))))
        parameters = [parameter for parameter in self.policy.parameters() if parameter.is_floating_point()]
        frozen = [parameter.requires_grad_() for parameter in parameters if not parameter.requires_grad]
        self.policy.set_training_mode(False)
        try:
            with self.with_gradients():
                distribution = self.distribution(chunk)
                log_prob = distributions.log_prob(distribution, distribution.mode().detach())
                for_actions = _depends_on(log_prob, parameters)
                for_values = _depends_on(self.values(chunk), parameters)
        finally:
            for parameter in frozen:
                parameter.requires_grad_(False)
        return [p for p, action, value in zip(parameters, for_actions, for_values, strict=True) if value and not action]

    @property
    def parameters(self) -> list[th.nn.Parameter]:
        """The trainable parameters, without the critic's."""
        critic = set(self.critic_parameters)
        return [p for p in self.policy.parameters() if p.requires_grad and p not in critic]

    @property
    def n_weights(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters)


class RecurrentActor(Actor):
    """One of sb3-contrib's LSTM policies. Whole episodes are replayed, starting from an LSTM state of zeros."""

    recurrent = True

    def _blank_memory(self, n_sequences: int) -> tuple[th.Tensor, ...]:
        n_layers, _, size = self.policy.lstm_hidden_state_shape
        return tuple(th.zeros(2, n_layers, n_sequences, size, device=self.device))

    def next_distribution(self, observations: Any, masks: np.ndarray | None, memory: Any) -> tuple[Distribution, Any]:
        n_envs = len(next(iter(by_key(observations).values())))
        no_starts = th.zeros(n_envs, device=self.device)
        return self.policy.get_distribution(observations, memory or self._blank_memory(n_envs), no_starts)

    def _replay(self, method: Any, chunk: Chunk) -> Any:
        assert chunk.is_step is not None
        # If any step were marked as a start, sb3-contrib would run the LSTM in a slow Python loop.
        no_starts = th.zeros(chunk.is_step.numel(), device=self.device)
        arguments = chunk.observations, self._blank_memory(len(chunk.is_step)), no_starts
        if self.device.type != "cuda":
            return method(*arguments)
        with th.backends.cudnn.flags(enabled=False):  # its LSTM has no backward pass in eval mode
            return method(*arguments)

    def distribution(self, chunk: Chunk) -> Distribution:
        return self._replay(self.policy.get_distribution, chunk)[0]

    def values(self, chunk: Chunk) -> th.Tensor:
        return chunk.unpadded(self._replay(self.policy.predict_values, chunk).flatten())

    def chunks(self, episodes: Episodes, rows: np.ndarray | None = None) -> Iterator[Chunk]:
        """Whole episodes of similar length together, so that padding at most doubles a chunk."""
        which = np.arange(episodes.n_episodes)
        if rows is not None:
            which = np.searchsorted(episodes.first_steps, rows[episodes.times[rows] == 0])
        which = which[np.argsort(-episodes.lengths[which], kind="stable")]
        while len(which):
            longest = episodes.lengths[which[0]]
            fitting = which[: max(1, self.chunk_steps // longest)]
            taken = fitting[2 * episodes.lengths[fitting] >= longest]
            which = which[len(taken) :]
            grid = episodes.first_steps[taken, None] + np.arange(longest)
            last = episodes.last_steps[taken, None]
            chunk = self._chunk(episodes, np.minimum(grid, last).ravel())
            chunk.rows, chunk.is_step = grid[grid <= last], th.as_tensor(grid <= last, device=self.device)
            yield chunk

    def sampling_keys(self, episodes: Episodes, ranks: Ranks) -> np.ndarray:
        """The steps of an episode share a key, since they can only be evaluated together."""
        return episodes.per_step(evenly_spread(episodes.n_episodes, ranks))

    def values_after(self, episodes: Episodes, which: np.ndarray, final: Observations) -> np.ndarray:
        ends = episodes.last_steps[which] + 1
        observations = map_arrays(lambda old, new: np.insert(old, ends, new, axis=0), episodes.observations, final)
        longer = _observations_only(observations, episodes.lengths + np.isin(np.arange(episodes.n_episodes), which))
        return self.predict_values(longer)[longer.last_steps[which]]


def uncompiled(policy: Any) -> Any:
    """The policy inside the wrapper that ``th.compile`` returns, which hides its class and renames its weights."""
    return getattr(policy, "_orig_mod", policy)


def make_actor(policy: Any) -> Actor:
    return RecurrentActor(policy) if isinstance(policy, RecurrentActorCriticPolicy) else Actor(policy)


def evenly_spread(count: int, ranks: Ranks) -> np.ndarray:
    """A number in [0, 1) for each item, to take samples by without drawing random numbers.

    Multiples of the golden ratio fill the interval evenly and have no period that could match an episode's length.
    Items are numbered across the ranks, so the sample is the one that a single process would take.
    """
    offset = sum(ranks.gather(count)[: ranks.index])
    multiples = np.arange(offset, offset + count) * GOLDEN_RATIO
    return multiples - np.floor(multiples)


def _placeholder_observation(space: Any) -> np.ndarray:
    """A batch of one valid observation."""
    zeros = np.zeros((1, *space.shape), space.dtype)
    return zeros.clip(space.low, space.high) if isinstance(space, spaces.Box) else zeros


def _observations_only(observations: Observations, lengths: np.ndarray) -> Episodes:
    """Episodes without real actions or rewards, so that ``chunks`` can evaluate these observations."""
    nothing = np.zeros(lengths.sum())
    return Episodes(observations, nothing, nothing, lengths)


def _depends_on(output: th.Tensor, parameters: list[th.nn.Parameter]) -> list[bool]:
    if not output.requires_grad:
        return [False] * len(parameters)
    return [gradient is not None for gradient in th.autograd.grad(output.sum(), parameters, allow_unused=True)]
