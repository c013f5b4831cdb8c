"""Ridge regression on features of the observation and the time."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from sb3_reinforce import argument_checks as check
from sb3_reinforce.baselines.fitted import FittedBaseline
from sb3_reinforce.baselines.regression import ridge, time_features
from sb3_reinforce.distributed import Ranks
from sb3_reinforce.episodes import Episodes
from sb3_reinforce.observations import by_key, flattener
from sb3_reinforce.policies.actors import Actor, evenly_spread

MAX_INPUTS = 512  # wider observations are reduced to this many sums of their entries, each with a random sign
MIN_KEPT, MAX_KEPT = 256, 2048  # steps kept of each batch


class LinearBaseline(FittedBaseline):
    """A regression on a sample of the steps of the last few batches, solved anew after each.

    Its features are the standardised observation, the time, and random Fourier features of both.
    Images are left out.

    :param n_features: The number of random Fourier features.
    :param n_batches: How many batches are remembered.
    :param decay: The weight of a batch relative to the one after it.
    :param penalty: The ridge penalty, on the mean squared error.
    """

    saved_attributes = (*FittedBaseline.saved_attributes, "samples", "signs", "frequencies", "phases", "fitted")

    def __init__(self, n_features: int = 64, n_batches: int = 6, decay: float = 0.6, penalty: float = 1e-3) -> None:
        check.count("n_features", n_features, least=0)
        check.count("n_batches", n_batches)
        check.fraction("decay", decay)
        check.positive("penalty", penalty)
        self.n_features, self.n_batches, self.decay, self.penalty = n_features, n_batches, decay, penalty
        self.samples: list[list[th.Tensor]] = []  # inputs, times and returns of each batch, newest first
        self.fitted: dict[str, Any] = {}

    def bind(self, actor: Actor, ranks: Ranks) -> None:
        super().bind(actor, ranks)
        space = actor.policy.observation_space
        self.parts = {key: part for key, part in by_key(space).items() if not is_image_space(part)}
        if self.fitted:
            return
        width = sum(spaces.flatdim(part) for part in self.parts.values())
        n_inputs = min(width, MAX_INPUTS)
        generator = th.Generator().manual_seed(0)
        self.signs = th.randn(width, generator=generator).sign() if width > n_inputs else None
        self.frequencies = th.randn(n_inputs + 1, self.n_features, generator=generator) / (n_inputs + 1) ** 0.5
        self.phases = 2 * th.pi * th.rand(self.n_features, generator=generator)

    def _inputs(self, episodes: Episodes, rows: np.ndarray) -> tuple[th.Tensor, th.Tensor]:
        """The observations at these rows, with at most ``MAX_INPUTS`` columns, and their step indices."""
        inputs = th.empty(len(rows), len(self.frequencies) - 1, dtype=th.float32)
        # Until it is reduced, a one-hot observation can be very wide, so only a chunk is encoded at a time.
        for start in range(0, len(rows) if self.parts else 0, self.actor.chunk_steps):
            chunk = slice(start, start + self.actor.chunk_steps)
            inputs[chunk] = self._encode(by_key(episodes.observations), rows[chunk])
        return inputs, th.from_numpy(episodes.times[rows].astype(np.float32))

    def _encode(self, arrays: dict[Any, np.ndarray], rows: np.ndarray) -> th.Tensor:
        columns = [flattener(part)(arrays[key][rows]) for key, part in self.parts.items()]
        inputs = th.from_numpy(np.concatenate(columns, axis=1, dtype=np.float32))
        if self.signs is None:
            return inputs
        padded = th.nn.functional.pad(inputs.mul_(self.signs), (0, -len(self.signs) % MAX_INPUTS))
        return padded.reshape(len(rows), -1, MAX_INPUTS).sum(1)

    def _features(self, inputs: th.Tensor, times: th.Tensor, fitted: dict[str, Any]) -> th.Tensor:
        state = ((inputs - fitted["centre"]) * fitted["gain"]).clamp_(-4, 4)
        time_columns = time_features(times, fitted["horizon"], fitted["gamma"])
        fourier = th.addmm(self.phases, th.cat([state, time_columns[:, :1]], dim=1), self.frequencies)
        np.cos(fourier.numpy(), out=fourier.numpy())  # several times faster than torch's
        return th.cat([state, fourier, 3 * time_columns], dim=1)

    def predict_model(self, episodes: Episodes) -> np.ndarray:
        result = np.empty(episodes.n_steps)
        for start in range(0, episodes.n_steps, self.actor.chunk_steps):
            rows = np.arange(start, min(start + self.actor.chunk_steps, episodes.n_steps))
            result[rows] = (self._features(*self._inputs(episodes, rows), self.fitted) @ self.fitted["weights"]).numpy()
        return result * self.fitted["scale"] + self.fitted["offset"]

    def fit_model(self, episodes: Episodes) -> None:
        n_steps = episodes.census.n_steps
        n_kept = min(max(n_steps / self.n_batches, MIN_KEPT), MAX_KEPT)
        rows = np.flatnonzero(evenly_spread(episodes.census.first_step, episodes.n_steps) < n_kept / n_steps)
        own = (*(tensor.numpy() for tensor in self._inputs(episodes, rows)), episodes.returns[rows])
        newest = [th.from_numpy(np.concatenate(column)) for column in zip(*self.ranks.gather(own), strict=True)]
        samples = [newest, *self.samples][: self.n_batches]

        inputs, times, targets = (th.cat(column) for column in zip(*samples, strict=True))
        recency = np.repeat(self.decay ** np.arange(len(samples)), [len(sample[1]) for sample in samples])
        sample_weights = th.from_numpy(recency / recency.sum())
        mean = float(sample_weights @ targets)
        scale = float(sample_weights @ (targets - mean).square()) ** 0.5 or 1.0
        targets, sample_weights = ((targets - mean) / scale).float(), sample_weights.float()
        centre = sample_weights @ inputs
        std = (sample_weights @ (inputs - centre).square()).sqrt()
        # An input that is constant up to rounding gets no weight.
        gain = th.where(std > 1e-5 * centre.abs(), 1 / std, 0)
        fitted = {"centre": centre, "gain": gain, "horizon": int(times.max()) + 1, "gamma": float(episodes.gamma)}

        features = self._features(inputs, times, fitted)
        feature_means = sample_weights @ features
        sqrt_weights = sample_weights.sqrt()
        features.sub_(feature_means).mul_(sqrt_weights[:, None])
        weights = ridge(features.T @ features, (targets * sqrt_weights) @ features, self.penalty).float()
        offset = mean - scale * float(feature_means @ weights)
        self.samples, self.fitted = samples, {**fitted, "weights": weights, "scale": scale, "offset": offset}
