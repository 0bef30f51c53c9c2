if(NOT TARGET lmngr-run)
  return()
endif()
set(run $<TARGET_FILE:lmngr-run>)
set(here ${CMAKE_CURRENT_SOURCE_DIR})
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/lib)

# mpi_test(<name> <ranks> [EXPECT <pattern>...] [LABELS <label>...] [ENVIRONMENT <name=value>...] COMMAND <word>...)
# runs a job under ${mpi} and ${front}, as launch.sh describes.
function(mpi_test name ranks)
  cmake_parse_arguments(PARSE_ARGV 2 test "" "" "EXPECT;LABELS;ENVIRONMENT;COMMAND")
  list(TRANSFORM test_EXPECT PREPEND "-e;")
  # Both hosts leak at exit. The tests in limits.c show that we do not.
  lmngr_test(${front}-${name} LABELS ${test_LABELS} DEPENDS lmngr-select lmngr-mpi-${mpi} ${front_targets}
             ENVIRONMENT ASAN_OPTIONS=detect_leaks=0 ${front_environment} ${test_ENVIRONMENT}
             COMMAND ${here}/launch.sh ${mpi} ${LMNGR_MPIRUN_${mpi}} ${ranks} ${test_EXPECT} ${test_COMMAND})
  # Ranks that spin make little headway beside another job.
  set_tests_properties(${front}-${name} PROPERTIES PROCESSORS 2)
endfunction()

# The same with the report on and then off, since only the second takes the inlined paths that users run.
function(both_ways_test name ranks)
  cmake_parse_arguments(PARSE_ARGV 2 both "" "" "EXPECT;LABELS;ENVIRONMENT;COMMAND")
  mpi_test(${name} ${ranks} EXPECT ${both_EXPECT} ENVIRONMENT ${both_ENVIRONMENT} COMMAND ${both_COMMAND})
  mpi_test(${name}-unreported ${ranks} LABELS ${both_LABELS} ENVIRONMENT LAUNCH_REPORT=0 ${both_ENVIRONMENT}
           COMMAND ${both_COMMAND})
endfunction()

# Builds a program in another language with the host's own compiler wrapper, and runs it on 2 ranks.
function(language_test name wrapper source calls)
  find_program(LMNGR_${wrapper}_${mpi} NAMES ${wrapper}.${mpi} ${wrapper} HINTS ${HOST_${mpi}_PREFIX}/bin)
  execute_process(COMMAND ${LMNGR_${wrapper}_${mpi}} --version RESULT_VARIABLE broken OUTPUT_QUIET ERROR_QUIET)
  if(broken)
    lmngr_test(${mpi}-${name} COMMAND sh -c "echo 'skipped: ${mpi} has no working ${wrapper}' && exit 77")
    return()
  endif()
  set(folder ${CMAKE_CURRENT_BINARY_DIR}/${mpi}-${name})
  file(MAKE_DIRECTORY ${folder})
  add_custom_command(OUTPUT ${folder}/program DEPENDS ${source} WORKING_DIRECTORY ${folder}
                     COMMAND ${LMNGR_${wrapper}_${mpi}} -w -o program ${here}/${source})
  add_custom_target(mpi-${name}-${mpi} ALL DEPENDS ${folder}/program)
  mpi_test(${name} 2 EXPECT "^lmngr: handled ${calls}, forwarded 0$" COMMAND ${run} ${folder}/program)
endfunction()

add_library(mock-module MODULE mocks/module.c)
target_link_libraries(mock-module PRIVATE lmcoll)
add_library(mock-gpu SHARED mocks/gpu.c)
set_target_properties(mock-gpu PROPERTIES OUTPUT_NAME cuda SOVERSION 1)

set(values every_type_and_operation pairs_meet_other_descriptions nan_and_signed_zero_follow_one_rule
           sums_have_the_same_bits_whatever_the_delays empty_datatypes edge_counts_at_every_root)
set(beside_the_host messages_move_during_a_barrier one_sided_traffic_reaches_a_waiting_rank
                    non_blocking_collectives_move_during_a_barrier intercommunicators_are_forwarded
                             handles_may_be_reused
                    attribute_callbacks_may_call_collectives)
set(errors bad_arguments_reach_the_error_handler a_null_communicator_is_the_hosts_to_refuse)
set(memory allocated_memory_is_shared_but_not_with_children allocation_hints_are_honoured_or_left_to_the_host
           shmat_reaches_the_registration_cache)
