/* The neighbourhood collectives, against the standard's definitions. */
#include "tests/mpi/trial.h"

enum { MOST_NEIGHBORS = 2 * MOST_RANKS, UNTOUCHED = -1 };
enum kind { ALLGATHER, ALLGATHERV, ALLTOALL, ALLTOALLV, ALLTOALLW, KINDS };

/* Block i comes from sources[i], as that rank's block blocks[i]. */
struct neighborhood {
    MPI_Comm comm;
    int in, out, sources[MOST_NEIGHBORS], blocks[MOST_NEIGHBORS];
};

struct side {
    int *words, step; /* between the words of a block */
    MPI_Datatype type, types[MOST_NEIGHBORS];
    int counts[MOST_NEIGHBORS], displs[MOST_NEIGHBORS];
    MPI_Aint offsets[MOST_NEIGHBORS];
};

static int word_of(int rank, int block, int index)
{
    return (rank * MOST_NEIGHBORS + block) << 21 | index;
}

static int length_of(enum kind kind, int most, int rank, int block)
{
    return kind == ALLGATHER || kind == ALLTOALL ? most : (rank + block) % 3 * most / 2;
}

static void make_side(struct side *side, int blocks, int most, bool strided)
{
    side->step = strided ? 2 : 1;
    side->type = MPI_INT;
    if (strided) {
        MPI_Type_create_resized(MPI_INT, 0, 2 * sizeof(int), &side->type);
        MPI_Type_commit(&side->type);
    }
    size_t bytes = ((size_t)blocks + 1) * (size_t)(most * side->step) * sizeof(int);
    side->words = memset(allocate(bytes), UNTOUCHED, bytes);
    for (int i = 0; i < MOST_NEIGHBORS; i++) {
        side->types[i] = side->type;
        side->displs[i] = i * most;
        side->offsets[i] = (MPI_Aint)i * most * side->step * (MPI_Aint)sizeof(int);
    }
}

static int call(enum kind kind, enum form form, const struct side *send, const struct side *recv, int most,
                MPI_Comm comm, MPI_Request *request)
{
    switch (kind) {
    case ALLGATHER:
        return CALL_IN_FORM(form, request, Neighbor_allgather, neighbor_allgather, , send->words, most, send->type,
                            recv->words, most, recv->type, comm);
    case ALLGATHERV:
        return CALL_IN_FORM(form, request, Neighbor_allgatherv, neighbor_allgatherv, , send->words, send->counts[0],
                            send->type, recv->words, recv->counts, recv->displs, recv->type, comm);
    case ALLTOALL:
        return CALL_IN_FORM(form, request, Neighbor_alltoall, neighbor_alltoall, , send->words, most, send->type,
                            recv->words, most, recv->type, comm);
    case ALLTOALLV:
        return CALL_IN_FORM(form, request, Neighbor_alltoallv, neighbor_alltoallv, , send->words, send->counts,
                            send->displs, send->type, recv->words, recv->counts, recv->displs, recv->type, comm);
    default:
        return CALL_IN_FORM(form, request, Neighbor_alltoallw, neighbor_alltoallw, , send->words, send->counts,
                            send->offsets, send->types, recv->words, recv->counts, recv->offsets, recv->types, comm);
    }
}

static void exchange(const struct neighborhood *around, enum kind kind, enum form form, int most, uint64_t *own_state)
{
    bool gathers = kind <= ALLGATHERV;
    struct side send = {0}, recv = {0};
    make_side(&send, around->out, most, below(own_state, 2));
    make_side(&recv, around->in, most, below(own_state, 2));
    set_context("kind %d, form %d, %d words, %d in, %d out", kind, form, most, around->in, around->out);
    for (int block = 0; block < (gathers ? 1 : around->out); block++) {
        send.counts[block] = length_of(kind, most, world_rank, block);
        for (int i = 0; i < send.counts[block]; i++)
            send.words[(size_t)(block * most + i) * (size_t)send.step] = word_of(world_rank, block, i);
    }
    for (int block = 0; block < around->in; block++)
        recv.counts[block] = around->sources[block] == MPI_PROC_NULL
                                 ? most
                                 : length_of(kind, most, around->sources[block], gathers ? 0 : around->blocks[block]);
    MPI_Request request;
    count_and_start(form, call(kind, form, &send, &recv, most, around->comm, &request), &request);
    finish_call(form, &request);
    for (int at = 0; at < (around->in + 1) * most * recv.step; at++) {
        int block = at / recv.step / most, i = at / recv.step % most;
        bool arrives = at % recv.step == 0 && block < around->in && around->sources[block] != MPI_PROC_NULL &&
                       i < recv.counts[block];
        CHECK(recv.words[at] ==
              (arrives ? word_of(around->sources[block], gathers ? 0 : around->blocks[block], i) : UNTOUCHED));
    }
    for (struct side *side = &send; side; side = side == &send ? &recv : NULL) {
        if (side->step > 1)
            MPI_Type_free(&side->type);
        free(side->words);
    }
}

