"""Runs a checkpoint's model over files, on all workers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa
import tensorflow as tf

from densedemo import console
from densedemo.arrays import Array, Nest
from densedemo.checkpoint import provenance, state
from densedemo.checkpoint.format.parts import Checkpoint
from densedemo.data.compatibility import check_has_features
from densedemo.data.converters.conversion import Options
from densedemo.data.converters.table import convert_like
from densedemo.data.features import Renumbered
from densedemo.data.format.datafile import DataFile, is_data_file, open_data_file
from densedemo.data.paths import expand
from densedemo.data.samples import Samples
from densedemo.data.schema import Schema
from densedemo.embedding.engine import Engine
from densedemo.errors import DenseDemoError, SharedError
from densedemo.files import local_path, refuse_overwrite
from densedemo.layers.retrieval import retrieval_layer_of
from densedemo.runtime import watchdog
from densedemo.runtime.group import ProcessGroup
from densedemo.serving import own_files, trained
from densedemo.serving.outputs import TOWER_OUTPUTS, named_labels, named_outputs, with_blank_inputs
from densedemo.serving.score_files import score_file
from densedemo.training.inputs.logs import Logs
from densedemo.training.inputs.tensors import as_batch
from densedemo.training.trainer import Trainer

Outputs = dict[str, Array]
Append = Callable[[pa.Table], None]
_RESERVED = ("probability", "logit", "output", "label")  # an id column of such a name gets a suffix


def score(
    engine: Engine,
    checkpoint: Checkpoint,
    model: str | None,
    data: Options,
    batch_size: int,
    items: bool = False,
    by_key: bool = False,
) -> int:
    """Writes a row of scores for each sample, and returns the count of rows. It is a collective.

    Args:
        model: the name of the function that builds the model, if the checkpoint alone does not give it.
        data: the data files or logs to score, how to read logs, and the file to write.
        items: write a row with each item's vector instead.
        by_key: let such a row do without the item's id.
    """
    comm, logs = engine.comm, Logs(engine.comm)
    with watchdog.phase("checking a checkpoint"):
        comm.collectively(lambda: checkpoint.verify(comm.process_index, comm.process_count))
    schema = provenance.schema_of(checkpoint)
    files = [] if schema else _open_files(comm, logs, data, None)
    rebuilt = comm.collectively(
        lambda: trained.rebuild(comm, checkpoint, schema or files[0].schema, model)
    )
    layer = retrieval_layer_of(rebuilt.model)
    if items and not layer:
        raise SharedError("--item_vectors needs a two-tower model, such as dssm.")
    item_tower = item_id = None  # named features let the files have the item's columns alone
    if items and layer and layer.item_features and schema and schema.named:
        item_tower = schema.only(layer.item_features)
        item = next(f for f in schema.features if f.name == layer.item_features[0])
        item_id = item.column or item.name
    files = files or _open_files(comm, logs, data, item_tower or schema, item_id)

    def check_files() -> None:
        for file in files:
            if item_tower and file.schema.named:
                check_has_features(file.schema, file.path, item_tower, str(checkpoint.path))
            else:
                digest = provenance.ids_digest(file.raw_ids())
                provenance.check_same_keys(checkpoint, file.schema, digest, file.path)
        if items and not by_key:
            _check_has_ids(files[0])

    comm.collectively(check_files)
    state.read(engine, checkpoint, rebuilt.model, None, same_rows=False)
    scorer = _Scorer(comm, rebuilt, schema, files, batch_size, is_one_tower=bool(item_tower))
    kind = own_files.ITEM_VECTORS if items else own_files.SCORES
    with ExitStack() as stack:

        def open_output() -> Append:
            if not comm.is_first:
                return lambda rows: None
            return stack.enter_context(score_file(local_path(data.output), kind))

        write = scorer.write_items if items else scorer.write_scores
        return write(comm.collectively(open_output), data.output)


def _open_files(
    comm: ProcessGroup,
    logs: Logs,
    data: Options,
    schema: Schema | None,
    usual_id: str | None = None,
) -> list[DataFile]:
    """Opens the files to score in the order given, also if they are a set of shards. It is a collective.

    Logs are converted as `schema` says, which only named features allow. They keep `usual_id` as their
    id column, unless `data` names another.
    """

    def plan() -> list[str]:
        paths = expand(data.inputs)
        refuse_overwrite(data.output, paths)
        if schema and schema.named and not any(map(is_data_file, paths)):
            options = replace(data, inputs=paths, output="", id_column=data.id_column or usual_id)

            def convert(output: str) -> None:
                convert_like(replace(options, output=output), schema)

            return [logs.copy_of(paths, (options, schema), convert)]
        if data.where or data.id_column:
            raise DenseDemoError(
                "--where and --id_column are for logs, which a model of named features reads as they "
                "are. For data files, give them to `densedemo convert`."
            )
        return paths

    def open_all() -> list[DataFile]:
        files = [open_data_file(path) for path in paths]
        for file in files:
            if bool(file.schema.id_column) != bool(files[0].schema.id_column):
                raise DenseDemoError(
                    f"only one of {files[0].path} and {file.path} has an id column. Score them apart."
                )
        return files

    paths = comm.collectively(plan)
    logs.make_copies()
    files = comm.collectively(open_all)
    if len({tuple(view) for view in comm.gather(lambda: [f.content_id for f in files])}) > 1:
        raise SharedError("the workers see different data. Give all of them the same files.")
    return files


def _check_has_ids(file: DataFile) -> None:
    if file.schema.is_converted and not (file.schema.id_column or file.raw_ids()):
        raise DenseDemoError(
            f"{file.path} has its items' keys, and not their ids. Give the log itself, or convert it "
            "with --id_column and the item's column. --by_key writes the keys alone."
        )


@dataclass(frozen=True)
class _Scorer:
    """Runs a model over files. Every process calls its methods, and only the first gets rows to write.

    Attributes:
        schema: that of the training data, if the checkpoint has it.
        is_one_tower: whether the files may lack the inputs of the model's other tower.
    """

    comm: ProcessGroup
    rebuilt: trained.Trained
    schema: Schema | None
    files: Sequence[DataFile]
    batch_size: int
    is_one_tower: bool

    def write_scores(self, append: Append, title: str) -> int:
        """Writes each sample's id, its scores, and those of its labels that all files have."""
        raw_ids, written = self.comm.collectively(self.files[0].raw_ids), 0
        names = [set(named_labels(f.schema.no_samples(), f.schema)) for f in self.files]
        in_all = set.intersection(*names)
        for file, samples, scores in self._outputs(_one_number_each, title):
            labels = named_labels(samples, file.schema)
            scores |= {name: labels[name] for name in labels if name in in_all}
            ids = _id_columns(samples, self.files[0].schema, raw_ids, written, scores)
            append(pa.table(ids | scores))
            written += len(samples["keys"])
        return written

    def write_items(self, append: Append, title: str) -> int:
        """Writes each item's vector once, from its last row. The first process holds them all."""
        raw_ids, schema = self.comm.collectively(self.files[0].raw_ids), self.files[0].schema
        parts: list[pa.Table] = []
        for _, samples, outputs in self._outputs(_item_vectors, title):
            width = outputs["item"].shape[1]
            vectors = pa.FixedSizeListArray.from_arrays(outputs["item"].ravel(), width)
            columns = {"key": outputs["item_key"], "vector": vectors}
            ids = _id_columns(samples, schema, raw_ids, 0, columns)
            parts.append(pa.table({n: ids[n] for n in ids if n not in ("row", "user")} | columns))
            if sum(map(len, parts[1:])) > len(parts[0]):
                parts = [_last_of_each(parts, bool(schema.buckets))]
        if not parts:
            return 0
        append(items := _last_of_each(parts, bool(schema.buckets)))
        return len(items)

    def _outputs(
        self, choose: Callable[[Outputs], Outputs], title: str
    ) -> Iterator[tuple[DataFile, Samples, Outputs]]:
        """Yields each global batch with the chosen outputs, in the first process alone."""
        comm, size = self.comm, self.batch_size
        spans = [
            (file, start, min(start + size, file.samples))
            for file in self.files
            for start in range(0, max(file.samples, 1), size)
        ]

        def own_slices() -> Iterator[Nest]:
            index, count = comm.process_index, comm.process_count
            for file, start, stop in spans:
                bounds = (start + (stop - start) * i // count for i in (index, index + 1))
                x = as_batch(file.read(slice(*bounds)), file.schema)[0]
                yield with_blank_inputs(x, self.schema) if self.schema and self.is_one_tower else x

        predictions = Trainer(self.rebuilt.model).predict(own_slices())
        total = sum(file.samples for file in self.files)
        with console.progress(total, " samples", title) if comm.is_first else nullcontext() as bar:
            for number, (output, _, _) in enumerate(predictions):
                file, start, stop = spans[number]
                tensors = tf.nest.map_structure(tf.constant, output)
                named = named_outputs(tensors, self.rebuilt.gives_logits, self.schema)
                joined = {}
                for name, array in choose({name: named[name].numpy() for name in named}).items():
                    if parts := comm.gather_arrays(array, first_only=True):
                        joined[name] = np.concatenate(parts)
                comm.collectively(partial(_check_finite, joined, file, start))
                if bar is not None:
                    yield file, file.read(slice(start, stop), with_ids=True), joined
                    bar.update(stop - start)
                if stop == file.samples:
                    file.close()


def _one_number_each(outputs: Outputs) -> Outputs:
    """Returns the outputs as float32 vectors. Of a two-tower model, it keeps only the score."""
    if set(outputs) >= TOWER_OUTPUTS:
        outputs = {"score": outputs["score"]}
    for name, values in outputs.items():
        if values.shape[1:] not in ((), (1,)):
            raise SharedError(
                f"predict needs a model with one number a sample, and {name} has {values.shape[1:]}. "
                "Use `densedemo export`."
            )
    return {name: values.astype(np.float32).reshape(-1) for name, values in outputs.items()}


def _item_vectors(outputs: Outputs) -> Outputs:
    return {name: outputs[name] for name in ("item_key", "item")}


def _last_of_each(parts: list[pa.Table], shares_keys: bool) -> pa.Table:
    """Returns the last row of each item. Where buckets give several one key, their ids tell them apart."""
    rows = pa.concat_tables(parts)
    names = [name for name in rows.column_names if name != "vector"] if shares_keys else ["key"]
    numbers = [str(i) for i in range(len(names))]  # an id column may be called "place"
    items = (
        rows.select(names).rename_columns(numbers).append_column("place", [np.arange(len(rows))])
    )
    places = items.group_by(numbers).aggregate([("place", "max")])["place_max"]
    return rows.take(np.sort(places.to_numpy()))


def _check_finite(outputs: Outputs, file: DataFile, start: int) -> None:
    for values in outputs.values():
        if len(places := np.argwhere(~np.isfinite(values))):
            raise DenseDemoError(
                f"the model's output for sample {start + places[0, 0]:,} of {file.path} is not "
                "finite. Check that sample's floats for huge values."
            )


def _id_columns(
    samples: Samples, schema: Schema, raw_ids: Outputs, first_row: int, beside: Mapping[str, object]
) -> dict[str, Array | pa.Array]:
    """Returns the columns that say which sample a row is. Their names are not among those `beside`."""
    keys = samples["keys"]
    if raw_ids:
        return {
            schema.title_of(feature): raw_ids[feature.rule.array][keys[:, slot, 0]]
            for slot, feature in enumerate(schema.features)
            if isinstance(feature.rule, Renumbered)
        }
    if not (name := schema.id_column):
        return {"row": np.arange(first_row, first_row + len(keys))}
    ends = np.concatenate([[0], np.cumsum(samples["ids"].lengths)]).astype(np.int32)
    texts = pa.StringArray.from_buffers(
        len(keys), pa.py_buffer(ends), pa.py_buffer(samples["ids"].keys)
    )
    return {f"{name}_id" if name in (*_RESERVED, *beside) else name: texts}
