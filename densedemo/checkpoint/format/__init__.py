"""Checkpoints and table files on disk, as docs/checkpoint-format.md describes them. It needs no TensorFlow.

Three modules touch a checkpoint's file system: `storage` reads and writes the bytes of one file, `folder`
lists, renames and removes whole checkpoints, and `held` keeps files open while a job may remove them.
"""
