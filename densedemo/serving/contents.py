"""Fills the folder of an export or of an update."""

from pathlib import Path

from densedemo.checkpoint import provenance
from densedemo.checkpoint.format.reader import Checkpoint
from densedemo.data.converters.conversion import Options as Inputs
from densedemo.data.format.datafile import DataFile
from densedemo.embedding.engine import Engine
from densedemo.errors import DenseDemoError
from densedemo.files import scratch_folder
from densedemo.serving import drift, updates, warm_up
from densedemo.serving.external.tables import ExternalTables
from densedemo.serving.manifest import ROWS, Manifest
from densedemo.serving.options import Options
from densedemo.serving.saved_model import ServedModel
from densedemo.serving.scoring import open_files
from densedemo.training.inputs.logs import LogCopies


def write(
    engine: Engine, checkpoint: Checkpoint, older: Checkpoint | None, options: Options, folder: Path
) -> list[str]:
    """Writes a checkpoint's model, or the update to it from an `older` one. Returns lines about it."""
    if older:
        updates.check_same_model(older, checkpoint)
    logs = LogCopies(engine.comm)
    samples = _open_samples(engine, logs, checkpoint, options.samples) if options.samples else None
    served = ServedModel(engine, checkpoint, options)
    manifest = Manifest(step=checkpoint.manifest.step, state=served.state.version)
    tables, lines = served.state.tables, []
    if isinstance(tables, ExternalTables) and not older:
        manifest.tables = tables.write(folder / ROWS)
    if options.quantize and not (older and options.is_external):
        with scratch_folder(folder.parent) as scratch:
            exact = served.state_in(None)
            if isinstance(exact.tables, ExternalTables):
                exact.tables.write(scratch / "exact")
            lines += drift.report(served, exact, samples, options.samples)
            del exact
    if older:
        manifest.since, changes = served.state.write_update(folder, older, served.fingerprint())
        manifest.tables = changes.layouts
        first_lines = [
            f"It updates the model of {manifest.since}: {changes.changed:,} rows are new or changed, and "
            f"{changes.gone:,} are gone."
        ]
    else:
        lines += [warm_up.write(served, samples, folder)] if samples else []
        manifest.signatures, first_lines = served.write(folder)
    manifest.write(folder)
    return first_lines + lines


def _open_samples(engine: Engine, logs: LogCopies, checkpoint: Checkpoint, name: str) -> DataFile:
    """Returns a data file, or the converted copy of a log, whose keys are those of the model."""
    file, *_ = open_files(engine.comm, logs, Inputs([name]), provenance.schema_of(checkpoint))
    provenance.check_same_keys(checkpoint, file.schema, provenance.ids_digest(file.raw_ids()), name)
    if not file.samples:
        raise DenseDemoError(f"{name} has no samples.")
    return file
