#!/bin/bash
# Usage: guest.sh TEST_FOLDER PART [MPI MPIRUN LMNGR_RUN MPI_CASES]
# What needs RDMA devices, for one boot of tests/guest-run. PART is suite, devices, or sanitized for a little of both.
set -euo pipefail
bin=$1
here=$(dirname "$0")
export PATH=$here:$PATH LMNGR_TCP_INTERFACES=lo LMNGR_TRANSPORTS=shm,verbs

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

suite() {
    on_both_rails "$bin/coll-suite" --ranks 6 --nodes 3,1,2 --order shuffled --seed 2 --rounds 30 --bytes 300000
    on_both_rails with_usual_lock_limit "$bin/coll-suite" --ranks 3 --nodes 2,1 --order cyclic --seed 3 --rounds 30 \
        --bytes 600000
    "$bin/net-calls"
    on_both_rails "$bin/coll-shrink" a_new_process
    DEATHS=1 "$bin/net-failures" killed forked too_early stopped what_was_sent
    LMNGR_TRANSPORTS=verbs on_both_rails "$bin/net-frames"
    (($# > 0)) || return 0
    # Messages start on the host's network here, and move to verbs.
    LMNGR_TRANSPORTS=shm,verbs,p2p LMNGR_VERBS_TRIAL=0 LMNGR_FORWARD=none TEST_STEPS=60 TEST_RARITY=200 \
        on_both_rails "$here/../mpi/launch.sh" "$1" "$2" a,b,a,c -e "4 ranks on 3 nodes, transports: shm,verbs$" \
        "$3" "$4" random_mix
}

# A rail that is cut needs another that stays whole, so a third device is added last.
devices() {
    "$bin/verbs-devices"
    /bin/ip -batch - <<<$'link add name net2 up type veth peer name net3\nlink set net3 up\naddress add 198.51.100.1/24 dev net2'
    rdma link add rxe2 type rxe netdev net2
    until grep -qs ':ffff:c633:' /sys/class/infiniband/rxe2/ports/1/gids/[0-7] &&
        grep -qs ACTIVE /sys/class/infiniband/rxe2/ports/1/state; do sleep 0.05; done
    "$bin/net-rails"
}

sanitized() {
    on_both_rails "$bin/coll-suite" --ranks 3 --nodes 2,1 --seed 5 --rounds 16 --bytes 300000
    LMNGR_TRANSPORTS=verbs "$bin/net-frames" break
    "$bin/verbs-devices" cancelled adapter_fails
}

"${@:2}"
