"""Command-line flags declared as the fields of a dataclass."""

import argparse
from collections.abc import Callable
from dataclasses import field, fields
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Config = TypeVar("Config", bound="DataclassInstance")


def flag(default: object, help: str, kind: Callable[[str], object] = str, **options: object) -> Any:
    """Returns a dataclass field that is also the flag `--<its name>`.

    `kind` parses the flag's value, and a default of False makes the flag a switch. The option `also`
    lists other spellings of it, and all other options go to argparse.
    """
    if kind is bool and default is not False:  # bool("False") is true.
        raise TypeError("a switch has the default False. Name it for the opposite, as --no_bias.")
    parsing = {"action": "store_true"} if default is False else {"type": kind}
    return field(default=default, metadata={"help": help, **parsing, **options})


def add_flags(parser: argparse.ArgumentParser, config: type) -> None:
    """Adds a dataclass's flags, as a group whose title is the first line of its docstring."""
    group = parser.add_argument_group(str(config.__doc__).splitlines()[0].rstrip("."))
    for item in fields(config):
        options = dict(item.metadata)
        names = [f"--{name}" for name in (item.name, *options.pop("also", ()))]
        group.add_argument(*names, default=item.default, **options)


def read_flags(args: argparse.Namespace, config: type[Config]) -> Config:
    """Returns the dataclass, filled with the values that its flags were given."""
    return config(**{item.name: getattr(args, item.name) for item in fields(config)})
