"""Works out a job's memory and traffic without allocating a table, and places tables by them.

| Job | Modules |
|---|---|
| Measuring a model and its keys | `model_size`, `sampling` |
| Turning those into bytes | `traffic`, `memory` |
| Choosing placements, and giving them to an engine | `planner`, `costs`, `placement` |
| `densedemo plan` | `sizing`, `cluster`, `forecast`, `report` |
| Guarding a run | `memory_check`, `balance` |

The folder is optional. The rest of the package reaches it only through `plugin`.
"""
