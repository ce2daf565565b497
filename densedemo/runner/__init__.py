"""The program behind the `run_*` modules.

| Job | Modules |
|---|---|
| The flags | `config`, `parser`, `job_file` |
| From flags to a job | `job`, which calls `data` and `optimizer` |
| Starting from a checkpoint | `resume`, `inherited_flags` |
| Training | `program`, `loop`, `progress`; a plug-in's runner varies them through `topology` |
| What a run prints and records | `terminal`, `history`, `record`, `resolved`, `profile` |
"""
