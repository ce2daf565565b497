"""Training: the step, the loop, evaluation, weights, and the record of a run."""
