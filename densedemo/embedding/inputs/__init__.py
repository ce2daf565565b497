"""From what an `Embedding` layer is given to requests, and from the answers to its outputs."""
