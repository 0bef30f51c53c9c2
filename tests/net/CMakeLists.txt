foreach(name calls failures frames networks rails sockets)
  add_executable(net-${name} ${name}.c)
  target_link_libraries(net-${name} PRIVATE coll-harness)
endforeach()
target_link_libraries(net-networks PRIVATE network-hosts)
target_link_libraries(net-rails PRIVATE network-hosts)

# The same tests run over every driver. tests/verbs runs them in the guest, and tests/coll runs the suite over p2p.
# net_tests(<name> <transport> <labels> [<option=value>...])
function(net_tests name transport labels)
  set(options LMNGR_ALLOW_PTRACE=1 LSAN_OPTIONS=suppressions=${CMAKE_CURRENT_SOURCE_DIR}/leaks.supp ${ARGN})
  set(alone LMNGR_TRANSPORTS=${transport} ${options})
  set(beside_shm LMNGR_TRANSPORTS=shm,${transport} ${options})
  lmngr_test(net-${name}-alone LABELS asan ENVIRONMENT ${alone} COMMAND coll-suite --ranks 2-4 --rounds 32 --seed 600)
  lmngr_test(net-${name}-nodes ENVIRONMENT ${beside_shm}
             COMMAND coll-suite --ranks 6 --nodes 3,1,2 --order shuffled --rounds 64 --seed 610 --delays)
  lmngr_test(net-${name}-threads LABELS tsan ENVIRONMENT ${beside_shm}
             COMMAND coll-suite --threads --ranks 3 --nodes 2,1 --rounds 20 --seed 620 --bytes 600000)
  lmngr_test(net-${name}-calls LABELS tsan ENVIRONMENT ${beside_shm} COMMAND net-calls)
  lmngr_test(net-${name}-failures LABELS ${labels} ENVIRONMENT ${beside_shm} COMMAND net-failures)
  lmngr_test(net-${name}-frames LABELS ${labels} ENVIRONMENT ${alone} COMMAND net-frames)
endfunction()

net_tests(tcp tcp "asan")
net_tests(tcp-rails tcp "asan" LMNGR_TCP_INTERFACES=lo,lo)
lmngr_test(net-tcp-frames-threads LABELS tsan ENVIRONMENT LMNGR_TRANSPORTS=tcp LMNGR_TCP_INTERFACES=lo,lo
           COMMAND net-frames)
lmngr_test(net-p2p-calls LABELS asan tsan COMMAND net-calls tagged_messages)
lmngr_test(net-p2p-failures LABELS asan COMMAND net-failures stopped reaches_all late_rank)
if(LMNGR_WITH_FABRIC)
  net_tests(ofi ofi "asan" LMNGR_OFI_INTERFACE=lo)
  foreach(provider tcp udp)
    lmngr_test(net-ofi-${provider} ENVIRONMENT LMNGR_TRANSPORTS=ofi LMNGR_OFI_INTERFACE=lo LMNGR_OFI_PROVIDER=${provider}
               COMMAND coll-suite --ranks 3 --rounds 16 --seed 630 --bytes 300000)
  endforeach()
endif()

lmngr_test(net-sockets LABELS asan COMMAND net-sockets)
lmngr_test(net-networks COMMAND net-networks quickly_)
lmngr_test(net-rails LABELS asan COMMAND net-rails)
lmngr_test(model-fencing COMMAND ${PROJECT_SOURCE_DIR}/tests/model/check fencing NO_TAKEOVER:assertion
           OLD_FRAMES_PLACED:assertion NO_FENCE:assertion FENCE_LAST:assertion FENCE_IGNORED:assertion
           DELIVERED_TWICE:assertion)

# These wait out the library's own time limits.
add_test(NAME net-networks-slow CONFIGURATIONS ship COMMAND net-networks slowly_)
add_test(NAME net-fuzz CONFIGURATIONS ship COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/fuzz fuzzing -seed=1 -runs=100000)
set_tests_properties(net-networks-slow net-fuzz PROPERTIES LABELS ship TIMEOUT 600 SKIP_RETURN_CODE 77
                     ENVIRONMENT LMNGR_LIB=$<TARGET_FILE_DIR:lmngr>)
