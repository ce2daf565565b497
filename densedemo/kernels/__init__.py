"""Three sets of kernels with one meaning: native C++, CUDA, and portable TensorFlow ops.

`interface.py` says what a set does, `choice.py` picks one, and `conformance/` holds each to NumPy.
"""

KERNEL_CHOICES = ("auto", "native", "cuda", "portable")
