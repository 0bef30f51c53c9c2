#!/bin/bash
# lmngr-run as a command, and programs that have no MPI or a strange one. TEST_LIBRARIES is the installation's folder
# of libraries, and TEST_PROGRAMS that of the programs.
# shellcheck disable=SC2016,SC2317
# shellcheck source=tests/preload/checks.sh
. "$(dirname "$0")/checks.sh"
run=$TEST_RUN programs=$TEST_PROGRAMS selector=$TEST_LIBRARIES/liblmngr-select.so

passes_everything_on() {
    check 0 '<a b><><--help>' "$run" printf '<%s>' 'a b' '' --help
    check 7 '' "$run" -- sh -c 'exit 7'
    check 0 'same process' sh -c 'exec "$0" sh -c "[ \$\$ = $$ ] && echo same process"' "$run"
    check 9 'caught' "$run" sh -c 'trap "echo caught; exit 9" TERM; kill -TERM $$; sleep 60'
    check 0 'libm.so.6:/*/liblmngr-select.so' env LD_PRELOAD=libm.so.6 "$run" printenv LD_PRELOAD
    check 1 '' env LMNGR_REPORT=1 "$run" grep -E 'libmpi|liblmcoll' /proc/self/maps
    check 1 '' env 'LMNGR_MPI= None ' "$run" printenv LD_PRELOAD
}

explains_mistakes() {
    check 0 'Usage: *' "$run" --help
    check 0 'lmngr-run *: libmpi*' "$run" --version
    check 125 'Usage: *' "$run"
    check 125 'Usage: *' "$run" --component
    check 125 '*unknown option -np*' "$run" -np 2 true
    check 125 '*LMNGR_MPI is "lam"*' env LMNGR_MPI=lam "$run" true
    check 127 'lmngr-run: cannot run no-such-program: *' "$run" no-such-program
    check 126 'lmngr-run: cannot run *' "$run" "$folder"
}

leaves_an_unknown_mpi_alone() {
    check 0 'lmngr: there is no build for the MPI in */libmpi.so.99 *123456789' "$run" "$programs/other-mpi"
}

probes_find_no_mpi() {
    local probe
    for probe in weak-probe weak-probe-lazy weak-probe-in-library dlsym-probe; do
        check 0 serial "$run" "$programs/$probe"
        check 0 serial env LD_PRELOAD="$selector" sh -c '"$0"' "$programs/$probe"
    done
    check 0 serial "$run" /usr/bin/python3 -c 'import ctypes, sys; ctypes.CDLL(sys.argv[1]).probe()' \
        "$programs/libprobe.so"
    check 0 True "$run" /usr/bin/python3 -c 'import ctypes; print(ctypes.CDLL(None).MPI_Init(None, None) != 0)'
}

sanitized_programs_run() {
    check 0 serial "$run" "$programs/sanitized"
    check 0 serial env LD_PRELOAD="$selector" "$programs/sanitized"
}

# Runs a command after `module load`, with the modulefiles of a folder.
with_module() {
    MODULEPATH=$1 bash -c 'eval "$(/usr/bin/modulecmd bash load "$0")" && "$@"' "${@:2}"
}

modulefiles_find_the_installation() {
    mkdir "$folder/lmngr"
    ln -s "$(printf '%s\n' "$TEST_MODULEFILES"/lmngr/* | sort -V | tail -n 1)" "$folder/lmngr/linked"
    check 0 "$(realpath "$run")" with_module "$TEST_MODULEFILES" lmngr command -v lmngr-run
    check 0 "$(realpath "$run")" with_module "$folder" lmngr/linked command -v lmngr-run
    check 0 "$(realpath "$TEST_LIBRARIES")*" with_module "$TEST_MODULEFILES" lmngr printenv LD_LIBRARY_PATH
    check 1 '' with_module "$TEST_MODULEFILES" lmngr printenv LD_PRELOAD
    check 0 "$(realpath "$selector")" with_module "$TEST_MODULEFILES" lmngr-preload printenv LD_PRELOAD
}

run_cases "$@"
