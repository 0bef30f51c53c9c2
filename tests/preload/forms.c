/* Every collective's entry points, blocking and not, against the host's own blocking form on a ring of ranks. Compiled
 * with FORMS_LARGE it tries the _c forms. It prints how many calls lmngr must have handled. */
#include <dlfcn.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#if FORMS_LARGE
typedef MPI_Count count_type;
typedef MPI_Aint displ_type;
#define FORM(name) MPI_##name##_c
#else
typedef int count_type, displ_type;
#define FORM(name) MPI_##name
#endif

enum { MOST_RANKS = 8, BLOCK = 3, STRIDE = 4, ROOM = MOST_RANKS * STRIDE };

static MPI_Comm ring;
static void *host;
static int rank, handled, in[ROOM], out[ROOM], wanted[ROOM];

static void reset(void)
{
    for (int i = 0; i < ROOM; i++)
        out[i] = -100 * rank - i;
}

static void verify(const char *name, int code)
{
    handled++;
    if (code != MPI_SUCCESS || memcmp(out, wanted, sizeof out) != 0) {
        fprintf(stderr, "%s differs from the host's on rank %d\n", name, rank);
        _Exit(EXIT_FAILURE);
    }
    reset();
}

#define TEXT(symbol) #symbol
#define HOSTS(symbol) ((__typeof__(&(symbol)))dlsym(host, TEXT(symbol)))
#define TRY(Name, name, ...)                                                                                           \
    do {                                                                                                               \
        MPI_Request request;                                                                                           \
        HOSTS(FORM(Name))(__VA_ARGS__, ring);                                                                          \
        memcpy(wanted, out, sizeof out);                                                                               \
        reset();                                                                                                       \
        verify(#Name, FORM(Name)(__VA_ARGS__, ring));                                                                  \
        verify("I" #name, FORM(I##name)(__VA_ARGS__, ring, &request) || MPI_Wait(&request, MPI_STATUS_IGNORE));        \
    } while (0)

static void try_all(void)
{
    count_type counts[MOST_RANKS];
    displ_type displs[MOST_RANKS], offsets[MOST_RANKS];
    MPI_Aint wide_offsets[MOST_RANKS];
    MPI_Datatype types[MOST_RANKS];
    for (int i = 0; i < MOST_RANKS; i++) {
        counts[i] = BLOCK;
        displs[i] = (MOST_RANKS - 1 - i) * STRIDE;
        wide_offsets[i] = offsets[i] = displs[i] * (int)sizeof(int);
        types[i] = MPI_INT;
    }
    TRY(Bcast, bcast, out, BLOCK, MPI_INT, 1);
    TRY(Gather, gather, in, BLOCK, MPI_INT, out, BLOCK, MPI_INT, 1);
    TRY(Gatherv, gatherv, in, BLOCK, MPI_INT, out, counts, displs, MPI_INT, 1);
    TRY(Scatter, scatter, in, BLOCK, MPI_INT, out, BLOCK, MPI_INT, 1);
    TRY(Scatterv, scatterv, in, counts, displs, MPI_INT, out, BLOCK, MPI_INT, 1);
    TRY(Allgather, allgather, in, BLOCK, MPI_INT, out, BLOCK, MPI_INT);
    TRY(Allgatherv, allgatherv, in, BLOCK, MPI_INT, out, counts, displs, MPI_INT);
    TRY(Alltoall, alltoall, in, BLOCK, MPI_INT, out, BLOCK, MPI_INT);
    TRY(Alltoallv, alltoallv, in, counts, displs, MPI_INT, out, counts, displs, MPI_INT);
    TRY(Alltoallw, alltoallw, in, counts, offsets, types, out, counts, offsets, types);
    TRY(Reduce, reduce, in, out, BLOCK, MPI_INT, MPI_SUM, 1);
    TRY(Allreduce, allreduce, in, out, BLOCK, MPI_INT, MPI_SUM);
    TRY(Reduce_scatter, reduce_scatter, in, out, counts, MPI_INT, MPI_SUM);
    TRY(Reduce_scatter_block, reduce_scatter_block, in, out, BLOCK, MPI_INT, MPI_SUM);
    TRY(Scan, scan, in, out, BLOCK, MPI_INT, MPI_SUM);
    TRY(Exscan, exscan, in, out, BLOCK, MPI_INT, MPI_SUM);
    TRY(Neighbor_allgather, neighbor_allgather, in, BLOCK, MPI_INT, out, BLOCK, MPI_INT);
    TRY(Neighbor_allgatherv, neighbor_allgatherv, in, BLOCK, MPI_INT, out, counts, displs, MPI_INT);
    TRY(Neighbor_alltoall, neighbor_alltoall, in, BLOCK, MPI_INT, out, BLOCK, MPI_INT);
    TRY(Neighbor_alltoallv, neighbor_alltoallv, in, counts, displs, MPI_INT, out, counts, displs, MPI_INT);
    TRY(Neighbor_alltoallw, neighbor_alltoallw, in, counts, wide_offsets, types, out, counts, wide_offsets, types);
}

int main(int argc, char **argv)
{
    int size;
    Dl_info info;
    MPI_Init(&argc, &argv);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Cart_create(MPI_COMM_WORLD, 1, &size, &(int){1}, 0, &ring);
    MPI_Comm_rank(ring, &rank);
    dladdr(dlsym(RTLD_DEFAULT, "PMPI_Comm_size"), &info);
    host = dlopen(info.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
    for (int i = 0; i < ROOM; i++)
        in[i] = 1000 * rank + i;
    reset();
    try_all();
    MPI_Comm_free(&ring);
    if (rank == 0)
        printf("expect: ^lmngr: handled %d, forwarded 0$\n", handled);
    return MPI_Finalize();
}
