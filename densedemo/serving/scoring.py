"""Runs a checkpoint's model over files, on all workers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import tensorflow as tf

from densedemo import console
from densedemo.arrays import Array, Nest
from densedemo.checkpoint import provenance, restoring
from densedemo.checkpoint.format.reader import Checkpoint
from densedemo.data.compatibility import check_has_features
from densedemo.data.converters import table
from densedemo.data.converters.conversion import Options
from densedemo.data.features import Renumbered
from densedemo.data.format.datafile import DataFile, open_data_file
from densedemo.data.paths import expand
from densedemo.data.samples import Samples
from densedemo.data.schema import Schema
from densedemo.data.sources.listing import find_logs
from densedemo.data.texts import as_texts
from densedemo.embedding.engine import Engine
from densedemo.errors import DenseDemoError, SharedError
from densedemo.files import locate, refuse_overwrite
from densedemo.layers.retrieval import retrieval_layer_of
from densedemo.layers.sampled_softmax import sampled_softmax_of
from densedemo.runtime import watchdog
from densedemo.runtime.group import ProcessGroup
from densedemo.serving import output_files, trained
from densedemo.serving.options import DEFAULT_TOP_K
from densedemo.serving.outputs import TOWER_OUTPUTS, named_labels, named_outputs, with_blank_inputs
from densedemo.serving.recommendations import Recommender
from densedemo.training.inputs.logs import LogCopies, are_data_files
from densedemo.training.inputs.tensors import as_batch
from densedemo.training.trainer import Trainer

Outputs = dict[str, Array]
Scored = Iterator[tuple[DataFile, Samples, Outputs]]
_RESERVED = ("probability", "logit", "output", "label")  # an id column of such a name gets a suffix


def score(
    engine: Engine,
    checkpoint: Checkpoint,
    model: str | None,
    data: Options,
    batch_size: int,
    items: bool = False,
    by_key: bool = False,
    top_k: int | None = None,
) -> int:
    """Writes a row of scores for each sample, and returns the count of rows. It is a collective.

    Args:
        model: the name of the function that builds the model, if the checkpoint alone does not give it.
        data: the data files or logs to score, how to read logs, and the file to write.
        items: write a row with each item's vector instead.
        by_key: let such a row do without the item's id.
        top_k: how many rows a next-item model writes for each user.
    """
    comm, logs = engine.comm, LogCopies(engine.comm)
    with watchdog.phase("checking a checkpoint"):
        comm.collectively(lambda: checkpoint.verify(comm.process_index, comm.process_count))
    schema = provenance.schema_of(checkpoint)
    files = [] if schema else open_files(comm, logs, data, None)
    rebuilt = comm.collectively(
        lambda: trained.rebuild(comm, checkpoint, schema or files[0].schema, model)
    )
    layer = retrieval_layer_of(rebuilt.model)
    if items and not layer:
        raise SharedError("--item_vectors needs a two-tower model, such as dssm.")
    if sampled_softmax_of(rebuilt.model):
        files = files or open_files(comm, logs, data, schema)
        k = top_k or DEFAULT_TOP_K
        recommender = comm.collectively(lambda: Recommender(checkpoint, rebuilt.model, files, k))
        restoring.restore(engine, checkpoint, rebuilt.model, None, same_rows=False)
        return _recommend(comm, recommender, Trainer(rebuilt.model), files, batch_size, data.output)
    if top_k:
        raise SharedError("--top_k needs a next-item model, such as sasrec or hstu.")
    item_tower = item_id = None  # named features let the files have the item's columns alone
    if items and layer and layer.item_features and schema and schema.named:
        item_tower = schema.only(layer.item_features)
        item = next(f for f in schema.features if f.name == layer.item_features[0])
        item_id = item.column or item.name
    files = files or open_files(comm, logs, data, item_tower or schema, item_id)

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
    restoring.restore(engine, checkpoint, rebuilt.model, None, same_rows=False)
    output = locate(data.output)
    kind = output_files.ITEM_VECTORS if items else output_files.SCORES
    if output_files.is_parquet(output):  # for CSV, the first rows' names decide this
        comm.on_first(lambda: output_files.check_replaceable(output, kind))

    def run_model(slices: Iterator[Nest]) -> Iterator[Outputs]:
        if schema and item_tower:
            slices = (with_blank_inputs(x, schema) for x in slices)
        for prediction, _, _ in Trainer(rebuilt.model).predict(slices):
            tensors = tf.nest.map_structure(tf.constant, prediction)
            named = named_outputs(tensors, rebuilt.gives_logits, schema)
            arrays = {name: tensor.numpy() for name, tensor in named.items()}
            yield (
                {n: arrays[n] for n in ("item_key", "item")} if items else _one_number_each(arrays)
            )

    raw_ids = comm.collectively(files[0].raw_ids)
    scored = _scored_batches(comm, files, batch_size, run_model, title=data.output)
    rows = (_item_rows if items else _score_rows)(scored, files, raw_ids)
    return output_files.write_rows(output, kind, rows)


def _recommend(
    comm: ProcessGroup,
    recommender: Recommender,
    trainer: Trainer,
    files: Sequence[DataFile],
    batch_size: int,
    output: str,
) -> int:
    """Writes each user's best items, and returns the count of rows."""
    path, kind = locate(output), output_files.BEST_ITEMS
    comm.on_first(lambda: output_files.check_replaceable(path, kind, Recommender.COLUMNS))
    comm.on_first(recommender.warn_of_unknown_items)
    run_model = partial(recommender.run, trainer)
    scored = _scored_batches(comm, files, batch_size, run_model, output, recommender.renumbered)
    return output_files.write_rows(path, kind, (recommender.rows(*each[1:]) for each in scored))


