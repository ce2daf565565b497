"""The table converter: turns the columns of any log into the samples of a schema."""

from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

from densedemo import console
from densedemo.data.converters import matching
from densedemo.data.converters.config_schema import schema_by_name, schema_by_place
from densedemo.data.converters.conversion import Conversion, Options
from densedemo.data.converters.feature_config import FeatureConfig
from densedemo.data.converters.findings import Findings
from densedemo.data.converters.lists import NO_PADDING
from densedemo.data.converters.matching import Columns
from densedemo.data.converters.pieces import Parser
from densedemo.data.converters.row_parser import RowParser
from densedemo.data.format.header import Header
from densedemo.data.normalization import NEWEST_KEY_VERSION
from densedemo.data.schema import Schema, named_schema
from densedemo.data.sources.layout import Hints, column_number
from densedemo.data.sources.listing import REQUESTS_AT_ONCE
from densedemo.data.sources.source import Source, announce, check_same_order
from densedemo.errors import DenseDemoError
from densedemo.object_stores.paths import StoreError


@dataclass(frozen=True)
class TableConversion:
    """A log, and how its rows become samples. Making it opens no more files than it must.

    Attributes:
        match: finds the columns in one of the files.
    """

    conversion: Conversion
    rows: RowParser
    match: Callable[[Source], Columns]

    @property
    def schema(self) -> Schema:
        """The schema to write, apart from what only the rows can tell."""
        first, schema = self.match(self.conversion.first), self.rows.schema
        features = tuple(
            replace(f, spaced=f.is_list and first.by_name.get(f.name) in first.spaced)
            for f in schema.features
        )
        schema = replace(schema, features=features, weights=first.weight is not None)
        return self.conversion.stored_schema(schema)

    def parser_for(self, source: Source) -> Parser:
        columns, first = self.match(source), self.conversion.first
        check_same_order([first, source], [self.match(first).used(), columns.used()])
        return Parser(partial(self.rows.parse, columns), columns.used())

    def announce(self, sources: list[Source]) -> None:
        announce(sources, [self.match(source).by_role(self.rows.schema) for source in sources])

    def check(self, findings: Findings) -> None:
        """Refuses a log that cannot be used as it is, given the findings of all its rows."""
        self.conversion.check(findings)
        labels = self.rows.schema.labels
        has_none = all(findings.unknown.get(label.name) == findings.good_rows for label in labels)
        if labels and has_none and not self.rows.only_scored:
            raise DenseDemoError("no row has any label. For rows without labels, pass --no_labels.")

    def convert(self) -> Header:
        """Converts all files into the output, and returns its header."""
        conversion = self.conversion
        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as threads:
            parsers = list(threads.map(self.parser_for, conversion.sources))
        self.announce(conversion.sources)
        header = conversion.convert(self.schema, parsers, self.check)
        for note in conversion.findings.key_versions.notes():
            console.info(note)
        return header


def by_config(
    options: Options,
    config: FeatureConfig,
    hints: Hints | None = None,
    named: bool = True,
    key_version: int = NEWEST_KEY_VERSION,
) -> TableConversion:
    """Returns the conversion that a feature config describes.

    Unless they are `named`, the features go by place, and may be hashed by an older `key_version`.
    """
    if not (config.categorical or config.multi_valued or config.edges or config.cross):
        raise DenseDemoError("there is nothing to look up. Give --categorical or --multi_valued.")
    options = replace(
        options,
        id_column=config.id_column,
        where=config.where,
        encoding=config.text_encoding(),
        column_names=config.column_names,
        skip_bad_rows=options.skip_bad_rows or config.skip_bad_rows,
    )
    labels = config.label + config.real_label
    # The header is found without named labels, so that one which lacks them gets the right advice.
    picked = [c for c in config.columns() if not named or c.isdecimal() or c not in labels]
    conversion = Conversion(options, (hints or Hints()).picking(picked))
    first = conversion.first
    if named:
        schema = schema_by_name(config, first, conversion.log)
    else:
        schema = schema_by_place(config, conversion.sources, key_version)

    def match(source: Source) -> Columns:
        columns = matching.match_config(source, schema, config)
        if not labels:
            source.check_header_is_clear()
        return columns

    def lists_except(flag: str, exempt: Collection[str]) -> list[str]:
        skipped, columns = {first.find_column(flag, column) for column in exempt}, match(first)
        return [
            f.name for f in schema.read_features if f.is_list and columns[f.name] not in skipped
        ]

    unpadded = [column for column, value in config.padding.items() if value == NO_PADDING]
    exempt = lists_except("padding", unpadded), lists_except("disjoint", config.disjoint)
    conversion.log.check_lacking(first)
    return TableConversion(conversion, RowParser(schema, *exempt), match)


def like(options: Options, trained: Schema) -> TableConversion:
    """Returns the conversion that a model's named features had, with the labels if the log has them all."""
    conversion, schema = conversion_for(options, trained), _schema_like(trained)
    try:
        for source in conversion.sources:
            matching.match_schema(source, schema)
            conversion.log.check_lacking(source)
    except StoreError:
        raise
    except DenseDemoError:
        schema, conversion = replace(schema, labels=()), conversion.afresh()
    rows = RowParser(schema, only_scored=True)
    return TableConversion(conversion, rows, partial(matching.match_schema, schema=schema))


def to_evaluate(
    options: Options, trained: Schema, group: str | None, weight: str | None
) -> TableConversion:
    """Returns the conversion that a model's named features and labels had, with these further columns."""
    schema = _schema_like(trained, group, weight)
    match = partial(matching.match_schema, schema=schema)
    return TableConversion(conversion_for(options, trained), RowParser(schema), match)


def conversion_for(options: Options, trained: Schema) -> Conversion:
    """Returns a conversion that looks for the columns of a model's named features."""
    if trained.holds_sequences:
        raise DenseDemoError(
            f"a next-item model takes users' sequences, and {options.inputs[0]} is a log. Make a file "
            "of sequences from it with `densedemo convert sequences`."
        )
    widest = max(column_number(item.column or "") for item in trained.read_inputs)
    headings = [
        item.column if item.column and not column_number(item.column) else item.name
        for item in trained.read_inputs
    ]
    return Conversion(options, Hints(max(widest, 1), Hints().picking(headings).names))


def _schema_like(trained: Schema, group: str | None = None, weight: str | None = None) -> Schema:
    return named_schema(
        trained.features,
        trained.numbers,
        [replace(label, has_unknown=False) for label in trained.labels],
        crossed_only=trained.crossed_only,
        group=group,
        weight=weight,
        buckets=trained.buckets,
        list_separator=trained.list_separator,
    )
