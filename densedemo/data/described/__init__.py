"""Logs whose features and labels go by name: their recipe, their conversion and their columns."""