/* The preload leaves the persistent forms to the host. */
static void exchange_in_every_way(struct neighborhood *around, uint64_t seed)
{
    uint64_t own_state = mix(seed * 100 + (uint64_t)world_rank);
    for (enum kind kind = 0; kind < KINDS; kind++)
        for (enum form form = BLOCKING; form <= (through_component() ? PERSISTENT : POSTED); form++)
            exchange(around, (enum kind)((kind + seed) % KINDS), form, below(&seed, 4) ? 2 : 5000, &own_state);
    MPI_Comm_free(&around->comm);
}

static struct neighborhood make_grid(int dimensions, const int *sizes, const int *periodic)
{
    struct neighborhood around = {.in = 2 * dimensions, .out = 2 * dimensions};
    MPI_Cart_create(MPI_COMM_WORLD, dimensions, sizes, periodic, 0, &around.comm);
    for (int i = 0; i < around.in; i += 2) {
        MPI_Cart_shift(around.comm, i / 2, 1, &around.sources[i], &around.sources[i + 1]);
        around.blocks[i] = i + 1;
        around.blocks[i + 1] = i;
    }
    return around;
}

/* With few ranks, most dimensions have a size of 1 or 2. */
CASE(neighbors_on_grids)
{
    for (int dimensions = 1; dimensions <= 3; dimensions += 2)
        for (int mask = 0; mask < 1 << dimensions; mask += dimensions == 1 ? 1 : 1 + mask % 3) {
            int sizes[3] = {0}, periodic[] = {mask & 1, mask >> 1 & 1, mask >> 2 & 1};
            MPI_Dims_create(world_size, dimensions, sizes);
            struct neighborhood around = make_grid(dimensions, sizes, periodic);
            exchange_in_every_way(&around, (uint64_t)mask);
        }
}

CASE(neighbors_beyond_a_window)
{
    uint64_t own_state = (uint64_t)world_rank;
    struct neighborhood around = make_grid(1, &world_size, (int[]){1});
    exchange(&around, ALLGATHER, BLOCKING, (1 << 20) + 3, &own_state);
    exchange(&around, ALLTOALLW, BLOCKING, (1 << 20) + 3, &own_state);
    MPI_Comm_free(&around.comm);
}

/* Up to two edges lead from one rank to another, itself included. With an odd seed the last rank has none. */
static int edges(uint64_t seed, bool symmetric, int from, int to)
{
    if (seed % 2 == 1 && (from == world_size - 1 || to == world_size - 1))
        return 0;
    uint64_t state = seed * 1000 + (uint64_t)(symmetric ? (from + 1) * (to + 1) : from * MOST_RANKS + to);
    return below(&state, 3);
}

/* Gives how many there are. */
static int list_destinations(uint64_t seed, bool symmetric, int from, int below_rank, int *destinations)
{
    int count = 0;
    for (int to = 0; to < below_rank; to++)
        for (int edge = edges(seed, symmetric, from, to); edge > 0; edge--)
            destinations[count++] = to;
    return count;
}

static struct neighborhood make_graph(uint64_t seed, bool distributed)
{
    struct neighborhood around = {0};
    int all[MOST_RANKS * MOST_NEIGHBORS], ends[MOST_RANKS] = {0}, weights[MOST_NEIGHBORS] = {0}, total = 0;
    for (int from = 0; from < world_size; from++) {
        int first = list_destinations(seed, !distributed, from, world_rank, all + total);
        for (int edge = 0; edge < edges(seed, !distributed, from, world_rank); edge++) {
            around.sources[around.in] = from;
            around.blocks[around.in++] = first + edge;
        }
        ends[from] = total += list_destinations(seed, !distributed, from, world_size, all + total);
    }
    int first = world_rank == 0 ? 0 : ends[world_rank - 1];
    around.out = ends[world_rank] - first;
    if (distributed)
        MPI_Dist_graph_create_adjacent(MPI_COMM_WORLD, around.in, around.sources, weights, around.out, all + first,
                                       weights, MPI_INFO_NULL, 0, &around.comm);
    else
        MPI_Graph_create(MPI_COMM_WORLD, world_size, ends, all, 0, &around.comm);
    return around;
}

CASE(neighbors_on_graphs)
{
    for (uint64_t seed = 0; seed < 8; seed++) {
        struct neighborhood around = make_graph(seed, seed / 2 % 2);
        exchange_in_every_way(&around, seed);
    }
}

/* As stencil codes do, with one array for both buffers. */
CASE(a_halo_is_exchanged_within_one_array)
{
    struct neighborhood around = make_grid(1, &world_size, (int[]){1});
    int row[] = {-1, 10 * world_rank, 10 * world_rank + 1, -1}, ones[] = {1, 1};
    HANDLED(MPI_Neighbor_alltoallv(row, ones, (int[]){1, 2}, MPI_INT, row, ones, (int[]){0, 3}, MPI_INT, around.comm));
    CHECK(row[0] == 10 * around.sources[0] + 1 && row[3] == 10 * around.sources[1]);
    MPI_Comm_free(&around.comm);
}
