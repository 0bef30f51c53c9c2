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

lmngr_test(python-modules LABELS asan ENVIRONMENT ${environment} LMNGR_MODULES=$<TARGET_FILE:module-first>
           DEPENDS lmngr-python COMMAND ${python} ${CMAKE_CURRENT_SOURCE_DIR}/package_modules.py)

# ship_test(<name> <check> [<argument>...])
function(ship_test name check)
  add_test(NAME ship-python-${name} CONFIGURATIONS ship
           COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/ship ${check} ${python} ${CMAKE_CURRENT_BINARY_DIR} ${ARGN})
  set_tests_properties(ship-python-${name} PROPERTIES LABELS ship TIMEOUT 1800)
  if(check STREQUAL torch)
    set_tests_properties(ship-python-${name} PROPERTIES FIXTURES_REQUIRED wheel)
  endif()
endfunction()

if(NOT LMNGR_SANITIZE)
  ship_test(wheel wheel)
  set_tests_properties(ship-python-wheel PROPERTIES FIXTURES_SETUP wheel)
  ship_test(types types)
  foreach(release 2.7 2.13 newest)
    ship_test(torch-${release} torch ${release})
  endforeach()
  ship_test(frameworks torch newest "newest_*.py")
endif()
