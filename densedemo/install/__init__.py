"""Installers for what pip cannot install by itself."""
