"""Three sets of kernels with one meaning: native C++, CUDA, and portable TensorFlow ops.

`interface.py` says what a set does, and `shard.py` what it stores. `compiled/` and `portable/` implement
them, `choice.py` picks one for a job, and `conformance/` holds each to a NumPy reference.
"""

KERNEL_CHOICES = ("auto", "native", "cuda", "portable")
