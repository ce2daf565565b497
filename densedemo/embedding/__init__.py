"""Sharded embedding tables. To follow a key from the layer to its row, read in this order:

layer.py             `Embedding.call` takes the keys of a batch
lookup/features.py   turns them into requests
anchor.py            hands those to the engine, and ties its answer to the gradient tape
engine.py            names the engine's parts: a lookup, a store and an updater
lookup/stages.py     sends each key to its owner, and its vector back
placement/           says which worker owns a key
store/sharded.py     holds the owner's rows
update/              keeps the gradients until the optimizer comes, and steps the rows
"""
