"""Sums and gathers over the processes (ranks) that train one model, so that other code is the same for one or many."""

import atexit
import io
import os
import pickle
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch as th
import torch.distributed as dist

# Items are gathered in slots of a fixed size, which saves an exchange to agree on one. Larger items take a second.
GATHER_BYTES, SMALLEST_SLOT = 2**17, 2**12


class LostRankError(RuntimeError):
    """Another rank has ended, and has the cause."""


def moments(values: np.ndarray) -> list[float]:
    return [len(values), values.mean(), values.var()]


def pooled_mean_and_std(moments_by_rank: np.ndarray) -> tuple[float, float]:
    counts, means, variances = moments_by_rank.T
    shares = counts / counts.sum()
    mean = means[0] + shares @ (means - means[0])
    return float(mean), float(shares @ (variances + (means - mean) ** 2)) ** 0.5


class Ranks:
    """The processes that train one model. This base class is a process on its own."""

    index = 0
    count = 1

    def sum(self, tensor: th.Tensor) -> th.Tensor:
        """The sum of every rank's tensor. May overwrite the argument."""
        return tensor

    def gather[T](self, item: T) -> list[T]:
        """Every rank's item, in rank order."""
        return [item]

    def sum_and_gather(self, tensor: th.Tensor, numbers: list[float]) -> tuple[th.Tensor, np.ndarray]:
        """In one exchange: the sum of the ranks' vectors, and their numbers with one row per rank."""
        return tensor, np.array([numbers], float)

    def broadcast[T](self, item: T) -> T:
        """Rank 0's item."""
        return item

    def claim_device(self, device: th.device) -> th.device:
        """The device of this kind that this rank is to use."""
        return device

    def total(self, *numbers: float) -> list[float]:
        """Each number, summed over the ranks."""
        return self.sum(th.tensor(numbers, dtype=th.float64)).tolist()

    def mean_and_std(self, values: np.ndarray) -> tuple[float, float]:
        """The mean and standard deviation of all ranks' values."""
        return pooled_mean_and_std(self.sum_and_gather(th.zeros(0), moments(values))[1])

    def share(self, count: int) -> int:
        """This rank's part of ``count`` things."""
        return count // self.count + (self.index < count % self.count)

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """A block in which an error on one rank ends all of them."""
        yield


@contextmanager
def _starting_patient_threads() -> Iterator[None]:
    """Threads that are started in this block do not interrupt a running one when they wake up.

    Otherwise, with a rank on every core, gloo's thread interrupts the one whose lock it needs and then spins. That
    makes an exchange five times slower.
    """
    with ExitStack() as afterwards:
        if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
            with suppress(OSError):  # a sandbox may forbid it
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                afterwards.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


class TorchRanks(Ranks):
    """The processes that ``torchrun`` started, or those of a process group that the user set up."""

    def __init__(self) -> None:
        if not dist.is_initialized():
            if "RANK" not in os.environ:
                raise ValueError("distributed=True needs torchrun: torchrun --nproc-per-node 2 your_script.py")
            dist.init_process_group("gloo")
            atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
        self.index, self.count = dist.get_rank(), dist.get_world_size()
        self._backend = "gloo"
        # torch keeps the group until it is destroyed. A reference beyond that would keep its threads, and crash a fork.
        self._group: Callable[[], Any] = lambda: None
        # A group that outlives the interpreter's shutdown can abort the process from one of its threads.
        atexit.register(self.close)

    def close(self) -> None:
        if (group := self._group()) is not None and dist.is_initialized():
            with suppress(ValueError):  # it was destroyed together with the default group
                dist.destroy_process_group(group)
        self._group = lambda: None

    def claim_device(self, device: th.device) -> th.device:
        if device.type != "cuda":
            return device
        index = int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index
        if index >= th.cuda.device_count():
            raise ValueError(f'Each rank needs a GPU of its own, and there is no cuda:{index}. Pass device="cpu".')
        th.cuda.set_device(index)
        self._backend = "cpu:gloo,cuda:nccl"
        return th.device("cuda", index)

    @property
    def group(self) -> Any:
        """A process group of our own, so that closing it leaves the user's groups open."""
        if self._group() is None:
            with _starting_patient_threads():
                self._group = weakref.ref(dist.new_group(backend=self._backend))
        return self._group()

    def sum(self, tensor: th.Tensor) -> th.Tensor:
        tensor = tensor.contiguous()
        self._exchange(dist.all_reduce, tensor)
        return tensor

    def sum_and_gather(self, tensor: th.Tensor, numbers: list[float]) -> tuple[th.Tensor, np.ndarray]:
        rows = th.zeros(self.count, len(numbers), dtype=th.float64)
        rows[self.index] = th.tensor(numbers, dtype=th.float64)
        total = self.sum(th.cat([tensor.double(), rows.flatten().to(tensor.device)]))
        return total[: len(tensor)].to(tensor.dtype), total[len(tensor) :].view_as(rows).cpu().numpy()

    def gather[T](self, item: T) -> list[T]:
        content = pickle.dumps(item)
        content, size = len(content).to_bytes(8, "little") + content, max(GATHER_BYTES // self.count, SMALLEST_SLOT)
        while True:
            slots = th.empty(self.count, size, dtype=th.uint8)
            own = th.frombuffer(bytearray(content[:size].ljust(size)), dtype=th.uint8)
            self._exchange(dist.all_gather, list(slots), own)
            needed = 8 + max(int.from_bytes(slot[:8], "little") for slot in slots.numpy())
            if needed <= size:
                return [pickle.loads(slot[8:]) for slot in slots.numpy()]
            size = needed

    def broadcast[T](self, item: T) -> T:
        content = io.BytesIO()
        th.save(item, content)  # so that tensors on rank 0's GPU can arrive on the CPU
        items = [content.getvalue()]
        self._exchange(dist.broadcast_object_list, items, 0)
        return th.load(io.BytesIO(items[0]), map_location="cpu", weights_only=False)

    def _exchange(self, collective: Callable[..., Any], *arguments: Any) -> None:
        try:
            collective(*arguments, group=self.group)
        except RuntimeError as error:
            traceback.clear_frames(error.__traceback__)
            raise LostRankError(f"Rank {self.index} has lost another rank, whose output has the cause.") from error

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        self.group  # noqa: B018 - all ranks must create it together
        try:
            yield
        except BaseException as error:
            # Closed connections raise on the other ranks, whichever exchange they wait in. They close with the
            # last reference to the group, and finished frames in the traceback may hold one.
            traceback.clear_frames(error.__traceback__)
            self.close()
            raise
