"""The one training step: `gradients.compute_gradients` and then `update.Update`."""
