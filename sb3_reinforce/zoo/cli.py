"""The ``sb3-reinforce`` command: the Zoo's own scripts, with REINFORCE as the default algorithm."""

import argparse
import importlib
import re
import runpy
import sys

from sb3_reinforce.zoo import register

ALGO = ["--algo", "reinforce"]
# The module of each command, and arguments that the user's own override.
# With the Zoo's default folder, a missing model would be fetched from the Hugging Face Hub.
COMMANDS = {
    "train": ("rl_zoo3.train", ALGO),
    "enjoy": ("rl_zoo3.enjoy", [*ALGO, "--folder", "logs"]),
    "record_video": ("rl_zoo3.record_video", [*ALGO, "--folder", "logs"]),
    "plot_train": ("rl_zoo3.plots.plot_train", [*ALGO, "--exp-folder", "logs"]),
    "all_plots": ("rl_zoo3.plots.all_plots", ["--algos", "reinforce", "--exp-folders", "logs"]),
    "plot_from_file": ("rl_zoo3.plots.plot_from_file", []),
}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="sb3-reinforce", description="Run the RL Zoo, with --algo reinforce by default."
    )
    parser.add_argument("command", choices=COMMANDS)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the Zoo's; see COMMAND --help")
    parsed = parser.parse_args()
    module, defaults = COMMANDS[parsed.command]
    register()
    sys.argv = [f"sb3-reinforce {parsed.command}", *defaults, *_quote_words(parsed.arguments)]
    if parsed.command == "record_video":  # has no function to call
        runpy.run_module(module, run_name="__main__")
    else:
        getattr(importlib.import_module(module), parsed.command)()


def _quote_words(arguments: list[str]) -> list[str]:
    """The Zoo evaluates the values of -params as Python, so ``baseline:value`` would be a NameError."""
    result, option = [], None
    for argument in arguments:
        option = argument if argument.startswith("-") else option
        key, _, value = argument.partition(":")
        is_word = re.fullmatch(r"lin_\S+|[A-Za-z_]\w*", value) and value not in ("None", "True", "False")
        result.append(f"{key}:{value!r}" if is_word and option in ("-params", "--hyperparams") else argument)
    return result
