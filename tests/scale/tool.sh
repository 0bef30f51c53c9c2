#!/bin/bash
# usage: tool.sh LMCOLL-SCALE. Checks its exit status and its output.
set -euo pipefail
tool=$1

fail() {
    printf '%s\n%s\n' "$output" "$1" >&2
    exit 1
}

run() { output=$("$tool" "$@") || fail "lmcoll-scale $* ended with status $?"; }

has_row() { tr -s ' ' <<<"$output" | grep -x "$1" >/dev/null || fail "no row reads: $1"; }

# The tool itself compares each listing with a run. The shapes lie on both sides of the algorithms' thresholds.
run --run -m 1024 1 1x3 2x2 5x4 33 7x3
run --run -m 600000 1x3 3x2 6x3
LMNGR_REPRODUCIBLE=1 run --run -m 8192 6x3
run --run -m 65536 16
[[ $(awk '$2 ~ /^[0-9]+$/ && $4 ~ /^[0-9]+$/' <<<"$output" | wc -l) == 31 ]] || fail "not all 31 rows were run"
# 4 partners and 2 neighbours make 6 queue pairs.
has_row 'allreduce 8 4 4 4 32 6 0 0.7'

# Up to what a leader may hold for its node, one step crosses the network. Beyond that, ranks send for themselves.
run --run -m 128 2x256
has_row 'alltoall 128 1 1 1 .*'
run --run -m 256 2x256
has_row 'alltoall 256 5 [0-9]* 13 .*'
run --run -m 2097152 2x2
has_row 'allgather 2097152 1 1 1 .*'
run --run -m 4194304 2x2
has_row 'allgather 4194304 3 .*'

# A long allgather or reduce-scatter takes a step for each other node, and sends each other node's 4 blocks once.
run --run -m 524288 8x4
for collective in allgather allgatherv reduce_scatter reduce_scatter_block; do
    has_row "$collective 524288 7 [0-9]* 2 $((7 * 4 * 524288)) .*"
done
run 1024x128
for collective in allgather allgatherv reduce_scatter reduce_scatter_block; do
    has_row "$collective 262144 1023 - 2 $((1023 * 128 * 262144)) .*"
done

# Enough ranks to fill every rank's share of the queue pairs.
run 80x128
has_row 'Run: nothing.'
has_row 'alltoallv 8 [0-9]* - 10112 10354688 16384 1277952 [0-9.]*'
awk '$4 == "-" && $7 > 16384 { exit 1 }' <<<"$output" || fail "a node has more than 16384 queue pairs"

for arguments in 0 4x "-m 12" "--run 1024x128" --nonsense; do
    read -ra words <<<"$arguments"
    status=0
    output=$("$tool" "${words[@]}" 2>&1) || status=$?
    [[ $status == 2 && $output == *usage:* ]] || fail "lmcoll-scale $arguments ended with status $status"
done
