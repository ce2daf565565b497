"""The native and the CUDA kernels, through the TensorFlow ops of `csrc/ops`."""
