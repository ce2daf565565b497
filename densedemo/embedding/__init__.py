"""Sharded embedding tables: the layer, the exchange, storage and updates."""
