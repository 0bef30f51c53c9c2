/* What LMNGR_FORWARD=auto leaves to the host. */
#include "tests/mpi/trial.h"

enum { YOUNG_CALLS = 5 };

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

CASE(a_communicator_is_taken_over_when_it_is_used_again)
{
    count_ranks(MPI_COMM_WORLD, true);
    MPI_Comm comm = duplicate();
    for (int call = 0; call < 4; call++)
        count_ranks(comm, call > 0);
    MPI_Comm_free(&comm);
    /* It may also be freed at any stage of its team's making. */
    for (int calls = 1; calls < YOUNG_CALLS + 3; calls++) {
        comm = duplicate();
        for (int call = 0; call < calls; call++) {
            int word = world_rank == 0 ? call : -1;
            count_as(call >= YOUNG_CALLS, MPI_Bcast(&word, 1, MPI_INT, 0, comm));
            CHECK(word == call);
        }
        MPI_Comm_free(&comm);
    }
    expect_output("allreduce: 1 forwarded .among the communicator's first calls");
}

/* One that a rank only sends in. */
static int call_as_sender(int kind, MPI_Comm comm)
{
    int words[MOST_RANKS] = {0}, word = 0, last = world_size - 1;
    double term = 1, sum;
    switch (kind) {
    case 0:
        return MPI_Bcast(&word, 1, MPI_INT, 0, comm);
    case 1:
        return MPI_Scatter(words, 1, MPI_INT, &word, 1, MPI_INT, 0, comm);
    case 2:
        return MPI_Gather(&word, 1, MPI_INT, words, 1, MPI_INT, last, comm);
    case 3:
        return MPI_Reduce(&term, &sum, 1, MPI_DOUBLE, MPI_SUM, last, comm);
    case 4:
        return MPI_Allreduce(&term, &sum, 0, MPI_DOUBLE, MPI_SUM, comm);
    default:
        return MPI_Allgather(&word, 0, MPI_INT, words, 0, MPI_INT, comm);
    }
}

/* On two ranks. The second calls only when the first has returned, all the way through the taking over. */
CASE(short_rooted_and_empty_calls_wait_for_nobody)
{
    for (int kind = 0; kind < 6; kind++) {
        MPI_Comm comm = duplicate();
        for (int call = 0; call < YOUNG_CALLS + 3; call++) {
            set_context("kind %d, call %d", kind, call);
            if (world_rank == 1)
                MPI_Recv(NULL, 0, MPI_INT, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            count_as(kind > 3 || call >= YOUNG_CALLS, call_as_sender(kind, comm));
            if (world_rank == 0)
                MPI_Send(NULL, 0, MPI_INT, 1, 0, MPI_COMM_WORLD);
        }
        MPI_Comm_free(&comm);
    }
}

/* Terms whose sum depends on the order. */
CASE(a_repeated_reduction_keeps_its_bits)
{
    enum { TERMS = 50 };
    bool reproducible = getenv("LMNGR_REPRODUCIBLE");
    double terms[TERMS], first[TERMS], sums[TERMS];
    for (int i = 0; i < TERMS; i++)
        terms[i] = 1.0 / (double)(1 + mix((uint64_t)world_rank * TERMS + (uint64_t)i) % 1000);
    for (int to_all = 0; to_all < 2; to_all++) {
        MPI_Comm comm = duplicate();
        for (int call = 0; call < 3 * YOUNG_CALLS; call++) {
            double *result = call == 0 ? first : sums;
            count_as(to_all || reproducible, to_all ? MPI_Allreduce(terms, result, TERMS, MPI_DOUBLE, MPI_SUM, comm)
                                                    : MPI_Reduce(terms, result, TERMS, MPI_DOUBLE, MPI_SUM, 0, comm));
            for (int i = 0; world_rank == 0 && i < TERMS; i++)
                CHECK(result[i] == first[i]);
            count_ranks(comm, true);
        }
        HANDLED(MPI_Reduce(terms, sums, TERMS - 1, MPI_DOUBLE, MPI_SUM, 0, comm));
        MPI_Comm_free(&comm);
    }
    if (!reproducible)
        expect_output("reduce: 14 forwarded .a floating-point reduction that the host ran first");
}

/* On nodes a, a and b, joined by the host's messages. */
CASE(one_rank_on_each_node_is_left_to_the_host)
{
    bool reproducible = getenv("LMNGR_REPRODUCIBLE");
    MPI_Comm across;
    MPI_Comm_split(MPI_COMM_WORLD, world_rank == 1 ? MPI_UNDEFINED : 0, 0, &across);
    for (int call = 0; call < 2 * YOUNG_CALLS; call++) {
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
