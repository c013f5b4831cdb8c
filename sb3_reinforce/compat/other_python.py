"""Reads pickles that another version of Python wrote.

cloudpickle saves a script's functions and classes as bytecode, which would crash any other version. So such a class is
taken from the running program by its name, and such a function is left out. The data around them is restored.
"""

import sys
from dataclasses import dataclass
from typing import Any, NoReturn

from sb3_reinforce.compat.migrations import Unpickler

THIS_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


@dataclass(frozen=True)
class LostFunction:
    """Stands for a function in a saved setting, so that whatever does not call it still works."""

    setting: str
    python: str

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(
            f"The saved {self.setting} holds a function of Python {self.python}, which Python {THIS_PYTHON} cannot "
            f"run. Give it again, with load(..., custom_objects={{{self.setting!r}: ...}})."
        )


class OtherPythonUnpickler(Unpickler):
    def __init__(self, content: bytes, setting: str, python: str) -> None:
        super().__init__(content)
        self.lost_function = LostFunction(setting, python)
        self.own_classes: list[type] = []

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if module != "cloudpickle.cloudpickle":
            return found
        return {
            "_builtin_type": lambda kind: _ignore if kind == "CodeType" else found(kind),
            "_make_function": lambda *_: self.lost_function,
            "_function_setstate": _ignore,
            "_make_skeleton_class": self._class_of_this_program,
            "_class_setstate": lambda cls, state: cls in self.own_classes or found(cls, state),
        }.get(name, found)

    def _class_of_this_program(self, metaclass: type, name: str, bases: Any, attributes: dict, *_: Any) -> type:
        module = attributes.get("__module__", "__main__")
        cls = getattr(sys.modules.get(module), name, None)
        if not isinstance(cls, type):
            raise ImportError(f"{name} was saved under Python {self.lost_function.python}, so {module} must define it")
        self.own_classes.append(cls)
        return cls


def _ignore(*args: Any) -> None:
    pass
