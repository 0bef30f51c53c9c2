#!/bin/bash
# Usage: application.sh MPIRUN LMNGR_RUN hpcc|lammps|mpi4py
# Runs one of Debian's Open MPI programs on 4 ranks, and checks its results and the share of calls that were handled.
set -euo pipefail
here=$(dirname "$(realpath "$0")")
mpirun=$1 run=$2
all_handled='^lmngr: handled [1-9][0-9]*, forwarded 0$'
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder"

need() {
    "$@" >/dev/null 2>&1 || { echo "skipped: '$*' fails; ./dev test installs what it needs" && exit 77; }
}

launch() {
    "$here/launch.sh" openmpi "$mpirun" 4 "$@"
}

compare_with_host() {
    launch -e '^result: ' "$@" | tee hosts
    launch -e '^result: ' -e "$all_handled" "$run" "$@" | tee ours
    diff <(grep '^result: ' hosts) <(grep '^result: ' ours)
}

case $3 in
hpcc)
    need command -v hpcc
    # HPL's input: two lines of titles, then one value on each line. The matrix is 600 by 600 on a 2 by 2 grid.
    printf '%s\n' title title HPL.out 8 1 600 1 60 0 1 2 2 16.0 1 2 1 4 1 2 1 1 1 1 1 1 2 64 0 0 1 8 \
        title 0 1200 0 40 >hpccinf.txt
    launch -e "$all_handled" "$run" hpcc
    grep -x Success=1 hpccoutf.txt
    ;;
lammps)
    need command -v lmp
    compare_with_host lmp -in "$here/programs/melt.lammps" -log none -nocite
    ;;
mpi4py)
    need /usr/bin/python3 -c 'import mpi4py, numpy'
    compare_with_host /usr/bin/python3 "$here/programs/kmeans.py"
    ;;
*) exit 2 ;;
esac
