find_program(LMNGR_PYTHON python3 REQUIRED)
set(here ${CMAKE_CURRENT_SOURCE_DIR})
lmngr_test(tools-dev COMMAND ${LMNGR_PYTHON} ${here}/test_dev.py)
lmngr_test(tools-report COMMAND ${LMNGR_PYTHON} ${here}/test_report.py)

foreach(mpi ${LMNGR_MPIS})
  set(program lmcoll-bench)
  if(TARGET lmcoll-bench-${mpi})
    set(program lmcoll-bench-${mpi})
  endif()
  add_library(spoil-${mpi} MODULE spoil.c)
  target_link_libraries(spoil-${mpi} PRIVATE lmngr_host_${mpi})
  set_target_properties(spoil-${mpi} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
  list(GET HOST_${mpi}_LINK_LIBRARIES 0 host_library)
  set(environment MPIRUN=${LMNGR_MPIRUN_${mpi}} BENCH=$<TARGET_FILE:${program}>)
  set(script ${LMNGR_PYTHON} ${here}/test_lmcoll_bench.py)
  lmngr_test(tools-bench-${mpi} LABELS asan ENVIRONMENT ${environment} COMMAND ${script} Tables)
  lmngr_test(tools-bench-forms-${mpi} ENVIRONMENT ${environment} COMMAND ${script} Forms)
  lmngr_test(tools-bench-refusals-${mpi} COMMAND ${script} Refusals
             ENVIRONMENT ${environment} SPOIL=$<TARGET_FILE:spoil-${mpi}> HOST_LIBRARY=${host_library})
endforeach()
if(LMNGR_MPIS)
  # The flags need no launcher, and the last MPI, MPICH, starts quickest.
  lmngr_test(tools-bench-flags LABELS asan ENVIRONMENT ${environment} COMMAND ${script} Flags)
endif()

if(TARGET lmcoll-bench-component)
  lmngr_test(tools-bench-component COMMAND ${script} Component
             ENVIRONMENT MPIRUN=${LMNGR_MPIRUN_openmpi} BENCH=$<TARGET_FILE:lmcoll-bench-component>
                         RUN=$<TARGET_FILE:lmngr-run>)
endif()

set(script ${LMNGR_PYTHON} ${here}/test_headline.py)
list(JOIN LMNGR_MPIS , mpis)
lmngr_test(tools-headline COMMAND ${script} Arithmetic)
if(LMNGR_MPIS AND NOT LMNGR_SANITIZE)
  lmngr_test(tools-headline-collectives ENVIRONMENT BUILD=${PROJECT_BINARY_DIR} MPIS=${mpis}
             COMMAND ${script} Collectives)
endif()
if(TARGET petsc-cg AND NOT LMNGR_SANITIZE)
  lmngr_test(tools-headline-programs ENVIRONMENT BUILD=${PROJECT_BINARY_DIR} COMMAND ${script} Programs)
endif()
if(TARGET lmngr-python AND NOT LMNGR_SANITIZE)
  add_test(NAME tools-headline-pytorch CONFIGURATIONS ship COMMAND ${script} PyTorch)
  set_tests_properties(tools-headline-pytorch PROPERTIES LABELS ship TIMEOUT 1200
                                                         ENVIRONMENT BUILD=${PROJECT_BINARY_DIR})
endif()
