"""Command-line flags declared as the fields of a dataclass."""

import argparse
from dataclasses import field, fields
from typing import Any, TypeVar

T = TypeVar("T")


def flag(default: Any, help: str, kind: Any = str, **options: Any) -> Any:
    """A field that is also `--<its name>`. False makes a switch. `options` go to argparse,
    but for `also`, which lists other spellings.
    """
    if kind is bool and default is not False:  # bool("False") is true
        raise TypeError("a switch has the default False. Name it for the opposite, as --no_bias.")
    how = {"action": "store_true"} if default is False else {"type": kind}
    return field(default=default, metadata={"help": help, **how, **options})


def add_flags(parser: argparse.ArgumentParser, config: Any) -> None:
    group = parser.add_argument_group(config.__doc__.splitlines()[0].rstrip("."))
    for item in fields(config):
        options = dict(item.metadata)
        names = [f"--{name}" for name in (item.name, *options.pop("also", ()))]
        group.add_argument(*names, default=item.default, **options)


def read_flags(args: argparse.Namespace, config: type[T]) -> T:
    return config(**{item.name: getattr(args, item.name) for item in fields(config)})  # type: ignore[arg-type]
