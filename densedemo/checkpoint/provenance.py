"""What a checkpoint notes of its data, and which other data may be used with it."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field

import msgspec

from densedemo.arrays import Array
from densedemo.checkpoint.format.reader import Checkpoint
from densedemo.data import compatibility
from densedemo.data.batches.base import Batches
from densedemo.data.format.stored_schema import schema_from_json, schema_to_json
from densedemo.data.schema import Schema
from densedemo.data.statistics.reference import Reference
from densedemo.errors import DenseDemoError
from densedemo.files import Location


@dataclass(frozen=True, eq=False)
class TrainedOn:
    """The data that a checkpoint's rows were trained on.

    Attributes:
        samples: how many distinct samples the run had trained on, if that is known.
        reference: the figures of its features, which older checkpoints lack.
    """

    checkpoint: Location
    name: str
    schema: Schema
    ids_digest: str | None
    samples: int = 0
    reference: Reference = field(default_factory=dict)

    def with_common_versions(self, batches: Batches) -> Schema:
        """Returns the batches' schema with the key versions that both have. Having none is an error."""
        both = {f"the checkpoint {self.checkpoint}": self.schema, batches.name: batches.schema}
        return compatibility.with_common_key_versions(batches.schema, both)


def describe(batches: Batches, step: int) -> dict[str, object]:
    """Returns the note on its data for a checkpoint of this step."""
    return {
        "name": batches.name,
        "schema": schema_to_json(batches.schema),
        "order": batches.order,
        "position": divmod(step, max(batches.steps_per_epoch, 1)),
        "ids": ids_digest(batches.raw_ids),
        "samples": min(step, batches.steps_per_epoch) * batches.batch_size,
        "reference": msgspec.to_builtins(batches.reference),
    }


def trained_on(checkpoint: Checkpoint) -> TrainedOn | None:
    """Returns what that note says, or None if the checkpoint was saved without its data."""
    if not (note := checkpoint.manifest.notes.get("data")):
        return None
    schema, reference = (
        schema_from_json(note["schema"]),
        msgspec.convert(note.get("reference", {}), Reference),
    )
    # An older note has no count. The run's own is too high after several epochs.
    samples = note.get(
        "samples", checkpoint.manifest.step * note["order"].get("global_batch_size", 0)
    )
    return TrainedOn(checkpoint.path, note["name"], schema, note.get("ids"), samples, reference)


def schema_of(checkpoint: Checkpoint) -> Schema | None:
    """Returns the schema of the training data, or None if the checkpoint was saved without it."""
    trained = trained_on(checkpoint)
    return trained.schema if trained else None


def ids_digest(raw_ids: Mapping[str, Array]) -> str | None:
    """Returns a digest of the ids that a converter has renumbered, if there are any."""
    data = [part for ids in raw_ids.values() for part in (b"%d:" % len(ids), ids.tobytes())]
    return hashlib.sha256(b"".join(data)).hexdigest()[:16] if raw_ids else None


def check_same_batches(checkpoint: Checkpoint, batches: Batches, cure: str) -> None:
    """Refuses data in which the checkpoint's position would mean other samples."""
    saved = checkpoint.manifest.notes.get("data")
    if not saved:
        return
    changes = [
        _other_samples(batches.name, saved["name"])
        if name == "samples"
        else f"{name} was {saved['order'].get(name)} and is {value}"
        for name, value in batches.order.items()
        if saved["order"].get(name) != value
    ]
    if changes:
        raise DenseDemoError(
            f"the data has changed since {checkpoint.path}: {'; '.join(changes)}. {cure}"
        )
    inherit_key_versions(checkpoint, batches)


def inherit_key_versions(checkpoint: Checkpoint, batches: Batches) -> None:
    """Narrows the batches' key versions to the checkpoint's, which later checkpoints then note too.

    Rows keep the keys that they were trained on, even if the new data would suit another version.
    """
    if trained := trained_on(checkpoint):
        batches.schema = trained.with_common_versions(batches)


def check_same_keys(checkpoint: Checkpoint, schema: Schema, ids: str | None, name: str) -> None:
    """Refuses data whose keys and floats stand for other things than those that were trained on."""
    if not (trained := trained_on(checkpoint)):
        return
    compatibility.check_same_keys(schema, name, trained.schema, str(checkpoint.path))
    if ids != trained.ids_digest:
        if schema.holds_sequences:
            raise DenseDemoError(
                f"{name} has other items than {trained.name}, on which {checkpoint.path} was trained, "
                "and so other keys. To train on from it, --warm_start takes the rows by their ids."
            )
        raise DenseDemoError(
            f"{name} numbers other users or items than {trained.name}, on which {checkpoint.path} "
            "was trained. `densedemo export` gives a model that takes the raw ids."
        )


def _other_samples(name: str, saved_name: str) -> str:
    if name != saved_name:
        return f"the samples of {name} are not those of {saved_name} then"
    return (
        f"the samples of {name} are not those of then, as when a day has come that --where lets in"
    )
