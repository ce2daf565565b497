"""Streams a TFRecord file of `tf.train.Example`s, through TensorFlow's own reader and parser.

TensorFlow is imported only once such a file is met.
"""

import importlib
import os
import re
import sys
import threading
import unicodedata
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from densedemo import console
from densedemo.arrays import Tensor
from densedemo.data.names import folded
from densedemo.data.sources.layout import SAMPLE_ROWS
from densedemo.data.sources.listing import LogFile
from densedemo.data.sources.source import Source
from densedemo.data.sources.typed_source import Batch, TypedSource
from densedemo.errors import DenseDemoError
from densedemo.files import local_copy, scratch_for

if TYPE_CHECKING:
    import tensorflow

# A record has its length in eight bytes and a checksum in four. An Example begins with a line feed.
_FIRST_RECORD = re.compile(rb"(?s).{4}\0{4}.{4}\n|\0{8}\x29\x03\x98\x07")
_GZIP_OR_ZLIB = 47  # With this `wbits`, zlib goes by the stream's own header.
_BATCH_BYTES = 1 << 23
_FRAME_BYTES = 16  # around each record
_HOST = "/device:CPU:0"
_TYPES = {"int64_list": "int64", "float_list": "float32", "bytes_list": "string"}
_importing = threading.Lock()


def tfrecord_source(file: LogFile, start: bytes) -> Source | None:
    """Opens a file that begins with a record, plain or in one of the two compressions of TensorFlow."""
    with suppress(zlib.error):
        stream = zlib.decompressobj(_GZIP_OR_ZLIB)
        unpacked = stream.decompress(start, 64)
        is_empty = stream.eof and not (unpacked or stream.unused_data)
        if _FIRST_RECORD.match(unpacked) or is_empty:
            compression = "GZIP" if start.startswith(b"\x1f\x8b") else "ZLIB"
            return TFRecordSource(file, None if is_empty else compression)
        return None
    return TFRecordSource(file, "") if _FIRST_RECORD.match(start) else None


