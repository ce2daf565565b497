"""Which placement each table gets. The kinds of placement are in kernels/placement.py."""
