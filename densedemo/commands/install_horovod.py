"""Build and install Horovod against the TensorFlow of this environment."""

from densedemo.install.horovod import add_arguments, run

__all__ = ["add_arguments", "run"]
