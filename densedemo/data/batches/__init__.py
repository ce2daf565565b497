"""Cuts data files into global batches, and gives each process its slice of them."""