set(requests starting_never_waits_even_on_a_new_communicator first_calls_on_two_communicators_may_cross
             requests_move_inside_a_receive a_repeated_request_sees_new_values
             requests_move_inside_a_split a_persistent_request_lives_beside_other_calls)
set(neighbors neighbors_on_grids neighbors_on_graphs a_halo_is_exchanged_within_one_array)
set(liberties short_messages_may_have_room_to_spare long_messages_may_have_room_to_spare
              too_little_room_truncates_and_the_next_call_works the_send_buffer_may_be_the_receive_buffer)
# By default, calls with one rank on each node would go to the host.
set(through_host LMNGR_TRANSPORTS=p2p LMNGR_FORWARD=none)
set(on_rank_1 sh -c "[ $\{OMPI_COMM_WORLD_RANK:-$PMI_RANK} = 0 ] || export $0 && exec \"$@\"")

# The tests of MPI's semantics, which every front end must pass. ${cases} is the command that runs cases through it.
function(semantics_tests)
  # MPICH spins when ranks outnumber cores, so with more than two its jobs make few calls of their own to it, and
  # their nodes do not depend on it for every message.
  if(mpi STREQUAL openmpi)
    set(many 3)
    set(more 5)
    set(uneven a,b,a,c,a)
    set(program_steps TEST_STEPS=600)
    set(on_nodes edge_counts_at_every_root random_mix sums_have_the_same_bits_whatever_the_delays
                 many_requests_in_flight neighbors_on_grids)
  else()
    set(many 2)
    set(more 3)
    set(uneven a,b,a)
    set(program_steps TEST_STEPS=100)
    # Below MPI_THREAD_MULTIPLE, requests cannot use its messages inside MPI_Comm_dup.
    set(p2p_threads TEST_THREADS=1)
    set(sparing TEST_RARITY=200)
    set(on_nodes random_mix)
  endif()

  foreach(ranks ${all_sizes})
    both_ways_test(random-${ranks} ${ranks} LABELS asan ENVIRONMENT TEST_STEPS=300 ${sparing}
                   COMMAND ${cases} random_mix many_requests_in_flight)
  endforeach()
  both_ways_test(values 3 COMMAND ${cases} ${values})
  both_ways_test(datatypes 2
                 COMMAND ${cases} random_datatypes long_lists_of_blocks descriptions_differ_at_every_threshold)
  both_ways_test(windows 3 COMMAND ${cases} blocks_beyond_a_window neighbors_beyond_a_window)
  both_ways_test(beside-the-host 3 COMMAND ${cases} ${beside_the_host})
  both_ways_test(requests-and-neighbors-2 2 LABELS asan COMMAND ${cases} ${requests} ${neighbors})
  if(mpi STREQUAL openmpi)
    both_ways_test(requests-and-neighbors-6 6 COMMAND ${cases} ${requests} ${neighbors})
  endif()
  mpi_test(io 2 ENVIRONMENT TEST_UNCOUNTED=1 COMMAND ${cases} collective_io)

  # UCX replaces mmap in a way that ThreadSanitizer does not survive.
  set(threaded TEST_THREADS=1 UCX_MEM_EVENTS=no TSAN_OPTIONS=suppressions=${here}/tsan.supp)
  # The component shares Open MPI's own objects, whose atomics the sanitizer sees from one side only.
  if(NOT front STREQUAL component)
    set(race_label tsan)
  endif()
  both_ways_test(threads 2 LABELS ${race_label} ENVIRONMENT ${threaded} TEST_ROUNDS=5
                 COMMAND ${cases} threads_on_different_communicators another_thread_may_free_the_operation_and_the_type)
  both_ways_test(progress-thread 2 LABELS ${race_label} ENVIRONMENT ${threaded} LMNGR_PROGRESS_THREAD=1 TEST_STEPS=200
                 COMMAND ${cases} the_progress_thread_works_while_the_program_sleeps many_requests_in_flight)

  both_ways_test(liberties ${many} LABELS asan COMMAND ${cases} ${liberties})
  both_ways_test(lost-communicators 2 COMMAND ${cases} too_little_room_for_a_long_message_is_an_error
                                                      calls_in_opposite_orders_are_an_error)
  if(NOT LMNGR_SANITIZE)
    both_ways_test(small-stack ${many} COMMAND ${cases} calls_fit_a_small_stack)
  endif()

  both_ways_test(first-calls 2 LABELS asan
                 COMMAND ${cases} communicators_are_served_however_they_were_made
                          a_sender_runs_ahead_on_a_new_communicator
                         first_calls_may_overlap_a_duplication)
  mpi_test(first-calls-${more} ${more} COMMAND ${cases} communicators_are_served_however_they_were_made)
  mpi_test(first-calls-p2p 2 ENVIRONMENT ${through_host} ${p2p_threads}
           COMMAND ${cases} communicators_are_served_however_they_were_made a_sender_runs_ahead_on_a_new_communicator
                   first_calls_may_overlap_a_duplication)
  mpi_test(outside-module 2 LABELS asan ENVIRONMENT LMNGR_MODULES=$<TARGET_FILE:mock-module>
           COMMAND ${cases} teams_that_need_an_exchange_wait_for_a_call_that_does)
  both_ways_test(programs ${more} LABELS asan ENVIRONMENT ${program_steps} COMMAND ${cases} random_programs)
  # Not for ThreadSanitizer, which cannot see the host hand one thread's message over from another.
  both_ways_test(programs-threads 2 ENVIRONMENT ${threaded} TEST_STEPS=300
                 COMMAND ${cases} random_programs)
  # By default some shapes go to the host between nodes, but no communicator goes for being new.
  both_ways_test(programs-nodes ${uneven} EXPECT "^lmngr: handled [1-9][0-9]+, forwarded"
                 ENVIRONMENT TEST_UNCOUNTED=1 TEST_PLAIN=1 TEST_SEED=2 ${program_steps}
                             "LAUNCH_ABSENT=forwarded .(the communicator|communicator|lmngr could not)"
                 COMMAND ${cases} random_programs)
  mpi_test(programs-all-across-nodes ${uneven} ENVIRONMENT LMNGR_FORWARD=none TEST_SEED=3 ${p2p_threads}
           ${program_steps}
           COMMAND ${cases} random_programs)
  foreach(reproducible "" LMNGR_REPRODUCIBLE=1)
    string(REGEX REPLACE .+ -reproducible suffix "${reproducible}")
    both_ways_test(auto-nodes${suffix} a,a,b ENVIRONMENT LMNGR_TRANSPORTS=shm,p2p ${reproducible}
                   COMMAND ${cases} a_reduction_has_the_same_bits_on_a_duplicate
                            one_rank_on_each_node_is_left_to_the_host)
  endforeach()
  mpi_test(request-within-node a,a,b ENVIRONMENT LMNGR_TRANSPORTS=shm,p2p
           COMMAND ${cases} a_request_within_a_node_moves_inside_a_split)
  both_ways_test(rules a,a,b ENVIRONMENT LMNGR_FORWARD=none,allreduce:1k-,bcast:nodes=2- LMNGR_TRANSPORTS=shm,p2p
                 COMMAND ${cases} rules_see_sizes_and_nodes)

  both_ways_test(p2p 2 EXPECT "transports: p2p$" ENVIRONMENT ${through_host} TEST_SEED=3 ${p2p_threads}
                 COMMAND ${cases} random_mix many_requests_in_flight ${beside_the_host} ${requests} ${neighbors}
                          ${liberties})
  mpi_test(p2p-threads 2 EXPECT "transports: p2p$" ENVIRONMENT ${through_host} TEST_THREADS=1 TEST_ROUNDS=5
           COMMAND ${cases} threads_on_different_communicators)
  foreach(nodes ${all_nodes})
    string(REPLACE , "" name ${nodes})
    both_ways_test(nodes-${name} ${nodes} EXPECT "6 ranks on 3 nodes, transports: shm,p2p$"
                   ENVIRONMENT LMNGR_TRANSPORTS=shm,p2p LMNGR_FORWARD=none TEST_STEPS=150 ${sparing}
                   COMMAND ${cases} ${on_nodes})
  endforeach()
  both_ways_test(check 3 ENVIRONMENT LMNGR_CHECK=1 TEST_STEPS=200 ${sparing}
                 COMMAND ${cases} disagreement_is_named random_mix)

  # What goes wrong on one rank alone must send every rank to the host.
  mpi_test(failed-start 2 EXPECT "all collectives go to the host MPI: .*LMNGR_BLOCK_SIZE" "lmngr could not start"
           ENVIRONMENT TEST_ALL_FORWARDED=1 COMMAND ${on_rank_1} LMNGR_BLOCK_SIZE=junk ${cases} handles_may_be_reused)
  set(mocked ${on_rank_1} LD_PRELOAD=$<TARGET_FILE:mock-host-${mpi}> ${cases} handles_may_be_reused)
  set(gpu_lines "set LMNGR_GPU=ignore" "buffers may be in GPU memory")
  mpi_test(gpu 2 EXPECT ${gpu_lines} ENVIRONMENT TEST_GPU_DEVICE=nvidia TEST_MOCK=cuda TEST_ALL_FORWARDED=1
           COMMAND ${mocked})
  mpi_test(gpu-ignored 2 ENVIRONMENT TEST_GPU_DEVICE=nvidia TEST_MOCK=cuda LMNGR_GPU=ignore COMMAND ${mocked})
  mpi_test(gpu-unsupported 2 ENVIRONMENT TEST_GPU_DEVICE=nvidia COMMAND ${mocked})
  mpi_test(gpu-runtime 2 EXPECT ${gpu_lines} ENVIRONMENT TEST_HOST_TAKES_GPU_BUFFERS=1 TEST_ALL_FORWARDED=1
           COMMAND ${on_rank_1} LD_PRELOAD=$<TARGET_SONAME_FILE:mock-gpu> ${cases} handles_may_be_reused)
  mpi_test(no-fortran 2 ENVIRONMENT TEST_MOCK=no-fortran COMMAND ${mocked})
  both_ways_test(fortran-true 2 ENVIRONMENT TEST_MOCK=true-is-minus-one
                 COMMAND env LD_PRELOAD=$<TARGET_FILE:mock-host-${mpi}> ${cases} fortran_logicals_keep_the_hosts_true)
  # Open MPI 4 cannot be asked about AMD's GPUs, and has no variable of its own for the mock to replace.
  if(mpi STREQUAL openmpi AND HOST_openmpi_VERSION VERSION_LESS 5)
    mpi_test(gpu-unknown 2 EXPECT ${gpu_lines} ENVIRONMENT TEST_GPU_DEVICE=kfd TEST_ALL_FORWARDED=1 COMMAND ${mocked})
    mpi_test(fault-tolerance 2 EXPECT "the host's fault tolerance is on"
             ENVIRONMENT TEST_MOCK=fault-tolerance TEST_ALL_FORWARDED=1 COMMAND ${mocked})
  endif()
  # Debian's MPICH cannot spawn.
  if(mpi STREQUAL openmpi)
    mpi_test(spawn 2 COMMAND ${cases} spawned_ranks_are_forwarded)
  endif()
