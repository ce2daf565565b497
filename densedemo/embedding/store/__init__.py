"""Where rows are kept: the protocols of a store, the sharded store, and functions over any store."""
