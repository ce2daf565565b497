"""Turns the errors of a cache, which reach Python as TensorFlow's, into our own."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import tensorflow as tf

from densedemo.errors import DenseDemoError


@contextmanager
def explaining_caches() -> Iterator[None]:
    """Raises the error of a cache that is too small, or of its disk, without TensorFlow's words around it."""
    try:
        yield
    except tf.errors.InvalidArgumentError as error:
        if found := re.search(
            r"densedemo's cache: (.*?\.)(?: \[Op:.*)?$", error.message, re.MULTILINE
        ):
            raise DenseDemoError(found[1]) from error
        raise
