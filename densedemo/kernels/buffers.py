"""Takes the flat buffers of an exchange apart by table, and puts them together, in stock ops.

`routing.py` describes the buffers.
"""

from collections.abc import Sequence

import tensorflow as tf

from densedemo.arrays import Tensor
from densedemo.comm import int64_ops
from densedemo.kernels.requests import Request
from densedemo.kernels.tables import TableShape


def by_table(flat: Tensor, sizes: Tensor) -> list[Tensor]:
    """Splits an exchanged buffer into one vector for each table. `sizes` is [workers, tables]."""
    workers, tables = sizes.shape
    if tables == 1:
        return [flat]
    pieces = int64_ops.split(flat, tf.reshape(sizes, [-1]), num=workers * tables)
    return [tf.concat(pieces[table::tables], axis=0) for table in range(tables)]


def by_worker(tensors: list[Tensor], counts: Tensor) -> Tensor:
    """Joins a tensor for each table, with `counts` rows for each worker, into an exchanged buffer."""
    workers, tables = counts.shape
    if workers == 1 or tables == 1:
        return tf.concat([tf.reshape(tensor, [-1]) for tensor in tensors], axis=0)
    columns = zip(tensors, tf.unstack(counts, axis=1), strict=True)
    pieces = [int64_ops.split(tensor, rows, num=workers) for tensor, rows in columns]
    return tf.concat([tf.reshape(p[w], [-1]) for w in range(workers) for p in pieces], axis=0)


def matrices(flat: Tensor, counts: Tensor, widths: list[int]) -> list[Tensor]:
    """Splits an exchanged buffer of vectors into one matrix for each table."""
    vectors = by_table(flat, counts * widths)
    return [tf.reshape(v, [-1, width]) for v, width in zip(vectors, widths, strict=True)]


def keys_in(counts: Tensor) -> Tensor:
    """Returns how many of each segment's words are keys, as a matrix [workers, tables]."""
    words, vectors = tf.unstack(counts, axis=1)
    return tf.where(tf.equal(words, vectors), words, words - vectors - 1)


def unpool(words: Tensor, vectors: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Returns one table's received keys, and the vector that each is part of. `counts` is [workers, 2, 1]."""
    sizes = counts[:, 0, 0], keys_in(counts)[:, 0], counts[:, 1, 0]
    first_word, first_key, first_vector = (tf.cumsum(each, exclusive=True) for each in sizes)
    word_counts, key_counts, vector_counts = sizes
    keys = tf.gather(words, tf.ragged.range(first_word, first_word + key_counts).values)
    sender = tf.repeat(tf.range(counts.shape[0], dtype=tf.int64), vector_counts)
    number = tf.range(tf.size(sender, tf.int64)) - tf.gather(first_vector, sender)
    is_pooled = tf.gather(tf.not_equal(word_counts, vector_counts), sender)
    split_at = tf.where(is_pooled, tf.gather(first_word + key_counts, sender) + number, 0)
    starts = tf.gather(first_key, sender) + tf.where(is_pooled, tf.gather(words, split_at), number)
    places = tf.searchsorted(starts, tf.range(tf.size(keys, tf.int64)), "right", tf.int64) - 1
    return keys, tf.gather(vectors, places)


def join_by_table(requests: Sequence[Request], tensors: Sequence[Tensor]) -> list[Tensor]:
    """Joins a tensor for each request into one for each of their tables."""
    grouped: dict[TableShape, list[Tensor]] = {}
    for request, tensor in zip(requests, tensors, strict=True):
        grouped.setdefault(request.table, []).append(tensor)
    return [tf.concat(parts, 0) for parts in grouped.values()]
