"""The way of keys from a layer to their owners, and of vectors and gradients between the two."""
