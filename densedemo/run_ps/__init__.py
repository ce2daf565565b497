"""The runner for parameter servers. Every pod runs it, and takes its role from TF_CONFIG."""
