"""Writes docs/api.md from the signatures and docstrings of `densedemo.__all__`.

Run `python tools/api_reference.py` after changing either. It reads the source, and does not
import TensorFlow.

A class shows its public methods and properties that have a docstring, inherited ones included.
`INTERNAL` lists those that only the package itself calls.
"""

import re
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path

import griffe

import densedemo

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/api.md"
# The classes that these functions return are public, although nobody imports them.
RETURNING_A_CLASS = ("init", "restore", "warm_start")
INTERNAL = {
    "Context": {"drain", "finish_saving", "state_of"},
    "Optimizer": {
        "apply_loss_scale",
        "batches_taken",
        "prepare",
        "state_variables",
        "take_rule",
        "update_on",
        "use_loss_scaling",
    },
    "StopSignals": {"poll", "end_with"},
    "Table": {"fixed_keys", "valid_keys"},
    "Trainer": {"measure"},
    **{
        name: {"ragged", "build"}
        for name in (
            "JoinSequences",
            "NextItemLoss",
            "SampledItems",
            "SequenceGRU",
            "SequenceSum",
            "TargetAttention",
        )
    },
}
# Types that only the source names, as a user would write them.
ALIASES = {
    "DataSource": "Reader",
    "Paths": "str | os.PathLike[str] | list",
    "BatchSource": "Reader",
    "Wanted": "list | dict | None",
}
LINE_LENGTH = 100
INTRODUCTION = """\
# API reference

<!-- Written by tools/api_reference.py. Change the docstrings, and run it again. -->
<!-- fmt: off -->

These names are the public API; the modules inside the package are not. [The library](library.md)
shows how they work together, and the [glossary](glossary.md) explains their words."""

# A Google-style section: a title on a line of its own, and the indented lines below it.
SECTION = re.compile(r"^([A-Z][\w ]*):\n((?:\n*    .*\n)+)", re.MULTILINE)
SECTIONS_OF_NAMES = ("Args", "Attributes", "Raises")


def render(root: Path = ROOT, names: Iterable[str] = densedemo.__all__) -> str:
    package = griffe.load(
        "densedemo", search_paths=[root], try_relative_path=False, allow_inspection=False
    )
    exported = {name: package[name] for name in sorted(names, key=_functions_first)}
    entries = {}
    for name, member in exported.items():
        entries[f"densedemo.{name}"] = member
        if name in RETURNING_A_CLASS:
            returned = package.modules_collection[member.returns.canonical_path]
            if returned.name not in exported:
                entries[returned.name] = returned
    contents = [f"- [`{title}`](#{title.replace('.', '').lower()})" for title in entries]
    parts = [INTRODUCTION, "\n".join(contents)]
    for title, member in entries.items():
        parts += _entry(title, member)
    return "\n\n".join(parts) + "\n"


def _functions_first(name: str) -> tuple[bool, bool, str]:
    return name != "init", name[0].isupper(), name


def _entry(title: str, member: griffe.Alias) -> Iterator[str]:
    if not member.docstring:
        raise SystemExit(f"{member.path} is public, and needs a docstring.")
    yield f"## `{title}`"
    if title.startswith("densedemo.") and (member.is_function or "__init__" in member.all_members):
        yield _signature(title, member)
    yield _markdown(member.docstring.value)
    for name, method in member.all_members.items() if member.is_class else ():
        if name.startswith("_") or not method.docstring:
            continue
        if name not in INTERNAL.get(member.name, ()):
            yield f"### `{member.name}.{name}`"
            if method.is_function:
                yield _signature(name, method)
            yield _markdown(method.docstring.value)


def _signature(name: str, member: griffe.Alias) -> str:
    kinds = griffe.ParameterKind
    arguments: list[str] = []
    for parameter in member.parameters:
        if parameter.name in ("self", "cls"):
            continue
        stars = {kinds.var_positional: "*", kinds.var_keyword: "**"}.get(parameter.kind, "")
        if parameter.kind is kinds.keyword_only and not any(a[0] == "*" for a in arguments):
            arguments.append("*")
        annotation = f": {parameter.annotation}" if parameter.annotation else ""
        for alias, meaning in ALIASES.items():
            annotation = annotation.replace(alias, meaning)
        default = f" = {_value(parameter.default, member)}" if parameter.default else ""
        arguments.append(stars + parameter.name + annotation + ("" if stars else default))
    returns = f" -> {member.returns}" if member.is_function and member.returns else ""
    text = f"{name}({', '.join(arguments)}){returns}"
    if len(text) > LINE_LENGTH:
        lines = "".join(f"    {argument},\n" for argument in arguments)
        text = f"{name}(\n{lines}){returns}"
    return f"```text\n{text}\n```"


def _value(default: str | griffe.Expr, member: griffe.Alias) -> str:
    """A default that names one of the package's constants is shown as the constant's value."""
    named = isinstance(default, griffe.ExprName | griffe.ExprAttribute)
    if named and default.canonical_path.startswith("densedemo."):
        constant = member.modules_collection[default.canonical_path]
        if constant.is_attribute:
            return str(constant.value)
    return "..." if "lambda" in str(default) else str(default)


def _markdown(docstring: str) -> str:
    """`SECTION.split` gives the opening text, and then each section's title, body and sequel."""
    opening, *rest = SECTION.split(docstring + "\n")
    parts = [_escaped(opening)]
    for title, body, sequel in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        parts += [f"**{title}**", _section(title, textwrap.dedent(body).strip()), _escaped(sequel)]
    return "\n\n".join(part.strip() for part in parts if part.strip())


def _section(title: str, body: str) -> str:
    if title.startswith("Example"):
        language = "pycon" if body.startswith(">>>") else "python"
        return body if "```" in body else f"```{language}\n{body}\n```"
    if title not in SECTIONS_OF_NAMES:
        return _escaped(body)
    items = []
    for item in re.sub(r"\n +", " ", body).splitlines():
        names, colon, meaning = item.partition(": ")
        quoted = ", ".join(f"`{name}`" for name in names.split(", "))
        items.append(f"- {quoted}{colon}{_escaped(meaning)}")
    return "\n".join(items)


def _escaped(text: str) -> str:
    """Outside backticks, Markdown would take `<name>` for HTML and `*` for emphasis."""
    return re.sub(r"(`[^`]*`)|([<*])", lambda found: found[1] or f"\\{found[2]}", text)


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
