"""Imports TensorFlow, with the settings that must be made beforehand."""

import inspect
import logging
import os
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from densedemo.errors import DenseDemoError
from densedemo.runtime.host import onednn


def load_tensorflow(verbose: bool) -> None:
    """Imports TensorFlow and Keras. Whatever the user set in the environment wins."""
    onednn.choose()
    os.environ.setdefault("KERAS_BACKEND", "tensorflow")
    if not verbose:
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    with nullcontext() if verbose else held_stderr():
        import keras
        import numpy as np
        import tensorflow as tf
    if not verbose:
        tf.get_logger().setLevel(logging.ERROR)
        warnings.filterwarnings("ignore", module="(tensorflow|keras|horovod)")
    if keras.backend.backend() != "tensorflow":
        raise DenseDemoError(
            f"Keras runs on {keras.backend.backend()} here. Set KERAS_BACKEND=tensorflow."
        )
    # Newer Keras hands NumPy a `copy=None`, which NumPy 1 refuses, and does not ask for NumPy 2.
    needs_numpy_2 = "copy" in inspect.signature(keras.Variable.__array__).parameters
    if needs_numpy_2 and np.__version__.startswith("1."):
        raise DenseDemoError(
            f"Keras {keras.__version__} does not work with NumPy {np.__version__}. With TensorFlow 2.16 "
            "or 2.17, run: pip install 'keras==3.9.*'. With a newer one: pip install 'numpy>=2'."
        )


@contextmanager
def held_stderr() -> Iterator[None]:
    """Hides what is written to stderr in the block, unless the block raises an unexpected exception.

    TensorFlow's C++ code logs some lines before it reads the log level.
    """
    sys.stderr.flush()
    original = os.dup(2)
    with tempfile.TemporaryFile() as held:
        os.dup2(held.fileno(), 2)
        try:
            yield
        except Exception as error:
            if not isinstance(error, DenseDemoError):
                held.seek(0)
                os.write(original, held.read())
            raise
        finally:
            sys.stderr.flush()
            os.dup2(original, 2)
            os.close(original)
