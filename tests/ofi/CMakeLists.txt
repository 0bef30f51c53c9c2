if(NOT LMNGR_WITH_FABRIC)
  return()
endif()
set(loopback LMNGR_OFI_PROVIDER=tcp LMNGR_OFI_INTERFACE=lo LMNGR_ALLOW_PTRACE=1)

# ofi_suite_test(<name> <labels> <transports> <arguments> [<option=value>...])
function(ofi_suite_test name labels transports arguments)
  separate_arguments(arguments)
  lmngr_test(ofi-${name} LABELS ${labels} ENVIRONMENT LMNGR_TRANSPORTS=${transports} ${loopback} ${ARGN}
             COMMAND coll-suite ${arguments})
endfunction()

ofi_suite_test(alone asan ofi "--ranks 2-4 --rounds 32 --seed 600")
ofi_suite_test(nodes "" shm,ofi "--ranks 6 --nodes 3,1,2 --order shuffled --rounds 64 --seed 610 --delays")
ofi_suite_test(threads tsan shm,ofi "--threads --ranks 3 --nodes 2,1 --rounds 20 --seed 620 --bytes 600000")
ofi_suite_test(default "" ofi "--ranks 5 --rounds 32 --seed 640" LMNGR_OFI_PROVIDER=)
ofi_suite_test(udp "" ofi "--ranks 3 --rounds 16 --seed 630 --bytes 300000" LMNGR_OFI_PROVIDER=udp)

foreach(name calls failures networks outsider setup)
  add_executable(ofi-${name} ${name}.c)
  target_link_libraries(ofi-${name} PRIVATE coll-harness)
endforeach()
target_link_libraries(ofi-outsider PRIVATE PkgConfig::FABRIC)
set_target_properties(ofi-outsider PROPERTIES ENABLE_EXPORTS ON)
set(environment LMNGR_TRANSPORTS=shm,ofi ${loopback})
set(any_provider LMNGR_OFI_PROVIDER= LSAN_OPTIONS=suppressions=${CMAKE_CURRENT_SOURCE_DIR}/leaks.supp)
lmngr_test(ofi-deaths LABELS asan ENVIRONMENT ${environment} ${any_provider} COMMAND ofi-failures killed reaches_all)
lmngr_test(ofi-failures ENVIRONMENT ${environment} ${any_provider}
           COMMAND ofi-failures forked too_early stopped what_was_sent late_rank)
lmngr_test(ofi-calls LABELS tsan ENVIRONMENT ${environment} COMMAND ofi-calls)
lmngr_test(ofi-setup ENVIRONMENT ${environment} COMMAND ofi-setup)
lmngr_test(ofi-outsider ENVIRONMENT ${environment} COMMAND ofi-outsider)
lmngr_test(ofi-networks COMMAND ofi-networks quickly_)

add_test(NAME ofi-failures-tcp CONFIGURATIONS ship COMMAND ofi-failures)
set_tests_properties(ofi-failures-tcp PROPERTIES LABELS ship TIMEOUT 600 ENVIRONMENT "${environment}")
# These wait out the module's time limits.
add_test(NAME ofi-networks-slow CONFIGURATIONS ship COMMAND ofi-networks slowly_)
set_tests_properties(ofi-networks-slow PROPERTIES LABELS ship TIMEOUT 600 SKIP_RETURN_CODE 77)
