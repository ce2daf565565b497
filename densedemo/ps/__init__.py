"""Training on parameter servers. It is a plug-in, and nothing outside this folder knows of pods.

| Job | Modules |
|---|---|
| Plugging in | `plugin` has the hooks, `flags` the flags, and `roles` gives each pod its engine and driver |
| `run_ps` | `runner`, and `evaluator` for that role |
| Reaching other pods | `cluster/`, `communicator`, `messages`, `packing` |
| The chief | `chief/` takes the place of a `Trainer`'s steps, and hands batches out through `queue` |
| A worker | `worker` |
| A server | `server/` |
| The model's state on servers | `engine` and `remote_shard` for the rows, `dense` for the other weights |
| Comparisons | `stock/` is `--tf`, and `straggler` has the models of a benchmark |
"""
