"""Makes the steps of `model.fit` and `model.evaluate` those of the whole job."""
