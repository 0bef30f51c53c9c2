# What MPI programs' memory costs under the drop-in, and what it leaves of hwloc and the environment.
if(LMNGR_SANITIZE)
  return()
endif()
add_test(NAME ship-old-headers CONFIGURATIONS ship
         COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/old-headers.sh ${PROJECT_SOURCE_DIR}
                 ${CMAKE_CURRENT_BINARY_DIR}/old-headers)
set_tests_properties(ship-old-headers PROPERTIES LABELS ship TIMEOUT 1200 SKIP_RETURN_CODE 77)

if(NOT TARGET lmngr-run)
  return()
endif()
set(cases sparse_send alloc_mem_churn address_limit file_size_limit fork_copies_any_size hwloc_is_left_alone)

foreach(mpi ${LMNGR_MPIS})
  add_executable(memory-cases-${mpi} main.c hwloc.c resident.c)
  target_link_libraries(memory-cases-${mpi} PRIVATE lmngr_host_${mpi} PkgConfig::HWLOC Threads::Threads
                                                    ${CMAKE_DL_LIBS})
  set_target_properties(memory-cases-${mpi} PROPERTIES ENABLE_EXPORTS ON)
  foreach(case ${cases})
    lmngr_test(${mpi}-memory-${case} ENVIRONMENT LMNGR_FORWARD=none
               COMMAND ${PROJECT_SOURCE_DIR}/tests/mpi/launch.sh ${mpi} ${LMNGR_MPIRUN_${mpi}} 2
                       -e "^lmngr: handled [1-9][0-9]*, forwarded 0$" $<TARGET_FILE:lmngr-run>
                       $<TARGET_FILE:memory-cases-${mpi}> ${case})
    set_tests_properties(${mpi}-memory-${case} PROPERTIES PROCESSORS 2)
  endforeach()
endforeach()
