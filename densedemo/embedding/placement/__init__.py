"""Who holds which rows, one file a kind, and the planner that chooses. Nothing here imports TensorFlow.

`csrc/common/placement.h` tells the kernels the same rules.
"""
