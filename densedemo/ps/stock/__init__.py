"""Parameter servers as stock TensorFlow has them, which `run_ps --tf` compares with."""
