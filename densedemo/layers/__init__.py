"""The dense pieces of recommendation models, and the collectives that let a layer see the global batch.

Stored models name these classes by their modules, so a class must stay in its file.
"""
