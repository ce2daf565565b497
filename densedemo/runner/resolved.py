"""Writes `run.toml`, the job's file that repeats a run. It has every flag as the run has resolved it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import tomli_w

from densedemo import __version__, files
from densedemo.data.converters.feature_config import read_feature_config
from densedemo.data.paths import absolute, absolute_patterns
from densedemo.errors import DenseDemoError
from densedemo.flags import as_typed
from densedemo.runner.config import ALLOCATORS, PATH_FLAGS, RunConfig

NAME = "run.toml"
_BEGINNING = "# The resolved flags of a densedemo run"


def write(folder: Path, config: RunConfig, found: Mapping[str, object]) -> None:
    """Writes the file, unless one that no run has written has its name.

    `found` has the flags whose values the run has found in its data or in a folder of checkpoints.
    """
    path, kind = folder / NAME, "the resolved flags of a densedemo run"
    files.check_replaceable(path, kind, files.starts_like(_BEGINNING.encode()))
    values = _settings(config, found)
    repeat = f"python -m densedemo.{config.runner.name} --config {NAME} --output_dir DIR"
    repeat += " --checkpoint_dir DIR" if values["checkpoint_dir"] else ""
    repeat += " --final_weights FILE" if values["final_weights"] else ""
    heading = f"{_BEGINNING}, version {__version__}. To repeat it:\n#   {repeat}\n"
    text = heading + tomli_w.dumps({n: v for n, v in values.items() if v is not None})
    with files.staged(path) as temporary:
        temporary.write_text(text, "utf-8", "surrogateescape")


def check_not_replaced(path: str, config: RunConfig) -> None:
    """Refuses a run that would write over its own job's file, and so over the run that it repeats."""
    folder = config.files.output_dir
    is_replaced = folder and os.path.realpath(path) == os.path.realpath(os.path.join(folder, NAME))
    if is_replaced and not config.checkpoints.resume:
        raise DenseDemoError(
            f"{path} is not replaced, and neither are the results beside it. Give another --output_dir."
        )


def with_absolute_paths(flags: dict[str, Any]) -> dict[str, Any]:
    """Returns the flags with paths that mean the same from any working directory."""
    paths = {name: absolute(flags[name]) for name in PATH_FLAGS if flags.get(name)}
    patterns = {
        name: absolute_patterns(flags[name])
        for name in ("data_filename", "eval_filename")
        if isinstance(flags.get(name), list)
    }
    tables = [(name, absolute(path)) for name, path in flags.get("initial_table") or ()]
    return flags | paths | patterns | {"initial_table": tables or None}


def _settings(config: RunConfig, found: Mapping[str, object]) -> dict[str, object]:
    flags, data = {**config.flags(), **found}, config.data
    # These are other ways to say what the rest of the file has.
    flags |= dict.fromkeys(("batch_size", "bf16", "data_splited"))
    if data.shard_prefix is not None:
        flags |= {"data_filename": None, "data_filename_prefix": data.shard_prefix}
    elif not (data.data_filename or data.use_synthetic_data):
        flags["data_filename"] = ["data.file"]
    if flags["allocator"] not in ALLOCATORS:  # It describes the one in use.
        flags["allocator"] = "auto"
    implied_folder = os.path.join(flags["output_dir"], "checkpoints")
    if flags["save_steps"] and flags["resume"] and flags["checkpoint_dir"] == implied_folder:
        flags |= {"checkpoint_dir": None, "resume": None}  # They follow another --output_dir.
    if flags["target_metric"]:
        flags["target_metric"] = as_typed([flags["target_metric"]])
    settings = {name: _as_toml(value) for name, value in with_absolute_paths(flags).items()}
    if data.features is not None:
        settings["features"] = msgspec.to_builtins(read_feature_config(data.features))
    return settings


def _as_toml(value: object) -> object:
    """Returns a value in the words of a command line. Only a flag that takes several of them is a list."""
    if isinstance(value, tuple):
        return as_typed(value)
    if isinstance(value, list):
        return [as_typed([item]) if isinstance(item, list | tuple) else item for item in value]
    return value
