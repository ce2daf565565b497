"""`Trainer`, `Optimizer`, the training step that they share, and the metrics."""
