"""What a case runs, apart from the runners. The peers' programs need only NumPy and their own library."""
