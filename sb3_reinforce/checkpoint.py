"""The saved file: SB3's zip plus two members of ours, written atomically and read strictly."""

import base64
import io
import json
import os
import shutil
import uuid
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle
import torch as th
from stable_baselines3.common.save_util import data_to_json, open_path, save_to_zip_file

FORMAT_VERSION = 1
MANIFEST = "reinforce.json"
STATE = "reinforce.pt"  # SB3 takes every *.pth for one of the model's modules

Location = str | os.PathLike | io.BufferedIOBase


@dataclass
class Checkpoint:
    data: dict[str, Any]  # attributes that any on-policy algorithm can adopt
    parameters: dict[str, Any]
    variables: dict[str, Any]
    options: dict[str, Any] | None  # None if another algorithm wrote the file
    state: dict[str, Any] | None


def write(location: Location, checkpoint: Checkpoint) -> None:
    content = io.BytesIO()
    save_to_zip_file(content, checkpoint.data, checkpoint.parameters, checkpoint.variables)
    assert checkpoint.options is not None
    options = json.loads(data_to_json(checkpoint.options))
    with zipfile.ZipFile(content, "a") as archive:
        manifest = {"algorithm": "REINFORCE", "format_version": FORMAT_VERSION, "options": options}
        archive.writestr(MANIFEST, json.dumps(manifest, indent=2))
        with archive.open(STATE, "w", force_zip64=True) as member:
            th.save(checkpoint.state, member)
    if isinstance(location, str | os.PathLike):
        path = Path(location)
        _replace(path if path.suffix else Path(f"{path}.zip"), content.getbuffer())
    else:
        location.write(content.getbuffer())


def _replace(path: Path, content: memoryview) -> None:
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


def _members(location: Location) -> dict[str, bytes]:
    """The zip's files, each checked against its checksum."""
    with _opened(location) as file:
        try:
            with zipfile.ZipFile(file) as archive:
                members = {entry.filename: archive.read(entry) for entry in archive.infolist()}
        except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError) as error:
            raise ValueError(f"{location} is truncated, damaged or not a zip file: {error}") from error
    # Damage can hide both of our members. Other algorithms' files differ from ours in keeping their rate in data.
    has_rate = {"learning_rate", "lr_schedule"} & json.loads(members.get("data", "{}")).keys()
    ours = {MANIFEST, STATE} & members.keys() or not has_rate
    if missing := {"data", "policy.pth", *((MANIFEST, STATE) if ours else ())} - members.keys():
        raise ValueError(f"{location} is damaged or is not a saved model: it has no {min(missing)}.")
    return members


def read(
    location: Location, custom_objects: dict[str, Any] | None, print_system_info: bool, weights_only: bool = False
) -> Checkpoint:
    """With ``weights_only``, nothing is unpickled and ``data`` and ``options`` stay empty."""
    members = _members(location)
    manifest = json.loads(members.get(MANIFEST, "null"))
    if manifest and manifest["format_version"] > FORMAT_VERSION:
        raise ValueError(
            f"{location} has format version {manifest['format_version']}, and this sb3-reinforce reads up to "
            f"{FORMAT_VERSION}. Upgrade sb3-reinforce."
        )
    if print_system_info:
        print("== SAVED MODEL SYSTEM INFO ==", members.get("system_info.txt", b"unknown").decode(), sep="\n")

    def tensors(name: str) -> Any:
        return th.load(io.BytesIO(members[name]), map_location="cpu", weights_only=True)

    # The optimizer in SB3's place is another algorithm's, or meant for one. Only that there is one matters.
    parameters = {
        name.removesuffix(".pth"): None if name == "policy.optimizer.pth" else tensors(name)
        for name in members
        if name.endswith(".pth")
    }
    variables = parameters.pop("pytorch_variables", None) or {}
    data = {} if weights_only else json.loads(members["data"])
    if not manifest:
        data = {name: value for name, value in data.items() if name in ADOPTED}
        return Checkpoint(_decode(data, custom_objects), parameters, {}, None, None)
    options = {} if weights_only else _decode(manifest["options"], custom_objects)
    return Checkpoint(_decode(data, custom_objects), parameters, variables, options, tensors(STATE))


# Of another algorithm's file: what defines the network and the problem, and how far training got.
ADOPTED = {
    "policy_class",
    "policy_kwargs",
    "use_sde",
    "observation_space",
    "action_space",
    "n_envs",
    "gamma",
    "num_timesteps",
}


def _decode(items: dict[str, Any], custom_objects: dict[str, Any] | None) -> dict[str, Any]:
    """SB3 only warns of what it cannot unpickle, and then builds a different network. This raises."""
    decoded = {}
    for name, item in items.items():
        try:
            if name in (custom_objects or {}):
                decoded[name] = (custom_objects or {})[name]
            elif isinstance(item, dict) and ":serialized:" in item:
                decoded[name] = cloudpickle.loads(base64.b64decode(item[":serialized:"]))
            else:
                decoded[name] = item
        except Exception as error:
            raise ValueError(
                f"The saved {name} cannot be restored: {error!r}. Make what it refers to importable, "
                f"or supply it with load(..., custom_objects={{{name!r}: ...}})."
            ) from error
    return decoded
