"""The commands that check a machine, and prepare it."""
