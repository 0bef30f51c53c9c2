/* Threads and fibres with small stacks. */
#include "tests/mpi/trial.h"
#include <ucontext.h>

enum { MOST_BYTES = 8 << 10, ROOM = 128 << 10, PAINT = 0xa5, LONG_WORDS = 300000 };

static struct {
    MPI_Comm comm, ring;
    MPI_Datatype strided;
    MPI_Op op;
    int *send, *recv, words, kind, code;
    int counts[MOST_RANKS], places[MOST_RANKS];
} the;

static void keep_right(void *in, void *inout, int *count, MPI_Datatype *type)
{
    (void)in, (void)inout, (void)count, (void)type;
}

enum { KINDS = 9 };

static int call_one(void)
{
    MPI_Request request;
    switch (the.kind) {
    case 0:
        return MPI_Allreduce(the.send, the.recv, the.words, MPI_INT, MPI_SUM, the.comm);
    case 1:
        return MPI_Barrier(the.comm);
    case 2:
        return MPI_Bcast(the.recv, the.words / 2, the.strided, 0, the.comm);
    case 3:
        return MPI_Alltoallv(the.send, the.counts, the.places, MPI_INT, the.recv, the.counts, the.places, MPI_INT,
                             the.comm);
    case 4:
        return MPI_Reduce(the.send, the.recv, the.words / 2, the.strided, the.op, 0, the.comm);
    case 5:
        return MPI_Gather(the.send, the.words, MPI_INT, the.recv, the.words, MPI_INT, 0, the.comm);
    case 6:
        return MPI_Reduce_scatter(the.send, the.recv, the.counts, MPI_INT, MPI_SUM, the.comm);
    case 7:
        return MPI_Neighbor_alltoall(the.send, the.words, MPI_INT, the.recv, the.words, MPI_INT, the.ring);
    default:
        return MPI_Iallreduce(the.send, the.recv, the.words, MPI_INT, MPI_SUM, the.comm, &request) |
               MPI_Wait(&request, MPI_STATUS_IGNORE);
    }
}

static void run_fibre(void)
{
    the.code = call_one();
}

static size_t stack_used(void)
{
    static unsigned char stack[ROOM];
    static ucontext_t caller, fibre;
    memset(stack, PAINT, sizeof stack);
    getcontext(&fibre);
    fibre.uc_stack = (stack_t){.ss_sp = stack, .ss_size = sizeof stack};
    fibre.uc_link = &caller;
    makecontext(&fibre, run_fibre, 0);
    swapcontext(&caller, &fibre);
    size_t unused = 0;
    while (stack[unused] == PAINT)
        unused++;
    return sizeof stack - unused;
}

/* The first calls on their communicators, which make the teams, are among them. */
CASE(calls_fit_a_small_stack)
{
    MPI_Comm_dup(MPI_COMM_WORLD, &the.comm);
    MPI_Cart_create(MPI_COMM_WORLD, 1, &world_size, (int[]){1}, 0, &the.ring);
    MPI_Type_vector(2, 1, 2, MPI_SHORT, &the.strided);
    MPI_Type_commit(&the.strided);
    MPI_Op_create(keep_right, 1, &the.op);
    the.send = allocate((size_t)world_size * LONG_WORDS * sizeof(int));
    the.recv = allocate((size_t)world_size * LONG_WORDS * sizeof(int));
    size_t most = 0;
    for (the.words = 2; the.words <= LONG_WORDS; the.words *= 50)
        for (the.kind = 0; the.kind < KINDS; the.kind++) {
            for (int i = 0; i < world_size; i++)
                the.counts[i] = the.words, the.places[i] = i * the.words;
            size_t used = stack_used();
            set_context("kind %d, %d words, %zu bytes of stack", the.kind, the.words, used);
            HANDLED(the.code);
            CHECK(used <= MOST_BYTES);
            most = lmi_max(most, used);
        }
    printf("rank %d used at most %zu bytes of stack\n", world_rank, most);
    free(the.send);
    free(the.recv);
    MPI_Op_free(&the.op);
    MPI_Type_free(&the.strided);
    MPI_Comm_free(&the.comm);
    MPI_Comm_free(&the.ring);
}
