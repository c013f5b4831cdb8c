"""Draws actions in NumPy, whose calls cost a tenth of torch's.

It only samples, and runs in NumPy only the layers that it knows exactly. Any others are called through torch. Every
gradient comes from the real policy.
"""

from collections.abc import Callable
from itertools import groupby
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.distributions import DiagGaussianDistribution, StateDependentNoiseDistribution
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, MlpExtractor
from torch import nn

from sb3_reinforce.observations import Observations, flattener, n_rows
from sb3_reinforce.policies.actors import Actor
from sb3_reinforce.policies.named import is_stock
from sb3_reinforce.policies.sampling import ACTION_RULES, FORBIDDEN, Sampler
from sb3_reinforce.policies.stock import has_stock_wiring, is_exactly, unrolled
from sb3_reinforce.threads import SMALL_PRODUCT, one_thread

MAX_WEIGHTS = 1_000_000  # beyond this, arithmetic outweighs the cost of a call
# From this size NumPy's BLAS starts threads, which fight torch's for the cores and ignore torch.set_num_threads.
THREADED_PRODUCT = 2**18
FLATTENERS = FlattenExtractor, CombinedExtractor, nn.ModuleDict, nn.Flatten
ZERO = np.array(0, np.float32)

# Each is called as f(module)(x, out), as a NumPy ufunc is.
ACTIVATIONS: dict[type, Callable[[Any], Callable[[np.ndarray, np.ndarray], Any]]] = {
    nn.Tanh: lambda _: np.tanh,
    nn.ReLU: lambda _: lambda x, out: np.maximum(x, ZERO, out=out),
    nn.LeakyReLU: lambda m: lambda x, out: np.copyto(out, np.where(x > ZERO, x, m.negative_slope * x)),
    nn.ELU: lambda m: lambda x, out: np.add(np.maximum(x, ZERO), m.alpha * np.expm1(np.minimum(x, ZERO)), out),
}


def supports(actor: Actor) -> bool:
    """Whether the policy is a chain of layers that ends in a small linear one and a known distribution."""
    policy = actor.policy
    return not (actor.recurrent or actor.hides_distribution) and _ends_plainly(policy)


def is_small_mlp(policy: Any) -> bool:
    """Whether it is a stock policy that is sampled in NumPy alone."""
    if not is_stock(type(policy)) or hasattr(policy, "lstm_actor") or not _ends_plainly(policy):
        return False
    return _only_flattens(policy) and all(known for _, known in _layers(policy))


def _ends_plainly(policy: Any) -> bool:
    return (
        has_stock_wiring(policy)
        and is_exactly(policy.action_dist, *ACTION_RULES)
        and _is_linear(policy.action_net)
        and policy.action_net.weight.numel() <= MAX_WEIGHTS
    )


def _is_linear(module: Any) -> bool:
    return is_exactly(module, nn.Linear) and module.bias is not None and module.weight.dtype == th.float32


def _only_flattens(policy: Any) -> bool:
    return all(is_exactly(module, *FLATTENERS) for module in policy.pi_features_extractor.modules())


def _layers(policy: Any) -> list[tuple[Any, bool]]:
    """What follows SB3's preprocessing and any mere flattening, each with whether it runs in NumPy."""
    body = policy.mlp_extractor
    modules: list[Any] = [] if _only_flattens(policy) else unrolled(policy.pi_features_extractor)
    modules += unrolled(body.policy_net) if is_exactly(body, MlpExtractor) else [body.forward_actor]
    small = sum(module.weight.numel() for module in modules if _is_linear(module)) <= MAX_WEIGHTS
    layers, follows_linear = [], False
    for module in modules:
        is_linear = small and _is_linear(module)
        layers.append((module, is_linear or (follows_linear and is_exactly(module, *ACTIVATIONS))))
        follows_linear = is_linear
    return [*layers, (policy.action_net, True)]


def _product(weight: np.ndarray, n_envs: int) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """A function of (x, out) that writes the matrix product of the weight and x into out."""
    if weight.size * n_envs < THREADED_PRODUCT:
        return weight.dot
    tensor, small = th.from_numpy(weight), weight.size * n_envs <= SMALL_PRODUCT

    def multiply(x: np.ndarray, out: np.ndarray) -> np.ndarray:
        with one_thread(small):
            th.mm(tensor, th.from_numpy(x), out=th.from_numpy(out))
        return out

    return multiply


