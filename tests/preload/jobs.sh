#!/bin/bash
# MPI jobs under lmngr-run, beside other software.
# shellcheck disable=SC2016,SC2317
# shellcheck source=tests/preload/checks.sh
. "$(dirname "$0")/checks.sh"
run=$TEST_RUN programs=$TEST_PROGRAMS
sum=$programs/sum
handled=(-e '^sum 3$' -e '^lmngr: handled 1, forwarded 0$')

is_reached_through_scripts() {
    printf '#!/bin/sh\nuname | sed -n 0~9p\n"%s" "$@"\n' "$sum" >"$folder/wrapper"
    chmod +x "$folder/wrapper"
    job 2 "${handled[@]}" "$run" "$run" "$folder/wrapper"
    job 2 "${handled[@]}" env LD_PRELOAD="$TEST_LIBRARIES/liblmngr-select.so" "$sum"
    job 2 -e '^sum 3$' env LMNGR_MPI=none LD_PRELOAD="$TEST_LIBRARIES/liblmngr-select.so" "$sum"
    lines 0 0 lmngr
}

can_be_moved() {
    local bin="$folder/with a space/bin" libraries
    libraries=$bin/$(realpath --relative-to="$(dirname "$run")" "$TEST_LIBRARIES")
    mkdir -p "$libraries"
    cp "$run" "$bin"
    check 125 '*cannot read *liblmngr-select.so*' "$bin/lmngr-run" true
    cp "$TEST_LIBRARIES/liblmngr-select.so" "$libraries"
    job 1 -e 'runs untouched; reinstall' -e '^sum 1$' "$bin/lmngr-run" "$sum"
    cp -P "$TEST_LIBRARIES"/lib{lmngr,lmnet,lmcoll,"lmngr-mpi-$TEST_MPI"}.so* "$libraries"
    ln -s "$bin/lmngr-run" "$folder/link"
    job 2 "${handled[@]}" "$folder/link" "$sum"
}

survives_a_wrong_mpi_option() {
    local wrong=mpich
    [[ $TEST_MPI == mpich ]] && wrong=openmpi
    job 2 "${handled[@]}" env LMNGR_MPI="$wrong" "$run" "$sum"
    lines 1 1 "LMNGR_MPI is .$wrong., but the program has loaded"
}

# A library's run path leads to a copy of its MPI, which must be the only one loaded.
serves_an_mpi_in_another_folder() {
    job 2 "${handled[@]}" -e "^libraries: 1 .*/elsewhere/" \
        env LMNGR_MPI="$TEST_MPI" "$run" "$programs/sum-elsewhere" list
}

serves_a_renamed_mpich() {
    job 2 "${handled[@]}" -e "^libraries: 1 .*/libmpi_x.so.12$" "$run" "$programs/sum-renamed" list
}

probes_find_what_the_mpi_has() {
    job 1 "${handled[@]}" "$run" "$sum" probe : \
        -np 1 env LD_PRELOAD="$TEST_LIBRARIES/liblmngr-mpi-$TEST_MPI.so" "$sum" probe
    lines 2 2 '^rank [01] probed$'
    lines 0 0 'is wrong about'
}

stand_in_and_mpi_share_a_process() {
    # Capitals load the serial or the real module, and small letters call it.
    local order orders=(SsRr SRsr RSrs)
    # Open MPI's plugins make it global, after which a new module finds it in place of its stand-in, lmngr or not.
    [[ $TEST_MPI == mpich ]] && orders+=(RrSs)
    for order in "${orders[@]}"; do
        job 2 -e 'handled 1, forwarded 0$' \
            "$run" /usr/bin/python3 "$here/programs/modules.py" "$order" "$programs"
        lines 2 2 'real module: sum 3'
        lines 2 2 'serial module: 0, rank 0'
    done
}

