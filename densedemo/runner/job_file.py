"""Reads a job's flags from the TOML file that `--config` names."""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import Field, fields
from difflib import get_close_matches
from typing import Any

from densedemo.data.converters.feature_config import FeatureConfig, read_feature_config
from densedemo.errors import DenseDemoError
from densedemo.flags import Switch, spellings
from densedemo.toml_files import read_toml


def read(path: str, configs: Sequence[type]) -> dict[str, object]:
    """Returns the file's values by flag, parsed as a command line's would be. `configs` has the flags."""
    flags = {
        name: item for config in configs for item in fields(config) for name in spellings(item)
    }
    values: dict[str, object] = {}
    for key, stated in read_toml(path, "a job's file").items():
        if not (item := flags.get(key)):
            raise DenseDemoError(f"{path} has the unknown key {key!r}. {_hint(key, stated, flags)}")
        if item.name in values:
            raise DenseDemoError(f"{path} sets {item.name} twice, once as {key}. Keep one.")
        try:
            if key == "features" and isinstance(stated, dict):
                values[key] = _features(path, stated, flags)
            else:
                values[item.name] = _parse(item, stated)
        except (argparse.ArgumentTypeError, ValueError) as error:
            raise DenseDemoError(f"in {path}, {key}: {error}.") from error
    return values


def _hint(key: str, stated: object, flags: Mapping[str, object]) -> str:
    if key in FeatureConfig.__struct_fields__:
        return "It describes the logs, so put it under [features]."
    if isinstance(stated, dict) and stated.keys() & flags.keys():
        return "Flags go by their names alone, with no heading above them."
    meant = {"lr": "learning_rate"}.get(key, key.lower().strip("-"))
    return f"The nearest is {get_close_matches(meant, flags, 1, 0)[0]}."


def _features(path: str, table: dict[str, object], flags: Mapping[str, object]) -> object:
    """Returns the table of features, once it is known to be one."""
    for key in table:
        if key in flags and key not in FeatureConfig.__struct_fields__:
            raise ValueError(f"{key} is a flag, so move it above the line [features]")
    read_feature_config(table, f"[features] in {path}")
    return table


def _parse(item: "Field[Any]", stated: object) -> object:
    options = item.metadata
    if options.get("action") is Switch:
        if not isinstance(stated, bool):
            raise ValueError(f"must be true or false, not {stated!r}")
        return stated
    if stated is True and "const" in options:
        return options["const"]

    def parse(word: str) -> object:
        value = options["type"](word)
        if value not in options.get("choices", [value]):
            raise ValueError(
                f"must be one of {', '.join(map(str, options['choices']))}, not {word!r}"
            )
        return value

    words = _words(stated)
    if options.get("nargs") == "+" or options.get("action") == "append":
        return list(map(parse, words)) or None
    if options["type"] is str and isinstance(stated, list | dict):
        raise ValueError(f"takes one value, not {stated!r}")
    return parse(",".join(words))


def _words(stated: object) -> list[str]:
    """Returns a value as the words of a command line. A table's entries become `NAME=VALUE`."""
    if isinstance(stated, dict):
        return [f"{name}={_word(value)}" for name, value in stated.items()]
    return list(map(_word, stated if isinstance(stated, list) else [stated]))


def _word(value: object) -> str:
    if isinstance(value, bool):
        raise ValueError(f"is no switch, so it cannot be {str(value).lower()}")
    if isinstance(value, list | dict):
        raise ValueError("is nested too deeply. A name that has a dot needs quotes")
    return str(value)
