/* What LMNGR_FORWARD=auto leaves to the host. */
#include "tests/mpi/trial.h"

static MPI_Comm duplicate(void)
{
    MPI_Comm comm;
    MPI_Comm_dup(MPI_COMM_WORLD, &comm);
    return comm;
}

static void count_as(bool is_handled, int code)
{
    atomic_fetch_add(is_handled ? &handled : &forwarded, 1);
    CHECK(code == MPI_SUCCESS);
}

static void count_ranks(MPI_Comm comm, bool is_handled)
{
    int sum = 1, size;
    MPI_Comm_size(comm, &size);
    count_as(is_handled, MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, comm));
    CHECK(sum == size);
}

/* Terms whose sum depends on the order. */
CASE(a_reduction_has_the_same_bits_on_a_duplicate)
{
    enum { TERMS = 50 };
    double terms[TERMS], first[TERMS], sums[TERMS];
    for (int i = 0; i < TERMS; i++)
        terms[i] = 1.0 / (double)(1 + mix((uint64_t)world_rank * TERMS + (uint64_t)i) % 1000);
    for (int call = 0; call < 6; call++) {
        MPI_Comm comm = call % 2 ? duplicate() : MPI_COMM_WORLD;
        double *result = call == 0 ? first : sums;
        HANDLED(MPI_Reduce(terms, result, TERMS, MPI_DOUBLE, MPI_SUM, 0, comm));
        for (int i = 0; world_rank == 0 && i < TERMS; i++)
            CHECK(result[i] == first[i]);
        if (call % 2)
            MPI_Comm_free(&comm);
    }
}

/* On nodes a, a and b, joined by the host's messages. */
CASE(one_rank_on_each_node_is_left_to_the_host)
{
    bool reproducible = getenv("LMNGR_REPRODUCIBLE");
    MPI_Comm across;
    MPI_Comm_split(MPI_COMM_WORLD, world_rank == 1 ? MPI_UNDEFINED : 0, 0, &across);
    for (int call = 0; call < 10; call++) {
        count_ranks(MPI_COMM_WORLD, true);
        if (world_rank == 1)
            continue;
        count_ranks(across, reproducible);
        FORWARDED(MPI_Barrier(across));
    }
    if (world_rank != 1)
        MPI_Comm_free(&across);
    expect_output("barrier: 10 forwarded .one rank on each node");
}

/* On nodes a, a and b, under LMNGR_FORWARD=none,allreduce:1k-,bcast:nodes=2-. */
CASE(rules_see_sizes_and_nodes)
{
    int words[256] = {0};
    MPI_Comm node;
    MPI_Comm_split(MPI_COMM_WORLD, world_rank / 2, 0, &node);
    for (int round = 0; round < 2; round++) {
        HANDLED(MPI_Allreduce(MPI_IN_PLACE, words, 255, MPI_INT, MPI_SUM, MPI_COMM_WORLD));
        FORWARDED(MPI_Allreduce(MPI_IN_PLACE, words, 256, MPI_INT, MPI_SUM, MPI_COMM_WORLD));
        FORWARDED(MPI_Bcast(words, 1, MPI_INT, 0, MPI_COMM_WORLD));
        HANDLED(MPI_Bcast(words, 1, MPI_INT, 0, node));
    }
    MPI_Comm_free(&node);
}

/* On nodes a, a and b, joined by the host's messages. Rank 0 must do its part for its own node from inside a split. */
CASE(a_request_within_a_node_moves_inside_a_split)
{
    enum { WORDS = 1 << 19 };
    static int words[WORDS];
    MPI_Comm node, split;
    MPI_Request request;
    MPI_Comm_split(MPI_COMM_WORLD, world_rank / 2, 0, &node);
    words[WORDS - 1] = 1;
    if (world_rank == 1)
        MPI_Recv(NULL, 0, MPI_INT, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    count_as(world_rank == 2 || host_always_moves_requests(),
             MPI_Iallreduce(MPI_IN_PLACE, words, WORDS, MPI_INT, MPI_SUM, node, &request));
    if (world_rank == 0)
        MPI_Send(NULL, 0, MPI_INT, 1, 0, MPI_COMM_WORLD);
    else
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    MPI_Comm_split(MPI_COMM_WORLD, 0, 0, &split);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(words[WORDS - 1] == 2 - world_rank / 2);
    MPI_Comm_free(&split);
    MPI_Comm_free(&node);
}
