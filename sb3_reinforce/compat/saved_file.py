"""The saved file: SB3's zip plus two members of ours, written atomically and read strictly."""

import base64
import io
import json
import os
import re
import shutil
import time
import uuid
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.save_util import data_to_json, open_path, save_to_zip_file

from sb3_reinforce import scoring
from sb3_reinforce.compat import migrations
from sb3_reinforce.compat.other_python import THIS_PYTHON, OtherPythonUnpickler
from sb3_reinforce.compat.saving import OUR_OPTIMIZER
from sb3_reinforce.options import OPTION_NAMES, without_optimizer
from sb3_reinforce.policies import reference

FORMAT_VERSION = 5
MANIFEST = "reinforce.json"
STATE = "reinforce.pt"  # SB3 takes every *.pth for one of the model's modules
SECONDS_TO_WAIT = 60

type Location = str | os.PathLike | io.BufferedIOBase


# Options are kept apart from SB3's data, so that another algorithm does not adopt them with the weights.
OUR_OPTIONS = set(OPTION_NAMES) - {"gamma"}
KEPT_APART = OUR_OPTIONS | {"best_episode"}
# What is taken from another algorithm's file: the network, the problem, and how far training got.
ADOPTED = {"policy_class", "policy_kwargs", "use_sde", "observation_space", "action_space", "n_envs", "gamma"}
ADOPTED |= {"num_timesteps"}


@dataclass
class Checkpoint:
    """A model as plain data."""

    settings: dict[str, Any]  # its attributes and options
    parameters: dict[str, Any]  # as from get_parameters()
    variables: dict[str, Any]  # any further tensors of a subclass
    state: dict[str, Any] | None  # what else an exact resume needs; None if another algorithm wrote the file


def write(location: Location, checkpoint: Checkpoint, gamma: float) -> None:
    """Other algorithms need a number for ``gamma``, so they get this one where ours is left open."""
    # NumPy's scalars become Python's, so that they are saved as JSON and not pickled.
    data = {name: item.item() if isinstance(item, np.generic) else item for name, item in checkpoint.settings.items()}
    if data.get("reward_fn") is not None:  # it may hold a large model, a connection or a key, so its name must do
        data["reward_fn"] = scoring.name_of(data["reward_fn"])
    if data.get("reference_policy") is not None:
        data["reference_policy"] = reference.frozen_copy(data["reference_policy"], "cpu")
    options = json.loads(data_to_json({name: data.pop(name) for name in list(data) if name in KEPT_APART}))
    if data.get("gamma", gamma) is None:
        options["gamma"], data["gamma"] = None, gamma
    optimizer = dict(checkpoint.parameters["policy.optimizer"])
    state = {**(checkpoint.state or {}), "optimizer": optimizer.pop(OUR_OPTIMIZER)}
    content = io.BytesIO()
    save_to_zip_file(content, data, {**checkpoint.parameters, "policy.optimizer": optimizer}, checkpoint.variables)
    with zipfile.ZipFile(content, "a") as archive:
        manifest = {"algorithm": "REINFORCE", "format_version": FORMAT_VERSION, "options": options}
        archive.writestr(MANIFEST, json.dumps(manifest, indent=2))
        with archive.open(STATE, "w", force_zip64=True) as member:
            th.save(state, member)
    if isinstance(location, str | os.PathLike):
        path = Path(location)
        _write_atomically(path if path.suffix and not path.is_dir() else Path(f"{path}.zip"), content.getbuffer())
    else:
        location.write(content.getbuffer())


