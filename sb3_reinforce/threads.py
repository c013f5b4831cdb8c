"""Small jobs run on one thread. More gain nothing there, and on a busy machine they wait for each other."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch as th

# In weights times rows. Up to here, one core takes about 10 ms for a gradient and 15 µs for a product.
SMALL_UPDATE = 2**27
SMALL_PRODUCT = 2**19


@contextmanager
def one_thread(wanted: bool = True) -> Iterator[None]:
    before = th.get_num_threads()
    if not wanted or before == 1:
        yield
        return
    try:
        th.set_num_threads(1)
        yield
    finally:
        th.set_num_threads(before)
