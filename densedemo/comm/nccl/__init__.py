"""Collectives from GPU to GPU by NCCL, as TensorFlow ops."""
