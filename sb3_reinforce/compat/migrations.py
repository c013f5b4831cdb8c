"""Brings what an earlier format version saved up to date."""

import importlib
import io
import pickle
from typing import Any

# Pickles name a class by its module. These are the modules of format 1 that have moved since.
MOVED_MODULES = {
    "sb3_reinforce.actors": "sb3_reinforce.policies.actors",
    "sb3_reinforce.buffer": "sb3_reinforce.compat.buffer",
    "sb3_reinforce.vec_env": "sb3_reinforce.collecting.gymnasium_adapter",
}


class _Pairs(list):
    """Format 1 held ``Episodes.statistics`` as two lists. This reads them as the list of pairs that it is now."""

    def __setstate__(self, state: dict[str, list]) -> None:
        self.extend(zip(state["firsts"], state["seconds"], strict=True))

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


def _import_submodule(name: str) -> Any:
    """cloudpickle lists submodules that a function might use. One of ours may be gone, and was never public."""
    try:
        return importlib.import_module(MOVED_MODULES.get(name, name))
    except ModuleNotFoundError:
        if not name.startswith("sb3_reinforce."):
            raise


REPLACED_NAMES = {
    ("sb3_reinforce.recording", "Pairs"): _Pairs,
    ("cloudpickle.cloudpickle", "subimport"): _import_submodule,
}


class Unpickler(pickle.Unpickler):
    def __init__(self, content: bytes) -> None:
        super().__init__(io.BytesIO(content))

    def find_class(self, module: str, name: str) -> Any:
        return REPLACED_NAMES.get((module, name)) or super().find_class(MOVED_MODULES.get(module, module), name)


def upgrade_state(state: dict[str, Any], format_version: int) -> dict[str, Any]:
    if format_version == 1:
        if state["baseline"].keys() == {"total", "weight"}:
            # The mean and optimal baselines did not yet note whether they had seen returns that differ.
            state["baseline"] |= {"varied": state["baseline"]["weight"] > 0, "common_returns": None}
        state["history"] = {"typical_length": state.pop("typical_length", 0.0), "played": [], "random_states": []}
        state.setdefault("n_batches", 0)
    if format_version <= 2:
        for baseline in (state["baseline"], state["critic"] or {}):
            if "varied" in baseline:
                baseline |= {"n_alike": 0, "trend": None}
        state |= {"experience": {}, "input_statistics": None, "as_built": None, "update_rule": None}
        state["mask_source"] = None
    return state
