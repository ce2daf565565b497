"""The way of gradients from the backward pass into the rows."""
