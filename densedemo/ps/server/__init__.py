"""The server's role. It holds shards of the tables and a slice of the dense weights, and knows no model."""
