"""Starts a changed model from what fits of a checkpoint."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import keras

from densedemo.arrays import Array
from densedemo.checkpoint import provenance, restoring, vocabularies
from densedemo.checkpoint.api import DataSource
from densedemo.checkpoint.contents import dense_weights
from densedemo.checkpoint.finding import open_checkpoint
from densedemo.checkpoint.format.reader import Checkpoint
from densedemo.checkpoint.key_origins import KeyOrigins
from densedemo.data.compatibility import check_same_times
from densedemo.data.renumbering import UNKNOWN, has_item_ids, keys_among
from densedemo.data.schema import TIMES, Schema
from densedemo.embedding.anchor import tables_of
from densedemo.embedding.context import current
from densedemo.embedding.store.protocol import Store
from densedemo.embedding.table import Table
from densedemo.files import Location, Name
from densedemo.kernels.shard import ShardRows
from densedemo.layers import preprocessing
from densedemo.layers.sampled_softmax import SampledSoftmax
from densedemo.runtime import watchdog
from densedemo.runtime.scopes import outside_scopes
from densedemo.training.inputs import feeding, key_checks
from densedemo.training.inputs.key_sources import features_by_table
from densedemo.training.optimizer import Optimizer
from densedemo.training.shifted_inputs import shifted_weights

_WEIGHTS = "weights/"  # The names of a checkpoint's dense weights begin with this.


@dataclass
class WarmStart:
    """What became of each table and layer. Printing it gives the lists.

    Attributes:
        taken: from the checkpoint at `path`.
        fresh: the model's that keep their initial values, each with the reason.
        unused: the checkpoint's that the model lacks.
    """

    path: Location
    taken: list[str] = field(default_factory=list)
    fresh: dict[str, str] = field(default_factory=dict)
    unused: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        fresh = [f"{name} ({reason})" for name, reason in self.fresh.items()]
        lists = {
            f"Taken from {self.path}": self.taken,
            "Not taken, and starting afresh": fresh,
            "Not taken, as the model lacks them": self.unused,
        }
        return "\n".join(
            f"{title}: {', '.join(names) or 'nothing'}" for title, names in lists.items()
        )


def warm_start(
    path: Name,
    model: keras.Model,
    optimizer: Optimizer | None = None,
    *,
    data: DataSource | None = None,
) -> WarmStart:
    """Gives a new model those tables and layers of a checkpoint that it has too. Every process calls this.

    They go by name, so name the layers yourself. A layer is taken whole or not at all. One that takes
    the features side by side starts afresh if they have changed places, even where its shape is the same.

    Args:
        optimizer: rows keep their state, if it is of the same kind. Its step count and the dense weights'
            state start afresh.
        data: the Reader that the model will train on. If the checkpoint was saved with one too, a table
            whose keys have changed their meaning is refused, and nothing is taken. Sequences may have
            other items than before: those that stay keep their vectors, without optimizer state.

    Example:
        densedemo.save("yesterday", model, optimizer, data=data)
        print(densedemo.warm_start("yesterday", model, optimizer, data=data))
    """
    engine = current().engine
    current().finish_saving()
    if current().engine is engine:
        current().drain(afresh=True)
    comm = engine.comm
    checkpoint = open_checkpoint(comm, path)
    report = WarmStart(checkpoint.path)
    new_keys = comm.collectively(lambda: _new_keys(checkpoint, data))
    of_items = _tables_of_items(model, data.batches.schema) if data and new_keys is not None else []
    tables = comm.collectively(lambda: _tables_to_take(checkpoint, model, of_items, report))
    by_id = {table.name: tables.pop(table.name) for table in of_items if table.name in tables}
    comm.collectively(lambda: vocabularies.check_same_by_name(checkpoint, model))
    trained = comm.collectively(lambda: provenance.trained_on(checkpoint))
    if data and trained:
        taken = list(tables.values())
        comm.collectively(lambda: key_checks.check_meanings(trained, model, taken, data.batches))
        provenance.inherit_key_versions(checkpoint, data.batches)
        if data.batches.schema.item_times and feeding.may_read(model, TIMES):
            names = data.batches.name, str(checkpoint.path)
            comm.collectively(
                lambda: check_same_times(data.batches.schema, names[0], trained.schema, names[1])
            )
    old_schema = trained.schema if trained else None
    new_schema = data.batches.schema if data else None
    shifted = shifted_weights(model, checkpoint.manifest, old_schema, new_schema)
    # These have a count for each key.
    softmaxes = (
        each for each in preprocessing.layers_in(model) if isinstance(each, SampledSoftmax)
    )
    shifted |= {
        id(weight) for each in softmaxes if each.table in of_items for weight in each.weights
    }
    weights = comm.collectively(lambda: _weights_to_take(checkpoint, model, shifted, report))
    restoring.keep_placements(engine, checkpoint.manifest, tables.values())
    if optimizer:
        optimizer.prepare(model.trainable_weights, engine)
        for info in checkpoint.manifest.tables:
            table = tables.get(info.name)
            if table and info.state and info.state != engine.catalog.state_of(table):
                report.fresh[f"the optimizer state of table {info.name}"] = "it was of another kind"

    def read_checkpoint() -> None:
        restoring.read_rows(engine, checkpoint, tables, with_state=True)
        if new_keys is not None:
            _read_by_id(engine.store, checkpoint, by_id, new_keys)
        for name, array in checkpoint.arrays(_WEIGHTS):
            if name in weights:
                weights[name].assign(array)
        preprocessing.after_loading(model)

    with watchdog.phase("restoring a checkpoint"):
        comm.collectively(lambda: outside_scopes(read_checkpoint))
    current().state_of(KeyOrigins).note_restored(tables.values(), checkpoint, warn=not data)
    return report


def _new_keys(checkpoint: Checkpoint, data: DataSource | None) -> Array | None:
    """Returns the data's key for each of the checkpoint's, if both have sequences, and of other items."""
    saved, given = dict(checkpoint.arrays("data/")), data.batches.raw_ids if data else {}
    if not (has_item_ids(saved) and has_item_ids(given)):
        return None
    return (
        None
        if provenance.ids_digest(saved) == provenance.ids_digest(given)
        else keys_among(given, saved)
    )


def _tables_of_items(model: keras.Model, schema: Schema) -> list[Table]:
    """Returns the tables that have a row for each item of these sequences."""
    looked_up = [table for table, places in features_by_table(model, schema).items() if any(places)]
    ranked = [
        each.table for each in preprocessing.layers_in(model) if isinstance(each, SampledSoftmax)
    ]
    return list(dict.fromkeys([*looked_up, *ranked]))


def _read_by_id(
    store: Store, checkpoint: Checkpoint, tables: Mapping[str, Table], new_keys: Array
) -> None:
    """Gives the items that are still there their vectors, under their new keys."""
    infos = checkpoint.manifest.tables
    for table in tables.values():
        store.clear(table)
    for number, keys, matrices in checkpoint.rows(
        only={i for i, t in enumerate(infos) if t.name in tables}
    ):
        stays = (keys >= 0) & (keys < len(new_keys))
        stays[stays] = new_keys[keys[stays]] != UNKNOWN
        store.insert(
            tables[infos[number].name], ShardRows(new_keys[keys[stays]], [matrices[0][stays]])
        )
        watchdog.progressed()


def _tables_to_take(
    checkpoint: Checkpoint, model: keras.Model, by_id: Sequence[Table], report: WarmStart
) -> dict[str, Table]:
    """Returns, by name, the model's tables that can take their saved rows. `report` notes the rest."""
    manifest = checkpoint.manifest
    taken = {}
    numbers = {info.name: number for number, info in enumerate(manifest.tables)}
    for table in tables_of(model.weights):
        title = f"table {table.name}"
        number = numbers.pop(table.name, None)
        if number is None:
            report.fresh[title] = "new"
        elif (width := manifest.tables[number].width) != table.width:
            report.fresh[title] = f"its width was {width}"
        elif table in by_id:
            report.taken.append(f"{title} (the vectors, by their items' ids)")
            taken[table.name] = table
        elif not restoring.has_room(table, checkpoint, number):
            report.fresh[title] = "it had keys that it has no row for"
        else:
            report.taken.append(title)
            taken[table.name] = table
    report.unused += [f"table {name}" for name in numbers]
    return taken


