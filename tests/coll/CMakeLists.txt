add_library(coll-harness STATIC harness/job.c harness/layout.c harness/mix.c harness/require.c harness/trial.c
                                harness/values.c harness/wire.c ../reduce/reference.c)
target_compile_options(coll-harness PRIVATE -ffp-contract=off)
target_link_libraries(coll-harness PUBLIC lmcoll Threads::Threads m)

add_executable(coll-suite suite.c)
target_link_libraries(coll-suite PRIVATE coll-harness)

# suite_test(<name> <labels> <transports> <arguments>)
function(suite_test name labels transports arguments)
  separate_arguments(arguments)
  lmngr_test(coll-${name} LABELS ${labels} ENVIRONMENT LMNGR_TRANSPORTS=${transports} LMNGR_ALLOW_PTRACE=1
             COMMAND coll-suite ${arguments})
endfunction()

suite_test(shm asan shm "--ranks 1-9 --rounds 60")
suite_test(p2p asan p2p "--ranks 1-9 --rounds 30 --synchronous --seed 100")
