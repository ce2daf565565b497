"""Matches named features to the columns of a log."""

from collections.abc import Iterator, Mapping

from densedemo.data.convert.columns import (
    Source,
    describe,
    find_column,
    has_column,
    has_names,
    no_column,
)
from densedemo.data.convert.layout import position_in, untyped
from densedemo.data.described.recipe import Recipe
from densedemo.data.description import Description, Feature, Label, Number
from densedemo.data.names import folded
from densedemo.errors import DenseDemoError

Columns = Mapping[str, int]  # of one file, by the name of a feature, number or label
WEIGHT_FLAG, GROUP_FLAG = "--weight", "--group"  # among them, under names that no column has


def name_of(source: Source, column: str) -> str:
    """A column that was picked by its number is called as in the header, or else `column_<number>`."""
    if not position_in(column) or has_column(source, column):
        return column
    number = find_column(source, "features", column)
    cell = source.header[number] if source.header else ""
    return cell[: len(untyped(cell))] if cell else f"column_{number + 1}"


def as_picked(source: Source, description: Description, recipe: Recipe) -> Columns:
    """The columns that a user has picked, by name or by number, for this very log."""
    found = {
        each.name: find_column(source, flag, each.column or each.name)
        for flag, each in _inputs(description)
    }
    inputs = set(found.values())
    for label in description.labels:
        try:
            found[label.name] = find_column(source, "labels", label.column or label.name)
        except DenseDemoError as error:
            message = str(error).replace("--labels", "--label")
            raise DenseDemoError(f"{message} For rows without labels, pass --no_labels.") from error
        if found[label.name] in inputs:
            raise DenseDemoError(
                f"the label {label.name!r} is also named as a feature. Drop it there."
            )
    others = {WEIGHT_FLAG: recipe.weight, GROUP_FLAG: recipe.group}
    return found | {flag: find_column(source, flag[2:], c) for flag, c in others.items() if c}


def check_names_differ(source: Source, recipe: Recipe) -> None:
    """Two columns of one name, in any letter case, would become one number or one label."""
    found: dict[str, int] = {}
    for column in recipe.columns():
        name, index = name_of(source, column), find_column(source, "features", column)
        if (other := found.setdefault(folded(name), index)) != index:
            raise DenseDemoError(
                f"in {source.path}, both of {describe(source, [other, index])} would be called "
                f"{name!r}. Rename one."
            )


def as_stored(source: Source, description: Description) -> Columns:
    """The columns of a new log, for a description that was made of another.

    Its columns may lie in another order, so a stored number only serves where there are no names.
    """

    def find(flag: str, each: Feature | Number | Label) -> int:
        number = position_in(each.column or "")
        for name in (each.name,) if number else (each.column or each.name, each.name):
            if has_column(source, name):
                return find_column(source, flag, name)
        unnamed = 0 if each.name.isdecimal() else position_in(each.name)  # as column_3 is
        if not has_names(source):
            number = number or unnamed
        elif not unnamed:
            number = 0
        if not 1 <= number <= source.width:
            raise no_column(source, flag, each.name)
        return number - 1

    found = {each.name: find(flag, each) for flag, each in _inputs(description)}
    return found | {label.name: find("label", label) for label in description.labels}


def _inputs(description: Description) -> Iterator[tuple[str, Feature | Number]]:
    """Each with the flag that names it."""
    yield from (("multi_valued" if f.is_list else "categorical", f) for f in description.features)
    yield from (("numeric", number) for number in description.numbers)
