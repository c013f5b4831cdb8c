"""The ``sb3-reinforce`` command: the Zoo's own scripts, with REINFORCE as the default algorithm."""

import argparse
import builtins
import importlib
import runpy
import symtable
import sys
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import NamedTuple

from sb3_reinforce.collecting.temporary_changes import Replaced
from sb3_reinforce.zoo import register


class Command(NamedTuple):
    module: str
    defaults: str  # arguments that the user's own override
    description: str
    example: str


# With the Zoo's default folder, a missing model would be fetched from the Hugging Face Hub.
TRAINED_HERE = "--algo reinforce --folder logs"
COMMANDS = {
    "train": Command(
        "rl_zoo3.train",
        "--algo reinforce",
        "Train an agent and save it under logs/. Add --verbose 1 for a table after each update.",
        "--env Pendulum-v1",
    ),
    "evaluate": Command(
        "sb3_reinforce.zoo.evaluate",
        TRAINED_HERE,
        "Print a trained agent's mean return, with its 95% interval.",
        "--env Pendulum-v1 --episodes 20",
    ),
    "enjoy": Command("rl_zoo3.enjoy", TRAINED_HERE, "Watch a trained agent in a window.", "--env Pendulum-v1 -n 200"),
    "record_video": Command(
        "rl_zoo3.record_video", TRAINED_HERE, "Write a video of a trained agent.", "--env Pendulum-v1 -n 50 --no-render"
    ),
    "plot_train": Command(
        "rl_zoo3.plots.plot_train",
        "--algo reinforce --exp-folder logs",
        "Plot the training returns of each run.",
        "-e Pendulum -w 10 --save training.png",
    ),
    "all_plots": Command(
        "rl_zoo3.plots.all_plots",
        "--algos reinforce --exp-folders logs",
        "Plot the evaluations, averaged over runs. -o keeps their numbers for plot_from_file.",
        "-e Pendulum -o results",
    ),
    "plot_from_file": Command(
        "rl_zoo3.plots.plot_from_file", "", "Plot what all_plots has kept of two runs or more.", "-i results.pkl"
    ),
}


def main() -> None:
    parsed = _main_parser().parse_args(sys.argv[1:] or ["--help"])
    name, command = parsed.command, COMMANDS[parsed.command]
    ours = _parser_of_our_options(name)
    options, arguments = ours.parse_known_args(parsed.arguments)
    if {"-h", "--help"} & set(arguments):  # the script then adds its own help, and exits
        print(ours.format_help())
    register(options.processes)
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)  # as under "python -m", for the modules of the user's envs and wrappers
    sys.argv = [ours.prog, *command.defaults.split(), *_with_python_values(arguments)]
    with _output_of(name, options, arguments):
        if name == "record_video":  # This script has no function to call.
            runpy.run_module(command.module, run_name="__main__")
        else:
            getattr(importlib.import_module(command.module), name)()


def _main_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="sb3-reinforce",
        description="Train and inspect agents with the RL Zoo. The algorithm is REINFORCE unless you pass --algo.",
        epilog="commands:\n" + "\n\n".join(f"  {name:<16}{_explained(name, indent=18)}" for name in COMMANDS),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="one of those below")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="see sb3-reinforce COMMAND --help")
    return parser


def _explained(name: str, indent: int = 0) -> str:
    return f"{COMMANDS[name].description}\n{' ' * indent}Example: sb3-reinforce {name} {COMMANDS[name].example}"


def _parser_of_our_options(name: str) -> argparse.ArgumentParser:
    """For the options that the command's script does not know."""
    parser = argparse.ArgumentParser(
        f"sb3-reinforce {name}",
        argparse.SUPPRESS,
        _explained(name),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        add_help=False,
        allow_abbrev=False,
    )
    if name == "train":
        parser.add_argument("--processes", type=int, metavar="N", help="train on N cores")
    if "plot" in name:
        meaning = "write the plot to this file. Without a display it is written anyway, and its path is printed"
        parser.add_argument("--save", type=Path, metavar="FILE", help=meaning)
    parser.set_defaults(processes=1)
    return parser


def _output_of(name: str, options: argparse.Namespace, arguments: list[str]) -> AbstractContextManager[None]:
    """A block in which the command's script reports as the help says. These imports need the [zoo] extra."""
    if "plot" in name:
        from sb3_reinforce.zoo.figures import shown_or_saved

        return shown_or_saved(name, options.save, display="--no-display" not in arguments)
    if name == "train" and not any(argument.startswith("--verb") for argument in arguments):
        from sb3_reinforce.zoo.brief import BriefManager

        return Replaced((importlib.import_module(COMMANDS[name].module), "ExperimentManager", BriefManager))
    return nullcontext()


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
