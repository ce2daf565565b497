"""Who the workers are and how they talk. `launch` and `startup` load without TensorFlow."""