linked_tool_and_lmngr_both_work() {
    job 1 "${handled[@]}" "$run" "$programs/sum-init-tool" : -np 1 "$run" "$programs/fortran-init-tool"
    lines 2 2 'the tool saw 1 starts'
}

lmngr_stands_aside_for_a_tool_that_takes_collectives() {
    job 1 -e 'all collectives go to the host MPI: on rank 1, libgreedy-tool.so takes MPI_Allreduce' \
        "$run" "$sum" : -np 1 "$run" "$programs/fortran-greedy-tool"
    lines 1 1 'go to the host'
    lines 1 1 'sum 3'
    lines 1 1 'the tool saw 1 starts and 1 sums'
    # The remedy that the message names.
    job 2 "${handled[@]}" env LD_PRELOAD="$programs/libgreedy-tool.so" "$run" "$programs/fortran-greedy-tool"
    lines 2 2 'the tool saw 1 starts and 1 sums'
}

a_rank_without_lmngr_is_named_as_the_cause() {
    local watched=(env LMNGR_STALL_WARNING=0.2 LMNGR_TIMEOUT=0.5 "$run" "$sum")
    local said=(-e 'waited 0.2 s.*without lmngr-run' -e 'waited 0.5 s.*without lmngr-run.*LMNGR_TIMEOUT')
    LAUNCH_FAILS=1 job 1 "${said[@]}" "${watched[@]}" : -np 1 "$sum"
    LAUNCH_FAILS=1 job 1 "${said[@]}" "$sum" : -np 1 "${watched[@]}"
    lines 0 0 '^sum'
    LAUNCH_FAILS=1 job 1 -e 'waited 180.0 s.*without lmngr-run.*This ends the job' \
        env TEST_MOCK=short-naps LD_PRELOAD="$TEST_ODD_HOST" "$run" "$sum" : -np 1 "$sum"
}

a_late_rank_gives_few_warnings() {
    job 4 -e 'handled 7, forwarded 0$' env LMNGR_STALL_WARNING=0.1 "$run" "$sum" late
    lines 1 5 '^lmngr: barrier.* waited'
}

abort_leaves_the_callers_report() {
    LAUNCH_FAILS=1 job 2 -e '^lmngr: handled 1, forwarded 0$' "$run" "$sum" abort
}

runs_as_a_component() {
    job 2 "${handled[@]}" "$run" --component "$sum"
    check 1 '' "$run" --component printenv LD_PRELOAD OMPI_MPI_THREAD_LEVEL
    check 0 3 env LMNGR_PROGRESS_THREAD=On "$run" --component printenv OMPI_MPI_THREAD_LEVEL
    check 0 '/*/lmngr/openmpi:/site' env OMPI_MCA_mca_base_component_path=/site \
        "$run" --component printenv OMPI_MCA_mca_base_component_path
    job 2 "${handled[@]}" "$run" --component "$run" "$sum"
    lines 1 1 'lmngr: handled'
    LAUNCH_FAILS=1 job 1 -e "waited 0.5 s.*without lmngr's component" \
        env LMNGR_TIMEOUT=0.5 "$run" --component "$sum" : -np 1 "$sum"
}

says_that_the_component_is_open_mpis() {
    job 1 -e 'does not use Open MPI' -e '^sum 1$' "$run" --component "$sum"
}

# On two ranks a sum has the same bits in any order.
pipelined_cg_is_handled() {
    local solve=("$TEST_PETSC" -ksp_type pipecg -side 100 -solves 3) answer
    job 2 -e '^answer: ' "${solve[@]}"
    answer=$(grep '^answer: ' <<<"$output")
    job 2 -e "^${answer//+/.}$" "$run" "${solve[@]}"
    [[ $output =~ handled\ ([0-9]+),\ forwarded\ ([0-9]+) ]] && echo "${BASH_REMATCH[0]}" &&
        ((BASH_REMATCH[1] > 500 && BASH_REMATCH[2] == 0))
}

run_cases "$@"
