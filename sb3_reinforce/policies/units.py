"""Makes learning independent of the units of observations and actions, while the policy stays a plain network.

Standardising an input is an affine map, so it can be folded into the layer that reads the input. Likewise an action's
bounds fold into the last layer. Steps are therefore computed for the weights that a standardised network would have,
and mapped back to the real ones.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor
from torch import nn

from sb3_reinforce.distributed import Ranks
from sb3_reinforce.observations import Observations, by_key, flattener
from sb3_reinforce.policies.named import is_stock
from sb3_reinforce.policies.standardizer import RESOLUTION
from sb3_reinforce.policies.vectors import unflatten

MAX_STANDARDIZED = 10  # an input that is rarely other than 0 has a tiny deviation, and would otherwise be huge
NO_BOUND = 1e9  # SB3 refuses infinite bounds on actions, so envs write huge ones instead
NUMBERS_AT_ONCE = 2**20


class Layer(NamedTuple):
    weight: nn.Parameter
    bias: nn.Parameter


class Range(NamedTuple):
    middle: th.Tensor
    half_width: th.Tensor


class Coordinates:
    """The weights for which a step is computed. In this base class they are the real ones."""

    @cached_property
    def action_range(self) -> Range | None:
        return None

    def standard_gradient(self, gradient: th.Tensor, parameters: list[nn.Parameter]) -> th.Tensor:
        """A gradient with respect to the real weights, as one with respect to the standardised weights."""
        return gradient

    def real_change(self, change: th.Tensor, parameters: list[nn.Parameter]) -> th.Tensor:
        """A change of the standardised weights, as one of the real weights. This is the transpose of the map above."""
        return change


class Units(Coordinates):
    """The coordinates in which inputs are standardised by their statistics so far, and actions by their bounds."""

    def __init__(self, policy: Any) -> None:
        self.policy = policy
        self.statistics = None

    # These two are found on first use, since a user may replace layers before training.

    @cached_property
    def columns(self) -> dict[Any, np.ndarray]:
        return _box_columns(self.policy)

    @cached_property
    def action_range(self) -> Range | None:
        return _action_range(self.policy)

    @property
    def statistics(self) -> th.Tensor | None:
        """For each input in ``columns``: its count, mean, sum of squared deviations, minimum and maximum.

        None until a batch has been observed. Before that, the network has not been fitted to any units.
        """
        return self._statistics

    @statistics.setter
    def statistics(self, statistics: th.Tensor | None) -> None:
        """The standardised features are ``(features - centre) * gain``."""
        self._statistics = statistics
        self.centre = self.gain = th.zeros(0)
        if statistics is not None and self.columns:
            count, mean, squares, low, high = statistics
            scale = th.stack([(squares / count).sqrt(), (high - low) / MAX_STANDARDIZED, RESOLUTION * mean.abs()])
            self.centre, self.gain = th.zeros(self.policy.features_dim), th.ones(self.policy.features_dim)
            columns = np.concatenate(list(self.columns.values()))
            self.centre[columns] = mean.float()
            self.gain[columns] = th.where(high > low, 1 / scale.amax(0), 0).float()
            self.centre, self.gain = self.centre.to(self.policy.device), self.gain.to(self.policy.device)

    def observe(self, observations: Observations, ranks: Ranks) -> None:
        """Add a batch to the statistics."""
        if not self.columns:
            self.statistics = th.zeros(5, 0)
            return
        parts, arrays = by_key(self.policy.observation_space), by_key(observations)
        own = [_summary(arrays[key], parts[key], self.policy.normalize_images) for key in self.columns]
        earlier = [] if self.statistics is None else [self.statistics.numpy()]
        self.statistics = th.from_numpy(_pooled([*earlier, *ranks.gather(np.hstack(own))]))

    @property
    def first_layers(self) -> list[Layer]:
        """The actor's and the critic's layers that read the features, once there are statistics of those."""
        if self.statistics is None or not self.columns:
            return []
        policy, mlps = self.policy, self.policy.mlp_extractor
        if hasattr(policy, "lstm_actor"):
            readers = [policy.lstm_actor, policy.lstm_critic or policy.critic]
        else:
            readers = [_first_of(mlps.policy_net, policy.action_net), _first_of(mlps.value_net, policy.value_net)]
        return [layer for layer in map(_input_layer, readers) if layer]

    @property
    def last_layers(self) -> list[Layer]:
        """The layer that gives the mean of bounded actions, if there is one."""
        layer = self.action_range and _input_layer(self.policy.action_net)
        return [layer] if layer else []

    @property
    def rescaled_parameters(self) -> list[nn.Parameter]:
        """Those that differ from the standardised ones, once the network has been fitted to its units."""
        layers = [] if self.statistics is None else self.first_layers + self.last_layers
        return list(dict.fromkeys(parameter for layer in layers for parameter in layer))

    def standard_gradient(self, gradient: th.Tensor, parameters: list[nn.Parameter]) -> th.Tensor:
        gradient = gradient.clone()
        parts = dict(zip(parameters, unflatten(gradient, parameters), strict=True))
        for weight, bias in _parts_of(self.first_layers, parts):
            weight.addr_(bias, self.centre, alpha=-1).mul_(self.gain)
        self._scale_outputs(parts)
        return gradient

    def real_change(self, change: th.Tensor, parameters: list[nn.Parameter]) -> th.Tensor:
        change = change.clone()
        parts = dict(zip(parameters, unflatten(change, parameters), strict=True))
        for weight, bias in _parts_of(self.first_layers, parts):
            bias.addmv_(weight.mul_(self.gain), self.centre, alpha=-1)
        self._scale_outputs(parts)
        return change

    def _scale_outputs(self, parts: dict[nn.Parameter, th.Tensor]) -> None:
        if bounds := self.action_range:
            for weight, bias in _parts_of(self.last_layers, parts):
                weight.mul_(bounds.half_width[:, None])
                bias.mul_(bounds.half_width)


def _action_range(policy: Any) -> Range | None:
    """Of each action, if the last layer gives a Gaussian's mean in the units of the env."""
    space, last = policy.action_space, getattr(policy, "action_net", None)
    if not isinstance(space, spaces.Box) or policy.squash_output or type(last) is not nn.Linear:
        return None
    if last.out_features != space.low.size:
        return None
    return range_of(space, last.weight)


