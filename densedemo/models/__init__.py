"""Keras models that know nothing of parallelism, one file each. `catalog.py` finds them.

The parser reads their flags before TensorFlow may be loaded, so they import Keras in `build`.
"""
