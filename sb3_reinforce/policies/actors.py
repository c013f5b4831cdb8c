"""Plain, masked and recurrent SB3 policies behind one interface."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.distributions import Distribution, StateDependentNoiseDistribution
from stable_baselines3.common.torch_layers import CombinedExtractor, NatureCNN

from sb3_reinforce.episodes import Episodes
from sb3_reinforce.observations import Observations, by_key, map_arrays, n_rows, take
from sb3_reinforce.policies import distributions
from sb3_reinforce.policies.lstm import LstmMemory
from sb3_reinforce.policies.memory import Memory, MemoryPolicy, Running, Steps
from sb3_reinforce.policies.named import MASKABLE, is_stock, takes_masks
from sb3_reinforce.policies.units import Units, range_of

MAX_CHUNK_NUMBERS = 2**22  # in a chunk's inputs and outputs together: 148 Atari frame stacks
CHECKED_STEPS, CHECK_TOLERANCE = 32, 0.01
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
    max_chunk_steps = 8192  # enough to hide the cost of torch's calls for a small MLP

    def __init__(self, policy: Any) -> None:
        self.policy = policy
        self.device = policy.device
        self.units = Units(policy)
        self.masked = takes_masks(type(policy)) and not isinstance(policy.action_space, spaces.Box)
        self.needs_masks = isinstance(policy, MASKABLE)
        n_inputs = sum(int(spaces.flatdim(space)) for space in by_key(policy.observation_space).values())
        self.n_outputs = int(spaces.flatdim(policy.action_space))  # logits or means, for one step
        self.chunk_steps = int(np.clip(MAX_CHUNK_NUMBERS // (n_inputs + self.n_outputs), 16, self.max_chunk_steps))
        self.learns_std = True
        self.real_observation: Observations | None = None  # a batch of one that an env has given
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
        self.hides_distribution = "get_distribution" not in vars(owner) and not isinstance(policy, MemoryPolicy)
        if self.hides_distribution and (self.recurrent or self.uses_sde):
            raise ValueError(f"With an LSTM or use_sde, {owner.__name__} must override get_distribution() as well.")

    def tensors(self, observations: Observations) -> Any:
        return map_arrays(self._tensor, observations)

    def _tensor(self, array: np.ndarray) -> th.Tensor:
        tensor = th.as_tensor(array, device=self.device)
        return tensor.contiguous(memory_format=th.channels_last) if self._channels_last and array.ndim == 4 else tensor

    def action_tensor(self, actions: np.ndarray) -> th.Tensor:
        """The actions as PPO and MaskablePPO score them: integers if Discrete or masked, and otherwise floats."""
        dtype = th.int64 if self.masked or isinstance(self.policy.action_space, spaces.Discrete) else th.float32
        return th.as_tensor(actions, dtype=dtype, device=self.device)

    def distribution_for(self, observations: Any, masks: np.ndarray | None) -> Distribution:
        extra = {"action_masks": masks} if self.masked else {}
        if self.hides_distribution:
            return distributions.HiddenDistribution(self.policy, observations, extra)  # type: ignore[return-value]
        return self.policy.get_distribution(observations, **extra)

    def distribution(self, chunk: Chunk) -> Distribution:
        return self.distribution_for(chunk.observations, chunk.masks)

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

    def sampling_keys(self, episodes: Episodes) -> np.ndarray:
        """A number in [0, 1) for each step. The steps with keys in any interval are an even sample of the batch."""
        return evenly_spread(episodes.census.first_step, episodes.n_steps)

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
        return self.predict_values(self._first_steps(final))

    def _first_steps(self, observations: Observations) -> Episodes:
        """One-step episodes without real actions or rewards, so that ``chunks`` can evaluate these observations."""
        count, shape = n_rows(observations), self.policy.action_space.shape
        actions = np.zeros((count, int(np.prod(shape))) if shape else count)
        return Episodes(observations, actions, np.zeros(count), np.ones(count, int))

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
        observation, space = self.real_observation, self.policy.observation_space
        if observation is None:
            observation = map_arrays(_placeholder_observation, getattr(space, "spaces", space))
        chunk = next(self.chunks(self._first_steps(observation)))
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
        """The trainable parameters, without the critic's, and without a sigma that is prescribed."""
        left_out = {*self.critic_parameters, None if self.learns_std else self.log_std}
        return [p for p in self.policy.parameters() if p.requires_grad and p not in left_out]

    @property
    def log_std(self) -> th.nn.Parameter | None:
        """That of a Gaussian with one sigma for each continuous action, whatever the state."""
        found = getattr(self.policy, "log_std", None)
        is_one_each = isinstance(found, th.nn.Parameter) and found.shape == (self.n_outputs,)
        return found if is_one_each and isinstance(self.policy.action_space, spaces.Box) else None

    @th.no_grad()
    def set_std(self, half_widths: float) -> None:
        """A policy that squashes its actions draws them between -1 and 1, and scales them afterwards."""
        assert self.log_std is not None
        bounds = range_of(self.policy.action_space, self.log_std)
        self.log_std[:] = np.log(half_widths) + (0 if self.policy.squash_output else bounds.half_width.log())

    @property
    def n_weights(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters)