def _write_atomically(path: Path, content: memoryview) -> None:
    """The path holds either its old content or all of the new, whenever the process dies."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def _opened(location: Location) -> Iterator[Any]:
    if isinstance(location, str | os.PathLike):
        path = Path(location)
        with open_path(Path(f"{path}.zip") if path.is_dir() else path, "r", suffix="zip") as file:
            yield file
    else:
        yield location


def wait_for(location: Location) -> None:
    """Only rank 0 saves, so another rank can come to load a file before it has been written."""
    deadline = time.monotonic() + SECONDS_TO_WAIT
    while isinstance(location, str | os.PathLike) and time.monotonic() < deadline:
        if os.path.isfile(location) or os.path.isfile(f"{location}.zip"):
            return
        time.sleep(0.05)


def _members(location: Location) -> dict[str, bytes]:
    """The zip's files, each checked against its checksum."""
    with _opened(location) as file:
        try:
            with zipfile.ZipFile(file) as archive:
                members = {entry.filename: archive.read(entry) for entry in archive.infolist()}
        except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError) as error:
            raise ValueError(f"{location} is truncated, damaged or not a zip file: {error}") from error
    # Damage can hide both of our members. The file is still known as ours: others keep their learning rate in data.
    has_rate = {"learning_rate", "lr_schedule"} & json.loads(members.get("data", "{}")).keys()
    ours = {MANIFEST, STATE} & members.keys() or not has_rate
    if missing := {"data", "policy.pth", *((MANIFEST, STATE) if ours else ())} - members.keys():
        raise ValueError(f"{location} is damaged or is not a saved model: it has no {min(missing)}.")
    return members


def read(
    location: Location, custom_objects: dict[str, Any], print_system_info: bool = False, skip_settings: bool = False
) -> Checkpoint:
    """With ``skip_settings``, nothing is unpickled and ``settings`` stay empty."""
    members = _members(location)
    manifest = json.loads(members.get(MANIFEST, "null"))
    if manifest and manifest["format_version"] > FORMAT_VERSION:
        raise ValueError(
            f"{location} has format version {manifest['format_version']}, and this sb3-reinforce reads up to "
            f"{FORMAT_VERSION}. Upgrade sb3-reinforce."
        )
    system_info = members.get("system_info.txt", b"unknown").decode()
    if print_system_info:
        print("== SAVED MODEL SYSTEM INFO ==", system_info, sep="\n")

    def decode(items: dict[str, Any]) -> dict[str, Any]:
        return {} if skip_settings else _decode(items, custom_objects, _python_of(system_info))

    def tensors(name: str) -> Any:
        return th.load(io.BytesIO(members[name]), map_location="cpu", weights_only=True)

    parameters = {name.removesuffix(".pth"): tensors(name) for name in members if name.endswith(".pth")}
    variables = parameters.pop("pytorch_variables", None) or {}
    data = json.loads(members["data"])
    if manifest:
        state = migrations.upgrade_state(tensors(STATE), manifest["format_version"])
        parameters["policy.optimizer"][OUR_OPTIMIZER] = state.pop("optimizer")
        options = manifest["options"]
        if options.get("reward_fn"):
            options["reward_fn"] = scoring.Unsaved(options["reward_fn"])
        return Checkpoint(decode(data | options), parameters, variables, state)
    if not skip_settings and not any(name.startswith("value_net.") for name in parameters["policy"]):
        raise ValueError(f"{location} holds no actor-critic policy. REINFORCE loads its own files, PPO's and A2C's.")
    settings = decode({name: data[name] for name in ADOPTED & data.keys()})
    parameters["policy.optimizer"] = {"state": {}, "param_groups": []}  # each algorithm starts its own
    settings["policy_kwargs"] = without_optimizer(settings.get("policy_kwargs"))
    settings |= {name: value for name, value in custom_objects.items() if name in OUR_OPTIONS}
    return Checkpoint(settings, parameters, {}, None)


def _python_of(system_info: str) -> str:
    found = re.search(r"Python: (\d+\.\d+)", system_info)
    return found[1] if found else THIS_PYTHON


def _unpickle(content: bytes, name: str, python: str) -> Any:
    if python == THIS_PYTHON:
        return migrations.Unpickler(content).load()
    return OtherPythonUnpickler(content, name, python).load()


def _decode(items: dict[str, Any], custom_objects: dict[str, Any], python: str) -> dict[str, Any]:
    """SB3 only warns of what it cannot unpickle, and then builds a different network. This raises."""
    decoded = {}
    for name, item in items.items():
        try:
            if name in custom_objects:
                decoded[name] = custom_objects[name]
            elif isinstance(item, dict) and ":serialized:" in item:
                decoded[name] = _unpickle(base64.b64decode(item[":serialized:"]), name, python)
            else:
                decoded[name] = item
        except Exception as error:
            raise ValueError(
                f"The saved {name} cannot be restored: {error!r}. Make what it refers to importable, "
                f"or supply it with load(..., custom_objects={{{name!r}: ...}})."
            ) from error
    return decoded
