"""Small jobs run on one thread. More gain nothing there, and on a busy machine they wait for each other."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch as th
from threadpoolctl import ThreadpoolController

# Sizes in weights times rows. Up to these, one core takes about 10 ms for an update and 15 µs for a matrix product.
SMALL_UPDATE = 2**27
SMALL_PRODUCT = 2**19


@cache
def _openmp_runtimes() -> list[Any]:
    return ThreadpoolController().select(user_api="openmp").lib_controllers


@contextmanager
def one_thread(wanted: bool = True) -> Iterator[None]:
    """Limit torch to one thread. Unlike ``torch.set_num_threads``, this affects no other Python thread."""
    runtimes = _openmp_runtimes() if wanted and th.get_num_threads() > 1 else []
    counts = [runtime.get_num_threads() for runtime in runtimes]
    try:
        for runtime in runtimes:
            runtime.set_num_threads(1)
        yield
    finally:
        for runtime, count in zip(runtimes, counts, strict=True):
            runtime.set_num_threads(count)
