"""Keras models that know nothing of parallelism. They use the public API and nothing else."""
