"""Saving and restoring a model.

`manager` decides when to save and what to keep, for the runners, for `api` and for the callback of `fit`.
It has `saving` write a checkpoint, `finding` choose a whole one, and `restoring` give that to a model.
`contents` says what a checkpoint holds, and `format/` how that lies on disk.
"""
