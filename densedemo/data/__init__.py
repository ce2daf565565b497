"""Data files, the tools that make them, and the batch reader. Nothing here imports TensorFlow."""
