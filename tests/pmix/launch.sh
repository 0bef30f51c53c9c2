#!/bin/bash
# launch.sh CASE: starts the programs that EXAMPLE and JOB name, as a user would.
set -euo pipefail
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_rmaps_base_oversubscribe=1
export OMPI_MCA_odls_base_sigkill_timeout=0 OMPI_MCA_hwloc_base_binding_policy=none OMPI_MCA_btl=self,vader
export LMNGR_TRANSPORTS=shm ASAN_OPTIONS=detect_leaks=0 # libpmix leaks

# expect STATUS WORDS COMMAND...
expect() {
    local output status=0
    output=$(timeout 120 "${@:3}" 2>&1 </dev/null) || status=$?
    [[ $status == "$1" && $output == *"$2"* ]] && return
    printf '%s\nexited with %s, not %s and "%s":\n%s\n' "${*:3}" "$status" "$1" "$2" "$output"
    exit 1
}

no_launcher() {
    expect 1 "no launcher started this process; start it with" "$EXAMPLE"
    expect 1 "speaks only the older PMI" env PMI_RANK=0 "$EXAMPLE"
    expect 0 "refused 3" "$JOB" arguments
    if ldd "$EXAMPLE" | grep -E 'libmpi|libpmix|libfabric'; then
        exit 1
    fi
}

under_mpirun() {
    expect 0 "1 ranks sum to 0, and the even ones to 0" "$MPIRUN" -np 1 "$EXAMPLE"
    expect 0 "5 ranks sum to 10, and the even ones to 6" "$MPIRUN" -np 5 "$EXAMPLE"
    expect 0 "3 ranks on 1 nodes over shm" "$MPIRUN" -np 3 "$JOB" teams
    if [[ $WITH_FABRIC == 1 ]]; then
        expect 0 "4 ranks on 2 nodes over shm,ofi" env LMNGR_TRANSPORTS=shm,ofi LMNGR_OFI_INTERFACE=lo \
            "$MPIRUN" -np 2 env LMNGR_NODE_ID=a "$JOB" teams : -np 2 env LMNGR_NODE_ID=b "$JOB" teams
    fi
}

beside_mpi() {
    for order in never before between; do
        expect 0 "agreed" "$MPIRUN" -np 2 "$JOB" "$order"
    done
}

under_srun() {
    expect 0 "4 ranks sum to 6, and the even ones to 2" srun --mpi=pmix --overcommit -n 4 "$EXAMPLE"
    expect 0 "3 ranks on 1 nodes over shm" srun --mpi=pmix --overcommit -n 3 "$JOB" teams
    expect 1 "srun was not asked for PMIx" srun --mpi=none --overcommit -n 2 "$EXAMPLE"
}

"$1"
