if(NOT LMNGR_WITH_VERBS)
  return()
endif()

lmngr_criterion_program(test-verbs-choose choose.c)
target_link_libraries(test-verbs-choose PRIVATE lmcoll_objects lmngr)
lmngr_test(verbs-choose LABELS asan COMMAND test-verbs-choose)

add_executable(test-verbs-seam job.c transfers.c failures.c setup.c teams.c)
target_link_libraries(test-verbs-seam PRIVATE lmcoll_objects lmngr)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS setup.c)
file(STRINGS setup.c faulty REGEX "^FAULTY")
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
