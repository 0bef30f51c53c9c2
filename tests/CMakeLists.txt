pkg_check_modules(CRITERION REQUIRED IMPORTED_TARGET criterion)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)

# lmngr_criterion_program(<name> <source>...)
function(lmngr_criterion_program name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE PkgConfig::CRITERION Threads::Threads)
endfunction()

# lmngr_test(<name> [LABELS <label>...] [TIMEOUT <seconds>] [ENVIRONMENT <name=value>...] COMMAND <word>...)
# The labels "asan" and "tsan" also run a test in that sanitizer's build; "guest" marks one that needs RDMA devices.
function(lmngr_test name)
  cmake_parse_arguments(PARSE_ARGV 1 test "" TIMEOUT "LABELS;ENVIRONMENT;COMMAND")
  if(NOT test_TIMEOUT)
    set(test_TIMEOUT 300)
  endif()
  add_test(NAME ${name} COMMAND ${test_COMMAND})
  set_tests_properties(${name} PROPERTIES LABELS "${test_LABELS}" TIMEOUT ${test_TIMEOUT}
                                          ENVIRONMENT "${test_ENVIRONMENT}" SKIP_RETURN_CODE 77)
endfunction()

lmngr_add_subdirectories()
