"""The pods of `run_ps` that have a model, beside the chief."""
