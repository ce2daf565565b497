"""Facts about this host, and its tuning. Nothing here imports TensorFlow."""
