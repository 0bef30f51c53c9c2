if(NOT LMNGR_WITH_VERBS)
  return()
endif()

lmngr_criterion_program(test-verbs-choose choose.c)
target_link_libraries(test-verbs-choose PRIVATE lmcoll_objects lmnet)
lmngr_test(verbs-choose LABELS asan COMMAND test-verbs-choose)

set(with_mpi "")
if(TARGET lmngr-run)
  list(GET LMNGR_MPIS 0 mpi)
  set(with_mpi ${mpi} ${LMNGR_MPIRUN_${mpi}} $<TARGET_FILE:lmngr-run> $<TARGET_FILE:mpi-cases-${mpi}>)
endif()
lmngr_test(verbs LABELS guest TIMEOUT 900 ENVIRONMENT GUEST_TIMEOUT=880
           COMMAND ${PROJECT_SOURCE_DIR}/tests/guest-run --guest ${CMAKE_CURRENT_SOURCE_DIR}/guest.sh
                   $<TARGET_FILE:coll-suite> ${with_mpi})
