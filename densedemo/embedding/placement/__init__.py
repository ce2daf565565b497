"""Who holds which rows, one file a kind. `csrc/common/placement.h` says the same to the kernels."""
