"""Checkpoints and table files on disk (docs/checkpoint-format.md). No TensorFlow."""
