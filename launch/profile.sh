#!/usr/bin/env bash
# Records a command under Nsight Systems, with all the workers that it starts on this host.
#   launch/profile.sh mpiexec -n 2 python -m densedemo.run_sok_mpi --steps=20
# NSYS names the nsys program, and PROFILE_OUTPUT the report (default: profile, for profile.nsys-rep).
set -euo pipefail

if [ $# -eq 0 ]; then
    echo "usage: $0 COMMAND..." >&2
    exit 2
fi
nsys=${NSYS:-nsys}
if ! command -v "$nsys" >/dev/null; then
    echo "$nsys was not found. Install Nsight Systems, or point NSYS to its nsys." >&2
    exit 1
fi
trace=nvtx
if nvidia-smi -L >/dev/null 2>&1; then trace=nvtx,cuda; fi
output=${PROFILE_OUTPUT:-profile}
echo "Afterwards: $nsys stats --report nvtx_sum $output.nsys-rep" >&2
exec "$nsys" profile --trace="$trace" --sample=none --cpuctxsw=none --force-overwrite=true \
    --output="$output" -- "$@"
