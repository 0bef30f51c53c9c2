#!/bin/bash
# Usage: hosts.sh BUILD HOST...
# Runs the tests of requests, communicators and entry points under MPIs from conda-forge, which it installs below BUILD. A HOST is a
# package, such as mpich=5, mvapich or openmpi=5, and gets the drop-ins that BUILD made for this machine's MPIs. The
# HOST "abi" is MPICH 5's libmpi_abi, for which it makes a second build. Those of release 5 also run Fortran.
set -euo pipefail
here=$(dirname "$(realpath "$0")")
source_dir=$here/../..
build=$(realpath "$1")
shift
if ! command -v micromamba >/dev/null; then
    echo "skipped: there is no micromamba"
    exit 77
fi
export LAUNCH_LIMIT=120 FI_TCP_IFACE=lo FI_SOCKETS_IFACE=lo I_MPI_FABRICS=shm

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
    if grep -qw MPI_Barrier_init "$prefix"/include/mpi*.h; then
        "${compile[@]}" -I"$source_dir/include" "$here"/../mpi/{communicators,generator,harness,mixes,trial}.c \
            "${link[@]}"
        "${job[@]}" 2 "$run" "$program" communicators_are_served_however_they_were_made random_programs \
            a_sender_runs_ahead_on_a_new_communicator first_calls_may_overlap_a_duplication
    fi
    if [[ $family == mpich ]]; then
        "${compile[@]}" "$here/programs/handlers.c" "${link[@]}"
        for place in none duplicate; do
            if "${job[@]}" 1 -e '^returned$' "$program" "$place" &>/dev/null; then
                "${job[@]}" 1 -e '^returned$' "$run" "$program" "$place"
            fi
        done
    fi
    "${compile[@]}" "$here/forms.c" "${link[@]}"
    "${job[@]}" 3 "$run" "$program"
    if grep -qw MPI_Bcast_c "$prefix"/include/mpi*.h; then
        "${compile[@]}" -DFORMS_LARGE "$here/forms.c" "${link[@]}"
        "${job[@]}" 3 "$run" "$program"
    fi
}

# fortran PREFIX: the package's modules need a compiler as new as the one that made them.
fortran() {
    local prefix=$1 family=mpich libraries=(-lmpifort) pair compiler=$build/hosts-from-conda/gfortran
    [[ -d $compiler ]] || micromamba create -q -y -p "$compiler" -c conda-forge gfortran_impl_linux-64
    if [[ -e $prefix/bin/ompi_info ]]; then
        family=openmpi libraries=(-lmpi_usempif08 -lmpi_usempi_ignore_tkr -lmpi_mpifh)
    fi
    for pair in mpi/programs/bindings.f90:12 mpi/programs/arrays.f90:27000 preload/programs/requests.f90:3; do
        "$compiler/bin/x86_64-conda-linux-gnu-gfortran" -w -fallow-argument-mismatch -J"$prefix" \
            -I"$prefix/include" -I"$prefix/lib" -c -o "$prefix/lmngr-test.o" "$here/../${pair%:*}"
        gcc -o "$prefix/lmngr-test" "$prefix/lmngr-test.o" -L"$prefix/lib" "-Wl,-rpath,$prefix/lib" "${libraries[@]}" \
            -lmpi -l:libgfortran.so.5
        "$here/../mpi/launch.sh" "$family" "$prefix/bin/mpiexec" 2 -e "^lmngr: handled ${pair#*:}, forwarded 0$" \
            "$build/bin/lmngr-run" "$prefix/lmngr-test"
    done
}

# other_release PREFIX: a component that was built for Open MPI 4 says that it is off under Open MPI 5.
other_release() {
    local component=("$build"/lib*/lmngr/openmpi/mca_coll_lmngr.so)
    [[ -e ${component[0]} && $(pkg-config --modversion ompi-c) == 4.* ]] || return 0
    gcc -D_GNU_SOURCE -I"$source_dir" -I"$1/include" -o "$1/lmngr-test" "$here/programs/sum.c" -L"$1/lib" \
        "-Wl,-rpath,$1/lib" -lmpi -ldl
    "$here/../mpi/launch.sh" openmpi "$1/bin/mpiexec" 2 -e '^sum 3$' \
        -e '^lmngr: the component was built for Open MPI 4.1 and this is 5' "$build/bin/lmngr-run" --component "$1/lmngr-test"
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
    [[ $host != *=5 ]] || fortran "$prefix"
    [[ $host != openmpi=5 ]] || other_release "$prefix"
    echo "passed: $host"
done