def _weights_to_take(
    checkpoint: Checkpoint, model: keras.Model, shifted: set[int], report: WarmStart
) -> dict[str, keras.Variable]:
    """Returns, by name, the dense weights of the layers that fit. `report` notes the rest.

    `shifted` has the ids of the weights whose inputs have changed places.
    """
    weights = dense_weights(model)
    saved_shapes = {
        array.name.removeprefix(_WEIGHTS): array.shape
        for array in checkpoint.manifest.arrays
        if array.name.startswith(_WEIGHTS)
    }
    saved = _by_layer(saved_shapes)
    wanted = _by_layer({name: weight.shape for name, weight in weights.items()})
    taken: dict[str, keras.Variable] = {}
    for layer, shapes in wanted.items():
        if shapes != saved.get(layer):
            report.fresh[f"layer {layer}"] = "its shape has changed" if layer in saved else "new"
        elif any(id(weights[name]) in shifted for name in shapes):
            report.fresh[f"layer {layer}"] = "its inputs have shifted"
        else:
            report.taken.append(f"layer {layer}")
            taken |= {name: weights[name] for name in shapes}
    report.unused += [f"layer {layer}" for layer in saved if layer not in wanted]
    return taken


def _by_layer(shapes: Mapping[str, Sequence[int]]) -> dict[str, dict[str, tuple[int, ...]]]:
    """Groups the shapes of weights by the layer, which is the first part of a weight's name."""
    layers: dict[str, dict[str, tuple[int, ...]]] = defaultdict(dict)
    for name, shape in shapes.items():
        layers[name.split("/")[0]][name] = tuple(shape)
    return dict(layers)
