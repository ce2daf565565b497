"""Programs that time a part of a step in TensorFlow, and what they share with those of the peers."""
