"""The chief's role. It hands batches to the workers, and holds the dense weights between rounds."""
