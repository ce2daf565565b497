"""The program behind the `run_*` modules: its flags, its loop, and what it prints and records."""