class Dense:
    """Linear layers, each with or without an activation.

    Their values are (features + 1, envs) arrays with a last row of ones, so that a layer is one product.
    """

    def __init__(self, modules: list[Any]) -> None:
        self.weights: list[np.ndarray] = []
        self.activations: list[Any] = []
        for module in modules:
            if isinstance(module, nn.Linear):
                self.weights.append(th.column_stack([module.weight, module.bias]).float().cpu().numpy())
                self.activations.append(None)
            else:
                self.activations[-1] = ACTIVATIONS[type(module)](module)
        self.n_envs = 0

    def _allocate(self, n_envs: int) -> None:
        widths = [self.weights[0].shape[1], *(len(weight) + 1 for weight in self.weights)]
        values = [np.ones((width, n_envs), np.float32) for width in widths]
        self.layers = [
            (_product(weight, n_envs), values[i], values[i + 1][:-1], self.activations[i])
            for i, weight in enumerate(self.weights)
        ]
        self.n_envs, self.inputs, self.latent, self.outputs = n_envs, values[0][:-1].T, values[-2].T, values[-1][:-1].T

    def run(self, inputs: np.ndarray) -> np.ndarray:
        if len(inputs) != self.n_envs:
            self._allocate(len(inputs))
        self.inputs[...] = inputs
        for multiply, before, after, activate in self.layers:
            multiply(before, after)
            if activate:
                activate(after, after)
        return self.outputs

    def run_on_last_axis(self, inputs: np.ndarray) -> np.ndarray:
        """A user's layers may give inputs of any shape."""
        if inputs.ndim == 2:
            return self.run(inputs)
        return self.run(inputs.reshape(-1, inputs.shape[-1])).reshape(*inputs.shape[:-1], -1)


def _through_torch(layers: list[Any], to_tensor: Callable[[Any], Any]) -> Callable[[Any], np.ndarray]:
    no_grad = th.no_grad()

    def run(values: Any) -> np.ndarray:
        with no_grad:
            values = to_tensor(values)
            for layer in layers:
                values = layer(values)
        return values.numpy(force=values.requires_grad or not values.is_cpu)

    return run


class NumpySampler(Sampler):
    @th.no_grad()
    @one_thread()
    def __init__(self, actor: Actor, rng: np.random.Generator | None) -> None:
        policy, layers = actor.policy, _layers(actor.policy)
        space, on_cpu = policy.observation_space, actor.device.type == "cpu"
        self.stages: list[Callable[[Any], np.ndarray]] = []

        def preprocessed(observations: Observations) -> Any:
            return preprocess_obs(actor.tensors(observations), space, policy.normalize_images)

        def from_numpy(values: np.ndarray) -> th.Tensor:
            tensor = th.from_numpy(np.array(values, np.float32, order="C"))
            return tensor if on_cpu else tensor.to(actor.device)

        if _only_flattens(policy) or (isinstance(space, spaces.Box) and len(space.shape) == 1):
            self.stages.append(flattener(space, policy.normalize_images))
        elif layers[0][1]:
            layers.insert(0, (nn.Identity(), False))
        for in_numpy, run in groupby(layers, key=lambda layer: layer[1]):
            modules = [module for module, _ in run]
            if in_numpy:
                self.last = Dense(modules)
                self.stages.append(self.last.run if all(known for _, known in layers) else self.last.run_on_last_axis)
            else:
                self.stages.append(_through_torch(modules, from_numpy if self.stages else preprocessed))

        distribution = policy.action_dist
        self.choose = ACTION_RULES[type(distribution)](distribution, rng).choose
        self.std = self.variance_weight = None
        if type(distribution) is DiagGaussianDistribution:
            self.std = policy.log_std.exp().cpu().numpy()[None]
        elif type(distribution) is StateDependentNoiseDistribution:
            variances = distribution.get_std(policy.log_std).square().cpu().numpy()
            self.variance_weight = np.insert(variances, len(variances), distribution.epsilon, axis=0)

    def sample(self, observations: Observations, masks: np.ndarray | None, envs: Any = None) -> np.ndarray:
        outputs: Any = observations
        for stage in self.stages:
            outputs = stage(outputs)
        if outputs.ndim != 2:
            outputs = outputs.reshape(n_rows(observations), -1)
        if masks is not None:
            outputs = np.where(masks, outputs, FORBIDDEN)
        if self.variance_weight is not None:
            self.std = np.sqrt(np.square(self.last.latent).dot(self.variance_weight))
        return self.choose(outputs, self.std)
