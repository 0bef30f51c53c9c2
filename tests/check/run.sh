#!/bin/bash
# Usage: run.sh MPI MPIRUN LMNGR_CHECK SPOILER healthy|faults|rails
set -euo pipefail
mpi=$1 mpirun=$2 check=$3 spoiler=$4
launch() { "$(dirname "$0")/../mpi/launch.sh" "$mpi" "$mpirun" "$@"; }

healthy() {
    local ranks=a,b,a
    [[ $mpi == openmpi ]] || ranks=a,b # MPICH never yields its core
    launch "$ranks" -e 'ranks on 2 nodes' -e '^transports: .*(p2p|verbs)' -e '^reduce_scatter_block( +[0-9.]+/[0-9.]+){2}$' \
        -e '^ireduce_scatter_block( +right){2}$' -e '^Nothing failed' -e '^LMNGR_FORWARD=[a-z]' "$check" -m 64
}

spoilt() {
    local how=$1
    shift
    launch 2 "$@" env SPOIL="$how" LD_PRELOAD="$spoiler" "$check" --largest 64 --timeout "${LIMIT:-60}"
}

faults() {
    local output
    spoilt slow -e '^Nothing failed' -e '^LMNGR_FORWARD=(.*,)?scan:(0|32)-128:nodes=1(,|$)'
    output=$(spoilt erratic -e '^Nothing failed')
    [[ ! $output =~ [=,]scan:(0|32)-128 ]]
    launch 2 -e 'on 1 node; ranks outnumber cores$' -e '^Ranks outnumber cores' -e '^LMNGR_FORWARD=auto$' \
        taskset -c "$(grep -Po 'Cpus_allowed_list:\s*\K\d+' /proc/self/status)" \
        env SPOIL=slow LD_PRELOAD="$spoiler" "$check" --largest 64
    export LAUNCH_FAILS=1
    spoilt wrong -e '^FAILED: scan of 64 bytes gave a wrong result on rank 1' -e 'Remedy: leave it to the host' \
        -e '^FAILED: iscan of 8 bytes gave a wrong result' -e '^LMNGR_FORWARD=(.*,)?scan,(.*,)?iscan$'
    LIMIT=4 spoilt endless -e '^FAILED: .* did not end within 4 s' -e '^LMNGR_FORWARD=all'
    launch 1 -e '^FAILED: the job has only one rank' "$check"
    launch 1 -e 'largest is 1G; give from 8' "$check" -m 1G
}

# The second rail of node b gets a link-local address, which the IPv4 address of node a cannot talk to.
rails() {
    LMNGR_TRANSPORTS=shm,verbs launch a,b,c -e '^transports: shm,verbs|^transports: verbs' \
        -e '^rail rxe0:1 works between 3 of 3 pairs' -e '^rail rxe1:1 works between 3 of 3 pairs' -e '^Nothing failed' \
        "$check" -m 8
    # shellcheck disable=SC2016 # Each rank's shell expands it.
    LAUNCH_FAILS=1 LMNGR_VERBS_TIMEOUT=2 launch a,b -e '^rail rxe0:1 works between 1 of 1' \
        -e '^FAILED: rail rxe1:1 of localhost \(a\) does not reach rxe1:1 of localhost \(b\)' \
        -e 'Remedy: .*LMNGR_VERBS_DEVICES' -e '^LMNGR_FORWARD=' \
        bash -c '[[ $LMNGR_NODE_ID == a ]] || export LMNGR_VERBS_GID_INDEX=1,0; exec "$0" -m 8' "$check"
}

"$5"
