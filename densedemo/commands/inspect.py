"""Describe data files or checkpoints, and check every checksum in them."""

import argparse
import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from densedemo import console
from densedemo.checkpoint.format import describe as checkpoints
from densedemo.data.datafile import DataFile, MappedFile, open_data_file
from densedemo.data.paths import expand

_RANGES_SHOWN = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files", nargs="+", metavar="PATH", help="data files, checkpoints, or folders of them"
    )
    parser.add_argument(
        "--header_only", action="store_true", help="do not read the samples or rows"
    )
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each file")


def run(args: argparse.Namespace) -> None:
    for path in expand(args.files):
        if os.path.isdir(path):
            found = checkpoints.facts_of(Path(path), verify=not args.header_only)
            print(json.dumps(found) if args.json else checkpoints.as_text(found))
            continue
        file = open_data_file(path)
        facts = {
            "file": path,
            "format": file.format,
            "bytes": os.path.getsize(path),
            "samples": file.samples,
            **asdict(file.schema),
            "shard": file.shard and asdict(file.shard),
            **({} if args.header_only else _scan(file)),
        }
        print(json.dumps(facts) if args.json else _as_text(file, facts))


def _scan(file: DataFile) -> dict[str, Any]:
    lows, highs, positives = [], [], 0
    step = file.schema.samples_per_chunk()
    with console.progress(file.samples, " samples", file.path) as bar:
        for start in range(0, file.samples, step):
            chunk = file.read_with_ids(slice(start, min(start + step, file.samples)))
            for keys in (chunk["keys"], *(chunk[name].keys for name in file.schema.list_names)):
                if keys.size:
                    lows.append(int(keys.min()))
                    highs.append(int(keys.max()))
            positives += int(np.count_nonzero(chunk.get("labels", 0)))
            bar.update(len(chunk["keys"]))
    if isinstance(file, MappedFile):
        for name in file.header.arrays.keys() - file.schema.columns():
            if not name.startswith(("list_", "ids/")):
                file.array(name)
    return {
        "smallest_key": min(lows, default=None),
        "largest_key": max(highs, default=None),
        "positives": positives if file.schema.labels else None,
    }


def _as_text(file: DataFile, facts: dict[str, Any]) -> str:
    schema = file.schema
    ranges = [f"[{low}, {high})" for low, high in schema.key_ranges or ()]
    if len(ranges) > _RANGES_SHOWN:
        ranges[_RANGES_SHOWN - 1 : -1] = ["..."]
    lines = {
        "format": f"{file.format}, {facts['bytes']:,} bytes",
        "samples": f"{file.samples:,}",
        "columns": schema.describe(),
        "key type": schema.key_type,
        "key ranges": " ".join(ranges) or "not stated",
        "source": json.dumps(schema.source, ensure_ascii=False),
    }
    if schema.id_column:
        lines["id column"] = schema.id_column
    if file.shard:
        lines["shard"] = f"{file.shard.index} of {file.shard.count}, set {file.shard.set_id}"
    if facts.get("smallest_key") is not None:
        lines["keys seen"] = f"{facts['smallest_key']} to {facts['largest_key']}"
    if facts.get("positives") is not None and file.samples:
        lines["positives"] = f"{facts['positives']:,} ({facts['positives'] / file.samples:.2%})"
    if "positives" in facts and isinstance(file, MappedFile):
        lines["checksums"] = f"all {file.header.blocks:,} blocks are sound"
    return "\n".join([file.path, *(f"  {name:<11}{text}" for name, text in lines.items())])
