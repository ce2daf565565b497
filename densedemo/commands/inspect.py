"""Describe data files or checkpoints, and check their checksums; or give the statistics of each feature."""

import argparse
import json
import math
import os
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import msgspec
import numpy as np

from densedemo import console
from densedemo.checkpoint.format import folder
from densedemo.checkpoint.format.reader import Checkpoint
from densedemo.commands import inspect_stats
from densedemo.commands.convert import add_text_flags
from densedemo.data.compatibility import input_meanings
from densedemo.data.format.datafile import ChecksummedFile, DataFile, open_data_file
from densedemo.data.format.stored_schema import schema_from_json, schema_to_json
from densedemo.data.paths import expand
from densedemo.data.schema import Schema
from densedemo.errors import DenseDemoError
from densedemo.files import Location, local_copy
from densedemo.object_stores.paths import ObjectPath

_RANGES_SHOWN = 4
_Facts = dict[str, Any]  # what --json prints
_Lines = Iterator[tuple[str, str | None]]  # titles and texts; a title without text is left out


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "files",
        nargs="+",
        metavar="PATH",
        help="data files, checkpoints, or folders of checkpoints, of which the newest is described; "
        "with --stats, data files or logs",
    )
    add(
        "--header_only",
        action="store_true",
        help="do not read a file's samples or a checkpoint's rows, and so do not check their checksums",
    )
    add(
        "--json",
        action="store_true",
        help="print one line of JSON for each file or checkpoint, in place of the text",
    )
    stats = parser.add_argument_group("Statistics").add_argument
    stats(
        "--stats",
        action="store_true",
        help="read all paths as one data set, and give each feature's share of blanks, distinct keys, most "
        "frequent values, list lengths and range",
    )
    stats(
        "--against",
        metavar="CHECKPOINT",
        help="also name the features that have drifted from what this checkpoint was trained on; "
        "a log is then read as its training data was",
    )
    stats(
        "--features",
        metavar="TOML",
        help="describes the columns of a log (default: each column as it is written)",
    )
    stats(
        "--where",
        action="append",
        default=[],
        metavar="TEST",
        help='take only the rows of a log that pass this test, such as "date>20220504"',
    )
    add_text_flags(stats)


def run(args: argparse.Namespace) -> None:
    if args.stats or args.against:
        if args.header_only:
            raise DenseDemoError("--stats reads all samples. Leave out --header_only.")
        inspect_stats.run(args)
        return
    if args.features or args.where or args.encoding or args.column_names:
        raise DenseDemoError("the flags for logs are for --stats. Add it.")
    for path in expand(args.files, repeats=True):
        if folder.is_folder(place := folder.named(path)):
            facts = _checkpoint_facts(place, verify=not args.header_only)
            heading, lines = facts["checkpoint"], _checkpoint_lines(facts)
        else:
            with local_copy(path) as copy:
                file = open_data_file(str(copy) if isinstance(place, ObjectPath) else path)
                facts = _file_facts(file, scan=not args.header_only) | {"file": path}
            heading, lines = path, _file_lines(file, facts)
        if args.json:
            print(json.dumps(facts))
        else:
            print("\n".join([heading, *(f"  {title:<11}{text}" for title, text in lines if text)]))


def _file_facts(file: DataFile, scan: bool) -> _Facts:
    facts = {
        "file": file.path,
        "format": file.format,
        "bytes": os.path.getsize(file.path),
        "samples": file.samples,
        **schema_to_json(file.schema),
        "shard": msgspec.to_builtins(file.shard),
    }
    return facts | _scan(file) if scan else facts


def _scan(file: DataFile) -> _Facts:
    """Reads the whole file, which checks it, and returns statistics of its keys and labels."""
    schema, extremes = file.schema, []
    sums, known = np.zeros((2, len(schema.labels)))
    with console.progress(file.samples, " samples", file.path) as bar:
        for chunk in file.chunks(0, file.samples):
            for keys in (chunk["keys"], *(chunk[name].keys for name in schema.list_names)):
                extremes += [int(keys.min()), int(keys.max())] if keys.size else []
            if schema.labels:
                sums += np.nansum(chunk["labels"], axis=0, dtype=float)
                known += np.sum(~np.isnan(chunk["labels"]), axis=0)
            bar.update(len(chunk["keys"]))
        file.verify()  # the file may have arrays that are no column
    facts = {
        "smallest_key": min(extremes, default=None),
        "largest_key": max(extremes, default=None),
    }
    if not schema.named:
        return facts | {"positives": int(sums[0]) if schema.labels else None}
    means = {y.name: float(sums[i] / max(known[i], 1)) for i, y in enumerate(schema.labels)}
    unknown = {
        y.name: file.samples - int(known[i]) for i, y in enumerate(schema.labels) if y.has_unknown
    }
    return facts | {"positives": None, "label_means": means, "unknown_labels": unknown}


