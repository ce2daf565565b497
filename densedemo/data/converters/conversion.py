"""What every converter does: pick the files, stream their good rows, and write the result."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import pyarrow as pa

from densedemo import console
from densedemo.arrays import Array
from densedemo.data.converters.findings import Findings
from densedemo.data.converters.pieces import Parser, Piece, Progress
from densedemo.data.converters.workers import Workers
from densedemo.data.format import segments
from densedemo.data.format.header import Header
from densedemo.data.format.writer import check_data_output, write_samples
from densedemo.data.names import folded
from densedemo.data.samples import Samples
from densedemo.data.schema import Schema
from densedemo.data.sources import where
from densedemo.data.sources.layout import Hints
from densedemo.data.sources.listing import REQUESTS_AT_ONCE, LogFile, find_logs
from densedemo.data.sources.log import Log
from densedemo.data.sources.source import Source
from densedemo.data.sources.where import Condition, Filter, Verdicts
from densedemo.errors import DenseDemoError
from densedemo.files import check_writable, refuse_overwrite, scratch_for, staged

Check = Callable[[Findings], None]
_KEPT_OPEN = 16  # so many sources keep what they have read ahead


@dataclass(frozen=True)
class Options:
    """What all converters take."""

    inputs: Sequence[str]  # files, patterns or folders
    output: str = ""  # none for a log that is converted into the cache
    skip_bad_rows: bool = False
    id_column: str | None = None  # by name or number
    buckets: int | None = None  # fold each slot's ids into this many keys
    encoding: str | None = None  # of text; None is UTF-8
    where: Sequence[str] = ()  # conditions that a row must meet
    column_names: Sequence[str] = ()  # for text without a header
    workers: Workers = field(default_factory=Workers)
    files: Sequence[LogFile] = ()  # those of `inputs` to take, if they have been listed already
    # For some of the files, by path: the conditions of rows that are evaluated on, and so left out.
    held_out: Mapping[str, Sequence[str]] = field(default_factory=dict)
    kept_columns: Sequence[str] = ()  # to slice by; see kept.py


class Conversion:
    """One run of a converter. Making it lists the inputs, and checks that the output can be written.

    Attributes:
        filters: the files whose path does not rule them out, each with what its rows must still pass.
        findings: what is known so far of the whole log.
    """

    def __init__(self, options: Options, hints: Hints) -> None:
        files = options.files or find_logs(options.inputs)
        self._hints = hints
        self.options, self._where = options, Filter(where.parse(options.where))
        if options.output:
            refuse_overwrite(options.output, (file.path for file in files))
            check_data_output(options.output)
        picked = [*(condition.column for condition in self._where.where), options.id_column or ""]
        picked += options.kept_columns
        self._numbers = hints.picking(picked).numbers
        hints = replace(hints, column_names=tuple(options.column_names))
        self.log = Log(files, hints, options.encoding)
        self.findings = Findings()
        self.filters = self._filters_by_path()
        if options.output:
            check_writable(options.output)

    def afresh(self) -> "Conversion":
        """Returns the same conversion, whose files have not been asked for any column yet."""
        return Conversion(replace(self.options, files=self.log.files), self._hints)

    def open(self, file: LogFile) -> Source | None:
        """Opens one of the files. A part that holds nothing gives None."""
        if source := self.log.open(file):
            source.check_numbers_are_clear(self._numbers)
        return source

    @cached_property
    def first(self) -> Source:
        """The first of the files to read, which names the columns that were picked by number."""
        for source in filter(None, map(self.open, self.filters)):
            return source
        raise self._no_good_row()

    @cached_property
    def sources(self) -> list[Source]:
        """All files to read."""
        first = self.first

        def open_(number: int, file: LogFile) -> Source | None:
            source = first if file == first.file else self.open(file)
            if source and number >= _KEPT_OPEN:
                source.release()
            return source

        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as threads:
            return list(filter(None, threads.map(open_, range(len(self.filters)), self.filters)))

    def pieces(self, source: Source, parser: Parser, findings: Findings) -> list[Piece]:
        """Returns the pieces of a file, and refuses a column that no file of the log has."""
        rules, name = self.filters[source.file], (self.options.id_column or "").strip()
        id_column = source.find_column("id_column", name) if name else None
        whole = Piece(
            source, parser, rules, rules.columns(source), id_column, self.options.skip_bad_rows
        )
        kept = tuple(source.find_column("slice_by", name) for name in self.options.kept_columns)
        whole = replace(whole, kept_columns=kept)
        self.log.check_lacking(source, whole.columns)
        findings.lacking = dict.fromkeys(source.lacks if source.has_rows else (), 1)
        try:
            return whole.divided(findings)
        finally:
            source.release()

    def stored_schema(self, schema: Schema) -> Schema:
        """Returns the schema with its key ranges and its id column."""
        ranges = [f.rule.key_range for f in schema.features if f.rule and f.rule.key_range]
        if len(ranges) == len(schema.features):
            schema = schema.with_ranges(ranges)
        if self.options.kept_columns:
            return replace(schema, id_column=", ".join(self.options.kept_columns))
        if name := (self.options.id_column or "").strip():
            column = self.first.find_column("id_column", name)
            schema = replace(schema, id_column=self.first.name_of(column) or "id")
        return schema

    # For a converter that makes each sample of one row

    def convert(
        self, schema: Schema, parsers: Sequence[Parser], check: Check | None = None
    ) -> Header:
        """Converts all `sources`, each with its own parser, and writes the output if it passes the check."""
        schema, pieces = self.stored_schema(schema), self._all_pieces(parsers)
        with staged(self.options.output) as path, self._progress() as progress:
            header = write_pieces(
                path,
                schema,
                pieces,
                self.findings,
                self.options.workers,
                progress,
                check or self.check,
            )
        self.warn(self.findings)
        return header

    # For a converter that needs all rows before it can make a sample

    def rows(self, parsers: Sequence[Parser]) -> Iterator[Samples]:
        """Yields the good rows of all `sources`, in order."""
        pieces = self._all_pieces(parsers)
        with self._progress() as progress:
            for piece in pieces:
                yield from piece.rows(self.findings, progress)
                piece.source.release()
        self.check(self.findings)

    def write(
        self, schema: Schema, chunks: Iterable[Samples], extras: Mapping[str, Array] | None = None
    ) -> Header:
        """Writes the output, and returns its header."""
        with staged(self.options.output) as path:
            header = write_samples(path, self.stored_schema(schema), chunks, extras=extras)
        self.warn(self.findings)
        return header

    # The verdict on the whole log

    def check(self, findings: Findings) -> None:
        """Refuses a log without a good row, or with lists that would be misread."""
        if not findings.good_rows:
            raise self._no_good_row(findings.first_bad_row)
        findings.check_lists()

    def warn(self, findings: Findings) -> None:
        """Tells of the rows that were left out, and of the cells that were taken for blanks."""
        for warning in self._where.warnings(findings.failed | self.findings.failed):
            console.warn(warning)
        for name, count in findings.lacking.items():
            console.warn(f"Column {name} is read as blank in {_count(count, 'part')} without it.")
        for name, count in findings.unknown.items():
            say = console.warn if count == findings.good_rows else console.info
            say(f"Label {name} is unknown in {count:,} of {_count(findings.good_rows, 'sample')}.")
        if findings.ignored_rows:
            rows = _count(findings.ignored_rows, "row")
            console.warn(f"Left out {rows} of blanks alone, or of the header's names.")
        if findings.bad_rows:
            rows = _count(findings.bad_rows, "bad row")
            console.warn(f"Skipped {rows}. The first: {findings.first_bad_row}")

    def _all_pieces(self, parsers: Sequence[Parser]) -> list[Piece]:
        def divide(source: Source, parser: Parser) -> tuple[list[Piece], Findings]:
            findings = Findings()
            return self.pieces(source, parser, findings), findings

        pieces = []
        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as threads:
            for of_file, findings in threads.map(divide, self.sources, parsers):
                pieces += of_file
                self.findings.merge(findings)
        return pieces

    def _filters_by_path(self) -> dict[LogFile, Filter]:
        """Tests the columns of each file's path, so that no row of a file which fails is read."""
        decided = _PathVerdicts(self.log)

        def decide(file: LogFile) -> tuple[Filter, dict[Condition, Verdicts]]:
            held_out = where.parse(self.options.held_out.get(file.path, ()))
            rules = replace(self._where, held_out=held_out)
            return rules, decided.on(file, (*rules.where, *held_out))

        filters, files = {}, self.log.files
        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as threads:
            for file, (rules, verdicts) in zip(files, threads.map(decide, files), strict=True):
                self.findings.failed |= rules.failed(verdicts)
                if not rules.leaves_out(verdicts, 1).all():
                    filters[file] = rules.rest(verdicts)
        return filters

    def _no_good_row(self, first_bad_row: str = "") -> DenseDemoError:
        row = "row outside --eval_where" if self.options.held_out else "row"
        if conditions := self._where.where:
            row += f" with {' and '.join(map(str, conditions))}"
        return DenseDemoError(f"the input has no good {row}. {first_bad_row}".strip())

    @contextmanager
    def _progress(self) -> Iterator[Progress]:
        size = sum(file.size for file in self.filters)
        with console.progress(size, "B", self.options.output) as bar:
            yield bar.update


