"""Engines store tables and move their rows: ours, the stock baseline, and NVIDIA's."""
