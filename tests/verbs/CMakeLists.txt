if(NOT LMNGR_WITH_VERBS)
  return()
endif()

lmngr_criterion_program(test-verbs-choose choose.c)
target_link_libraries(test-verbs-choose PRIVATE lmcoll_objects lmnet)
lmngr_test(verbs-choose LABELS asan COMMAND test-verbs-choose)

add_executable(test-verbs-lock lock.c ${PROJECT_SOURCE_DIR}/bcol/verbs/lock.c)
target_link_libraries(test-verbs-lock PRIVATE Threads::Threads)
lmngr_test(verbs-lock LABELS asan tsan COMMAND test-verbs-lock)

add_executable(test-verbs-seam cost.c failures.c faults.c host.c job.c needs.c outages.c setup.c teams.c transfers.c)
target_link_libraries(test-verbs-seam PRIVATE lmcoll_objects lmnet)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS faults.c)
file(STRINGS faults.c faulty REGEX "^(FAULTY|WRAP)")
list(TRANSFORM faulty REPLACE "^[^,]*, ([a-z_]+),.*" "LINKER:--wrap=\\1")
target_link_options(test-verbs-seam PRIVATE ${faulty})

set(with_mpi "")
if(TARGET lmngr-run)
  list(GET LMNGR_MPIS 0 mpi)
  set(with_mpi ${mpi} ${LMNGR_MPIRUN_${mpi}} $<TARGET_FILE:lmngr-run> $<TARGET_FILE:mpi-cases-${mpi}>)
endif()
lmngr_test(verbs LABELS guest TIMEOUT 900 ENVIRONMENT GUEST_TIMEOUT=880
           COMMAND ${PROJECT_SOURCE_DIR}/tests/guest-run --guest ${CMAKE_CURRENT_SOURCE_DIR}/guest.sh
                   $<TARGET_FILE:test-verbs-seam> $<TARGET_FILE:coll-suite> ${with_mpi})

set(guest ${PROJECT_SOURCE_DIR}/tests/guest-run --guest)
add_test(NAME verbs-outages CONFIGURATIONS ship COMMAND ${guest} $<TARGET_FILE:test-verbs-seam> outage)
set_tests_properties(verbs-outages PROPERTIES LABELS "guest;ship" TIMEOUT 330 SKIP_RETURN_CODE 77)
