"""Starts further processes on this machine, which join the calling one as ranks until a block ends."""

import multiprocessing.forkserver
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import cloudpickle
import torch as th
import torch.distributed as dist

from sb3_reinforce.distributed import LostRankError, TorchRanks

type Work = Callable[[TorchRanks], Any]
LOOPBACK = "lo" if sys.platform == "linux" else "lo0"
SECONDS_TO_EXIT = 5


@contextmanager
def helpers_running(work: Work, n_processes: int) -> Iterator[TorchRanks]:
    """This process is rank 0, and each of the others runs ``work``. An error in any of them is raised here, once."""
    if dist.is_initialized():
        raise ValueError("n_processes cannot be used inside a torch.distributed job. There, pass distributed=True.")
    try:
        # Even where processes are forked, they get a copy: they must not share a socket or a file by accident.
        pickled = cloudpickle.dumps(work)
    except Exception as error:
        raise ValueError(
            f"The model or make_env cannot be copied to other processes: {error}. Create the env inside make_env, "
            "and let a reward_fn open its files and connections when it is first called."
        ) from error

    with TemporaryDirectory() as folder:
        Path(folder, "work").write_bytes(pickled)  # a pipe would block for ever if a process failed to start
        store = dist.FileStore(os.path.join(folder, "store"), n_processes)
        # A fork starts at once, and needs no `if __name__ == "__main__"`. It is unsafe with CUDA or off Linux.
        method = "fork" if sys.platform == "linux" and not th.cuda.is_available() else "spawn"
        helpers = th.multiprocessing.start_processes(
            _help, (folder, n_processes), n_processes - 1, join=False, start_method=method
        )
        try:
            while store.add("started", 0) < n_processes - 1:
                helpers.join(0.005)  # raises if one has failed, for which the group would wait in vain
            with _joined(store, 0, n_processes) as ranks:
                yield ranks
            for process in helpers.processes:
                process.join(SECONDS_TO_EXIT)
        except KeyboardInterrupt as interrupt:
            raise interrupt from None  # it has also ended the others, which is not worth showing
        except LostRankError:
            try:
                while not helpers.join(grace_period=SECONDS_TO_EXIT):
                    pass
            except Exception as cause:
                raise cause from None
            raise
        finally:
            for process in helpers.processes:
                process.kill()
                process.join()


def _help(number: int, folder: str, n_processes: int) -> None:
    """Rank 0 shows the warnings and Ctrl-C. If it goes away, this process ends quietly at its next exchange."""
    # Ctrl-C ends this process even in a stuck env, unless the user has a handler, which is then rank 0's to run.
    interruptible = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    signal.signal(signal.SIGINT, signal.SIG_DFL if interruptible else signal.SIG_IGN)
    warnings.simplefilter("ignore")
    os.environ["TORCH_FR_BUFFER_SIZE"] = "0"  # torch's flight recorder would object that a fork has a new rank
    th.set_num_threads(1)
    # A SubprocVecEnv starts its workers through a server, and that of the parent is no use to a fork.
    vars(multiprocessing.forkserver)["_forkserver"].__init__()
    work = cloudpickle.loads(Path(folder, "work").read_bytes())
    store = dist.FileStore(os.path.join(folder, "store"), n_processes)
    store.add("started", 1)
    try:
        with suppress(LostRankError), _joined(store, number + 1, n_processes) as ranks:
            work(ranks)
    except SystemExit as error:
        raise RuntimeError("sys.exit() was called during training.") from error


@contextmanager
def _joined(store: Any, rank: int, n_processes: int) -> Iterator[TorchRanks]:
    """Each rank has one core, and so one torch thread. The process is left as it was found."""
    with ExitStack() as afterwards:
        afterwards.callback(th.set_num_threads, th.get_num_threads())
        afterwards.callback(setattr, sys, "excepthook", sys.excepthook)  # torch would put "[rank0]" on every traceback
        if "GLOO_SOCKET_IFNAME" not in os.environ:  # by default gloo would listen on the machine's public address
            os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
            afterwards.callback(os.environ.pop, "GLOO_SOCKET_IFNAME")
        th.set_num_threads(1)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=n_processes)
        afterwards.callback(dist.destroy_process_group)
        ranks = TorchRanks()
        afterwards.callback(ranks.close)
        with ranks.failing_together():
            yield ranks
