#!/bin/bash
# Usage: guest.sh COLL_SUITE [MPI MPIRUN LMNGR_RUN MPI_CASES]
# Everything that needs RDMA devices, for one boot of tests/guest-run.
set -euo pipefail
suite=$1
here=$(dirname "$0")

packets() {
    cat "/sys/class/infiniband/$1/ports/1/hw_counters/sent_pkts"
}

# Proving a connection takes a few packets; the rest is data.
on_both_rails() {
    local first second began=$SECONDS
    first=$(packets rxe0) second=$(packets rxe1)
    "$@"
    first=$(($(packets rxe0) - first)) second=$(($(packets rxe1) - second))
    echo "rxe0 sent $first packets and rxe1 $second, in $((SECONDS - began)) s"
    ((first > 200 && second > 200))
}

with_usual_lock_limit() {
    prlimit --memlock=$((8 << 20)) setpriv --bounding-set -ipc_lock "$@"
}

export LMNGR_TCP_INTERFACES=lo
export LMNGR_TRANSPORTS=shm,verbs
on_both_rails "$suite" --ranks 4 --nodes 2,2 --rounds 30 --bytes 300000 --verbose
on_both_rails "$suite" --ranks 6 --nodes 3,1,2 --order shuffled --seed 2 --rounds 30 --bytes 200000
on_both_rails with_usual_lock_limit "$suite" --ranks 3 --nodes 2,1 --order cyclic --seed 3 --rounds 30 --bytes 600000 \
    --verbose
LMNGR_TRANSPORTS=verbs on_both_rails "$suite" --ranks 5 --seed 4 --rounds 30 --bytes 200000

if (($# > 1)); then
    # Links start on the host's network here, and move to verbs.
    export LMNGR_TRANSPORTS=shm,verbs,p2p LMNGR_VERBS_TRIAL=0
    TEST_STEPS=60 TEST_RARITY=200 on_both_rails "$here/../mpi/launch.sh" "$2" "$3" a,b,a,c \
        -e "4 ranks on 3 nodes, transports: shm,verbs$" "$4" "$5" random_mix
fi
