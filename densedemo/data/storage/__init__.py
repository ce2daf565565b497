"""How the bytes of data files are fetched from the operating system."""
