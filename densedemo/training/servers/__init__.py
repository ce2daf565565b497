"""Training on parameter servers: the chief's queue of batches, and the workers that take from it."""
