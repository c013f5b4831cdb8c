import os

import torch as th
from hypothesis import settings

os.environ.setdefault("MPLBACKEND", "Agg")
os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # for subprocesses
th.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