def _file_lines(file: DataFile, facts: _Facts) -> _Lines:
    schema = file.schema
    ranges = [f"[{low}, {high})" for low, high in schema.key_ranges or ()]
    if len(ranges) > _RANGES_SHOWN:
        ranges[_RANGES_SHOWN - 1 : -1] = ["..."]
    yield "format", f"{file.format}, {facts['bytes']:,} bytes"
    yield "samples", f"{file.samples:,}"
    yield "columns", schema.describe()
    if schema.named:
        for name, meaning in input_meanings(schema).items():
            yield "feature", f"{name}: {meaning}"
    yield "key type", schema.key_type
    yield "key ranges", " ".join(ranges) or "not stated"
    yield "source", json.dumps(schema.source, ensure_ascii=False)
    yield "keys", _key_versions(schema)
    yield "id column", schema.id_column
    if file.shard:
        yield "shard", f"{file.shard.index} of {file.shard.count}, set {file.shard.set_id}"
    if facts.get("smallest_key") is not None:
        yield "keys seen", f"{facts['smallest_key']} to {facts['largest_key']}"
    if facts.get("positives") is not None and file.samples:
        yield "positives", f"{facts['positives']:,} ({facts['positives'] / file.samples:.2%})"
    yield "labels", ", ".join(f"{n}: mean {m:.4g}" for n, m in facts.get("label_means", {}).items())
    yield (
        "unknown",
        ", ".join(f"{n}: {count:,}" for n, count in facts.get("unknown_labels", {}).items()),
    )
    if "positives" in facts and isinstance(file, ChecksummedFile):  # it was scanned
        yield "checksums", f"all {file.header.blocks:,} blocks are sound"


def _key_versions(schema: Schema) -> str | None:
    versions = " or ".join(map(str, sorted(schema.key_versions)))
    return versions and f"as from --key_version {versions}"


def _checkpoint_facts(path: Location, verify: bool) -> _Facts:
    """Returns the facts of a checkpoint, or of the newest in a folder."""
    checkpoint = Checkpoint.open(folder.newest(path))
    if verify:
        checkpoint.verify()
        for _ in checkpoint.rows() if checkpoint.parents else ():  # this counts a delta's rows
            pass
    manifest, best = checkpoint.manifest, folder.linked_best(path)
    weights = [array for array in manifest.arrays if array.name.startswith("weights/")]
    return {
        "checkpoint": str(checkpoint.path),
        "format": f"densedemo checkpoint version {manifest.version}",
        "bytes": sum(manifest.file_sizes().values()),
        "parents": [parent.path.name for parent in checkpoint.parents],
        "step": manifest.step,
        "workers": len(manifest.parts),
        "optimizer": manifest.optimizer,
        "tables": [
            asdict(table) | {"stored_rows": manifest.row_count(number)}
            for number, table in enumerate(manifest.tables)
        ],
        "dense_weights": {a.name.removeprefix("weights/"): a.shape for a in weights},
        **{key: manifest.notes.get(key) for key in ("created", "metrics", "data", "run", "extra")},
        "older": [other.name for other in folder.candidates(path)[1:]],
        "best": best and best.name,
        "verified": verify,
    }


def _table_line(table: _Facts) -> str:
    parts = ["fixed" if table["rows"] else "growing"]
    parts.append(f"{table['stored_rows']:,} rows of width {table['width']}")
    if table["state"]:
        parts.append(f"with {' and '.join(table['state'])}")
    if table["dtype"] != "float32":
        parts.append(f"in {table['dtype']}")
    if table["owners"] and table["placement"] != "replicated":
        owners = " to ".join(map(str, dict.fromkeys(table["owners"])))
        parts.append(f"{table['placement']} on {owners}")
    elif table["placement"] != "rows":
        parts.append(table["placement"])
    return f"{table['name']}: {', '.join(parts)}"


def _turnover(lifetimes: _Facts) -> str:
    """Returns the line on the rows that a table has admitted and lost."""
    tally = lifetimes["tally"]
    rows = ", ".join(f"{tally[name]:,} {name}" for name in ("admitted", "expired", "evicted"))
    missed = tally["missed"] / max(tally["seen"], 1)
    return f"{rows}, {lifetimes['waiting']:,} waiting; {missed:.1%} of lookups found no row"


def _checkpoint_lines(facts: _Facts) -> _Lines:
    run, data, shapes = facts["run"], facts["data"], facts["dense_weights"].values()
    position = " (epoch {:,}, step {:,} of it)".format(*data["position"]) if data else ""
    yield "format", f"{facts['format']}, {facts['bytes']:,} bytes"
    yield "delta of", ", ".join(facts["parents"])
    yield "step", f"{facts['step']:,}{position}"
    yield "written", f"{facts['created']}; workers: {facts['workers']}"
    yield "model", run and f"{run['flags']['model']}, trained by {run['runner']}"
    yield "data", data and data["name"]
    yield "keys", data and _key_versions(schema_from_json(data["schema"]))
    yield "optimizer", facts["optimizer"] or "none saved"
    yield "dense", f"{sum(map(math.prod, shapes)):,} weights in {len(shapes)} arrays"
    for table in facts["tables"]:
        yield "table", _table_line(table)
        yield "", table["lifetimes"] and _turnover(table["lifetimes"])
    yield "metrics", ", ".join(f"{n}={v:.4f}" for n, v in (facts["metrics"] or {}).items())
    yield "older", ", ".join(facts["older"])
    yield "best", facts["best"]
    yield "checksums", facts["verified"] and "all are sound"
