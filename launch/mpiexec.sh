#!/usr/bin/env bash
# Open MPI's mpiexec, with the flags that root and small machines need. Ctrl-C and SIGTERM save.
#   launch/mpiexec.sh -n 4 -f hosts -i eth0 python -m densedemo.run_sok_mpi --checkpoint_dir=ckpt
# shellcheck source=launch/common.sh
. "$(dirname "$0")/common.sh"

flags=(-n "$workers" --oversubscribe --bind-to none)
if [ -n "$hostfile" ]; then flags+=(--hostfile "$hostfile"); fi
if [ -n "$interface" ]; then
    flags+=(--mca btl_tcp_if_include "$interface" --mca oob_tcp_if_include "$interface")
fi
for name in $(compgen -e); do # other hosts get these variables
    case $name in
    PATH | PYTHONPATH | LD_LIBRARY_PATH | CUDA_VISIBLE_DEVICES | DENSEDEMO_* | NCCL_* | HOROVOD_* | TF_* | KERAS_*) flags+=(-x "$name") ;;
    esac
done
supervise mpiexec "${flags[@]}" "$@"
