"""One suite that holds every set of kernels to a NumPy reference. It needs only NumPy."""
