#!/usr/bin/env bash
# Installs what MPI, the Horovod build and the tests need from Debian's packages, or prints the command.
set -euo pipefail

packages=()
need() { command -v "$1" >/dev/null || packages+=("${@:2}"); }
need mpiexec openmpi-bin
need mpicxx libopenmpi-dev
need c++ g++
need cmake cmake
if command -v dpkg >/dev/null; then # for the tests of --allocator
    for package in libjemalloc2 libtcmalloc-minimal4; do
        dpkg -s "$package" >/dev/null 2>&1 || packages+=("$package")
    done
fi
if [ "${2:-}" = --browser ]; then
    need chromium chromium
fi
if [ "${1:-}" = --tests ]; then
    need shellcheck shellcheck
    need pkill procps
    if [ "$(id -u)" = 0 ]; then # only root can make hosts, and run Slurm on them
        need ip iproute2
        need sbatch slurm-client slurmctld slurmd
    fi
fi
[ ${#packages[@]} -gt 0 ] || exit 0

sudo=()
[ "$(id -u)" = 0 ] || sudo=(sudo -n)
if command -v apt-get >/dev/null && "${sudo[@]}" true 2>/dev/null &&
    "${sudo[@]}" apt-get update -qq &&
    "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "${packages[@]}"; then
    exit 0
fi
echo "Some system packages are missing. On Debian or Ubuntu, run this and try again:" >&2
echo "    sudo apt-get update && sudo apt-get install ${packages[*]}" >&2
exit 1
