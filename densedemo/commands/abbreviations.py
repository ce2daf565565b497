"""Keeps each abbreviation that version 0.1.0 accepted, whatever flags are added later.

argparse takes any unique prefix of a flag, so a new `--table_type` would make `plan --table`
ambiguous in scripts that work today. Such prefixes are written out before argparse sees them.
"""

from collections.abc import Sequence

# By subcommand. A new flag does not belong here: that would take abbreviations from the others.
_RELEASED_FLAGS = {
    "": "help version",
    "gen-data": """help filename global_batch_size iter_num slot_num nnz_per_slot vocabulary_size
        table_sizes num_floats distribution labels seed device""",
    "split-data": "help filename split_num save_prefix",
    "convert": "help",
    "convert criteo": "help output skip_bad_rows id_column buckets_per_slot labels",
    "convert movielens": "help output skip_bad_rows",
    "convert table": """help output skip_bad_rows label categorical numeric multi_valued weight
        list_separator header id_column buckets_per_slot""",
    "inspect": "help header_only json",
    "plan": """help workers runner json data_filename data_splited data_filename_prefix
        use_synthetic_data global_batch_size slot_num nnz_per_slot eval_filename eval_fraction
        eval_negatives shuffle eval_batch_size model embedding_vec_size num_dense_layers dense_units
        bottom_mlp top_mlp combiner num_factors layers vocabulary_size max_vocabulary_size_per_gpu
        optimizer learning_rate embedding_learning_rate lr_schedule warmup_steps decay_steps beta1
        beta2 epsilon epochs steps stop_at_iter eval_every target_metric seed device num_devices
        engine table_device kernels precision xla run_eagerly inter intra allocator affinity
        dgx_a100 transport profile memory_limit_gb timeout verbose output_dir log_every
        initial_weights initial_table final_weights checkpoint_dir save_steps save_minutes
        keep_checkpoints keep_best resume init_from""",
    "predict": "help model data_filename output batch_size device table_device kernels",
    "export": "help model output",
    "export-table": "help table output",
    "bench": "help output_dir repeats only baseline tolerance timeout peer_python",
    "doctor": "help device timeout",
    "build-kernels": "help any_cpu",
    "install-horovod": "help gpu source",
}


def expand(words: Sequence[str]) -> list[str]:
    """The arguments of the `densedemo` command, with the released abbreviations written out."""
    command, expanded = "", list(words)
    for position, word in enumerate(words):
        if word == "--":  # what follows is no flag
            break
        if word.startswith("--"):
            prefix, equals, value = word[2:].partition("=")
            flags = [f for f in _RELEASED_FLAGS.get(command, "").split() if f.startswith(prefix)]
            if len(flags) == 1:
                expanded[position] = f"--{flags[0]}{equals}{value}"
        elif command in ("", "convert") and not word.startswith("-"):  # these have subcommands
            command = f"{command} {word}".strip()
    return expanded
