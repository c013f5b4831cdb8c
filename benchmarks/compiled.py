"""Seconds to solve on one core, beside rejax's PPO: once everything is loaded and compiled, and from a cold start."""

import os
import subprocess
import sys
import time
from importlib.util import find_spec

import numpy as np

from benchmarks import rejax_peer
from benchmarks.common import ROOT, preset, publish, run_all
from benchmarks.solve import SEEDS, TASKS, solve

# A new interpreter imports what a user's script would, and trains for as long as the median seed needed.
COLD_OURS = """
import torch; torch.set_num_threads(1)
import pickle, sys, sb3_reinforce
from stable_baselines3.common.env_util import make_vec_env
env_id, n_envs, options, n_steps = pickle.load(sys.stdin.buffer)
sb3_reinforce.REINFORCE(env=make_vec_env(env_id, n_envs), **options).learn(n_steps)
"""
COLD_REJAX = """
import sys
from benchmarks import rejax_peer
_, start, iterate = rejax_peer.compiled(sys.argv[1], **rejax_peer.CONFIGS[sys.argv[1]])
iterate(start(0), int(sys.argv[2]))
"""
