#!/bin/bash
# Usage: startup.sh LMNGR_RUN OVERHEADS_PROGRAM MPIRUN [OPTION...]
# Times whole jobs that only start and finish MPI, with and without lmngr in turn, and prints the medians.
set -euo pipefail
run=$1 program=$2
shift 2

microseconds() {
    local start=${EPOCHREALTIME//[.,]/}
    "$@" >&2
    echo $((${EPOCHREALTIME//[.,]/} - start))
}

median() {
    printf '%s\n' "$@" | sort -n | awk -v middle=$((($# + 1) / 2)) 'NR == middle { printf "%.1f", $1 / 1000 }'
}

hosts=() ours=() added=()
for _ in {1..21}; do
    hosts+=("$(microseconds "$@" "$program" --start-only)")
    ours+=("$(microseconds "$@" "$run" "$program" --start-only)")
    added+=($((ours[-1] - hosts[-1])))
done
echo "milliseconds: host $(median "${hosts[@]}"), lmngr $(median "${ours[@]}"), added $(median "${added[@]}")"
