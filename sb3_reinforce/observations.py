"""Batches of observations, which are one array or a dict of arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

type Observations = np.ndarray | dict[str, np.ndarray]


def map_arrays(function: Callable[..., Any], *batches: Any) -> Any:
    """Apply ``function`` to the batches' arrays, key by key where they are dicts."""
    if isinstance(batches[0], dict):
        return {key: function(*(batch[key] for batch in batches)) for key in batches[0]}
    return function(*batches)


def take(observations: Observations, rows: Any) -> Observations:
    if isinstance(observations, dict):
        return {key: array[rows] for key, array in observations.items()}
    return observations[rows]


def copied_rows(observations: Any, rows: Any) -> Any:
    """A sequence of one observation for each of these rows."""
    if isinstance(observations, dict):
        return [dict(zip(observations, row, strict=True)) for row in copied_rows(tuple(observations.values()), rows)]
    if isinstance(observations, tuple):
        return list(zip(*(copied_rows(part, rows) for part in observations), strict=True))
    return observations[rows]


def by_key(structure: Any) -> dict[Any, Any]:
    """A batch or a space as a dict, with the key ``None`` where it is not one."""
    if isinstance(structure, spaces.Dict):
        return structure.spaces
    return structure if isinstance(structure, dict) else {None: structure}


def n_rows(batch: Any) -> int:
    return len(next(iter(by_key(batch).values())))


def flattener(space: spaces.Space, scale_images: bool = True) -> Callable[[Any], np.ndarray]:
    """A function from a batch to the (rows, features) matrix that SB3 would give an MLP."""
    if isinstance(space, spaces.Dict):
        parts = {key: flattener(part, scale_images) for key, part in space.spaces.items()}
        return lambda batch: np.concatenate([flatten(batch[key]) for key, flatten in parts.items()], axis=1)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        sizes = np.atleast_1d(space.n if isinstance(space, spaces.Discrete) else space.nvec).astype(np.int64)
        offsets, width = np.cumsum(sizes) - sizes, sizes.sum()

        def one_hot(batch: np.ndarray) -> np.ndarray:
            values = batch.reshape(len(batch), -1).astype(np.int64)
            # As unsigned numbers, negative values are too large as well.
            if np.count_nonzero(values.view(np.uint64) >= sizes):
                raise ValueError(f"The env returned an observation outside its space {space}: {batch}")
            matrix = np.zeros((len(batch), width), np.float32)
            matrix[np.arange(len(batch))[:, None], values + offsets] = 1
            return matrix

        return one_hot
    if scale_images and is_image_space(space):
        return lambda batch: batch.reshape(len(batch), -1) / np.float32(255)
    return lambda batch: batch if batch.ndim == 2 else batch.reshape(len(batch), -1)
