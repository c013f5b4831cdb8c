import gc
import multiprocessing
import os
import shlex
import sys

import pytest
import torch as th
from hypothesis import settings

os.environ.setdefault("MPLBACKEND", "Agg")
os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # for subprocesses
th.set_num_threads(1)
multiprocessing.set_forkserver_preload(["tests.envs", "tests.helpers"])  # or each env's process imports torch anew
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # The collector would otherwise search all that has been imported, again and again.


def pytest_unconfigure():
    gc.unfreeze()  # or Triton reports leaks at exit


@pytest.fixture
def zoo(tmp_path, monkeypatch):
    """Runs the sb3-reinforce command with these arguments, in this process and in an empty folder."""
    from sb3_reinforce.zoo import cli

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(arguments):
        monkeypatch.setattr(sys, "argv", ["sb3-reinforce", *shlex.split(arguments)])
        cli.main()

    return run
