"""What a run prints and records. These listen to the training loop."""