class _PathVerdicts:
    """Tests conditions on the columns of paths."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._known: dict[tuple[Condition, str], Verdicts] = {}

    def on(self, file: LogFile, conditions: Collection[Condition]) -> dict[Condition, Verdicts]:
        verdicts = {}
        for condition in conditions:
            if (value := self._value_of(file, condition.column)) is not None:
                if (condition, value) not in self._known:
                    self._known[condition, value] = condition.verdicts(pa.array([value]))
                verdicts[condition] = self._known[condition, value]
        return verdicts

    def _value_of(self, file: LogFile, column: str) -> str | None:
        """Returns what the path says of a column, unless the file's own column counts instead."""
        inner, outer = (
            {folded(name): value for name, value in partition}.get(folded(column))
            for partition in (file.partition, file.outer_partition)
        )
        if inner is not None or outer is None:
            return inner
        source = self._log.open_if_sound(file)
        return None if source and source.stores_column(column) else outer


def write_pieces(
    path: Path,
    schema: Schema,
    pieces: Sequence[Piece],
    findings: Findings,
    workers: Workers,
    progress: Progress,
    check: Check = lambda _: None,
) -> Header:
    """Converts pieces into one data file, and adds what they show to `findings`, which `check` gets last."""

    def final_schema() -> Schema:
        check(findings)
        return schema_after(schema, findings)

    if len(pieces) == 1:  # It needs no second copy on the disk.
        rows = pieces[0].rows(findings, progress, schema.floats)
        return write_samples(path, schema, rows, final_schema=final_schema)
    spooled = []
    with (
        scratch_for(path) as folder,
        closing(workers.spool(pieces, schema, folder, progress)) as results,
    ):
        for number, (segment, found) in enumerate(results):
            spooled.append(segment)
            findings.merge(found)
            source = pieces[number].source
            if not any(piece.source is source for piece in pieces[number + 1 : number + 2]):
                source.release()
        return segments.join(path, schema, spooled, final_schema(), progress)


def schema_after(schema: Schema, findings: Findings) -> Schema:
    """Returns the schema with what only the rows can tell: their key versions, and their unknown labels."""
    labels = tuple(replace(y, has_unknown=y.name in findings.unknown) for y in schema.labels)
    schema = replace(schema, labels=labels)
    return (
        schema.with_key_versions(findings.key_versions.versions())
        if schema.key_versions
        else schema
    )


def all_labelled(sources: Sequence[Source], labelled: Sequence[bool]) -> bool:
    """Returns whether the sources have labels, and refuses them if only some of those with rows have."""
    pairs = zip(reversed(sources), reversed(labelled), strict=True)
    votes = {has: source for source, has in pairs if source.has_rows}
    if len(votes) > 1:
        raise DenseDemoError(
            f"{votes[True].path} has labels and {votes[False].path} has none. Convert them apart."
        )
    return next(iter(votes), labelled[0])


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}s" if number > 1 else f"{number} {noun}"
