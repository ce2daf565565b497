#!/usr/bin/env bash
# horovodrun over Open MPI 4, also for root and small machines. Ctrl-C and SIGTERM save.
#   launch/horovodrun.sh -n 4 -f hosts -i eth0 python -m densedemo.run_sok_horovod --checkpoint_dir=ckpt
# shellcheck source=launch/common.sh
. "$(dirname "$0")/common.sh"

flags=(--mpi -np "$workers")
if [ -n "$hostfile" ]; then flags+=(--hostfile "$hostfile"); else flags+=(-H "localhost:$workers"); fi
if [ -n "$interface" ]; then
    flags+=(--network-interface "$interface")
    export OMPI_MCA_oob_tcp_if_include=$interface
fi
supervise horovodrun "${flags[@]}" "$@"
