"""Builds, checks and times the CUDA core on a GPU, with no TensorFlow and no network."""
