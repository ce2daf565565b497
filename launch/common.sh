# shellcheck shell=bash disable=SC2034
# What mpiexec.sh and horovodrun.sh share: their options, and turning a signal into a save.
set -euo pipefail

# A script's `&` starts its command with SIGINT ignored, and bash cannot trap such a signal.
if [ -n "$(trap -p INT)" ] && [ "${restarted-}" != $$ ] && env --default-signal=INT true 2>/dev/null; then
    exec env --default-signal=INT restarted=$$ "$BASH" "$0" "$@"
fi

usage() {
    echo "usage: $0 -n WORKERS [-f HOSTFILE] [-i INTERFACE] COMMAND..." >&2
    exit 2
}

workers='' hostfile='' interface=''
while getopts n:f:i: option; do
    case $option in
    n) workers=$OPTARG ;;
    f) hostfile=$OPTARG ;;
    i) interface=$OPTARG ;;
    *) usage ;;
    esac
done
shift $((OPTIND - 1))
[[ $workers =~ ^[1-9][0-9]*$ && $# -gt 0 ]] || usage
if [ "$(id -u)" = 0 ]; then export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1; fi
if [ -n "$interface" ]; then export DENSEDEMO_INTERFACE=$interface NCCL_SOCKET_IFNAME=$interface; fi

# Open MPI answers SIGTERM and SIGINT by killing its ranks within two seconds, but only passes on
# SIGUSR1, which a worker takes as SIGTERM. A second Ctrl-C ends the job without saving.
ask() {
    if [ "$asked$1" = 130130 ] && [ $((SECONDS - asked_at)) -ge 2 ] ||
        ! pkill -USR1 --session "$job" --exact 'mpiexec|mpirun|orterun|prterun|prte'; then
        kill -TERM -- "-$job" 2>/dev/null || true
    fi
    [ -n "$asked" ] || asked=$1 asked_at=$SECONDS
}

supervise() {
    asked='' asked_at=0
    # Ctrl-C also ends a `| tee log`, and Open MPI would abort the save on the broken pipe.
    if [ -p /dev/stdout ]; then exec > >(exec setsid tee -p /dev/null); fi
    if [ -p /dev/stderr ]; then exec 2> >(exec setsid tee -p /dev/null >&2); fi
    setsid "$@" & # out of the terminal's reach
    job=$!
    # Ends the job should this script be killed.
    # shellcheck disable=SC2016
    setsid bash -c 'tail --pid="$1" -f /dev/null; kill -TERM -- "-$2"' - $$ "$job" &>/dev/null &
    local guard=$! status
    trap 'ask 130' INT
    trap 'ask 143' TERM HUP USR1
    while wait "$job" && status=0 || status=$?; kill -0 "$job" 2>/dev/null; do :; done
    wait "$job" && status=0 || status=$?
    kill -- "-$guard" 2>/dev/null || true
    if [ -n "$asked" ] && [ "$status" -gt 128 ]; then status=$asked; fi
    exit "$status"
}
