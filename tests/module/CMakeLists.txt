add_library(module-probe STATIC probe.c probe_messages.c probe_operations.c)
target_link_libraries(module-probe PUBLIC coll-harness)

# module_test(<name> <labels> [<argument>...]) builds <name>.c. The arguments are those of lmngr_test().
function(module_test name labels)
  add_executable(module-${name} ${name}.c)
  target_link_libraries(module-${name} PRIVATE module-probe)
  lmngr_test(module-${name} LABELS ${labels} ${ARGN} COMMAND module-${name})
endfunction()

module_test(registration asan)
module_test(offers asan)
module_test(messages asan)
module_test(faults asan)
module_test(limits asan)

# Libraries for LMNGR_MODULES, in a folder whose name has a space.
set(folder "${CMAKE_CURRENT_BINARY_DIR}/some modules")
foreach(name first second failing empty)
  add_library(module-${name} MODULE loadable.c)
  target_compile_definitions(module-${name} PRIVATE NAME="${name}" IS_${name})
  target_link_libraries(module-${name} PRIVATE lmcoll)
  set_target_properties(module-${name} PROPERTIES OUTPUT_NAME ${name} PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${folder})
endforeach()
module_test(loading asan ENVIRONMENT "MODULES_FOLDER=${folder}")
add_dependencies(module-loading module-first module-second module-failing module-empty)

add_executable(module-static static.c)
target_link_libraries(module-static PRIVATE lmcoll_static)
lmngr_test(module-static ENVIRONMENT LMNGR_MODULES=$<TARGET_FILE:module-first> COMMAND module-static)

set(example LMNGR_MODULES=$<TARGET_FILE:switch-module> LMNGR_TRANSPORTS=shm,p2p)
module_test(example asan ENVIRONMENT ${example})
target_sources(module-example PRIVATE ${PROJECT_SOURCE_DIR}/examples/module/switch.c)
lmngr_test(module-demo LABELS asan ENVIRONMENT ${example} COMMAND switch-demo)
set_tests_properties(module-demo PROPERTIES PASS_REGULAR_EXPRESSION
                     "^100 sums on 3 nodes through shm,switch,p2p\nswitch: 100 sums\n$")
# Without the switch, every sum crosses the demo's sockets, which take one receive at a time.
lmngr_test(module-demo-p2p LABELS asan ENVIRONMENT LMNGR_TRANSPORTS=shm,p2p COMMAND switch-demo)
