/* A communicator's first calls. */
#include "tests/mpi/communicators.h"

#include <unistd.h>

#define HAS_MPI_4 (MPI_VERSION >= 4 || OMPI_MAJOR_VERSION >= 5)

/* Some of the parent's ranks, but at least one, in a random order. */
static MPI_Group random_group(MPI_Comm parent, int size, uint64_t state)
{
    int ranks[MOST_RANKS] = {0};
    for (int i = 0; i < size; i++) {
        int other = below(&state, i + 1);
        ranks[i] = ranks[other];
        ranks[other] = i;
    }
    MPI_Group all, group;
    MPI_Comm_group(parent, &all);
    MPI_Group_incl(all, size - below(&state, (size + 1) / 2), ranks, &group);
    MPI_Group_free(&all);
    return group;
}

static MPI_Comm make_from_group(enum way way, MPI_Comm parent, int size, uint64_t seed)
{
    MPI_Comm comm = MPI_COMM_NULL;
    MPI_Group group = random_group(parent, size, seed);
    int place;
    MPI_Group_rank(group, &place);
    if (way == CREATE)
        MPI_Comm_create(parent, group, &comm);
#if HAS_MPI_4
    else if (way == FROM_GROUP && place != MPI_UNDEFINED)
        MPI_Comm_create_from_group(group, "lmngr.test", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &comm);
#endif
    else if (place != MPI_UNDEFINED)
        MPI_Comm_create_group(parent, group, 3, &comm);
    MPI_Group_free(&group);
    return comm;
}

static MPI_Comm merge_halves(MPI_Comm parent, int rank)
{
    MPI_Comm half, inter, merged;
    MPI_Comm_split(parent, rank % 2, 0, &half);
    MPI_Intercomm_create(half, 0, parent, !(rank % 2), 4, &inter);
    MPI_Intercomm_merge(inter, rank % 2 == 0, &merged);
    MPI_Comm_free(&inter);
    MPI_Comm_free(&half);
    return merged;
}

static MPI_Comm make_topology(enum way way, MPI_Comm parent, int rank, int size)
{
    int dims[] = {0, 0}, ends[MOST_RANKS], edges[MOST_RANKS], one = 1;
    int next = (rank + 1) % size, previous = (rank + size - 1) % size;
    MPI_Comm comm, middle;
    if (way == RING) {
        MPI_Cart_create(parent, 1, &size, &one, 1, &comm);
    } else if (way == GRID_ROW) {
        MPI_Dims_create(size, 2, dims);
        MPI_Cart_create(parent, 2, dims, (int[]){0, 0}, 0, &middle);
        MPI_Cart_sub(middle, (int[]){1, 0}, &comm);
        MPI_Comm_free(&middle);
    } else if (way == GRAPH) {
        for (int i = 0; i < size; i++)
            ends[i] = i + 1, edges[i] = size - 1 - i;
        MPI_Graph_create(parent, size, ends, edges, 0, &comm);
    } else if (way == DIST_GRAPH) {
        /* Open MPI 4 itself hangs if this call's tags meet those of the parent's non-blocking collectives, which is
         * after about twenty of those. A duplicate has had none. */
        MPI_Comm_dup(parent, &middle);
        MPI_Dist_graph_create(middle, 1, &rank, &one, &next, &one, MPI_INFO_NULL, 0, &comm);
        MPI_Comm_free(&middle);
    } else {
        MPI_Dist_graph_create_adjacent(parent, 1, &previous, &one, 1, &next, &one, MPI_INFO_NULL, 0, &comm);
    }
    return comm;
}

