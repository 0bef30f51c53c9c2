if(NOT TARGET lmngr-run)
  return()
endif()
set(run $<TARGET_FILE:lmngr-run>)
set(here ${CMAKE_CURRENT_SOURCE_DIR})
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/lib)

# mpi_test(<name> <ranks> [EXPECT <pattern>...] [LABELS <label>...] [ENVIRONMENT <name=value>...] COMMAND <word>...)
# runs a job under ${mpi}, as launch.sh describes.
function(mpi_test name ranks)
  cmake_parse_arguments(PARSE_ARGV 2 test "" "" "EXPECT;LABELS;ENVIRONMENT;COMMAND")
  list(TRANSFORM test_EXPECT PREPEND "-e;")
  # Both hosts leak at exit. The tests in limits.c show that we do not.
  lmngr_test(${mpi}-${name} LABELS ${test_LABELS} ENVIRONMENT ASAN_OPTIONS=detect_leaks=0 ${test_ENVIRONMENT}
             COMMAND ${here}/launch.sh ${mpi} ${LMNGR_MPIRUN_${mpi}} ${ranks} ${test_EXPECT} ${test_COMMAND})
  # Ranks that spin make little headway beside another job.
  set_tests_properties(${mpi}-${name} PROPERTIES PROCESSORS 2)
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

add_library(mock-gpu SHARED mocks/gpu.c)
set_target_properties(mock-gpu PROPERTIES OUTPUT_NAME cuda SOVERSION 1)
add_library(mock-mpi SHARED mocks/other_mpi.c)
set_target_properties(mock-mpi PROPERTIES OUTPUT_NAME mpi SOVERSION 99
                                          LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/other)
add_executable(mock-mpi-program mocks/other_mpi.c)
target_compile_definitions(mock-mpi-program PRIVATE OTHER_MAIN)
target_link_libraries(mock-mpi-program PRIVATE mock-mpi)

set(values every_type_and_operation pairs_meet_other_descriptions nan_and_signed_zero_follow_one_rule
           sums_have_the_same_bits_whatever_the_delays empty_datatypes edge_counts_at_every_root)
set(beside_the_host messages_move_during_a_barrier one_sided_traffic_reaches_a_waiting_rank
                    non_blocking_collectives_move_during_a_barrier alltoallw_and_persistent_collectives_are_forwarded
                    neighbourhood_collectives_are_forwarded intercommunicators_are_forwarded handles_may_be_reused
                    attribute_callbacks_may_call_collectives)
set(errors bad_arguments_reach_the_error_handler a_null_communicator_is_the_hosts_to_refuse
           common_liberties_are_tolerated)
set(memory allocated_memory_is_shared_but_not_with_children allocation_hints_are_honoured_or_left_to_the_host
           shmat_reaches_the_registration_cache)

