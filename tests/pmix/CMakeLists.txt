add_executable(pmix-split split.c)
target_link_libraries(pmix-split PRIVATE coll-harness)
lmngr_test(pmix-split LABELS asan COMMAND pmix-split)

if(NOT LMNGR_WITH_PMIX)
  lmngr_test(pmix-absent COMMAND example-launched)
  set_tests_properties(pmix-absent PROPERTIES PASS_REGULAR_EXPRESSION "built without PMIx")
  return()
endif()

add_executable(pmix-job job.c)
target_link_libraries(pmix-job PRIVATE coll-harness)
set(script ${CMAKE_CURRENT_SOURCE_DIR}/launch.sh)
set(programs EXAMPLE=$<TARGET_FILE:example-launched> JOB=$<TARGET_FILE:pmix-job>)
lmngr_test(pmix-no-launcher LABELS asan ENVIRONMENT ${programs} COMMAND ${script} no_launcher)

if(openmpi IN_LIST LMNGR_MPIS)
  add_executable(pmix-beside-mpi beside_mpi.c)
  target_link_libraries(pmix-beside-mpi PRIVATE coll-harness lmngr_host_openmpi)
  lmngr_test(pmix-mpirun LABELS asan COMMAND ${script} under_mpirun
             ENVIRONMENT ${programs} MPIRUN=${LMNGR_MPIRUN_openmpi} WITH_FABRIC=$<BOOL:${LMNGR_WITH_FABRIC}>)
  lmngr_test(pmix-beside-mpi COMMAND ${script} beside_mpi
             ENVIRONMENT MPIRUN=${LMNGR_MPIRUN_openmpi} JOB=$<TARGET_FILE:pmix-beside-mpi>)
endif()

if(NOT LMNGR_SANITIZE)
  add_test(NAME pmix-srun CONFIGURATIONS ship
           COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/with-slurm ${CMAKE_CURRENT_BINARY_DIR}/slurm ${script} under_srun)
  set_tests_properties(pmix-srun PROPERTIES LABELS ship TIMEOUT 600 SKIP_RETURN_CODE 77 ENVIRONMENT "${programs}")
endif()