class MemoryActor(Actor):
    """A policy whose action depends on its episode so far. Whole episodes are replayed."""

    recurrent = True
    max_chunk_steps = 2048  # an LSTM or a transformer keeps far more for each step

    def __init__(self, policy: Any) -> None:
        super().__init__(policy)
        self.memory: Memory = policy if isinstance(policy, MemoryPolicy) else LstmMemory(policy)

    def distribution(self, chunk: Chunk) -> Distribution:
        steps = self._steps(chunk)
        return self.memory.action_distribution(self.memory.replay(steps), steps.masks)

    def values(self, chunk: Chunk) -> th.Tensor:
        return chunk.unpadded(self.memory.replay_values(self._steps(chunk)).flatten())

    @th.no_grad()
    def check_replay(self, episodes: Episodes) -> None:
        """Raise unless single steps through the start of the longest episode agree with its replay."""
        longest = episodes.lengths.argmax()
        rows = np.arange(episodes.first_steps[longest], episodes.last_steps[longest] + 1)
        (chunk,) = self.chunks(episodes, rows)
        replayed = chunk.log_probs(self.distribution(chunk))
        running = Running(self.memory, self.policy.action_space, self.device)
        running.start(np.arange(1), self.memory.initial_state(self.tensors(take(episodes.observations, rows[:1]))))
        for time, row in enumerate(rows[:CHECKED_STEPS]):
            step = self._chunk(episodes, [row])
            sampled = step.log_probs(running.step(step.observations, step.masks))
            running.record(episodes.actions[[row]])
            if abs(sampled - replayed[time]) > CHECK_TOLERANCE:
                raise ValueError(
                    f"{type(self.policy).__name__}'s step() and replay() disagree at step {time} of an episode, so "
                    f"the gradient would be wrong: the action's log-probability is {sampled.item():.3f} and "
                    f"{replayed[time].item():.3f}. Does replay() let a step see later ones?"
                )

    def _steps(self, chunk: Chunk) -> Steps:
        assert chunk.is_step is not None
        shape = chunk.is_step.shape
        last_actions = chunk.actions.unflatten(0, shape).roll(1, dims=1)
        last_actions[:, 0] = 0
        return Steps(
            map_arrays(lambda tensor: tensor.unflatten(0, shape), chunk.observations),
            last_actions,
            th.arange(shape[1], device=self.device).expand(shape),
            None if chunk.masks is None else th.as_tensor(chunk.masks, device=self.device).unflatten(0, shape),
        )

    def chunks(self, episodes: Episodes, rows: np.ndarray | None = None) -> Iterator[Chunk]:
        """Whole episodes of similar length together, so that little is padded. Groups stay together."""
        which = np.arange(episodes.n_episodes)
        if rows is not None:
            is_first = episodes.times[rows] == 0
            which = episodes.first_steps.searchsorted(rows[is_first])
        groups = np.arange(episodes.n_episodes) if episodes.groups is None else episodes.groups
        longest_in_group = np.zeros(groups.max() + 1, int)
        np.maximum.at(longest_in_group, groups[which], episodes.lengths[which])
        lengths, group_size = longest_in_group[groups], np.count_nonzero(groups == groups[0])
        which = which[np.argsort(-lengths[which], kind="stable")]
        while len(which):
            longest = lengths[which[0]]
            n_fitting = self.memory.episodes_per_pass(longest) or max(1, self.chunk_steps // longest)
            fitting = which[: n_fitting // group_size * group_size or n_fitting]
            taken = fitting[2 * lengths[fitting] >= longest]
            which = which[len(taken) :]
            grid = episodes.first_steps[taken, None] + np.arange(longest)
            last = episodes.last_steps[taken, None]
            chunk = self._chunk(episodes, np.minimum(grid, last).ravel())
            chunk.rows, chunk.is_step = grid[grid <= last], th.as_tensor(grid <= last, device=self.device)
            yield chunk

    def sampling_keys(self, episodes: Episodes) -> np.ndarray:
        """The steps of an episode share a key, since they can only be evaluated together."""
        return episodes.per_step(evenly_spread(episodes.census.first_episode, episodes.n_episodes))

    def values_after(self, episodes: Episodes, which: np.ndarray, final: Observations) -> np.ndarray:
        ends = episodes.last_steps[which] + 1
        lengths = episodes.lengths.copy()
        lengths[which] += 1
        longer = Episodes(
            map_arrays(lambda old, new: np.insert(old, ends, new, axis=0), episodes.observations, final),
            np.insert(episodes.actions, ends, 0, axis=0),
            np.insert(episodes.rewards, ends, 0),
            lengths,
            masks=None if episodes.masks is None else np.insert(episodes.masks, ends, True, axis=0),
            groups=episodes.groups,
        )
        return self.predict_values(longer)[longer.last_steps[which]]


def uncompiled(policy: Any) -> Any:
    """The policy inside the wrapper that ``th.compile`` returns, which hides its class and renames its weights."""
    return getattr(policy, "_orig_mod", policy)


def make_actor(policy: Any) -> Actor:
    return MemoryActor(policy) if isinstance(policy, RecurrentActorCriticPolicy | MemoryPolicy) else Actor(policy)


def evenly_spread(first: int, count: int) -> np.ndarray:
    """A number in [0, 1) for each item, to take samples by without drawing random numbers.

    Multiples of the golden ratio fill the interval evenly and have no period that could match an episode's length.
    Items are numbered across the ranks, so the sample is the one that a single process would take.
    """
    multiples = np.arange(first, first + count) * GOLDEN_RATIO
    return multiples - np.floor(multiples)


def _placeholder_observation(space: Any) -> np.ndarray:
    """A batch of one valid observation."""
    zeros = np.zeros((1, *space.shape), space.dtype)
    return zeros.clip(space.low, space.high) if isinstance(space, spaces.Box) else zeros


def _depends_on(output: th.Tensor, parameters: list[th.nn.Parameter]) -> list[bool]:
    if not output.requires_grad:
        return [False] * len(parameters)
    return [gradient is not None for gradient in th.autograd.grad(output.sum(), parameters, allow_unused=True)]
