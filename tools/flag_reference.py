"""Writes docs/flags.md from the parsers of the runners and of every subcommand.

Run `python tools/flag_reference.py` after changing a flag or its help. It does not import TensorFlow.
argparse has no public way to list a parser's flags, so this reads the lists that `--help` is made from.
"""

import argparse
import importlib
import re
from collections.abc import Iterator
from pathlib import Path

from densedemo import cli, console
from densedemo.flags import Switch
from densedemo.runner import parser as runner_flags

PAGE = Path(__file__).parents[1] / "docs/flags.md"
INTRODUCTION = """\
# Flags

<!-- Written by tools/flag_reference.py. Change the flags' help, and run it again. -->

This page lists every flag of the runners and of the `densedemo` command, as `--help` does. A word in
capitals stands for a value, `{a,b}` for a choice, and `...` for more values. Sizes have
[limits](sizing.md#limits)."""
RUNNERS = """\
## Runners

All five runners take these flags, except where a heading names one, and any of them may stand in
[a job's file](runners.md#one-file-for-a-job).
[Runners](runners.md) says how to start them, and how the flags work together."""


def render() -> str:
    runners = argparse.ArgumentParser()
    runner_flags.add_arguments(runners)
    of_runners = dict(_tables(runners))
    parts = [RUNNERS]
    for title, table in of_runners.items():
        parts += [f"### {title}", table]
    contents = ["- [Runners](#runners)"]
    for name, summary, parser in _commands():
        contents.append(f"- [`{name}`](#{name.replace(' ', '-')})")
        parts += [f"## `{name}`", _escaped(summary)]
        tables = dict(_tables(parser))
        if of_runners.items() <= tables.items():
            tables = {title: table for title, table in tables.items() if title not in of_runners}
            parts.append("Beside all [the runners' flags](#runners), it takes these.")
        for title, table in tables.items():
            parts += [f"**{title}**", table] if title else [table]
    return "\n\n".join([INTRODUCTION, "\n".join(contents), *parts]) + "\n"


def _commands() -> Iterator[tuple[str, str, argparse.ArgumentParser]]:
    """Yields the name, the summary and the parser of each subcommand, and of theirs in turn."""
    for name in cli.COMMANDS:
        module = importlib.import_module(f"densedemo.commands.{name.replace('-', '_')}")
        parser = argparse.ArgumentParser()
        module.add_arguments(parser)
        yield f"densedemo {name}", module.__doc__.splitlines()[0], parser
        for action in parser._actions:
            if action.nargs == argparse.PARSER:
                for choice in action._choices_actions:
                    summary = f"{choice.help[0].upper()}{choice.help[1:].rstrip('.')}."
                    yield f"densedemo {name} {choice.dest}", summary, action.choices[choice.dest]


def _tables(parser: argparse.ArgumentParser) -> Iterator[tuple[str, str]]:
    """Yields the title and the table of each group. Arguments in no group come first, with no title."""
    positionals, options, *groups = parser._action_groups
    by_title = {"": positionals._group_actions + options._group_actions}
    by_title |= {group.title: group._group_actions for group in groups}
    for title, actions in by_title.items():
        if rows := [_row(action) for action in actions if _is_listed(action)]:
            yield title, "\n".join(["| Argument | Meaning |", "|---|---|", *rows])


def _is_listed(action: argparse.Action) -> bool:
    is_hidden = action.dest == "help" or action.help == argparse.SUPPRESS
    return not is_hidden and action.nargs != argparse.PARSER


def _row(action: argparse.Action) -> str:
    if action.metavar:
        value = action.metavar
    elif action.choices:
        value = "{" + ",".join(map(str, action.choices)) + "}"
    else:
        value = "VALUE" if action.option_strings else action.dest.upper()
    value = {0: "", "?": f"[{value}]", "*": f"[{value} ...]", "+": f"{value} ..."}.get(
        0 if isinstance(action, Switch) else action.nargs, value
    )
    forms = [f"{name} {value}".strip() for name in action.option_strings or [""]]
    meaning = console.HelpFormatter("")._expand_help(action) if action.help else ""
    if action.required and action.option_strings:
        meaning += " (required)"
    cells = ", ".join(f"`{form}`" for form in forms), _escaped(meaning.strip())
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def _escaped(text: str) -> str:
    """Outside backticks, Markdown would take `<name>` for HTML and `*` for emphasis."""
    return re.sub(r"(`[^`]*`)|([<*])", lambda found: found[1] or f"\\{found[2]}", text)


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
