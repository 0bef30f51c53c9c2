# shellcheck shell=bash
# For the scripts of this folder, which run the cases named by their arguments. The environment gives TEST_RUN, and
# for jobs TEST_MPI, TEST_MPIRUN and TEST_PROGRAMS, the folder of what was built for that MPI.
set -u
here=$(dirname "$(realpath "${BASH_SOURCE[0]}")")
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
failures=0
output=

fail() {
    printf 'FAILED %s\n' "$@"
    failures=$((failures + 1))
}

# check STATUS PATTERN COMMAND...: the pattern is a glob for all that the command prints, which is left in $output.
check() {
    local status
    output=$("${@:3}" 2>&1)
    status=$?
    # shellcheck disable=SC2053
    [[ $status == "$1" && $output == $2 ]] || fail "${*:3}"$'\n'"wanted $1 and: $2"$'\n'"got $status and: $output"
}

# job RANKS -e PATTERN... COMMAND...: an MPI job, as launch.sh runs it. After a ":", more ranks may follow.
job() {
    LAUNCH_LIMIT=${LAUNCH_LIMIT:-60} check 0 '*' "$here/../mpi/launch.sh" "$TEST_MPI" "$TEST_MPIRUN" "$@"
}

# lines LEAST MOST PATTERN: how many lines of the last output match an extended regular expression.
lines() {
    local count
    count=$(grep -cE -- "$3" <<<"$output")
    ((count >= $1 && count <= $2)) || fail "wanted $1 to $2 lines with \"$3\", and got: $output"
}

run_cases() {
    local name
    for name; do
        "$name" || fail "$name"
    done
    exit $((failures > 0))
}
