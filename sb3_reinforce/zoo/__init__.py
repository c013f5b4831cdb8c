"""REINFORCE in the RL Zoo: ``register()`` for scripts, and the ``sb3-reinforce`` command."""

from pathlib import Path

__all__ = ["PRESETS", "register"]

PRESETS = Path(__file__).with_name("reinforce.yml")


def register(n_processes: int = 1) -> None:
    """Make ``--algo reinforce`` work in this process. Call it before the Zoo parses its arguments.

    :param n_processes: The number of cores that a training run uses, each with the config's ``n_envs``.
    """
    try:
        from sb3_reinforce.zoo.plugin import install
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"{error}. Install sb3-reinforce with its [zoo] extra.", name=error.name) from error
    install(n_processes)
