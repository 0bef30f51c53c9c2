# Each of these builds the project again, so they run only under `ctest -C ship`, as ./dev ship does.
if(NOT LMNGR_SANITIZE)
  foreach(check install deb fetchcontent abi release-0.2.0 clang aarch64 no-verbs no-mpi)
    add_test(NAME ship-${check} CONFIGURATIONS ship
             COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check ${check} ${PROJECT_BINARY_DIR})
    set_tests_properties(ship-${check} PROPERTIES LABELS ship TIMEOUT 1200)
  endforeach()
endif()
