add_library(coll-harness STATIC harness/cases.c harness/job.c harness/layout.c harness/mix.c harness/require.c
                                harness/sandbox.c harness/soak.c harness/trial.c harness/usage.c harness/values.c harness/wire.c
                                ../reduce/reference.c)
target_compile_options(coll-harness PRIVATE -ffp-contract=off)
target_link_libraries(coll-harness PUBLIC lmcoll Threads::Threads m)

# Ranks are siblings, which Yama keeps from single copy unless they allow it.
set(options LMNGR_TRANSPORTS=shm,p2p LMNGR_ALLOW_PTRACE=1)

add_executable(coll-suite suite.c)
target_link_libraries(coll-suite PRIVATE coll-harness)

# suite_test(<name> <labels> <arguments> [<option=value>...])
function(suite_test name labels arguments)
  separate_arguments(arguments)
  lmngr_test(coll-${name} LABELS ${labels} ENVIRONMENT ${options} ${ARGN} COMMAND coll-suite ${arguments})
endfunction()

suite_test(shm asan "--ranks 1-9 --rounds 60")
suite_test(p2p asan "--ranks 1-9 --rounds 30 --synchronous --seed 100" LMNGR_TRANSPORTS=p2p)

# case_test(<name> <labels>) builds <name>.c.
function(case_test name labels)
  add_executable(coll-${name} ${name}.c)
  target_link_libraries(coll-${name} PRIVATE coll-harness)
  lmngr_test(coll-${name} LABELS ${labels} ENVIRONMENT ${options} COMMAND coll-${name})
endfunction()

case_test(arguments asan)
case_test(bits "")
case_test(bounds "")
case_test(pools asan)
case_test(progress "asan;tsan")
case_test(disagreements asan)
case_test(failures asan)
case_test(faults "")
case_test(restricted "")
