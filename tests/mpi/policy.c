/* What LMNGR_FORWARD=auto leaves to the host. */
#include "tests/mpi/trial.h"

/* How many short calls of each kind go to the host. The team is begun three broadcasts before it takes over. */
enum { YOUNG_ALLREDUCES = 127, YOUNG_BCASTS = 514, YOUNG_REQUESTS = 31, LEAD = 3 };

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

/* The cases below need these to be spent. */
CASE(the_first_duplicates_of_the_world_get_teams_on_credit)
{
    enum { CREDITS = 8 };
    for (int made = 0; made < CREDITS + 2; made++) {
        MPI_Comm once = duplicate(), comm = duplicate();
        count_ranks(once, false);
        for (int call = 0; call < 3; call++)
            count_ranks(comm, made < CREDITS && call > 0);
        MPI_Comm_free(&comm);
        MPI_Comm_free(&once);
    }
}

CASE(a_communicator_is_taken_over_once_that_pays)
{
    count_ranks(MPI_COMM_WORLD, true);
    MPI_Comm comm = duplicate();
    for (int call = 0; call < YOUNG_ALLREDUCES + 3; call++)
        count_ranks(comm, call >= YOUNG_ALLREDUCES);
    MPI_Comm_free(&comm);
    /* It may also be freed at any stage of its team's making. */
    for (int calls = YOUNG_BCASTS - LEAD; calls < YOUNG_BCASTS + 3; calls++) {
        comm = duplicate();
        for (int call = 0; call < calls; call++) {
            int word = world_rank == 0 ? call : -1;
            count_as(call >= YOUNG_BCASTS, MPI_Bcast(&word, 1, MPI_INT, 0, comm));
            CHECK(word == call);
        }
        MPI_Comm_free(&comm);
    }
    expect_output("allreduce: [0-9]+ forwarded .among the communicator's first calls");
}

CASE(long_calls_and_requests_pay_sooner)
{
    enum { WORDS = 16 << 10 };
    int *words = allocate((size_t)world_size * WORDS * sizeof *words);
    MPI_Datatype block;
    MPI_Type_contiguous(WORDS, MPI_INT, &block);
    MPI_Type_commit(&block);
    MPI_Comm comm = duplicate();
    /* Ranks that describe the data differently must still agree. */
    for (int call = 0; call < 3; call++)
        count_as(call > 0, MPI_Allgather(MPI_IN_PLACE, 0, MPI_INT, words, world_rank ? 1 : WORDS,
                                         world_rank ? block : MPI_INT, comm));
    MPI_Comm_free(&comm);
    comm = duplicate();
    for (int call = 0; call < YOUNG_REQUESTS + 2; call++) {
        MPI_Request request;
        count_as(call >= YOUNG_REQUESTS, MPI_Ibarrier(comm, &request));
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    }
    MPI_Comm_free(&comm);
    MPI_Type_free(&block);
    free(words);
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
        for (int call = 0; call < (kind > 3 ? 2 : YOUNG_BCASTS + 3); call++) {
            set_context("kind %d, call %d", kind, call);
            if (world_rank == 1)
                MPI_Recv(NULL, 0, MPI_INT, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            count_as(kind > 3 || call >= YOUNG_BCASTS, call_as_sender(kind, comm));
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
        for (int call = 0; call < 15; call++) {
            double *result = call == 0 ? first : sums;
            count_as(to_all || reproducible, to_all ? MPI_Allreduce(terms, result, TERMS, MPI_DOUBLE, MPI_SUM, comm)
                                                    : MPI_Reduce(terms, result, TERMS, MPI_DOUBLE, MPI_SUM, 0, comm));
            for (int i = 0; world_rank == 0 && i < TERMS; i++)
                CHECK(result[i] == first[i]);
            /* This has the team take over, since it rounds too and waits for all ranks. */
            HANDLED(MPI_Allreduce(MPI_IN_PLACE, &(double){1}, 1, MPI_DOUBLE, MPI_SUM, comm));
        }
        HANDLED(MPI_Reduce(terms, sums, TERMS - 1, MPI_DOUBLE, MPI_SUM, 0, comm));
        MPI_Comm_free(&comm);
    }
    if (!reproducible)
        expect_output("reduce: [0-9]+ forwarded .a floating-point reduction that the host ran first");
}

/* Each length stays with the host, until there are too many to remember. */
CASE(rounding_reductions_of_many_lengths_keep_their_runner)
{
    enum { LENGTHS = 8, REMEMBERED = 5 };
    double terms[LENGTHS] = {0}, sums[LENGTHS];
    bool reproducible = getenv("LMNGR_REPRODUCIBLE");
    MPI_Comm comm = duplicate();
    for (int call = 0; call < 2 * LENGTHS; call++)
        count_as(reproducible || call % LENGTHS >= REMEMBERED,
                 MPI_Reduce(terms, sums, 1 + call % LENGTHS, MPI_DOUBLE, MPI_MAX, 0, comm));
    MPI_Comm_free(&comm);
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
        /* Long enough for a team to pay at the second. */
        static int words[16 << 10];
        count_as(reproducible, MPI_Allreduce(MPI_IN_PLACE, words, LMI_COUNT(words), MPI_INT, MPI_SUM, across));
        FORWARDED(MPI_Barrier(across));
    }
    if (world_rank != 1)
        MPI_Comm_free(&across);
    expect_output("barrier: (9|10) forwarded .one rank on each node");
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
