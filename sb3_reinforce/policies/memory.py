"""The interface of a policy with memory: a step from a state, and a replay of whole episodes."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from sb3_contrib.common.maskable.distributions import MaskableCategoricalDistribution, make_masked_proba_distribution
from stable_baselines3.common.distributions import CategoricalDistribution, Distribution, make_proba_distribution
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.torch_layers import create_mlp
from stable_baselines3.common.type_aliases import Schedule
from torch import nn

from sb3_reinforce import argument_checks as check
from sb3_reinforce.distributed import Ranks
from sb3_reinforce.episodes import Episodes
from sb3_reinforce.observations import by_key, map_arrays, n_rows
from sb3_reinforce.policies.stock import inherits

type State = tuple[th.Tensor, ...]
FORBIDDEN_LOGIT = -1e8  # an infinite one would make the entropy NaN


class Steps(NamedTuple):
    """What a policy sees. Each tensor's shape begins with (envs,) in a step, and (episodes, steps) in a replay."""

    observations: Any  #: A tensor in the dtype of its space, or a dict of them.
    last_actions: th.Tensor  #: The episode's previous action, and zero at its first step.
    times: th.Tensor  #: The index of the step in its episode. It is one past the last for a final observation.
    masks: th.Tensor | None  #: True for each allowed action, if the env has masks.

    def map(self, function: Callable[[th.Tensor], th.Tensor]) -> Steps:
        """With this function applied to each tensor."""
        observations, last_actions, times, masks = (
            None if part is None else map_arrays(function, part) for part in self
        )
        return Steps(observations, last_actions, times, masks)  # type: ignore[arg-type]


class Memory(ABC):
    """A network that remembers its episode. Its *outputs* are logits, or the means of continuous actions."""

    @abstractmethod
    def initial_state(self, observations: Any) -> State:
        """The state before the first step of episodes that begin with these observations.

        It is a tuple of tensors, each with one row per episode and a shape that stays the same at every step.
        Episodes that share a start share one call.
        """

    @abstractmethod
    def step(self, steps: Steps, state: State) -> tuple[Any, State]:
        """The outputs for one step of each env, and the next state. It may edit the state in place."""

    @abstractmethod
    def replay(self, steps: Steps) -> Any:
        """For whole episodes at once, the outputs that ``step`` gave. Short episodes are padded at their ends."""

    @abstractmethod
    def replay_values(self, steps: Steps) -> th.Tensor:
        """The critic's value of each step of whole episodes."""

    def episodes_per_pass(self, length: int) -> int | None:
        """How many episodes of this length to replay at once, which bounds the memory. None for the usual number."""
        return None

    @abstractmethod
    def action_distribution(self, outputs: Any, masks: th.Tensor | None) -> Distribution:
        """With one row for each step, under the masks."""

    @abstractmethod
    def has_plain_outputs(self) -> bool:
        """Whether actions can be drawn from ``plain_step``, without the cost of building a distribution."""

    def plain_step(self, steps: Steps, state: State) -> tuple[th.Tensor, State]:
        """A ``step`` whose outputs are the very logits or means of the policy's ``action_dist``."""
        return self.step(steps, state)


