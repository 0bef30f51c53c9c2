/* Runs the case that is named, on two ranks. */
#include "tests/memory/cases.h"
#include <stdio.h>
#include <string.h>
#include <unistd.h>

int rank;

void fail(const char *file, int line, const char *what)
{
    fprintf(stderr, "rank %d: %s:%d: not so: %s\n", rank, file, line, what);
    _exit(1);
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        void (*run)(void);
    } cases[] = {{"sparse_send", sparse_send},
                 {"alloc_mem_churn", alloc_mem_churn},
                 {"address_limit", address_limit},
                 {"file_size_limit", file_size_limit},
                 {"fork_copies_any_size", fork_copies_any_size},
                 {"hwloc_is_left_alone", hwloc_is_left_alone},
                 {NULL, NULL}};
    size_t chosen = 0;
    while (argc == 2 && cases[chosen].name && strcmp(cases[chosen].name, argv[1]) != 0)
        chosen++;
    CHECK(argc == 2 && cases[chosen].name);
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int round = 0; round < 2; round++)
        MPI_Barrier(MPI_COMM_WORLD);
    cases[chosen].run();
    MPI_Barrier(MPI_COMM_WORLD);
    return MPI_Finalize();
}
