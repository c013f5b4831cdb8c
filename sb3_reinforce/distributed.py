"""The seam between one process and many: sums and gathers over the ranks of ``torch.distributed``."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import numpy as np
import torch as th

T = TypeVar("T")


class Ranks:
    """The processes that train one model. This base class is a process on its own."""

    index = 0
    count = 1

    def sum(self, tensor: th.Tensor) -> th.Tensor:
        """The sum of every rank's tensor. May overwrite the argument."""
        return tensor

    def gather(self, item: T) -> list[T]:
        """Every rank's item, in rank order."""
        return [item]

    def total(self, *numbers: float) -> list[float]:
        """Each number, summed over the ranks."""
        return self.sum(th.tensor(numbers, dtype=th.float64)).tolist()

    def moments(self, values: np.ndarray) -> tuple[float, float]:
        """The mean and standard deviation of all ranks' values."""
        count, total = self.total(len(values), values.sum())
        (squares,) = self.total(np.square(values - total / count).sum())
        return total / count, (squares / count) ** 0.5

    def share(self, count: int) -> int:
        """This rank's part of ``count`` things."""
        return count // self.count + (self.index < count % self.count)

    @contextmanager
    def together(self) -> Iterator[None]:
        """A block in which an error on one rank ends all of them."""
        yield
