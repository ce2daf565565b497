"""What a checkpoint holds of a model and of its optimizer, and under which names."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Protocol, runtime_checkable

import keras

from densedemo.arrays import Array
from densedemo.checkpoint.format.manifest import Manifest
from densedemo.embedding.anchor import without_anchors
from densedemo.embedding.engine import Engine
from densedemo.embedding.table import Initializer, Table
from densedemo.errors import DenseDemoError
from densedemo.kernels.rules import Rule
from densedemo.layers.seeds import seeds_of


class Accumulator(Protocol):
    """The gradients of rows that wait between two micro-batches."""

    def read_rows(self) -> dict[str, Array]:
        """A collective that gives the first process all of them, as named arrays."""

    def write_rows(self, arrays: Mapping[str, Array]) -> None:
        """Takes this process's share of what `read_rows` gave, on any number of workers."""


@runtime_checkable
class Optimizer(Protocol):
    """What checkpoints need of a `densedemo.Optimizer`.

    Attributes:
        names_rule: whether its user chose the rule. If not, it takes a checkpoint's.
    """

    rule: Rule
    names_rule: bool
    built: bool

    @property
    def micro_batches(self) -> int:
        """How many batches make one update."""

    @property
    def accumulator(self) -> Accumulator | None: ...

    def prepare(self, variables: Sequence[keras.Variable], engine: Engine) -> None:
        """Allocates the state of these weights and of their tables, unless it is there."""

    def prepare_table(self, table: Table, engine: Engine) -> None:
        """Allocates the state of one table, unless it is there."""

    def take_rule(self, name: str) -> None:
        """Changes the rule. The optimizer must not be built yet."""

    def batches_taken(self) -> int:
        """Returns the number of batches so far, with micro-batches and skipped steps."""

    def state_variables(self) -> dict[str, keras.Variable]:
        """Returns by name all of its state that does not lie beside the tables' rows."""


def dense_weights(model: keras.Model) -> dict[str, keras.Variable]:
    """Returns a model's weights by `<layer>/<weight>`, with `#<n>` after a name that has come before."""
    if not model.built:
        raise DenseDemoError("the model has no weights yet. Call it on a batch first.")
    weights = {}
    seen = Counter[str]()
    for weight in without_anchors(model.weights):
        name = "/".join(weight.path.split("/")[-2:])
        weights[f"{name}#{seen[name]}" if seen[name] else name] = weight
        seen[name] += 1
    return weights


def variable_groups(
    model: keras.Model, optimizer: Optimizer | None
) -> dict[str, dict[str, keras.Variable]]:
    """Returns the variables that a checkpoint stores as the arrays `<group>/<name>`."""
    groups = {"weights": dense_weights(model)}
    if optimizer:
        groups["optimizer"] = optimizer.state_variables()
        groups["seeds"] = {str(i): seed for i, seed in enumerate(seeds_of(model))}
    return groups


def keras_config(model: keras.Model) -> dict[str, object] | None:
    """Returns the JSON from which an export rebuilds the model, or None if Keras cannot describe it."""
    with suppress(TypeError, ValueError, NotImplementedError):
        config = keras.saving.serialize_keras_object(model)
        config.pop("compile_config", None)
        return json.loads(json.dumps(config, allow_nan=False))
    return None


def notes_on_streams(engine: Engine, tables: Sequence[Table]) -> dict[str, dict[str, int]]:
    """Returns the note on tables whose initial values came with an earlier restore, and not from the seed."""
    streams = {}
    for table in tables:
        stream = engine.catalog.initializer_of(table).stream
        if stream != Initializer.of(engine.seed, table.name, 0).stream:
            streams[table.name] = stream
    return {"streams": streams} if streams else {}


def initializers_in(manifest: Manifest) -> dict[str, Initializer]:
    """Returns, by table, what the keys without a row read when the checkpoint was saved."""
    streams = manifest.notes.get("streams", {})
    initializers = {}
    for table in manifest.tables:
        is_normal = table.initializer == "normal"
        seeded = Initializer.of(manifest.seed, table.name, table.init_scale, is_normal)
        initializers[table.name] = replace(seeded, stream=streams.get(table.name, seeded.stream))
    return initializers