def open_files(
    comm: ProcessGroup,
    logs: LogCopies,
    data: Options,
    schema: Schema | None,
    usual_id: str | None = None,
) -> list[DataFile]:
    """Opens the files to score in the order given, also if they are a set of shards. It is a collective.

    Logs are converted as `schema` says, which only named features allow. They keep `usual_id` as their
    id column, unless `data` names another.
    """

    def plan() -> list[str]:
        found = find_logs(data.inputs) if schema and schema.named else []
        paths = [file.path for file in found] or expand(data.inputs)
        if data.output:
            refuse_overwrite(data.output, paths)
        if schema and found and not are_data_files(found):
            options = replace(data, files=found, output="", id_column=data.id_column or usual_id)
            reading = options.encoding, options.column_names, options.skip_bad_rows
            settings = "to score", options.id_column, reading
            return [logs.converted(table.like(options, schema), settings)]
        if data.where or data.id_column:
            raise DenseDemoError(
                "--where and --id_column are for logs, which a model of named features reads as they "
                "are. For data files, give them to `densedemo convert`."
            )
        return list(map(logs.on_disk, paths))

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


def _scored_batches(
    comm: ProcessGroup,
    files: Sequence[DataFile],
    batch_size: int,
    run_model: Callable[[Iterator[Nest]], Iterator[Outputs]],
    title: str,
    prepare: Callable[[DataFile, Samples], Samples] = lambda _, samples: samples,
) -> Scored:
    """Yields each global batch with its outputs. Every process runs this, and only the first gets any.

    `run_model` yields the outputs for this process's slice of each batch.
    """
    spans = [
        (file, start, min(start + batch_size, file.samples))
        for file in files
        for start in range(0, max(file.samples, 1), batch_size)
    ]

    def own_slices() -> Iterator[Nest]:
        index, count = comm.process_index, comm.process_count
        for file, start, stop in spans:
            bounds = (start + (stop - start) * i // count for i in (index, index + 1))
            yield as_batch(prepare(file, file.read(slice(*bounds))), file.schema)[0]

    total = sum(file.samples for file in files)
    with console.progress(total, " samples", title) if comm.is_first else nullcontext() as bar:
        for outputs, (file, start, stop) in zip(run_model(own_slices()), spans, strict=True):
            joined = {}
            for name, array in outputs.items():
                if parts := comm.gather_arrays(array, to=0):
                    joined[name] = np.concatenate(parts)
            comm.collectively(partial(_check_finite, joined, file, start))
            if bar is not None:
                yield file, file.read(slice(start, stop), with_ids=True), joined
                bar.update(stop - start)
            if stop == file.samples:
                file.close()


def _score_rows(scored: Scored, files: Sequence[DataFile], raw_ids: Outputs) -> Iterator[pa.Table]:
    """Yields each sample's id, its scores, and those of its labels that all files have."""
    in_all = set.intersection(*(set(named_labels(f.schema.no_samples(), f.schema)) for f in files))
    first_row = 0
    for file, samples, scores in scored:
        labels = named_labels(samples, file.schema)
        scores |= {name: labels[name] for name in labels if name in in_all}
        yield pa.table(_id_columns(samples, files[0].schema, raw_ids, first_row, scores) | scores)
        first_row += len(samples["keys"])


def _item_rows(scored: Scored, files: Sequence[DataFile], raw_ids: Outputs) -> Iterator[pa.Table]:
    """Yields one table, which has each item's vector once, from the item's last row."""
    schema = files[0].schema
    parts: list[pa.Table] = []
    for _, samples, outputs in scored:
        width = outputs["item"].shape[1]
        vectors = pa.FixedSizeListArray.from_arrays(outputs["item"].ravel(), width)
        columns = {"key": outputs["item_key"], "vector": vectors}
        ids = _id_columns(samples, schema, raw_ids, 0, columns)
        parts.append(pa.table({n: ids[n] for n in ids if n not in ("row", "user")} | columns))
        if sum(map(len, parts[1:])) > len(parts[0]):
            parts = [_last_of_each(parts, bool(schema.buckets))]
    if parts:
        yield _last_of_each(parts, bool(schema.buckets))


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
    texts = as_texts(samples["ids"])
    return {f"{name}_id" if name in (*_RESERVED, *beside) else name: texts}
