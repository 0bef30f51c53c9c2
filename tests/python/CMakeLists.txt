if(NOT TARGET lmngr-python)
  return()
endif()
get_target_property(python lmngr-python PYTHON)
set(environment PYTHONPATH=${PROJECT_BINARY_DIR}/python PYTHONDONTWRITEBYTECODE=1)
if(LMNGR_SANITIZE MATCHES address)
  # The interpreter is not built with the sanitizer, and keeps memory at its exit.
  execute_process(COMMAND ${CMAKE_C_COMPILER} -print-file-name=libasan.so OUTPUT_VARIABLE runtime
                  OUTPUT_STRIP_TRAILING_WHITESPACE)
  list(APPEND environment LD_PRELOAD=${runtime} ASAN_OPTIONS=detect_leaks=0 PYTHONMALLOC=malloc)
endif()

foreach(name memory team transfer)
  lmngr_test(python-${name} LABELS asan ENVIRONMENT ${environment} DEPENDS lmngr-python
             COMMAND ${python} ${CMAKE_CURRENT_SOURCE_DIR}/package_${name}.py)
endforeach()

if(NOT LMNGR_SANITIZE)
  foreach(check wheel torch)
    add_test(NAME ship-python-${check} CONFIGURATIONS ship
             COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/ship ${check} ${python} ${CMAKE_CURRENT_BINARY_DIR})
    set_tests_properties(ship-python-${check} PROPERTIES LABELS ship TIMEOUT 1800)
  endforeach()
  set_tests_properties(ship-python-wheel PROPERTIES FIXTURES_SETUP wheel)
  set_tests_properties(ship-python-torch PROPERTIES FIXTURES_REQUIRED wheel)
endif()
