"""python -m benchmarks [SUITE ...]: measure, and rewrite the tables and figures under docs/."""

import argparse
import importlib
import warnings

import torch as th

from benchmarks import common

SPEED = ["throughput", "solve", "width", "scaling", "ranks"]
LEARNING = ["defaults", "yardstick", "stability", "advice", "presets", "variance", "control"]
LEARNING += ["routing", "nguyen", "self_play"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {SPEED} (the default), {LEARNING} and gpu")
    parser.add_argument(
        "--jobs", type=int, default=1, help="processes for the learning suites; speed is always timed alone"
    )
    parser.add_argument("--resume", action="store_true", help="reuse finished runs from build/benchmarks")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - {*SPEED, *LEARNING, "gpu"}:
        parser.error(f"unknown suites: {sorted(unknown)}")
    warnings.simplefilter("ignore")
    th.set_num_threads(1)
    for suite in arguments.suites or SPEED:
        common.RUNNER.update(jobs=1 if suite in SPEED else arguments.jobs, resume=arguments.resume)
        importlib.import_module(f"benchmarks.{suite}").main()


if __name__ == "__main__":
    main()