def range_of(space: spaces.Box, like: th.Tensor) -> Range:
    low, high = (bound.astype(np.float64).ravel() for bound in (space.low, space.high))
    bounded = (low < high) & (np.maximum(-low, high) < NO_BOUND)
    middle = np.where(bounded, (low + high) / 2, np.clip(0, low, high))
    half_width = np.where(bounded, (high - low) / 2, 1)
    return Range(th.tensor(middle).to(like), th.tensor(half_width).to(like))


def _first_of(body: nn.Module, head: nn.Module) -> nn.Module:
    return next(iter(body), head) if isinstance(body, nn.Sequential) else body


def _input_layer(module: nn.Module | None) -> Layer | None:
    if isinstance(module, nn.LSTM) and module.bias:
        return Layer(module.weight_ih_l0, module.bias_ih_l0)  # type: ignore[arg-type]
    return Layer(module.weight, module.bias) if type(module) is nn.Linear else None  # type: ignore[arg-type]


def _parts_of(layers: list[Layer], parts: dict[nn.Parameter, th.Tensor]) -> Iterator[tuple[th.Tensor, th.Tensor]]:
    return ((parts[weight], parts[bias]) for weight, bias in layers if weight in parts and bias in parts)


def _box_columns(policy: Any) -> dict[Any, np.ndarray]:
    """For each Box part of the observation that SB3 merely flattens, its columns among the features."""
    extractor = policy.features_extractor
    if not is_stock(type(policy)) or type(extractor) not in (FlattenExtractor, CombinedExtractor):
        return {}
    columns, start = {}, 0
    for key, part in by_key(policy.observation_space).items():
        module = extractor.flatten if key is None else extractor.extractors[key]
        width = spaces.flatdim(part) if type(module) is nn.Flatten else module.features_dim
        if type(module) is nn.Flatten and isinstance(part, spaces.Box):
            columns[key] = np.arange(start, start + width)
        start += width
    return columns


def _summary(array: np.ndarray, space: spaces.Space, scale_images: bool) -> np.ndarray:
    """The five rows of ``Units.statistics`` for a batch of one Box."""
    flatten, n_rows, summaries = flattener(space, scale_images), NUMBERS_AT_ONCE // array[0].size + 1, []
    for start in range(0, len(array), n_rows):
        # NumPy reduces long rows much faster than long columns.
        inputs = np.ascontiguousarray(flatten(array[start : start + n_rows]).T, np.float64)
        counts = np.full(len(inputs), inputs.shape[1])
        summaries.append(np.array([counts, inputs.mean(1), counts * inputs.var(1), inputs.min(1), inputs.max(1)]))
    return _pooled(summaries)


def _pooled(summaries: list[np.ndarray]) -> np.ndarray:
    counts, means, squares, lows, highs = np.stack(summaries, axis=1)
    mean = np.average(means, axis=0, weights=counts)
    return np.array([counts.sum(0), mean, (squares + counts * (means - mean) ** 2).sum(0), lows.min(0), highs.max(0)])
