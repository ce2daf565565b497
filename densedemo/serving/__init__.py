"""Using a checkpoint after training: scoring files, and exporting a SavedModel."""