class MemoryPolicy(BasePolicy, Memory):
    """Subclass this for a policy with memory, and write ``build``, ``initial_state``, ``step`` and ``replay``.

    Masks, ``predict``, the optimizer and a small critic of the current observation are provided.
    Any other ``policy_kwargs`` go to ``build``.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        optimizer_class: type[th.optim.Optimizer] = th.optim.Adam,
        optimizer_kwargs: dict[str, Any] | None = None,
        **build_kwargs: Any,
    ) -> None:
        super().__init__(
            observation_space, action_space, optimizer_class=optimizer_class, optimizer_kwargs=optimizer_kwargs
        )
        self.build_kwargs = build_kwargs
        self.action_dist: Any
        if isinstance(action_space, spaces.Box):
            self.action_dist = make_proba_distribution(action_space)
            self.log_std = nn.Parameter(th.zeros(spaces.flatdim(action_space)))
        else:
            self.action_dist = make_masked_proba_distribution(action_space)
        check.keywords_of(self.build, "policy_kwargs", build_kwargs)
        self.build(**build_kwargs)
        if not hasattr(self, "value_net"):
            self.value_net = nn.Sequential(*create_mlp(self.n_critic_inputs(), 1, [64, 64], nn.Tanh))
        self.optimizer = optimizer_class(self.parameters(), lr=lr_schedule(1), **self.optimizer_kwargs)  # type: ignore[call-arg]

    @abstractmethod
    def build(self, *args: Any, **kwargs: Any) -> None:
        """Create the layers, for ``self.observation_space`` and ``self.action_space``.

        A critic of your own is a ``self.value_net`` that ends in a linear layer, and is used by ``replay_values``.
        """

    def fit_to_first_batch(self, episodes: Episodes, ranks: Ranks) -> bool:
        """A new policy may standardise its inputs here, if that changes no action. True if it did."""
        return False

    def n_critic_inputs(self) -> int:
        """The width of what ``replay_values`` gives to ``value_net``."""
        return spaces.flatdim(self.observation_space)

    def replay_values(self, steps: Steps) -> th.Tensor:
        rows = map_arrays(lambda tensor: tensor.flatten(0, 1), steps.observations)
        parts = by_key(preprocess_obs(rows, self.observation_space)).values()
        return self.value_net(th.cat([part.reshape(*steps.times.shape, -1) for part in parts], -1))[..., 0]

    def action_distribution(self, outputs: th.Tensor, masks: th.Tensor | None) -> Distribution:
        if isinstance(self.action_space, spaces.Box):
            return self.action_dist.proba_distribution(outputs.reshape(-1, len(self.log_std)), self.log_std)
        logits = outputs if masks is None else th.where(masks, outputs, FORBIDDEN_LOGIT)
        if type(self.action_dist) is MaskableCategoricalDistribution:  # SB3's own is faster, and takes any number
            return CategoricalDistribution(logits.shape[-1]).proba_distribution(logits.flatten(0, -2))
        return self.action_dist.proba_distribution(logits.flatten(0, -2))

    def has_plain_outputs(self) -> bool:
        return inherits(self, "action_distribution", MemoryPolicy)

    @th.no_grad()
    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
        """The action, and the state to pass with the episode's next observation."""
        self.set_training_mode(False)
        observations, is_batch = self.obs_to_tensor(observation)
        n_envs = n_rows(observations)
        running, starts = Running(self, self.action_space, self.device), np.full(n_envs, state is None)
        if state is not None:
            running.tensors = tuple(th.tensor(array, device=self.device) for array in state)
        if episode_start is not None:
            starts |= np.asarray(episode_start, bool)
        if starts.any():
            running.start(np.flatnonzero(starts), self.initial_state(map_arrays(lambda x: x[starts], observations)))
        masks = None if action_masks is None else np.asarray(action_masks, bool).reshape(n_envs, -1)
        actions = running.step(observations, masks).get_actions(deterministic).cpu().numpy()
        running.record(actions)

        space = self.action_space
        actions = actions.reshape(-1, *space.shape or ())
        actions = actions.clip(space.low, space.high) if isinstance(space, spaces.Box) else actions
        return actions if is_batch else actions[0, ...], tuple(tensor.cpu().numpy() for tensor in running.tensors)

    def obs_to_tensor(self, observation: Any) -> tuple[Any, bool]:
        """As in training, each tensor has the dtype of its space."""
        tensors, is_batch = super().obs_to_tensor(observation)
        parts = getattr(self.observation_space, "spaces", self.observation_space)
        return map_arrays(lambda tensor, part: tensor.to(getattr(th, part.dtype.name)), tensors, parts), is_batch

    def _predict(self, observation: Any, deterministic: bool = False) -> th.Tensor:
        raise NotImplementedError("A policy with memory needs its state: call predict() or step().")

    def _get_constructor_parameters(self) -> dict[str, Any]:
        names = "observation_space", "action_space", "optimizer_class", "optimizer_kwargs"
        own = {name: getattr(self, name) for name in names}
        return {**own, **self.build_kwargs, "lr_schedule": self._dummy_schedule}


class Running:
    """What is remembered of the episodes that are being played, in tensors with one row for each."""

    def __init__(self, memory: Memory, action_space: spaces.Space, device: th.device) -> None:
        self.memory, self.device = memory, device
        self.times = th.zeros(0, dtype=th.int64, device=device)
        shape = (int(np.prod(action_space.shape)),) if action_space.shape else ()
        dtype = th.float32 if isinstance(action_space, spaces.Box) else th.int64
        self.last_actions = th.zeros(0, *shape, dtype=dtype, device=device)
        self.state: State = ()

    @property
    def tensors(self) -> State:
        return self.times, self.last_actions, *self.state

    @tensors.setter
    def tensors(self, tensors: State) -> None:
        self.times, self.last_actions, self.state = tensors[0], tensors[1], tensors[2:]

    def start(self, rows: np.ndarray, initial_state: State) -> None:
        """Begin new episodes in these rows. The first call must name all rows."""
        zeros = (tensor.new_zeros(len(rows), *tensor.shape[1:]) for tensor in (self.times, self.last_actions))
        if len(rows) >= len(self.times):
            self.tensors = *zeros, *(tensor.clone() for tensor in initial_state)  # each may then be edited in place
        else:
            for tensor, new in zip(self.tensors, (*zeros, *initial_state), strict=True):
                tensor[rows] = new

    def step(self, observations: Any, masks: np.ndarray | None, plain: bool = False) -> Any:
        """The distribution of the next actions or, if ``plain``, its logits or means before any masking."""
        allowed = None if masks is None else th.as_tensor(masks, device=self.device)
        step = self.memory.plain_step if plain else self.memory.step
        outputs, self.state = step(Steps(observations, self.last_actions, self.times, allowed), self.state)
        self.times = self.times + 1
        return outputs if plain else self.memory.action_distribution(outputs, allowed)

    def record(self, actions: np.ndarray) -> None:
        """The actions that were drawn from the last step's distribution."""
        self.last_actions = self.last_actions.new_tensor(actions).reshape(self.last_actions.shape)

    def keep(self, rows: np.ndarray) -> None:
        """Keep these rows alone, in this order."""
        if len(self.times):
            index = th.as_tensor(rows, device=self.device)
            self.tensors = tuple(tensor.index_select(0, index) for tensor in self.tensors)
