# The kernels are hidden in liblmcoll, so the test takes their objects, compiled as they ship.
lmngr_criterion_program(test-reduce kernels.c reference.c)
target_link_libraries(test-reduce PRIVATE bcol_reduce m)
target_compile_options(test-reduce PRIVATE -ffp-contract=off -fno-tree-vectorize)
lmngr_test(reduce LABELS asan COMMAND test-reduce)

add_executable(reduce-sums sums.c)
target_link_libraries(reduce-sums PRIVATE coll-harness)
lmngr_test(reduce-sums LABELS asan COMMAND reduce-sums)
