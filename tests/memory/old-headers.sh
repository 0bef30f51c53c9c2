#!/bin/bash
# Usage: old-headers.sh SOURCE_DIR WORK_DIR
# Builds the libraries against RHEL 8's kernel headers, and runs the cache's tests of staleness on that build.
set -euo pipefail
source_dir=$1 work=$2

if [[ $(uname -m) != x86_64 ]] || ! command -v micromamba >/dev/null; then
    echo "skipped: it needs x86-64 and micromamba"
    exit 77
fi
headers=$work/conda/x86_64-conda-linux-gnu/sysroot/usr/include
[[ -d $headers ]] || micromamba create -q -y -p "$work/conda" -c conda-forge 'kernel-headers_linux-64=4.18'
if grep -q UFFD_USER_MODE_ONLY "$headers/linux/userfaultfd.h"; then
    echo "these headers are not old enough to show anything" >&2
    exit 1
fi

cmake -S "$source_dir" -B "$work/build" -DCMAKE_C_FLAGS="-isystem $headers" -DCMAKE_BUILD_TYPE=Debug \
    -DLMNGR_WERROR=ON -DLMNGR_BUILD_TESTS=ON -DLMNGR_WITH_MPI=OFF
cmake --build "$work/build" --parallel 2 --target lmcoll test-cache
"$work/build/tests/bin/test-cache" --jobs 1 --filter 'stale/*'
