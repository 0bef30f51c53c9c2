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
lmngr_test(verbs LABELS guest TIMEOUT 900 ENVIRONMENT GUEST_TIMEOUT=880
           COMMAND ${PROJECT_SOURCE_DIR}/tests/guest-run --guest $<TARGET_FILE:test-verbs-seam>)
