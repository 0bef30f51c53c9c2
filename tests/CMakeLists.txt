pkg_check_modules(CRITERION REQUIRED IMPORTED_TARGET criterion)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)

# What ./dev quick runs.
string(JOIN | quick_tests layers pool cache reduce "coll-(shm|shm-single|p2p|even|uneven|threads|arguments|derived)"
       "requests-(posted|abort|tagged)" "module-(messages|offers)" "net-tcp-(alone|nodes|calls|failures|frames)"
       "transfer-(mapping|tcp)")

# lmngr_criterion_program(<name> <source>...)
function(lmngr_criterion_program name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE PkgConfig::CRITERION Threads::Threads)
endfunction()

# lmngr_test(<name> [LABELS <label>...] [TIMEOUT <seconds>] [ENVIRONMENT <name=value>...] [DEPENDS <target>...]
#            COMMAND <word>...)
# The labels "asan" and "tsan" also run a test in that sanitizer's build; "guest" marks one that needs RDMA devices.
# TCP stays on loopback, unless a test that has networks of its own says otherwise.
# A sanitizer's build makes only the targets that its tests name in COMMAND, ENVIRONMENT or DEPENDS.
function(lmngr_test name)
  cmake_parse_arguments(PARSE_ARGV 1 test "" TIMEOUT "LABELS;ENVIRONMENT;DEPENDS;COMMAND")
  if(NOT test_TIMEOUT)
    set(test_TIMEOUT 300)
  endif()
  if(name MATCHES "^(${quick_tests})$")
    list(APPEND test_LABELS quick)
  endif()
  add_test(NAME ${name} COMMAND ${test_COMMAND})
  # Open MPI 4's jobs share a folder by default, and one that ends removes it from under one that starts.
  set(isolation LMNGR_TCP_INTERFACES=lo OMPI_MCA_orte_tmpdir_base=${PROJECT_BINARY_DIR}/tests/tmp/${name})
  set_tests_properties(${name} PROPERTIES LABELS "${test_LABELS}" TIMEOUT ${test_TIMEOUT}
                                          ENVIRONMENT "${isolation};${test_ENVIRONMENT}" SKIP_RETURN_CODE 77)
  string(REGEX MATCHALL "[A-Za-z0-9_-]+" words "${test_COMMAND};${test_ENVIRONMENT};${test_DEPENDS}")
  foreach(label ${test_LABELS})
    set_property(GLOBAL APPEND PROPERTY lmngr_words_${label} ${words})
  endforeach()
endfunction()

lmngr_add_subdirectories()

foreach(label asan tsan quick)
  add_custom_target(tests-${label})
  get_property(words GLOBAL PROPERTY lmngr_words_${label})
  foreach(word ${words})
    if(TARGET ${word})
      add_dependencies(tests-${label} ${word})
    endif()
  endforeach()
endforeach()
