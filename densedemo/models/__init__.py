"""The built-in models, one to a file. They know nothing of parallelism, and `catalog.py` finds them.

Their flags are read before TensorFlow may be loaded, so they import Keras inside `build`.
"""
