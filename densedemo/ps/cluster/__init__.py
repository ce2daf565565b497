"""The pods of a job: who they are, how they start and call each other, and which are still alive."""
