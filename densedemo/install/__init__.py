"""Installs what pip cannot, and checks an installation."""
