"""Runs a checkpoint's model over data files, on all workers."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from densedemo import console
from densedemo.checkpoint import provenance, state
from densedemo.checkpoint.directory import open_checkpoint
from densedemo.data.datafile import DataFile, open_data_file
from densedemo.data.interactions import raw_ids_of
from densedemo.data.paths import expand
from densedemo.embedding.engines.base import Engine
from densedemo.errors import DenseDemoError, SharedError
from densedemo.files import local_path, refuse_overwrite
from densedemo.serving import trained
from densedemo.serving.score_files import score_file
from densedemo.training.inputs.reader import as_batch
from densedemo.training.trainer import Trainer

_RESERVED = ("probability", "logit", "output", "label")


def score(
    engine: Engine,
    checkpoint_path: str,
    model: str | None,
    data: Sequence[str],
    output: str,
    batch_size: int,
) -> tuple[int, Path]:
    """Returns the count of samples, and the checkpoint that was used."""
    comm = engine.comm
    files = comm.collectively(lambda: _open(data, output))
    checkpoint = open_checkpoint(comm, checkpoint_path)

    def build() -> trained.Trained:
        for file in files:
            digest = provenance.ids_digest(raw_ids_of(file))
            provenance.check_same_keys(checkpoint, file.schema, digest, file.path)
        schema = trained.schema_of(checkpoint) or files[0].schema
        return trained.rebuild(comm, checkpoint, schema, model)

    if len({tuple(view) for view in comm.gather(lambda: [f.content_id for f in files])}) > 1:
        raise SharedError("the workers see different data. Give all of them the same files.")
    rebuilt = comm.collectively(build)
    state.read(engine, checkpoint, rebuilt.model, None, same_rows=False)
    runs = [
        (file, start, min(start + batch_size, file.samples))
        for file in files
        for start in range(0, max(file.samples, 1), batch_size)
    ]

    def own_slices() -> Iterator[Any]:
        index, count = comm.process_index, comm.process_count
        for file, start, stop in runs:
            bounds = (start + (stop - start) * i // count for i in (index, index + 1))
            yield as_batch(file.read(slice(*bounds)))[0]

    total, done = sum(file.samples for file in files), 0
    labelled = all(file.schema.labels for file in files)
    ids = comm.collectively(lambda: raw_ids_of(files[0]))
    with ExitStack() as stack:
        append = comm.collectively(
            lambda: comm.is_first and stack.enter_context(score_file(local_path(output)))
        )
        bar = stack.enter_context(console.progress(total, " samples", output)) if append else None
        for number, (own, _, _) in enumerate(Trainer(rebuilt.model).predict(own_slices())):
            file, start, stop = runs[number]
            if not isinstance(own, np.ndarray) or own.shape[1:] not in ((), (1,)):
                raise SharedError(
                    "predict needs a model with one number a sample. Use `densedemo export`."
                )
            parts = comm.gather_arrays(own.astype(np.float32).reshape(-1), first_only=True)
            comm.collectively(partial(_check_finite, parts, file, start))
            if append and bar is not None:
                samples = file.read_with_ids(slice(start, stop))
                columns = _identities(samples, files[0], ids, done)
                columns |= _scores(np.concatenate(parts), rebuilt.gives_logits)
                append(pa.table(columns | ({"label": samples["labels"]} if labelled else {})))
                bar.update(stop - start)
            done += stop - start
            if stop == file.samples:
                file.close()
    return total, checkpoint.path


def _open(data: Sequence[str], output: str) -> list[DataFile]:
    """In the order given, also if they are a set of shards."""
    files = [open_data_file(path) for path in expand(data)]
    refuse_overwrite(output, [file.path for file in files])
    for file in files:
        if bool(file.schema.id_column) != bool(files[0].schema.id_column):
            raise DenseDemoError(
                f"only one of {files[0].path} and {file.path} has an id column. Score them apart."
            )
    return files


def _check_finite(parts: list[np.ndarray], file: DataFile, start: int) -> None:
    for place in np.flatnonzero(~np.isfinite(np.concatenate([np.zeros(0), *parts]))):
        raise DenseDemoError(
            f"the model's output for sample {start + place:,} of {file.path} is not finite. Check "
            "that sample's floats for huge values."
        )


def _identities(
    samples: dict[str, Any], first: DataFile, raw_ids: dict[str, np.ndarray], done: int
) -> dict[str, Any]:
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
    return {f"{name}_id" if name in _RESERVED else name: texts}


def _scores(outputs: np.ndarray, are_logits: bool) -> dict[str, np.ndarray]:
    if not are_logits:
        return {"output": outputs}
    return {"probability": np.exp(-np.logaddexp(0, -outputs)), "logit": outputs}
