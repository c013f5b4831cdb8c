"""REINFORCE in the RL Zoo: ``register()`` for scripts, and the ``sb3-reinforce`` command."""

from pathlib import Path

__all__ = ["PRESETS", "register"]

PRESETS = Path(__file__).with_name("reinforce.yml")


def register() -> None:
    """Make ``--algo reinforce`` work in this process. Call it before the Zoo parses its arguments."""
    try:
        from sb3_reinforce.zoo.plugin import install
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"{error}. Install sb3-reinforce with its [zoo] extra.", name=error.name) from error
    install()
