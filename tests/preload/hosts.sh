#!/bin/bash
# Usage: hosts.sh BUILD HOST...
# Runs the tests of requests and entry points under MPIs from conda-forge, which it installs below BUILD. A HOST is a
# package, such as mpich=5, mvapich or openmpi=5, and gets the drop-ins that BUILD made for this machine's MPIs. The
# HOST "abi" is MPICH 5's libmpi_abi, for which it makes a second build.
set -euo pipefail
here=$(dirname "$(realpath "$0")")
source_dir=$here/../..
build=$(realpath "$1")
shift
if ! command -v micromamba >/dev/null; then
    echo "skipped: there is no micromamba"
    exit 77
fi
export LMNGR_FORWARD=none LAUNCH_LIMIT=120 FI_TCP_IFACE=lo FI_SOCKETS_IFACE=lo I_MPI_FABRICS=shm

# try RUN PREFIX LIBRARY [FLAG...]
try() {
    local run=$1 prefix=$2 library=$3 program=$2/lmngr-test
    local compile=(gcc -O1 -D_GNU_SOURCE -pthread "${@:4}" -I"$source_dir" -I"$prefix/include" -o "$program")
    local link=(-L"$prefix/lib" "-Wl,-rpath,$prefix/lib" -l"$library" -ldl)
    local family=mpich output
    [[ -e $prefix/bin/ompi_info ]] && family=openmpi
    local job=("$here/../mpi/launch.sh" "$family" "$prefix/bin/mpiexec")
    "${compile[@]}" "$here/programs/sum.c" "${link[@]}"
    if ! output=$("${job[@]}" 2 -e '^rank 0 probed$' -e '^rank 1 probed$' "$run" "$program" probe) ||
        [[ $output == *'is wrong about'* ]]; then
        echo "$output"
        return 1
    fi
    "${compile[@]}" "$here/requests.c" "${link[@]}"
    "${job[@]}" 2 "$run" "$program" single
    "${job[@]}" 2 "$run" "$program" multiple
    "${compile[@]}" "$here/forms.c" "${link[@]}"
    "${job[@]}" 3 "$run" "$program"
    if grep -qw MPI_Bcast_c "$prefix"/include/mpi*.h; then
        "${compile[@]}" -DFORMS_LARGE "$here/forms.c" "${link[@]}"
        "${job[@]}" 3 "$run" "$program"
    fi
}

for host; do
    package=${host/#abi/mpich=5}
    prefix=$build/hosts-from-conda/${package/=/-}
    [[ -d $prefix ]] || micromamba create -q -y -p "$prefix" -c conda-forge "$package"
    if [[ $host == abi ]]; then
        cmake -S "$source_dir" -B "$prefix-build" -DLMNGR_BUILD_TESTS=OFF -DLMNGR_WERROR=ON \
            -DLMNGR_MPI_ABI_PREFIX="$prefix" >/dev/null
        cmake --build "$prefix-build" --parallel "$(nproc)" --target lmngr-run >/dev/null
        try "$prefix-build/bin/lmngr-run" "$prefix" mpi_abi -DMPI_ABI
    else
        try "$build/bin/lmngr-run" "$prefix" mpi
    fi
    echo "passed: $host"
done
