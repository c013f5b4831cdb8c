"""Draws a small MLP's actions in NumPy, whose calls cost a tenth of torch's.

It only samples, and only from modules that it knows exactly. Every gradient comes from the real policy.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch as th
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy, MaskableMultiInputActorCriticPolicy
from stable_baselines3.common.distributions import DiagGaussianDistribution, StateDependentNoiseDistribution
from stable_baselines3.common.policies import ActorCriticPolicy, MultiInputActorCriticPolicy
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, MlpExtractor
from torch import nn

from sb3_reinforce.observations import Observations, flattener
from sb3_reinforce.policies.named import LinearPolicy
from sb3_reinforce.policies.sampling import ACTION_RULES, Sampler
from sb3_reinforce.threads import SMALL_PRODUCT, one_thread

MAX_WEIGHTS = 1_000_000  # beyond this, arithmetic outweighs the cost of a call
# From this size NumPy's BLAS starts threads, which fight torch's for the cores and ignore torch.set_num_threads.
THREADED_PRODUCT = 2**18
POLICIES = {
    ActorCriticPolicy,
    MultiInputActorCriticPolicy,
    MaskableActorCriticPolicy,
    MaskableMultiInputActorCriticPolicy,
    LinearPolicy,
}
FLATTENERS = {FlattenExtractor, CombinedExtractor, nn.ModuleDict, nn.Flatten}
ZERO, FORBIDDEN = np.array(0, np.float32), np.array(-np.inf, np.float32)

# Each is called as f(module)(x, out), as a NumPy ufunc is.
ACTIVATIONS: dict[type, Callable[[Any], Callable[[np.ndarray, np.ndarray], Any]]] = {
    nn.Tanh: lambda _: np.tanh,
    nn.ReLU: lambda _: lambda x, out: np.maximum(x, ZERO, out=out),
    nn.LeakyReLU: lambda m: lambda x, out: np.copyto(out, np.where(x > ZERO, x, m.negative_slope * x)),
    nn.ELU: lambda m: lambda x, out: np.add(np.maximum(x, ZERO), m.alpha * np.expm1(np.minimum(x, ZERO)), out),
}


def supports(policy: Any) -> bool:
    """Whether the policy is a small stock MLP, with no subclass, hook or replaced method that could change it."""
    if type(policy) not in POLICIES or type(policy.action_dist) not in ACTION_RULES:
        return False
    if type(policy.mlp_extractor) is not MlpExtractor or type(policy.mlp_extractor.policy_net) is not nn.Sequential:
        return False
    hidden = list(policy.mlp_extractor.policy_net)
    linears: list[Any] = [*hidden[::2], policy.action_net]
    return (
        len(hidden) % 2 == 0
        and all(type(module) in FLATTENERS for module in policy.pi_features_extractor.modules())
        and all(type(module) is nn.Linear and module.bias is not None for module in linears)
        and all(type(module) in ACTIVATIONS for module in hidden[1::2])
        and sum(module.weight.numel() for module in linears) <= MAX_WEIGHTS
        and not (nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks)
        and not any(
            part._forward_hooks or part._forward_pre_hooks or _replaces_a_method(part) for part in policy.modules()
        )
        and not _replaces_a_method(policy.action_dist)
    )


def _replaces_a_method(instance: Any) -> bool:
    """Whether an attribute of this very instance hides a method of its class."""
    own = vars(instance)
    return any(callable(own[name]) for name in own.keys() & _attribute_names(instance.__class__))


@cache
def _attribute_names(cls: type) -> set[str]:
    return set(dir(cls))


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


class NumpySampler(Sampler):
    """Activations are (features + 1, envs) arrays with a last row of ones, so that a layer is one product."""

    @th.no_grad()
    @one_thread()
    def __init__(self, policy: Any, rng: np.random.Generator | None) -> None:
        hidden = list(policy.mlp_extractor.policy_net)
        linears = [*hidden[::2], policy.action_net]
        self.weights = [th.column_stack([layer.weight, layer.bias]).float().cpu().numpy() for layer in linears]
        self.activations = [ACTIVATIONS[type(module)](module) for module in hidden[1::2]]
        self.flatten = flattener(policy.observation_space, policy.normalize_images)
        self.n_rows = 0

        distribution = policy.action_dist
        self.choose = ACTION_RULES[type(distribution)](distribution, rng).choose
        self.std = self.variance_weight = None
        if type(distribution) is DiagGaussianDistribution:
            self.std = policy.log_std.exp().cpu().numpy()[None]
        elif type(distribution) is StateDependentNoiseDistribution:
            variances = distribution.get_std(policy.log_std).square().cpu().numpy()
            self.variance_weight = np.insert(variances, len(variances), distribution.epsilon, axis=0)

    def _allocate(self, n_rows: int) -> None:
        inputs = [np.ones((weight.shape[1], n_rows), np.float32) for weight in self.weights]
        products = [_product(weight, n_rows) for weight in self.weights]
        self.n_rows, self.features = n_rows, inputs[0][:-1].T
        self.hidden_layers = [(products[i], inputs[i], inputs[i + 1][:-1], f) for i, f in enumerate(self.activations)]
        self.latent, self.multiply_output = inputs[-1], products[-1]
        self.outputs = np.empty((len(self.weights[-1]), n_rows), np.float32)

    def sample(self, observations: Observations, masks: np.ndarray | None, envs: Any = None) -> np.ndarray:
        features = self.flatten(observations)
        if len(features) != self.n_rows:
            self._allocate(len(features))
        self.features[...] = features
        for multiply, inputs, outputs, activate in self.hidden_layers:
            activate(multiply(inputs, outputs), outputs)
        outputs = self.multiply_output(self.latent, self.outputs).T
        if masks is not None:
            outputs = np.where(masks, outputs, FORBIDDEN)
        if self.variance_weight is not None:
            self.std = np.sqrt(np.square(self.latent.T).dot(self.variance_weight))
        return self.choose(outputs, self.std)