static MPI_Comm duplicate_and_wait(enum way way, MPI_Comm parent)
{
    MPI_Comm comm;
    MPI_Request request;
    (void)way;
#if HAS_MPI_4
    if (way == IDUP_WITH_INFO)
        MPI_Comm_idup_with_info(parent, MPI_INFO_NULL, &comm, &request);
    else
#endif
        MPI_Comm_idup(parent, &comm, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    return comm;
}

MPI_Comm make_comm(enum way way, MPI_Comm parent, uint64_t seed)
{
    int rank, size;
    MPI_Comm comm;
    MPI_Comm_rank(parent, &rank);
    MPI_Comm_size(parent, &size);
    CHECK(size <= MOST_RANKS);
    uint64_t own = mix(seed + (uint64_t)rank);
    int colour = below(&own, 8) == 0 ? MPI_UNDEFINED : below(&own, 1 + (int)(seed % 2)), key = below(&own, 100);
    if (way == IDUP || way == IDUP_WITH_INFO)
        return duplicate_and_wait(way, parent);
    if (way == CREATE || way == CREATE_GROUP || way == FROM_GROUP)
        return make_from_group(way, parent, size, seed);
    if (way == MERGE && size > 1)
        return merge_halves(parent, rank);
    if (way >= RING)
        return make_topology(way, parent, rank, size);
    if (way == SPLIT)
        MPI_Comm_split(parent, colour, key, &comm);
    else if (way == SPLIT_TYPE)
        MPI_Comm_split_type(parent, MPI_COMM_TYPE_SHARED, key, MPI_INFO_NULL, &comm);
    else if (way == DUP_WITH_INFO)
        MPI_Comm_dup_with_info(parent, MPI_INFO_NULL, &comm);
    else
        MPI_Comm_dup(parent, &comm);
    return comm;
}

static void use_three_times(MPI_Comm comm, uint64_t seed)
{
    struct trial trial = {.collective = LMCOLL_BCAST, .comm = comm, .words = 3, .seed = seed};
    run_trial(&trial);
    trial.collective = LMCOLL_REDUCE;
    trial.form = POSTED;
    run_trial(&trial);
    trial = (struct trial){.collective = LMCOLL_ALLTOALL, .comm = comm, .words = 2000, .seed = seed};
    run_trial(&trial);
}

/* Each is also the parent of one that is made in another way, and that outlives it. */
CASE(communicators_are_served_however_they_were_made)
{
    for (enum way way = DUP; way < WAYS; way++) {
        MPI_Comm comm = make_comm(way, MPI_COMM_WORLD, way);
        if (comm == MPI_COMM_NULL)
            continue;
        MPI_Comm child = make_comm((enum way)((way + 3) % FROM_GROUP), comm, way + 100);
        use_three_times(comm, way);
        MPI_Comm_free(&comm);
        if (child == MPI_COMM_NULL)
            continue;
        use_three_times(child, way + 100);
        MPI_Comm_disconnect(&child);
    }
}

/* With an outside module a team needs an exchange. The preload has that inside every blocking constructor. */
CASE(teams_that_need_an_exchange_wait_for_a_call_that_does)
{
    for (enum way way = DUP; way <= IDUP; way++) {
        MPI_Comm comm = make_comm(way, MPI_COMM_WORLD, 0);
        int word = world_rank;
        if (way == IDUP || through_component())
            FORWARDED(MPI_Bcast(&word, 1, MPI_INT, 1, comm));
        else
            HANDLED(MPI_Bcast(&word, 1, MPI_INT, 1, comm));
        CHECK(word == 1);
        use_comm(comm, way);
        MPI_Comm_free(&comm);
    }
    expect_output("bcast: [13] forwarded .the communicator gets its team at its first barrier or allreduce");
}

/* One in which rank 0 only sends. */
static int call_as_sender(int kind, MPI_Comm comm, int *word)
{
    int words[MOST_RANKS] = {*word, *word}, sum = 0, code;
    switch (kind) {
    case 0:
        return MPI_Bcast(word, 1, MPI_INT, 0, comm);
    case 1:
        return MPI_Scatter(words, 1, MPI_INT, word, 1, MPI_INT, 0, comm);
    case 2:
        code = MPI_Gather(word, 1, MPI_INT, words, 1, MPI_INT, 1, comm);
        *word = words[0];
        return code;
    default:
        code = MPI_Reduce(word, &sum, 1, MPI_INT, MPI_SUM, 1, comm);
        *word = sum;
        return code;
    }
}

/* On two ranks. Rank 1 makes its first call only when rank 0 has made five, and has freed the communicator. */
CASE(a_sender_runs_ahead_on_a_new_communicator)
{
    for (int round = 0; round < 24; round++) {
        MPI_Comm comm = make_comm(round % 3 == 0 ? IDUP : round % 3 == 1 ? DUP : DIST_GRAPH, MPI_COMM_WORLD, 0);
        if (world_rank == 1)
            MPI_Recv(NULL, 0, MPI_INT, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        for (int call = 1; call <= 5; call++) {
            int word = world_rank == 0 ? call : 0;
            set_context("round %d, call %d", round, call);
            HANDLED(call_as_sender(round % 4, comm, &word));
            CHECK(world_rank == 0 || word == call);
        }
        MPI_Comm_free(&comm);
        if (world_rank == 0)
            MPI_Ssend(NULL, 0, MPI_INT, 1, 0, MPI_COMM_WORLD);
    }
}

/* One rank moves the duplication along meanwhile, and the others do not. */
CASE(first_calls_may_overlap_a_duplication)
{
    MPI_Comm comm = make_comm(DUP, MPI_COMM_WORLD, 0), copy;
    MPI_Request request;
    MPI_Comm_idup(comm, &copy, &request);
    for (int done, turn = 0; world_rank == 1 && turn < 40; turn++, usleep(500))
        MPI_Test(&request, &done, MPI_STATUS_IGNORE);
    use_three_times(comm, 1);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    use_three_times(copy, 2);
    MPI_Comm_free(&copy);
    MPI_Comm_free(&comm);
}
