"""Callbacks for Keras's `model.fit`."""
