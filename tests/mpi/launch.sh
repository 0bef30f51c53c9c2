#!/bin/bash
# Usage: launch.sh MPI MPIRUN RANKS [-e PATTERN]... COMMAND...
# Runs an MPI job and prints its output. The report is on unless LAUNCH_REPORT=0. It fails unless the job succeeds and the
# output matches each PATTERN and each line "expect: PATTERN" that the job printed; there must be at least one of either.
# No line may match LAUNCH_ABSENT, if that is set.
# RANKS may be a list of the ranks' nodes, such as a,b,a. With LAUNCH_FAILS=1 the job must fail instead.
set -u
mpi=$1 mpirun=$2 ranks=$3
shift 3
patterns=()
while [[ $1 == -e ]]; do
    patterns+=("$2")
    shift 2
done

if [[ $ranks == *,* ]]; then
    IFS=, read -ra nodes <<<"$ranks"
    # shellcheck disable=SC2016
    set -- bash -c 'nodes=($0); LMNGR_NODE_ID=${nodes[${OMPI_COMM_WORLD_RANK:-$PMI_RANK}]} exec "$@"' "${nodes[*]}" "$@"
    ranks=${#nodes[@]}
fi

export LMNGR_REPORT=${LAUNCH_REPORT:-1} LMNGR_TCP_INTERFACES=lo
options=()
if [[ $mpi == openmpi ]]; then
    export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
    options=(--oversubscribe --bind-to none --mca mpi_yield_when_idle 1 --mca pml ob1 --mca osc ^ucx
        --mca btl "self,vader,tcp" --mca btl_tcp_if_include lo --mca btl_vader_single_copy_mechanism none)
else
    export UCX_TLS=sm,self
fi

# A launcher forwards each stream in pieces that may end within a line, so the two are joined only when it has ended.
run_job() {
    local printed status
    printed=$(timeout -k 5 "${LAUNCH_LIMIT:-280}" "$mpirun" "${options[@]}" -np "$ranks" "$@" </dev/null)
    status=$?
    printf %s "$printed"
    return $status
}

output=$(run_job "$@" 2>&1)
status=$?
printf '%s\n' "$output"
if ((status == 124 || (status != 0) != ${LAUNCH_FAILS:-0})); then
    echo "launch.sh: the job's exit status is $status" >&2
    exit 1
fi

if [[ -n ${LAUNCH_ABSENT-} ]] && grep -E -- "$LAUNCH_ABSENT" <<<"$output" >&2; then
    echo "launch.sh: the output must not have that line" >&2
    exit 1
fi

mapfile -t -O "${#patterns[@]}" patterns < <(sed -n 's/^expect: //p' <<<"$output")
for pattern in "${patterns[@]:-nothing was expected}"; do
    if ! grep -v '^expect: ' <<<"$output" | grep -E -- "$pattern" >/dev/null; then
        echo "launch.sh: the output lacks: $pattern" >&2
        exit 1
    fi
done
