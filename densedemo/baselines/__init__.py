"""Stock TensorFlow and NVIDIA's SOK behind the same interface as our engine, to compare with."""
