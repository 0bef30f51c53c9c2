#!/bin/bash
# Usage: launcher.sh LMNGR_RUN BIN_TO_LIB OTHER_MPI_PROGRAM CASES_PROGRAM MPI MPIRUN
# lmngr-run as a command: what it passes on, and what it says when it cannot help.
# shellcheck disable=SC2016
set -u
here=$(dirname "$(realpath "$0")")
run=$1 bin_to_lib=$2 other=$3 cases=$4 mpi=$5 mpirun=$6
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
failures=0

# check STATUS PATTERN COMMAND...: the pattern is a glob for all that the command prints.
check() {
    local output status
    output=$("${@:3}" 2>&1)
    status=$?
    # shellcheck disable=SC2053
    if [[ $status != "$1" || $output != $2 ]]; then
        printf 'FAILED %s\nwanted %s and: %s\ngot %s and: %s\n' "${*:3}" "$1" "$2" "$status" "$output"
        failures=$((failures + 1))
    fi
}

check 0 '<a b><><--help>' "$run" printf '<%s>' 'a b' '' --help
check 7 '' "$run" -- sh -c 'exit 7'
check 0 'same process' sh -c 'exec "$0" sh -c "[ \$\$ = $$ ] && echo same process"' "$run"
check 9 'caught' timeout --preserve-status 2 "$run" sh -c 'trap "echo caught; exit 9" TERM; sleep 60 & wait'
check 0 'libm.so.6:/*/liblmngr-select.so' env LD_PRELOAD=libm.so.6 "$run" printenv LD_PRELOAD
check 1 '' env LMNGR_REPORT=1 "$run" grep -E 'libmpi|liblmcoll' /proc/self/maps

check 0 'Usage: *' "$run" --help
check 0 "lmngr-run *$mpi: libmpi*" "$run" --version
check 125 'Usage: *' "$run"
check 125 '*unknown option -np*' "$run" -np 2 true
check 125 '*LMNGR_MPI is "lam"*' env LMNGR_MPI=lam "$run" true
check 127 'lmngr-run: cannot run no-such-program: *' "$run" no-such-program
check 126 'lmngr-run: cannot run *' "$run" "$folder"

check 0 'lmngr: there is no build for the MPI in libmpi.so.99 *123456789 untouched' "$run" "$other"
check 0 'lmngr: there is no build for the MPI in */libmpi.so.99 *123456789 preloaded' "$run" sh -c "$other"

job() {
    check 0 '*' "$here/launch.sh" "$mpi" "$mpirun" 2 "$@" empty_datatypes
}

printf '#!/bin/sh\nuname | sed -n 0~9p\n"%s" "$@"\n' "$cases" >"$folder/wrapper"
chmod +x "$folder/wrapper"
job "$run" "$folder/wrapper"
job "$run" "$run" "$cases"
job env "LMNGR_MPI=$mpi" "$run" "$cases"

moved="$folder/with a space/bin"
mkdir -p "$moved/$bin_to_lib"
cp "$run" "$moved"
check 125 '*cannot read *liblmngr-select.so*' "$moved/lmngr-run" true
cp "$(dirname "$run")/$bin_to_lib/liblmngr-select.so" "$moved/$bin_to_lib"
check 0 '*runs untouched; reinstall*' "$here/launch.sh" "$mpi" "$mpirun" 1 -e ^passed \
    env TEST_UNCOUNTED=1 "$moved/lmngr-run" "$cases" empty_datatypes
cp -P "$(dirname "$run")/$bin_to_lib"/lib{lmngr,lmcoll,"lmngr-mpi-$mpi"}.so* "$moved/$bin_to_lib"
ln -s "$moved/lmngr-run" "$folder/link"
job "$folder/link" "$cases"

exit $((failures > 0))
