"""The ``sb3-reinforce`` command: the Zoo's own scripts, with REINFORCE as the default algorithm."""

import argparse
import builtins
import importlib
import runpy
import symtable
import sys
from contextlib import suppress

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
    parser.add_argument(
        "arguments",
        nargs=argparse.REMAINDER,
        help="the Zoo's; see COMMAND --help. train also takes --processes N, to use N cores",
    )
    parsed = parser.parse_args()
    module, defaults = COMMANDS[parsed.command]
    ours = argparse.ArgumentParser(prog=f"sb3-reinforce {parsed.command}", add_help=False, allow_abbrev=False)
    if parsed.command == "train":
        ours.add_argument("--processes", type=int)
    ours.set_defaults(processes=1)
    options, arguments = ours.parse_known_args(parsed.arguments)
    register(options.processes)
    sys.argv = [f"sb3-reinforce {parsed.command}", *defaults, *_with_python_values(arguments)]
    if parsed.command == "record_video":  # This script has no function to call.
        runpy.run_module(module, run_name="__main__")
    else:
        getattr(importlib.import_module(module), parsed.command)()


def _with_python_values(arguments: list[str]) -> list[str]:
    """The Zoo evaluates the values of -params as Python, so ``baseline:value`` would be a NameError."""
    result, option = [], None
    for argument in arguments:
        if argument.startswith("-"):
            option = argument
        elif option in ("-params", "--hyperparams"):
            name, _, value = argument.partition(":")
            if not value:
                raise ValueError(f"{option} takes name:value, with no space after the colon, not {argument!r}.")
            argument = f"{name}:{_as_python(value.strip())}"
        result.append(argument)
    return result


def _as_python(text: str) -> str:
    """An expression that the Zoo can evaluate stays as it is. A single word, or any other text, is read as YAML."""
    # These come with the [zoo] extra, so they are imported only after register() has looked for it.
    import yaml  # type: ignore[import-untyped]
    from rl_zoo3 import utils

    with suppress(SyntaxError):
        names = set(symtable.symtable(text, "-params", "eval").get_identifiers())
        if names != {text} and names <= {*vars(utils), *vars(builtins)}:
            return text
    with suppress(yaml.YAMLError):
        return repr(yaml.safe_load(text))
    return repr(text)
