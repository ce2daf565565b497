"""The pods of a job with parameter servers: how they call each other, and who is still there."""
