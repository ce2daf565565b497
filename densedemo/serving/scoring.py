"""Runs a checkpoint's model over files, on all workers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from densedemo import console
from densedemo.checkpoint import provenance, state
from densedemo.checkpoint.format.parts import Checkpoint
from densedemo.data.datafile import DataFile
from densedemo.data.described.columns import labels_by_name
from densedemo.data.description import Description
from densedemo.data.interactions import raw_ids_of
from densedemo.data.samples import Samples
from densedemo.data.schema import Schema, check_has_features
from densedemo.embedding.engine import Engine
from densedemo.errors import DenseDemoError, SharedError
from densedemo.files import local_path
from densedemo.layers.retrieval import retrieval_layer_of
from densedemo.runtime import watchdog
from densedemo.serving import own_files, trained
from densedemo.serving.outputs import named_outputs, of_one_tower
from densedemo.serving.score_files import score_file
from densedemo.serving.scored_files import ScoredFiles
from densedemo.serving.table_ids import keys_are_ids
from densedemo.training.inputs.logs import Logs
from densedemo.training.inputs.tensors import as_batch
from densedemo.training.trainer import Trainer

Columns = dict[str, Any]
_RESERVED = ("probability", "logit", "output", "label")


def score(
    engine: Engine,
    checkpoint: Checkpoint,
    model: str | None,
    data: ScoredFiles,
    output: str,
    batch_size: int,
    items: bool = False,
    by_key: bool = False,
) -> int:
    """Returns the count of rows written.

    With `items`, a row is an item's vector. It has the item's id, unless `by_key` lets it do without.
    """
    comm, logs = engine.comm, Logs(engine.comm)
    with watchdog.phase("checking a checkpoint"):
        comm.collectively(lambda: checkpoint.verify(comm.process_index, comm.process_count))
    schema = trained.schema_of(checkpoint)
    whole = needed = schema.description if schema else None
    files = [] if whole else data.open(comm, logs, None, output)

    def check_keys() -> None:
        for file in files:
            if needed is not whole and needed and file.schema.description:
                check_has_features(file.schema.description, file.path, needed, str(checkpoint.path))
            else:
                digest = provenance.ids_digest(raw_ids_of(file))
                provenance.check_same_keys(checkpoint, file.schema, digest, file.path)

    comm.collectively(check_keys)
    rebuilt = comm.collectively(
        lambda: trained.rebuild(comm, checkpoint, schema or files[0].schema, model)
    )
    if items and not retrieval_layer_of(rebuilt.model):
        raise SharedError("--item_vectors needs a two-tower model, such as dssm.")
    if whole:
        layer, usual_id = retrieval_layer_of(rebuilt.model), None
        if items and layer and layer.item_features:
            needed = whole.only(layer.item_features)
            usual_id = next(
                f.column or f.name for f in whole.features if f.name == layer.item_features[0]
            )
        files = data.open(comm, logs, needed, output, usual_id)
        comm.collectively(check_keys)
    if items and not by_key:
        comm.collectively(lambda: _check_has_ids(files[0]))
    state.read(engine, checkpoint, rebuilt.model, None, same_rows=False)
    run = _Run(engine, rebuilt, whole, files, batch_size)
    kind = own_files.ITEM_VECTORS if items else own_files.SCORES
    with ExitStack() as stack:
        append: Any = comm.collectively(
            lambda: comm.is_first and stack.enter_context(score_file(local_path(output), kind))
        )
        return (run.write_items if items else run.write_scores)(append, output)


def _check_has_ids(file: DataFile) -> None:
    if not (file.schema.id_column or keys_are_ids(file.schema) or raw_ids_of(file)):
        raise DenseDemoError(
            f"{file.path} has its items' keys, and not their ids. Give the log itself, or convert it "
            "with --id_column and the item's column. --by_key writes the keys alone."
        )


@dataclass(frozen=True)
class _Run:
    engine: Engine
    rebuilt: trained.Trained
    description: Description | None  # of the training data
    files: Sequence[DataFile]
    batch_size: int

    def write_scores(self, append: Callable[[pa.Table], None], title: str) -> int:
        ids, done = self.engine.comm.collectively(lambda: raw_ids_of(self.files[0])), 0
        labels = [set(_labels(f.schema.no_samples(), f.schema)) for f in self.files]
        for file, samples, scores in self._outputs(_numbers, title):
            own = _labels(samples, file.schema)
            scores |= {name: own[name] for name in own if all(name in each for each in labels)}
            append(pa.table(_identities(samples, self.files[0], ids, done, scores) | scores))
            done += len(samples["keys"])
        return done

    def write_items(self, append: Callable[[pa.Table], None], title: str) -> int:
        """Each item once, as in its last row. The first process holds them all."""
        ids, parts = (
            self.engine.comm.collectively(lambda: raw_ids_of(self.files[0])),
            list[pa.Table](),
        )
        schema = self.files[0].schema
        buckets = self.description.buckets if self.description else None
        shares_keys = bool(buckets or schema.source.get("buckets_per_slot"))
        for _, samples, found in self._outputs(
            lambda named: {n: named[n] for n in ("item_key", "item")}, title
        ):
            vectors = pa.FixedSizeListArray.from_arrays(
                found["item"].ravel(), found["item"].shape[1]
            )
            columns = {"key": found["item_key"], "vector": vectors}
            names = _identities(samples, self.files[0], ids, 0, columns)
            parts.append(
                pa.table({n: c for n, c in names.items() if n not in ("row", "user")} | columns)
            )
            if sum(map(len, parts[1:])) > len(parts[0]):
                parts = [_last_of_each(parts, shares_keys)]
        if not parts:
            return 0
        append(items := _last_of_each(parts, shares_keys))
        return len(items)

    def _outputs(
        self, choose: Callable[[Columns], Columns], title: str
    ) -> Iterator[tuple[DataFile, Samples, Columns]]:
        """Every process goes through this, and the first is given each batch."""
        comm, size = self.engine.comm, self.batch_size
        runs = [
            (file, start, min(start + size, file.samples))
            for file in self.files
            for start in range(0, max(file.samples, 1), size)
        ]

        def own_slices() -> Iterator[Any]:
            index, count = comm.process_index, comm.process_count
            for file, start, stop in runs:
                bounds = (start + (stop - start) * i // count for i in (index, index + 1))
                x = as_batch(file.read(slice(*bounds)), file.schema)[0]
                yield of_one_tower(x, self.description) if self.description else x

        predictions = Trainer(self.rebuilt.model).predict(own_slices())
        total = sum(file.samples for file in self.files)
        with console.progress(total, " samples", title) if comm.is_first else nullcontext() as bar:
            for number, (output, _, _) in enumerate(predictions):
                file, start, stop = runs[number]
                tensors = tf.nest.map_structure(tf.constant, output)
                named = named_outputs(tensors, self.rebuilt.gives_logits, self.description)
                own = choose({name: tensor.numpy() for name, tensor in named.items()})
                parts = {
                    name: comm.gather_arrays(array, first_only=True) for name, array in own.items()
                }
                joined = {name: np.concatenate(each) for name, each in parts.items() if each}
                comm.collectively(partial(_check_finite, joined, file, start))
                if bar is not None:
                    yield file, file.read_with_ids(slice(start, stop)), joined
                    bar.update(stop - start)
                if stop == file.samples:
                    file.close()


def _numbers(outputs: Columns) -> Columns:
    """Of a two-tower model, its score."""
    outputs = {"score": outputs["score"]} if {"query", "item", "score"} <= set(outputs) else outputs
    for name, values in outputs.items():
        if values.shape[1:] not in ((), (1,)):
            raise SharedError(
                f"predict needs a model with one number a sample, and {name} has {values.shape[1:]}. Use "
                "`densedemo export`."
            )
    return {name: values.astype(np.float32).reshape(-1) for name, values in outputs.items()}


def _labels(samples: Samples, schema: Schema) -> Columns:
    if not (named := schema.description):
        return {"label": samples["labels"]} if schema.labels else {}
    by_name = labels_by_name(samples, named)
    return {
        f"{each.name}_label": by_name[each.name][:, 0].astype(
            np.float32 if each.is_real else np.uint8
        )
        for each in named.labels
    }


def _last_of_each(parts: list[pa.Table], shares_keys: bool) -> pa.Table:
    """Where buckets give several items one key, their ids tell them apart."""
    rows = pa.concat_tables(parts)
    names = [name for name in rows.column_names if name != "vector"] if shares_keys else ["key"]
    items = rows.select(names).rename_columns(by := [str(i) for i in range(len(names))])
    places = items.append_column("place", [np.arange(len(rows))]).group_by(by)
    return rows.take(np.sort(places.aggregate([("place", "max")])["place_max"].to_numpy()))


def _check_finite(outputs: Columns, file: DataFile, start: int) -> None:
    for values in outputs.values():
        for place, *_ in np.argwhere(~np.isfinite(values)):
            raise DenseDemoError(
                f"the model's output for sample {start + place:,} of {file.path} is not finite. Check "
                "that sample's floats for huge values."
            )


def _identities(
    samples: Samples, first: DataFile, raw_ids: dict[str, np.ndarray], done: int, beside: Columns
) -> Columns:
    keys = samples["keys"]
    if raw_ids:
        return {
            side: raw_ids[f"{side}_ids"][keys[:, i, 0]] for i, side in enumerate(("user", "item"))
        }
    if not (name := first.schema.id_column):
        return {"row": np.arange(done, done + len(keys))}
    ends = np.concatenate([[0], np.cumsum(samples["ids"].lengths)]).astype(np.int32)
    texts = pa.StringArray.from_buffers(
        len(keys), pa.py_buffer(ends), pa.py_buffer(samples["ids"].keys)
    )
    return {f"{name}_id" if name in (*_RESERVED, *beside) else name: texts}