class TFRecordSource(TypedSource):
    """A TFRecord file. Each feature is a column of lists, which is empty where a record lacks it.

    The file has no schema, so its header has the features of the first records, in the order of their
    names. Any other is searched for when it is asked for. Without `compression`, the file is empty.
    """

    unit = "record"

    def __init__(self, file: LogFile, compression: str | None) -> None:
        super().__init__(file)
        self._compression = compression
        self._types: dict[str, str | None] = {}  # None for a feature that has had no type so far
        self._record_bytes = 1
        if compression is not None:
            sample = self._first_records()
            self._note_types(sample)
            self._record_bytes += sum(map(len, sample)) // max(len(sample), 1)
        self.header = sorted(name for name, kind in self._types.items() if kind)
        self.width = len(self.header)

    def _inner_name(self, name: str, thorough: bool) -> str | None:
        def known() -> str | None:
            alike = (n for n, kind in self._types.items() if kind and folded(n) == folded(name))
            return name if self._types.get(name) else next(alike, None)

        if thorough and not known():
            # Only a record with each ASCII word of the name, in any case, is worth parsing.
            words = re.findall(
                rb"[!-~]+", unicodedata.normalize("NFC", name).lower().encode(errors="replace")
            )
            for batch in self._records(self._rows_at_once()):
                self._note_types(
                    r for r in batch.numpy() if all(map(r.lower().__contains__, words))
                )
                if known():
                    break
        return known()

    def _note_types(self, records: Iterable[bytes]) -> None:
        from google.protobuf.message import DecodeError

        for record in records:
            try:
                features = _tensorflow().train.Example.FromString(record).features.feature
            except DecodeError as error:
                raise self._no_examples(error) from error
            for name in features:
                kind = _TYPES.get(features[name].WhichOneof("kind"))
                self._types[name] = self._types.get(name) or kind

    def _batches(
        self, columns: Sequence[int], span: range | None, most_rows: int
    ) -> Iterator[Batch]:
        tf = _tensorflow()
        names = {column: self.name_of(column) for column in columns}
        wanted = {name: tf.io.RaggedFeature(self._types[name]) for name in names.values()}
        before = done = 0
        for records in self._records(min(most_rows, self._rows_at_once())):
            with self._naming_faults(), tf.device(_HOST):
                parsed = tf.io.parse_example(records, wanted) if wanted else {}
                arrays = {column: _as_lists(parsed[name]) for column, name in names.items()}
            done = min(done + len(records) * self._record_bytes, self.file.size)
            yield Batch(arrays, before, len(records), done)
            before += len(records)

    def _rows_at_once(self) -> int:
        return max(_BATCH_BYTES // self._record_bytes, 1)

    def _first_records(self) -> list[bytes]:
        """Returns a sample of the records. Of a large file in a store, it fetches only the start."""
        sample = []
        if self.file.is_remote and self.file.size > _BATCH_BYTES:
            with scratch_for(self.path) as folder, suppress(_tensorflow().errors.OpError):
                (folder / "start").write_bytes(self.file.start(_BATCH_BYTES))
                for record in self._dataset(folder / "start", 1).take(SAMPLE_ROWS):
                    sample += list(record.numpy())
        return sample or [
            r for batch in islice(self._records(SAMPLE_ROWS), 1) for r in batch.numpy()
        ]

    def _records(self, count: int) -> Iterator[Tensor]:
        """Yields the records, so many at a time. TensorFlow reads only local files."""
        tf, read = _tensorflow(), 0
        with local_copy(self.path) as path, self._naming_faults():
            for records in self._dataset(path, count):
                with tf.device(_HOST):
                    read += int((tf.strings.length(records).numpy() + _FRAME_BYTES).sum())
                yield records
            # TensorFlow takes a cut for the file's end, if it falls into the first bytes of a record.
            if read != (_unpacked_size(path) if self._compression else path.stat().st_size):
                raise self._corrupt("its last record is not whole")

    def _dataset(self, path: Path, count: int) -> "tensorflow.data.Dataset":
        tf = _tensorflow()
        with tf.device(_HOST):
            name = os.fsencode(path.absolute())
            return tf.data.TFRecordDataset(name, self._compression, 1 << 20).batch(count)

    @contextmanager
    def _naming_faults(self) -> Iterator[None]:
        errors = _tensorflow().errors
        try:
            yield
        except errors.InvalidArgumentError as error:
            raise self._no_examples(error.message) from error
        except errors.OpError as error:
            raise self._corrupt(error.message) from error

    def _corrupt(self, reason: str) -> DenseDemoError:
        return DenseDemoError(
            f"the TFRecord file {self.path} is cut short or corrupt ({_reason(reason)}). Copy it again."
        )

    def _no_examples(self, reason: object) -> DenseDemoError:
        return DenseDemoError(
            f"{self.path} has a record that is no tf.train.Example, or a feature whose type differs from "
            f"record to record ({_reason(reason)}). Write each feature with one type."
        )


def _unpacked_size(path: Path) -> int | None:
    """Returns the bytes in one or more compressed streams, or None if the last does not end."""
    size, stream = 0, zlib.decompressobj(_GZIP_OR_ZLIB)
    with open(path, "rb") as file, suppress(zlib.error):
        while packed := (stream.unused_data if stream.eof else stream.unconsumed_tail) or file.read(
            1 << 16
        ):
            stream = zlib.decompressobj(_GZIP_OR_ZLIB) if stream.eof else stream
            size += len(stream.decompress(packed, _BATCH_BYTES))
        return size if stream.eof else None
    return None


def _as_lists(ragged: Tensor) -> pa.ListArray:
    """Returns a ragged tensor as Arrow's lists. Bytes cross as one buffer, and not as a string each."""
    tf, values = _tensorflow(), ragged.values
    if values.dtype == tf.string:
        ends = np.append(0, np.cumsum(tf.strings.length(values).numpy())).astype(np.int32)
        buffers = [None, pa.py_buffer(ends), pa.py_buffer(tf.strings.reduce_join(values).numpy())]
        items = pa.Array.from_buffers(pa.binary(), len(ends) - 1, buffers)
    else:
        items = pa.array(values.numpy())
    return pa.ListArray.from_arrays(ragged.row_splits.numpy().astype(np.int32), items)


def _reason(error: object) -> str:
    """Returns TensorFlow's message without the names of its ops."""
    return " ".join(
        re.sub(r"\{\{.*?\}\}|\[\[.*|\[Op:.*|=== Source.*", "", str(error), flags=re.DOTALL).split()
    )


def _tensorflow() -> ModuleType:
    """Returns TensorFlow. In a command that has not loaded it, it is loaded quietly and without GPUs."""
    with _importing:
        if "tensorflow" not in sys.modules:
            os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
            with console.held_stderr():
                importlib.import_module("tensorflow").config.set_visible_devices([], "GPU")
    return sys.modules["tensorflow"]
