"""Imports TensorFlow, with the settings that must be made beforehand."""

import inspect
import logging
import os
import warnings
from contextlib import nullcontext

from densedemo.console import held_stderr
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
