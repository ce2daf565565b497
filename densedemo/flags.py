"""Command-line flags declared as the fields of a dataclass."""

import argparse
from collections.abc import Callable, Mapping
from dataclasses import Field, field, fields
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
    parsing = {"action": Switch} if default is False else {"type": kind}
    return field(default=default, metadata={"help": help, **parsing, **options})


class Switch(argparse.Action):
    """The action of a flag that needs no value. `--name=false` turns off what a job's file has turned on."""

    def __init__(self, option_strings: list[str], dest: str, **options: Any) -> None:
        super().__init__(option_strings, dest, "?", "true", choices=["true", "false"], **options)

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: object,
        option_string: str | None = None,
    ) -> None:
        setattr(namespace, self.dest, values == "true")


def spellings(item: "Field[Any]") -> tuple[str, ...]:
    """Returns the names of a flag, without their dashes."""
    return item.name, *item.metadata.get("also", ())


def add_flag(group: argparse._ActionsContainer, item: "Field[Any]") -> None:
    """Adds a flag. The parsed arguments have it only if it was given, and `read_flags` knows its default."""
    options = {name: value for name, value in item.metadata.items() if name != "also"}
    if item.default:
        options["help"] += f" (default: {as_typed(item.default)})"
    names = [f"--{name}" for name in spellings(item)]
    group.add_argument(*names, default=argparse.SUPPRESS, **options)


def title_of(config: type) -> str:
    """Returns the heading of a dataclass's flags, which is the first line of its docstring."""
    return str(config.__doc__).splitlines()[0].rstrip(".")


def add_flags(parser: argparse.ArgumentParser, config: type) -> None:
    """Adds a dataclass's flags as a group."""
    group = parser.add_argument_group(title_of(config))
    for item in fields(config):
        add_flag(group, item)


def read_flags(values: Mapping[str, Any], config: type[Config]) -> Config:
    """Returns the dataclass, filled with those of the values that are its flags'."""
    return config(
        **{item.name: values[item.name] for item in fields(config) if item.name in values}
    )


def as_typed(value: object) -> str:
    """Returns a flag's parsed value as a command line gives it. A pair names a table, or `*` for all."""
    if not isinstance(value, list | tuple):
        return "none" if value is None else str(value)
    if all(isinstance(item, list | tuple) for item in value):
        return " ".join("=".join(map(as_typed, pair)).removeprefix("*=") for pair in value)
    return ",".join(map(as_typed, value))
