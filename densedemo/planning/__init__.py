"""The memory and traffic of a job, worked out without allocating a table."""
