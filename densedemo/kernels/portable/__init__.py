"""The kernels in stock TensorFlow ops: the fallback on any device."""
