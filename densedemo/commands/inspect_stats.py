"""`densedemo inspect --stats`: each feature's figures, and its drift from a checkpoint."""

import argparse
import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from typing import Any

from densedemo import console
from densedemo.checkpoint import provenance
from densedemo.checkpoint.drift import find_drift
from densedemo.checkpoint.format import folder
from densedemo.checkpoint.format.held import held
from densedemo.checkpoint.format.reader import Checkpoint
from densedemo.data.compatibility import common_schema
from densedemo.data.converters import table
from densedemo.data.converters.conversion import Conversion, Options
from densedemo.data.converters.feature_config import FeatureConfig, read_feature_config
from densedemo.data.format.datafile import is_data_file, open_data_file
from densedemo.data.schema import Schema
from densedemo.data.sources.layout import Hints
from densedemo.data.sources.listing import find_logs
from densedemo.data.statistics import logs, text
from densedemo.data.statistics.drift import Drift
from densedemo.data.statistics.tally import Tally
from densedemo.data.statistics.values import Values, values_in
from densedemo.errors import DenseDemoError
from densedemo.files import local_copy

_MANY_BAD_ROWS = 0.01


@dataclass
class _Data:
    """Data that is ready to be read, in chunks of a count and the values by feature."""

    chunks: Iterator[tuple[int, dict[str, Values]]]
    schema: Schema | None
    conversion: Conversion | None = None  # If it is a log.
    missing: Sequence[str] = field(default_factory=list)


def run(args: argparse.Namespace) -> None:
    """Reads all the paths as one data set, and prints its figures."""
    with ExitStack() as stack:
        checkpoint = stack.enter_context(held(args.against)) if args.against else None
        trained = provenance.trained_on(checkpoint) if checkpoint else None
        if checkpoint and not trained:
            raise DenseDemoError(
                f"{checkpoint.path} was saved without its `data`, so it does not say what it was trained on."
            )
        data = _open(args, checkpoint, stack)
        reference = trained.reference if trained else {}
        samples, tallies = 0, dict[str, Tally]()
        for count, by_name in data.chunks:
            samples += count
            for name, values in by_name.items():
                if name not in tallies:
                    tallies[name] = Tally(
                        [edge for edge, _ in reference[name].deciles] if name in reference else ()
                    )
                tallies[name].add(values, count)
        if not samples:
            raise DenseDemoError(f"{', '.join(args.files)} has no samples.")
        facts = _facts(", ".join(args.files), samples, data, tallies)
        if checkpoint and trained:
            drifts, new = find_drift(
                checkpoint, trained, tallies, is_log=data.conversion is not None
            )
            gone = [
                Drift(name, "missing", None, None, "the log has no such column")
                for name in data.missing
            ]
            bad_rows = facts.get("bad_rows", 0)
            if (share := bad_rows / (samples + bad_rows)) >= _MANY_BAD_ROWS:
                gone.append(
                    Drift("(rows)", "unreadable", None, share, f"{share:.1%} cannot be read")
                )
            for name, keys in new.items():
                facts["features"][name]["unseen_share"] = keys.share
            facts |= {"against": str(checkpoint.path), "drift": list(map(asdict, gone + drifts))}
            facts["has_reference"] = bool(reference)
            if not reference:
                console.warn(
                    f"{checkpoint.path} notes no figures of its data, so only new keys and "
                    "missing columns are found."
                )
    print(json.dumps(facts) if args.json else "\n".join(text.lines(facts)))


def _open(args: argparse.Namespace, checkpoint: Checkpoint | None, stack: ExitStack) -> _Data:
    for path in args.files:
        if folder.is_folder(place := folder.named(path)) and folder.candidates(place):
            raise DenseDemoError(
                f"--stats is for data, and {path} has checkpoints. Name those with --against."
            )
    found = find_logs(args.files)
    if not is_data_file(found[0].path):
        options = Options(
            args.files,
            skip_bad_rows=True,
            encoding=args.encoding,
            where=args.where,
            column_names=args.column_names,
            files=found,
        )
        return _open_log(options, args.features, checkpoint)
    if args.features or args.where:
        raise DenseDemoError(
            "--features and --where are for logs, and a data file has been converted already."
        )
    files = [open_data_file(str(stack.enter_context(local_copy(file.path)))) for file in found]
    schema, raw_ids = common_schema({file.path: file.schema for file in files}), files[0].raw_ids()
    if checkpoint:
        provenance.check_same_keys(
            checkpoint, schema, provenance.ids_digest(raw_ids), found[0].path
        )

    def chunks() -> Iterator[tuple[int, dict[str, Values]]]:
        with console.progress(
            sum(file.samples for file in files), " samples", found[0].path
        ) as bar:
            for file in files:
                for samples in file.chunks(0, file.samples):
                    yield len(samples["keys"]), dict(values_in(samples, file.schema, raw_ids))
                    bar.update(len(samples["keys"]))
                file.close()

    return _Data(chunks(), schema)


def _open_log(options: Options, features: str | None, checkpoint: Checkpoint | None) -> _Data:
    if features:
        given = FeatureConfig(
            where=list(options.where),
            encoding=options.encoding,
            column_names=list(options.column_names),
        )
        described = table.by_config(options, read_feature_config(features).joined_with(given))
        conversion, schema = described.conversion, described.rows.schema
        if checkpoint:
            provenance.check_same_keys(checkpoint, schema, None, features)
        return _Data(logs.features_of(conversion, schema, described.match), schema, conversion)
    if not (checkpoint and (trained := provenance.schema_of(checkpoint))):
        conversion = Conversion(options, Hints())
        return _Data(logs.columns_of(conversion), None, conversion)
    if not trained.named:
        raise DenseDemoError(
            f"the features of {checkpoint.path} go by place, so it takes data files. Convert the log "
            "as its training data was."
        )
    conversion = table.conversion_for(options, trained)
    missing = [item.name for item in logs.missing_from(conversion, trained)]
    return _Data(logs.features_of(conversion, trained), trained, conversion, missing)


def _facts(name: str, samples: int, data: _Data, tallies: dict[str, Tally]) -> dict[str, Any]:
    schema, findings = data.schema, data.conversion.findings if data.conversion else None
    titles = {item.name: schema.title_of(item) for item in schema.inputs} if schema else {}
    features = {titles.get(name, name): tally.summary() for name, tally in tallies.items()}
    for column, tally in tallies.items() if schema is None else ():
        if not tally.lengths and tally.numbers < tally.samples - (tally.blanks or 0):
            features[column].pop("range", None)  # Only some of its values look like numbers.
    facts = {"data": name, "samples": samples, "features": features}
    if findings and findings.bad_rows:
        facts |= {"bad_rows": findings.bad_rows, "first_bad_row": findings.first_bad_row}
    return facts
