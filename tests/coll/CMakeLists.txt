add_library(coll-harness STATIC harness/algorithms.c harness/cases.c harness/job.c harness/ladder.c harness/layout.c
                                harness/mix.c harness/require.c harness/sandbox.c harness/soak.c harness/trial.c
                                harness/usage.c harness/values.c harness/wire.c ../reduce/reference.c)
target_compile_options(coll-harness PRIVATE -ffp-contract=off)
target_link_libraries(coll-harness PUBLIC lmcoll Threads::Threads m)

add_executable(coll-suite suite.c)
target_link_libraries(coll-suite PRIVATE coll-harness)

# suite_test(<name> <labels> <arguments> [<option=value>...])
function(suite_test name labels arguments)
  separate_arguments(arguments)
  lmngr_test(coll-${name} LABELS ${labels} ENVIRONMENT LMNGR_TRANSPORTS=shm,p2p LMNGR_ALLOW_PTRACE=1 ${ARGN}
             COMMAND coll-suite ${arguments})
endfunction()

suite_test(shm asan "--ranks 1-9 --rounds 50")
suite_test(shm-tuned "" "--ranks 2-3 --rounds 600 --seed 20")
suite_test(shm-staged "" "--ranks 2-5 --rounds 100 --seed 30 --delays" LMNGR_SHM_COPY=staged)
suite_test(shm-single "" "--ranks 2-5 --rounds 100 --seed 40 --delays" LMNGR_SHM_COPY=single)
suite_test(shm-algorithms "" "--ranks 5-6 --rounds 48 --seed 50 --algorithms")
suite_test(shm-large "" "--ranks 16-18 --rounds 48 --seed 70 --bytes 600000")
suite_test(shm-levels asan "--ranks 9 --bind scattered --rounds 120 --seed 80")
suite_test(p2p asan "--ranks 1-9 --rounds 40 --seed 100 --bytes 1200000 --synchronous" LMNGR_TRANSPORTS=p2p)
suite_test(even "" "--ranks 8 --nodes 2 --rounds 120 --seed 200")
suite_test(uneven asan "--ranks 6 --nodes 3,1,2 --rounds 120 --seed 210 --delays")
suite_test(cyclic "" "--ranks 6 --nodes 3,1,2 --order cyclic --rounds 120 --seed 220 --synchronous")
suite_test(shuffled "" "--ranks 6 --nodes 3,1,2 --order shuffled --rounds 48 --seed 230 --algorithms")
suite_test(all-levels "" "--ranks 20 --nodes 16,4 --bind packed --rounds 64 --seed 240 --bytes 600000")
suite_test(unbound "" "--ranks 11 --nodes 7,4 --order shuffled --bind mixed --rounds 80 --seed 250")
suite_test(sweep asan "--ranks 2-9 --sweep 30 --rounds 20 --seed 300 --bytes 1200000")
suite_test(threads tsan "--threads --ranks 2-4 --rounds 30 --seed 400 --bytes 300000")
suite_test(threads-nodes tsan "--threads --ranks 5 --nodes 3,2 --bind packed --rounds 30 --seed 410 --bytes 600000"
           LMNGR_SHM_COPY=staged)
suite_test(soak "" "--ranks 4 --soak 0 --rounds 1600 --seed 500 --bytes 300000")
suite_test(soak-nodes "" "--ranks 5 --nodes 3,2 --soak 0 --rounds 1000 --seed 510 --bytes 300000")

# Both sides of every threshold, at each size and layout that selects other methods. Most have scarce staging.
set(scarce LMNGR_LIST_SIZE=1 LMNGR_BLOCK_SIZE=1000)
suite_test(ladder-few asan "--ladder --ranks 2-5 --rounds 0 --seed 600 --bytes 1100000" LMNGR_LIST_SIZE=1)
suite_test(ladder-16 "" "--ladder --ranks 16 --bind packed --rounds 0 --seed 610 --bytes 600000" ${scarce})
suite_test(ladder-17 "" "--ladder --ranks 17 --bind scattered --rounds 0 --seed 620 --bytes 1200000" ${scarce})
suite_test(ladder-few-nodes "" "--ladder --ranks 2-4 --nodes 1 --rounds 0 --seed 630 --bytes 2100000" ${scarce})
suite_test(ladder-levels "" "--ladder --ranks 5 --nodes 2,1 --rounds 0 --seed 640 --bytes 5300000" LMNGR_LIST_SIZE=1)
suite_test(ladder-17-nodes "" "--ladder --ranks 17 --nodes 1 --rounds 0 --seed 650 --bytes 600000" ${scarce})
suite_test(ladder-relays "" "--ladder --ranks 34 --nodes 2,2,2,1 --order shuffled --rounds 0 --seed 660 --bytes 140000"
           ${scarce})

# Full nodes. Every job also runs on subteams of any size, in any order.
set(chiplets "--machine chiplets --rounds 48 --bytes 300000")
set(mesh "--machine mesh --rounds 48 --bytes 300000")
suite_test(17-part-filled asan "--ranks 17 --bind packed ${chiplets} --seed 700")
suite_test(17-unbound "" "--ranks 17 --order shuffled ${mesh} --seed 710 --delays" ${scarce})
suite_test(17-algorithms "" "--ranks 17 --nodes 9,8 --bind mixed --rounds 16 --bytes 100000 --seed 720 --algorithms")
suite_test(33-scattered "" "--ranks 33 --bind scattered ${chiplets} --seed 730" ${scarce})
suite_test(33-one-cache "" "--ranks 33 --bind packed ${mesh} --seed 740")
suite_test(33-nodes "" "--ranks 33 --nodes 18,1,14 --order shuffled --bind mixed ${chiplets} --seed 750")
suite_test(64-packed "" "--ranks 64 --bind packed --order shuffled ${chiplets} --seed 760")
suite_test(64-mixed "" "--ranks 64 --bind mixed ${mesh} --seed 770" LMNGR_LIST_SIZE=1)
suite_test(64-unbound "" "--ranks 64 ${mesh} --seed 780")
suite_test(64-nodes "" "--ranks 64 --nodes 24,17,20,3 --order cyclic --bind scattered ${chiplets} --seed 790")

# case_test(<name> <labels>) builds <name>.c.
function(case_test name labels)
  add_executable(coll-${name} ${name}.c)
  target_link_libraries(coll-${name} PRIVATE coll-harness)
  lmngr_test(coll-${name} LABELS ${labels} COMMAND coll-${name})
endfunction()

case_test(arguments asan)
case_test(bits "")
case_test(released_bits "")
case_test(bounds "")
case_test(pools asan)
case_test(progress "asan;tsan")
case_test(disagreements asan)
case_test(failures asan)
case_test(faults "")
case_test(restricted "")
case_test(semantics asan)
case_test(many_ranks "")
case_test(mappings asan)
case_test(room asan)
case_test(neighbors asan)
case_test(stopped asan)
case_test(secrets "")
case_test(derived "asan;tsan")

# It takes over 2 GiB.
set_tests_properties(coll-bounds PROPERTIES RESOURCE_LOCK memory)

lmngr_test(coll-example LABELS asan COMMAND example-collectives)
set_tests_properties(coll-example PROPERTIES PASS_REGULAR_EXPRESSION "^squares 0 1 4 9, and 160 after 3 sums\n$")
