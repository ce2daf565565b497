"""The program behind the `run_*` modules.

| Job | Modules |
|---|---|
| The flags | `config`, `parser` |
| From flags to a job | `job`, which calls `data` and `optimizer` |
| Starting from a checkpoint | `resume`, `inherited_flags` |
| Training | `loop`, `progress`; `pods` has the other roles of `run_ps` |
| What a run prints and records | `terminal`, `history`, `record`, `profile` |
"""
