"""Refuses a batch that does not fit in memory, before the operating system ends the process for it."""

import numpy as np
import psutil
from gymnasium import spaces

from sb3_reinforce.observations import by_key

# Smaller batches are not checked. A growing one is checked each time that it has grown by this many bytes.
CHECK_BYTES = 2**26


def bytes_per_step(observation_space: spaces.Space) -> int:
    return max(1, sum(int(np.prod(part.shape)) * part.dtype.itemsize for part in by_key(observation_space).values()))


def require_free(n_bytes: float) -> None:
    """Raises ``MemoryError`` unless this many more bytes can be held."""
    if n_bytes > psutil.virtual_memory().available + psutil.swap_memory().free:
        raise MemoryError
    np.empty(int(n_bytes), np.uint8)  # only reserves addresses, which finds a limit that is set on this process


def too_large(n_steps: float, step_bytes: int, n_envs: int) -> MemoryError:
    return MemoryError(
        f"A batch of {n_steps:,.0f} steps or more takes {n_steps * step_bytes / 1e9:.2f} GB for its observations, "
        f"which does not fit in memory. Each of the {n_envs} envs plays whole episodes, so lower the number of envs, "
        "n_steps or n_episodes, or the length of the episodes (with a TimeLimit), or make the observations smaller."
    )