foreach(mpi ${LMNGR_MPIS})
  add_library(mpi-cases-${mpi}_objects OBJECT datatypes.c errors.c harness.c host.c limits.c memory.c mixes.c
                                              operations.c trial.c)
  target_link_libraries(mpi-cases-${mpi}_objects PUBLIC lmngr_host_${mpi} Threads::Threads ${CMAKE_DL_LIBS} m)
  add_library(mock-profiler-${mpi} SHARED mocks/profiler.c)
  target_link_libraries(mock-profiler-${mpi} PRIVATE lmngr_host_${mpi})
  foreach(program cases linked profiled)
    add_executable(mpi-${program}-${mpi})
  endforeach()
  target_link_libraries(mpi-cases-${mpi} PRIVATE mpi-cases-${mpi}_objects)
  target_link_libraries(mpi-linked-${mpi} PRIVATE lmngr-mpi-${mpi} mpi-cases-${mpi}_objects)
  target_link_libraries(mpi-profiled-${mpi} PRIVATE mock-profiler-${mpi} mpi-cases-${mpi}_objects)
  set(cases $<TARGET_FILE:mpi-cases-${mpi}>)
  set(linked $<TARGET_FILE:mpi-linked-${mpi}>)

  # MPICH spins when ranks outnumber cores, so with more than two its jobs make few calls of their own to it, and
  # their nodes do not depend on it for every message.
  if(mpi STREQUAL openmpi)
    set(all_sizes 1 2 3 4 5 6 7 8 9)
    set(sparing "")
    set(on_nodes edge_counts_at_every_root random_mix sums_have_the_same_bits_whatever_the_delays)
  else()
    set(all_sizes 1 2 3 5)
    set(sparing TEST_RARITY=200)
    set(on_nodes random_mix)
  endif()

  foreach(ranks ${all_sizes})
    mpi_test(random-${ranks} ${ranks} LABELS asan ENVIRONMENT TEST_STEPS=400 ${sparing} COMMAND ${linked} random_mix)
  endforeach()
  mpi_test(values 3 COMMAND ${run} ${cases} ${values})
  mpi_test(datatypes 2 COMMAND ${run} ${cases} random_datatypes descriptions_differ_at_every_threshold)
  mpi_test(windows 3 COMMAND ${run} ${cases} blocks_beyond_a_window)
  mpi_test(linked 2 LABELS asan ENVIRONMENT TEST_TYPES=300 TEST_SEED=2
           COMMAND ${linked} ${values} ${errors} random_datatypes handles_may_be_reused)
  mpi_test(beside-the-host 3 COMMAND ${run} ${cases} ${beside_the_host} ${errors} ${memory})
  mpi_test(linked-memory 2 LABELS asan COMMAND ${linked} ${memory})
  mpi_test(threads 2 ENVIRONMENT TEST_THREADS=1 COMMAND ${run} ${cases} threads_on_different_communicators)
  mpi_test(io 2 ENVIRONMENT TEST_UNCOUNTED=1 COMMAND ${run} ${cases} collective_io)
  mpi_test(huge 2 COMMAND ${run} ${cases} totals_beyond_two_gibibytes)
  mpi_test(many 2 COMMAND ${run} ${cases} a_million_broadcasts_with_a_slow_receiver two_thousand_live_communicators
                          communicators_come_and_go_in_flat_memory)

  mpi_test(p2p 2 EXPECT "transports: p2p$" ENVIRONMENT LMNGR_TRANSPORTS=p2p TEST_SEED=3
           COMMAND ${run} ${cases} random_mix ${beside_the_host} a_million_broadcasts_with_a_slow_receiver)
  mpi_test(p2p-threads 2 EXPECT "transports: p2p$" ENVIRONMENT LMNGR_TRANSPORTS=p2p TEST_THREADS=1
           COMMAND ${run} ${cases} threads_on_different_communicators)
  foreach(nodes a,b,c,a,c,a c,a,a,b,a,c)
    string(REPLACE , "" name ${nodes})
    mpi_test(nodes-${name} ${nodes} EXPECT "6 ranks on 3 nodes, transports: shm,p2p$"
             ENVIRONMENT LMNGR_TRANSPORTS=shm,p2p TEST_STEPS=150 ${sparing} COMMAND ${run} ${cases} ${on_nodes})
  endforeach()

  mpi_test(check 3 ENVIRONMENT LMNGR_CHECK=1 TEST_STEPS=200 ${sparing}
           COMMAND ${run} ${cases} disagreement_is_named random_mix)
  mpi_test(fatal-error 1 EXPECT "^lmngr: bcast: the root is 99, but the ranks are 0 to 0" ENVIRONMENT LAUNCH_FAILS=1
           COMMAND ${run} ${cases} a_fatal_error_says_what_is_wrong)

  # What goes wrong on one rank alone must send every rank to the host.
  set(on_rank_1 sh -c "[ $\{OMPI_COMM_WORLD_RANK:-$PMI_RANK} = 0 ] || export $0 && exec \"$@\"")
  mpi_test(failed-start 2 EXPECT "all collectives go to the host MPI: .*LMNGR_BLOCK_SIZE" "lmngr could not start"
           ENVIRONMENT TEST_ALL_FORWARDED=1
           COMMAND ${on_rank_1} LMNGR_BLOCK_SIZE=junk ${run} ${cases} handles_may_be_reused)
  set(with_gpu ${on_rank_1} LD_PRELOAD=$<TARGET_SONAME_FILE:mock-gpu> ${run} ${cases} handles_may_be_reused)
  mpi_test(gpu 2 EXPECT "set LMNGR_GPU=ignore" "buffers may be in GPU memory"
           ENVIRONMENT TEST_HOST_TAKES_GPU_BUFFERS=1 TEST_ALL_FORWARDED=1 COMMAND ${with_gpu})
  mpi_test(gpu-ignored 2 ENVIRONMENT TEST_HOST_TAKES_GPU_BUFFERS=1 LMNGR_GPU=ignore COMMAND ${with_gpu})
  mpi_test(gpu-unsupported 2 COMMAND ${with_gpu})

  mpi_test(profiler-linked 2 EXPECT "saw 1 broadcasts"
           COMMAND ${run} $<TARGET_FILE:mpi-profiled-${mpi}> empty_datatypes)
  mpi_test(profiler-preloaded 2 EXPECT "saw 1 broadcasts"
           COMMAND env LD_PRELOAD=$<TARGET_FILE:mock-profiler-${mpi}> ${run} ${cases} empty_datatypes)
  mpi_test(linked-and-run 2 COMMAND ${run} ${linked} handles_may_be_reused)
  lmngr_test(${mpi}-launcher COMMAND ${here}/launcher.sh ${run} ${LMNGR_BIN_TO_LIB} $<TARGET_FILE:mock-mpi-program>
                                     ${cases} ${mpi} ${LMNGR_MPIRUN_${mpi}})
  language_test(fortran mpif90 programs/bindings.f90 12)
  language_test(cxx mpicxx programs/objects.cpp 3)

  # Open MPI 4 has no sessions. Debian's MPICH cannot spawn, and Debian's programs use Open MPI.
  if(mpi STREQUAL mpich)
    add_executable(mpi-sessions programs/sessions.c)
    target_link_libraries(mpi-sessions PRIVATE lmngr_host_${mpi})
    mpi_test(sessions 2 EXPECT "MPI Sessions" "handled 0, forwarded 2$" COMMAND ${run} $<TARGET_FILE:mpi-sessions>)
    mpi_test(sessions-and-world 2 EXPECT "communicator from MPI Sessions" "handled 1, forwarded 2$"
             COMMAND ${run} $<TARGET_FILE:mpi-sessions> world)
  else()
    mpi_test(spawn 2 COMMAND ${run} ${cases} spawned_ranks_are_forwarded)
    foreach(application hpcc lammps mpi4py)
      lmngr_test(${mpi}-${application} COMMAND ${here}/application.sh ${LMNGR_MPIRUN_${mpi}} ${run} ${application})
    endforeach()
  endif()
endforeach()
