"""From data files to the tensors that a model takes."""
