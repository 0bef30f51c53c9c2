if(NOT LMNGR_WITH_VERBS)
  return()
endif()

lmngr_criterion_program(test-verbs-choose choose.c)
target_link_libraries(test-verbs-choose PRIVATE lmcoll_objects lmnet)
lmngr_test(verbs-choose LABELS asan COMMAND test-verbs-choose)

add_executable(verbs-devices devices.c)
target_link_libraries(verbs-devices PRIVATE coll-harness)
target_include_directories(verbs-devices SYSTEM PRIVATE ${VERBS_INCLUDE_DIRS})

set(guest ${PROJECT_SOURCE_DIR}/tests/guest-run --guest ${CMAKE_CURRENT_SOURCE_DIR}/guest.sh
          ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
if(LMNGR_SANITIZE)
  lmngr_test(verbs-sanitized LABELS guest asan TIMEOUT 900 ENVIRONMENT GUEST_TIMEOUT=880
             DEPENDS coll-suite net-frames verbs-devices COMMAND ${guest} sanitized)
  return()
endif()
set(with_mpi "")
if(TARGET lmngr-run)
  list(GET LMNGR_MPIS 0 mpi)
  set(with_mpi ${mpi} ${LMNGR_MPIRUN_${mpi}} $<TARGET_FILE:lmngr-run> $<TARGET_FILE:mpi-cases-${mpi}>)
endif()
lmngr_test(verbs-suite LABELS guest TIMEOUT 900 ENVIRONMENT GUEST_TIMEOUT=880 COMMAND ${guest} suite ${with_mpi})

# It waits out outages and a slowed host.
add_test(NAME verbs-devices CONFIGURATIONS ship COMMAND ${guest} devices)
set_tests_properties(verbs-devices PROPERTIES LABELS "guest;ship" TIMEOUT 900 ENVIRONMENT GUEST_TIMEOUT=880
                                              SKIP_RETURN_CODE 77)
