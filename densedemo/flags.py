"""Command-line flags declared as the fields of a dataclass."""

import argparse
from dataclasses import field, fields
from typing import Any, TypeVar

T = TypeVar("T")


def flag(default: Any, help: str, kind: Any = str, **options: Any) -> Any:
    """A field that is also `--<its name>`. `options` go to argparse; False makes a switch."""
    how = {"action": "store_true"} if default is False else {"type": kind}
    return field(default=default, metadata={"help": help, **how, **options})


def add_flags(parser: argparse.ArgumentParser, config: Any) -> None:
    group = parser.add_argument_group(config.__doc__.splitlines()[0].rstrip("."))
    for item in fields(config):
        group.add_argument(f"--{item.name}", default=item.default, **item.metadata)


def read_flags(args: argparse.Namespace, config: type[T]) -> T:
    return config(**{item.name: getattr(args, item.name) for item in fields(config)})  # type: ignore[arg-type]
