"""Finds the column of a log for each feature, number and label of a schema."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from densedemo.data.converters.feature_config import FeatureConfig
from densedemo.data.features import Feature, Input, ItemWeights, Label, Number
from densedemo.data.schema import Schema
from densedemo.data.sources.layout import column_number
from densedemo.data.sources.source import Source
from densedemo.errors import DenseDemoError


@dataclass(frozen=True)
class Columns:
    """The indices of one log's columns.

    Attributes:
        by_name: those of the features, numbers and labels.
        spaced: the columns whose header says that spaces separate their items.
        blank_label: a column for labels that must be blank throughout, as it is in the first rows.
    """

    by_name: Mapping[str, int]
    spaced: Collection[int] = ()
    weight: int | None = None
    group: int | None = None
    blank_label: int | None = None

    def __getitem__(self, name: str) -> int:
        return self.by_name[name]

    def used(self) -> list[int]:
        others = (self.weight, self.group, self.blank_label)
        return [*self.by_name.values(), *(index for index in others if index is not None)]

    def by_role(self, schema: Schema) -> dict[str, list[int]]:
        """Returns the columns under the names of their flags, to show the user."""
        roles: dict[str, list[int]] = {}
        items: list[Input | Label] = [*schema.labels, *schema.read_inputs]
        for item in items:
            roles.setdefault(_flag_of(item), []).append(self[item.name])
        others = {"weight": self.weight, "group": self.group}
        return roles | {role: [index] for role, index in others.items() if index is not None}


def match_config(source: Source, schema: Schema, config: FeatureConfig) -> Columns:
    """Returns the columns that a user has picked, by name or by number, for this very log."""

    def find(flag: str, column: str | None) -> int | None:
        return source.find_column(flag, column) if column else None

    by_name = {
        item.name: source.find_column(_flag_of(item), item.column or item.name)
        for item in schema.read_inputs
    }
    inputs, advice = set(by_name.values()), "For rows without labels, pass --no_labels."
    for label in schema.labels:
        column = label.column or label.name
        by_name[label.name] = source.find_column("label", column, advice)
        if by_name[label.name] in inputs:
            raise label_is_a_feature(column)
    blank_label = find("label", config.label[0]) if config.label and not schema.labels else None
    if blank_label in inputs:
        raise label_is_a_feature(config.label[0])
    weight, group = find("weight", config.weight), find("group", config.group)
    return Columns(by_name, set(filter(source.is_spaced, inputs)), weight, group, blank_label)


def match_schema(source: Source, schema: Schema) -> Columns:
    """Returns the columns of a new log, for a schema that was made from another.

    They may lie in another order here, so a stored number only serves where there are no names.
    """

    def find(item: Input | Label, flag: str = "") -> int:
        flag = flag or _flag_of(item)
        number = column_number(item.column or "")
        names = [item.name] if number else [item.column or item.name, item.name]
        for name in names:
            if source.has_column(name):
                return source.find_column(flag, name)
        unnamed = 0 if item.name.isdecimal() else column_number(item.name)  # as column_3 is
        if not source.has_names():
            number = number or unnamed
        elif not unnamed:
            number = 0
        if 1 <= number <= source.width:
            return number - 1
        if column_number(names[0]):
            raise source.no_column(flag, item.name)
        return source.find_column(flag, names[0])

    items: list[Input | Label] = [*schema.read_inputs, *schema.labels]
    by_name = {item.name: find(item) for item in items}
    weight, group = (
        find(Label(name), flag) if name else None
        for flag, name in (("weight", schema.weight_column), ("group", schema.group))
    )
    return Columns(by_name, set(filter(source.is_spaced, by_name.values())), weight, group)


def label_is_a_feature(label: str) -> DenseDemoError:
    return DenseDemoError(f"the label {label!r} is also named as a feature. Drop it there.")


def _flag_of(item: Input | Label) -> str:
    if isinstance(item, Feature):
        return "multi_valued" if item.is_list else "categorical"
    if isinstance(item, Number):
        return "vector" if item.length else "numeric"
    return "list_weights" if isinstance(item, ItemWeights) else "label"