endfunction()

foreach(mpi ${LMNGR_MPIS})
  add_library(mpi-cases-${mpi}_objects OBJECT communicators.c datatypes.c errors.c generator.c harness.c host.c
                                              liberties.c limits.c memory.c mixes.c neighbors.c
                                              operations.c policy.c requests.c stack.c trial.c)
  target_link_libraries(mpi-cases-${mpi}_objects PUBLIC lmngr_host_${mpi} Threads::Threads ${CMAKE_DL_LIBS} m)
  add_library(mock-profiler-${mpi} SHARED mocks/profiler.c)
  target_link_libraries(mock-profiler-${mpi} PRIVATE lmngr_host_${mpi})
  add_library(mock-host-${mpi} MODULE mocks/odd_host.c)
  target_link_libraries(mock-host-${mpi} PRIVATE lmngr_host_${mpi} ${CMAKE_DL_LIBS})
  foreach(program cases linked profiled)
    add_executable(mpi-${program}-${mpi})
  endforeach()
  target_link_libraries(mpi-cases-${mpi} PRIVATE mpi-cases-${mpi}_objects)
  target_link_libraries(mpi-linked-${mpi} PRIVATE lmngr-mpi-${mpi} mpi-cases-${mpi}_objects)
  target_link_libraries(mpi-profiled-${mpi} PRIVATE mock-profiler-${mpi} mpi-cases-${mpi}_objects)
  set(front ${mpi})
  set(cases ${run} $<TARGET_FILE:mpi-cases-${mpi}>)
  set(linked $<TARGET_FILE:mpi-linked-${mpi}>)
  set(all_nodes a,b,c,a,c,a c,a,a,b,a,c)
  if(mpi STREQUAL openmpi)
    set(all_sizes 1 2 3 4 5 6 7 8 9)
  else()
    set(all_sizes 1 2 3 5)
  endif()
  semantics_tests()

  # Under the component, Open MPI checks arguments and allocates. Sizes and languages make no difference to it.
  both_ways_test(errors-and-memory 3 COMMAND ${cases} ${errors} ${memory})
  mpi_test(fatal-error 1 EXPECT "^lmngr: bcast: the root is 99, but the ranks are 0 to 0" ENVIRONMENT LAUNCH_FAILS=1
           COMMAND ${cases} a_fatal_error_says_what_is_wrong)
  both_ways_test(empty-broadcast 2 COMMAND ${cases} an_empty_broadcast_does_not_give_the_next_ones_data)
  # MPICH delivers the whole broadcast while the root pauses, so no timeout falls in the middle of it.
  if(mpi STREQUAL openmpi)
    mpi_test(late-write 2 ENVIRONMENT ${through_host} LMNGR_TIMEOUT=1 TEST_UNCOUNTED=1 TEST_THREADS=1
             COMMAND ${cases} a_buffer_stays_as_it_is_after_a_timeout)
  endif()
  mpi_test(huge 2 COMMAND ${cases} totals_beyond_two_gibibytes)
  mpi_test(many 2 COMMAND ${cases} a_million_broadcasts_with_a_slow_receiver two_thousand_live_communicators
                          communicators_come_and_go_in_flat_memory)
  mpi_test(p2p-many 2 ENVIRONMENT ${through_host} COMMAND ${cases} a_million_broadcasts_with_a_slow_receiver)
  both_ways_test(linked 2 LABELS asan ENVIRONMENT TEST_TYPES=300 TEST_SEED=2
                 COMMAND ${linked} ${values} ${errors} random_datatypes long_lists_of_blocks handles_may_be_reused)
  mpi_test(linked-memory 2 LABELS asan COMMAND ${linked} ${memory})
  mpi_test(linked-and-run 2 COMMAND ${run} ${linked} handles_may_be_reused)
  mpi_test(profiler-linked 2 EXPECT "saw 1 broadcasts"
           COMMAND ${run} $<TARGET_FILE:mpi-profiled-${mpi}> empty_datatypes)
  mpi_test(profiler-preloaded 2 EXPECT "saw 1 broadcasts"
           COMMAND env LD_PRELOAD=$<TARGET_FILE:mock-profiler-${mpi}> ${cases} empty_datatypes)
  language_test(fortran mpif90 programs/bindings.f90 12)
  language_test(fortran-arrays mpif90 programs/arrays.f90 27000)
  language_test(cxx mpicxx programs/objects.cpp 3)

  find_program(LMNGR_VALGRIND valgrind)
  if(NOT LMNGR_VALGRIND)
    lmngr_test(${mpi}-valgrind COMMAND sh -c "echo 'skipped: valgrind is not installed' && exit 77")
  elseif(NOT LMNGR_SANITIZE)
    add_executable(mpi-memcheck-${mpi} programs/memcheck.c)
    target_link_libraries(mpi-memcheck-${mpi} PRIVATE lmngr_host_${mpi})
    mpi_test(valgrind 2 EXPECT "^lmngr: handled 12, forwarded 0$" ENVIRONMENT LMNGR_SHM_COPY=single
             COMMAND ${run} ${LMNGR_VALGRIND} -q $<TARGET_FILE:mpi-memcheck-${mpi}>)
  endif()

  # Open MPI 4 has no sessions, and Debian's programs use Open MPI.
  if(mpi STREQUAL mpich)
    add_executable(mpi-sessions programs/sessions.c)
    target_link_libraries(mpi-sessions PRIVATE lmngr_host_${mpi})
    mpi_test(sessions 2 EXPECT "MPI Sessions" "handled 0, forwarded 2$" COMMAND ${run} $<TARGET_FILE:mpi-sessions>)
    mpi_test(sessions-and-world 2 EXPECT "handled 3, forwarded 0$"
             COMMAND ${run} $<TARGET_FILE:mpi-sessions> world)
    mpi_test(sessions-beyond-world 2 EXPECT "handled [45], forwarded 0$"
             COMMAND ${run} $<TARGET_FILE:mpi-sessions> world beyond)
  else()
    foreach(application hpcc lammps mpi4py)
      lmngr_test(${mpi}-${application} COMMAND ${here}/application.sh ${LMNGR_MPIRUN_${mpi}} ${run} ${application})
    endforeach()
  endif()
endforeach()

if(TARGET mca_coll_lmngr)
  add_executable(mpi-cases-component)
  target_link_libraries(mpi-cases-component PRIVATE mpi-cases-openmpi_objects component-uncounted)
  set(mpi openmpi)
  set(front component)
  set(front_targets mca_coll_lmngr)
  set(front_environment TEST_COMPONENT=1)
  set(cases ${run} --component $<TARGET_FILE:mpi-cases-component>)
  list(APPEND requests persistent_requests_start_in_any_order)
  set(all_sizes 1 2 5 8)
  set(all_nodes a,b,c,a,c,a)
  semantics_tests()
endif()
