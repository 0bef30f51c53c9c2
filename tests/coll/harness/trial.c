#include "trial.h"

#include <lmngr/mpool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define JUNK ((void *)0x28)
#define IS(collective, set) (((set) >> (collective)&1) != 0)
#define BIT(name) (1U << LMCOLL_##name)

enum {
    GUARD = 128,
    GATHERS = BIT(GATHER) | BIT(GATHERV),
    SCATTERS = BIT(SCATTER) | BIT(SCATTERV),
    ALLGATHERS = BIT(ALLGATHER) | BIT(ALLGATHERV),
    ALLTOALLS = BIT(ALLTOALL) | BIT(ALLTOALLV),
    REDUCE_SCATTERS = BIT(REDUCE_SCATTER) | BIT(REDUCE_SCATTER_BLOCK),
    SCANS = BIT(SCAN) | BIT(EXSCAN),
    REDUCTIONS = REDUCE_SCATTERS | SCANS | BIT(REDUCE) | BIT(ALLREDUCE),
    IN_BLOCKS = GATHERS | SCATTERS | ALLGATHERS | ALLTOALLS | REDUCE_SCATTERS,
    ROOTED = GATHERS | SCATTERS | BIT(BCAST) | BIT(REDUCE),
    PAIRWISE = BIT(GATHERV) | BIT(SCATTERV) | BIT(ALLTOALLV),
    DISPLACED = PAIRWISE | BIT(ALLGATHERV),
    VARYING = DISPLACED | BIT(REDUCE_SCATTER)
};

const char *const collective_names[COLLECTIVES] = {
    "barrier",  "bcast",     "reduce",     "allreduce", "gather",    "gatherv",        "scatter",
    "scatterv", "allgather", "allgatherv", "alltoall",  "alltoallv", "reduce_scatter", "reduce_scatter_block",
    "scan",     "exscan"};

static size_t draw_count(uint64_t *seed, size_t ranks, size_t element_size, size_t most_bytes)
{
    static const size_t edges[] = {56,       56,       256,       4 * KIB,   4 * KIB,   8 * KIB, 16 * KIB,
                                   32 * KIB, 64 * KIB, 128 * KIB, 256 * KIB, 512 * KIB, MIB,     2 * MIB};
    const size_t few[] = {0, 1, 1, 2, ranks - 1, ranks, ranks + 1};
    size_t count;
    do {
        size_t kind = draw(seed, 8);
        if (kind < 2)
            count = PICK(seed, few);
        else if (kind < 5)
            count = PICK(seed, edges) / element_size / (kind == 2 ? ranks : 1) + draw(seed, 3) - 1;
        else
            count = draw(seed, (size_t)16 << draw(seed, kind == 5 ? 20 : 12)) / element_size;
    } while (count > most_bytes / element_size);
    return count;
}

bool collective_reduces(lmcoll_collective collective)
{
    return IS(collective, REDUCTIONS);
}

size_t longest_block(lmcoll_collective collective, int ranks, size_t most_bytes)
{
    return IS(collective, IN_BLOCKS) ? most_bytes / (size_t)ranks : most_bytes;
}

struct shape shape_draw(lmcoll_collective collective, int ranks, size_t most_bytes, uint64_t *seed)
{
    most_bytes = longest_block(collective, ranks, most_bytes);
    struct shape shape = {.collective = collective, .ranks = ranks};
    shape.root = (int)draw(seed, (size_t)ranks);
    do
        shape.element = element_draw(seed, ranks, most_bytes / 2);
    while (shape.element.kind != BUILT_IN && !IS(collective, REDUCTIONS));
    if (IS(collective, REDUCTIONS & ~SCANS) && one_in(seed, 2))
        element_average(&shape.element);
    shape.count = draw_count(seed, (size_t)ranks, shape.element.size, most_bytes);
    shape.in_place = one_in(seed, 3);
    shape.seed = *seed;
    return shape;
}

struct shape shape_of_bytes(lmcoll_collective collective, int ranks, size_t count)
{
    return (struct shape){.collective = collective,
                          .ranks = ranks,
                          .element = {LMCOLL_BYTE, LMCOLL_SUM, 1, BUILT_IN},
                          .count = count,
                          .seed = count};
}

/* Tells apart the blocks of a collective: those that hold the same data have the same name. */
static uint64_t block_name(const struct shape *shape, int from, int to)
{
    return scramble(IS(shape->collective, REDUCE_SCATTERS) ? 0 : (uint64_t)from,
                    IS(shape->collective, ALLGATHERS | BIT(BCAST)) ? 0 : (uint64_t)to);
}

/* The elements that go from one rank to another. */
static size_t block_count(const struct shape *shape, int from, int to)
{
    lmcoll_collective collective = shape->collective;
    if (collective == LMCOLL_BARRIER || (IS(collective, GATHERS | BIT(REDUCE)) && to != shape->root) ||
        (IS(collective, SCATTERS | BIT(BCAST)) && from != shape->root))
        return 0;
    if (!IS(collective, VARYING))
        return shape->count;
    bool mirrored = collective == LMCOLL_ALLTOALLV && shape->in_place && from > to;
    uint64_t seed = scramble(shape->seed, block_name(shape, mirrored ? to : from, mirrored ? from : to));
    const size_t counts[] = {0, shape->count, shape->count, draw(&seed, shape->count + 1), least(shape->count, 2)};
    return PICK(&seed, counts);
}

/* Whether a buffer has one block for each rank, rather than one block. */
static bool has_many(const struct trial *trial, const struct buffer *buffer)
{
    unsigned set = buffer == &trial->send ? SCATTERS | REDUCE_SCATTERS : GATHERS | ALLGATHERS;
    return IS(trial->shape.collective, set | ALLTOALLS);
}

static size_t count_in(const struct trial *trial, const struct buffer *buffer, int peer)
{
    const struct shape *shape = &trial->shape;
    peer = has_many(trial, buffer) ? peer : shape->root;
    return buffer == &trial->send ? block_count(shape, trial->rank, peer) : block_count(shape, peer, trial->rank);
}

static uint8_t *block_in(const struct trial *trial, const struct buffer *buffer, uint8_t *image, int peer)
{
    return image + buffer->start + buffer->displs[has_many(trial, buffer) ? peer : 0] * (ptrdiff_t)trial->unit;
}

/* Displacements come in any order, with gaps, and may be negative. */
static void lay_out(struct trial *trial, struct buffer *buffer, size_t least_len, uint64_t *seed)
{
    int blocks = has_many(trial, buffer) ? trial->shape.ranks : 1;
    bool displaced = blocks > 1 && IS(trial->shape.collective, DISPLACED) && !one_in(seed, 4);
    int *order = allocate((size_t)blocks, sizeof *order);
    shuffle(order, blocks, seed);
    buffer->counts = allocate((size_t)blocks, sizeof *buffer->counts);
    buffer->displs = allocate((size_t)blocks, sizeof *buffer->displs);
    size_t end = 0;
    for (int i = 0; i < blocks; i++) {
        int peer = displaced ? order[i] : i;
        end += displaced ? draw(seed, 3) : 0;
        buffer->displs[peer] = (ptrdiff_t)end;
        end += buffer->counts[peer] = count_in(trial, buffer, peer) * (trial->shape.element.size / trial->unit);
    }
    size_t origin = displaced && one_in(seed, 2) ? draw(seed, end + 1) : 0;
    for (int peer = 0; peer < blocks; peer++)
        buffer->displs[peer] -= (ptrdiff_t)origin;
    size_t lead = GUARD + (one_in(seed, 2) ? 0 : draw(seed, 64));
    buffer->start = lead + origin * trial->unit;
    buffer->len = lead + (end * trial->unit > least_len ? end * trial->unit : least_len) + GUARD;
    free(order);
}

static void allocate_buffer(struct buffer *buffer, struct lmngr_allocator *allocator)
{
    void *memory = NULL;
    if (allocator)
        MUST(lmngr_mem_alloc(allocator, buffer->len, 0, &memory));
    buffer->allocator = allocator;
    buffer->memory = allocator ? memory : malloc(buffer->len);
    buffer->wanted = malloc(buffer->len);
    REQUIRE(buffer->memory && buffer->wanted, "no memory for %zu bytes", buffer->len);
}

static bool is_in_place(const struct trial *trial)
{
    const struct shape *shape = &trial->shape;
    return shape->collective == LMCOLL_BCAST ||
           (shape->in_place && (!IS(shape->collective, ROOTED) || trial->rank == shape->root));
}

static size_t total_count(const struct trial *trial, const struct buffer *buffer)
{
    size_t count = 0;
    for (int peer = 0; peer < (has_many(trial, buffer) ? trial->shape.ranks : 1); peer++)
        count += count_in(trial, buffer, peer);
    return count;
}

/* Whatever the collective ignores on this rank holds junk, and an empty buffer may be NULL. */
static void describe_buffers(struct trial *trial, uint64_t *seed)
{
    lmcoll_collective collective = trial->shape.collective;
    lmcoll_args *args = &trial->args;
    bool at_root = !IS(collective, ROOTED) || trial->rank == trial->shape.root, in_place = is_in_place(trial);
    bool sends = !IS(collective, BIT(BARRIER) | BIT(BCAST)) && (at_root || !IS(collective, SCATTERS));
    bool receives = collective != LMCOLL_BARRIER && (at_root || !IS(collective, GATHERS | BIT(REDUCE)));
    args->send = sends ? trial->send.memory + trial->send.start : JUNK;
    args->recv = receives ? trial->recv.memory + trial->recv.start : JUNK;
    if (total_count(trial, &trial->send) == 0 && one_in(seed, 2))
        args->send = NULL;
    if (total_count(trial, &trial->recv) == 0 && !in_place && one_in(seed, 2))
        args->recv = NULL;
    if (in_place && IS(collective, SCATTERS))
        args->recv = LMCOLL_IN_PLACE;
    else if (in_place && sends)
        args->send = LMCOLL_IN_PLACE;

    bool send_arrays = sends && (collective == LMCOLL_SCATTERV || (collective == LMCOLL_ALLTOALLV && !in_place));
    bool recv_arrays = receives && IS(collective, DISPLACED & ~BIT(SCATTERV));
    args->send_counts = send_arrays ? trial->send.counts : JUNK;
    args->send_displs = send_arrays ? trial->send.displs : JUNK;
    args->recv_counts = recv_arrays ? trial->recv.counts : JUNK;
    args->recv_displs = recv_arrays ? trial->recv.displs : JUNK;
    if (collective == LMCOLL_REDUCE_SCATTER)
        args->recv_counts = trial->send.counts;
}

static void describe(struct trial *trial, uint64_t *seed)
{
    const struct shape *shape = &trial->shape;
    lmcoll_collective collective = shape->collective;
    bool has_count = !IS(collective, BIT(BARRIER) | BIT(ALLTOALLV) | BIT(REDUCE_SCATTER)) &&
                     !(IS(collective, DISPLACED) && is_in_place(trial));
    size_t count = !IS(collective, DISPLACED)      ? shape->count * (shape->element.size / trial->unit)
                   : collective == LMCOLL_SCATTERV ? trial->recv.counts[0]
                                                   : trial->send.counts[0];
    bool is_user = shape->element.kind != BUILT_IN;
    lmcoll_type type = trial->unit == shape->element.size ? shape->element.type : LMCOLL_BYTE;
    trial->user_op = element_user_op(&shape->element);
    trial->args = (lmcoll_args){.struct_size = sizeof trial->args,
                                .collective = collective,
                                .root = IS(collective, ROOTED) ? shape->root : -77 - trial->rank,
                                .count = has_count ? count : SIZE_MAX - (size_t)trial->rank,
                                .type = is_user || collective == LMCOLL_BARRIER ? (lmcoll_type)99 : type,
                                .op = is_user || !IS(collective, REDUCTIONS) ? (lmcoll_op)99 : shape->element.op,
                                .user_op = is_user ? &trial->user_op : NULL};
    describe_buffers(trial, seed);
}

struct trial *trial_create(const struct shape *shape, int rank, uint64_t seed, struct lmngr_allocator *allocator)
{
    struct trial *trial = allocate(1, sizeof *trial);
    trial->shape = *shape;
    trial->rank = rank;
    bool reduces = IS(shape->collective, REDUCTIONS);
    trial->unit = !reduces && one_in(&seed, 3) ? 1 : shape->element.size;
    size_t sent = total_count(trial, &trial->send);
    lay_out(trial, &trial->send, 0, &seed);
    lay_out(trial, &trial->recv, reduces && is_in_place(trial) ? sent * shape->element.size : 0, &seed);
    allocate_buffer(&trial->send, one_in(&seed, 3) ? NULL : allocator);
    allocate_buffer(&trial->recv, one_in(&seed, 3) ? NULL : allocator);
    describe(trial, &seed);
    trial->is_idle = IS(shape->collective, PAIRWISE) && sent + total_count(trial, &trial->recv) == 0;
    return trial;
}

static void free_buffer(struct buffer *buffer)
{
    if (buffer->allocator)
        MUST(lmngr_mem_free(buffer->allocator, buffer->memory));
    else
        free(buffer->memory);
    free(buffer->wanted);
    free(buffer->counts);
    free(buffer->displs);
}

void trial_destroy(struct trial *trial)
{
    free_buffer(&trial->send);
    free_buffer(&trial->recv);
    free(trial);
}

static void fill_block(const struct trial *trial, uint64_t seed, int from, int to, uint8_t *out)
{
    const struct shape *shape = &trial->shape;
    bytes_fill(seed ^ block_name(shape, from, to), out, block_count(shape, from, to) * shape->element.size);
}

static void fill_moved(struct trial *trial, uint64_t seed)
{
    const struct shape *shape = &trial->shape;
    struct buffer *send = &trial->send, *recv = &trial->recv;
    int me = trial->rank;
    bool in_send = is_in_place(trial) && IS(shape->collective, SCATTERS), in_recv = is_in_place(trial) && !in_send;
    for (int peer = 0; peer < shape->ranks; peer++) {
        if (!has_many(trial, send) && peer != shape->root)
            continue;
        int slot = IS(shape->collective, ALLTOALLS) ? peer : me;
        fill_block(trial, seed, me, peer,
                   in_recv ? block_in(trial, recv, recv->memory, slot) : block_in(trial, send, send->memory, peer));
    }
    memcpy(recv->wanted, recv->memory, recv->len);
    for (int peer = 0; peer < shape->ranks && !in_send; peer++)
        if (has_many(trial, recv) || peer == shape->root)
            fill_block(trial, seed, peer, me, block_in(trial, recv, recv->wanted, peer));
}

static void fill_reduced(struct trial *trial, uint64_t seed)
{
    const struct shape *shape = &trial->shape;
    struct buffer *send = &trial->send, *recv = &trial->recv, *input = is_in_place(trial) ? recv : send;
    int me = trial->rank;
    element_fill(&shape->element, seed, (struct span){me, me + 1, shape->ranks, 0, total_count(trial, send)},
                 input->memory + input->start);
    memcpy(recv->wanted, recv->memory, recv->len);
    int end = shape->collective == LMCOLL_SCAN ? me + 1 : shape->collective == LMCOLL_EXSCAN ? me : shape->ranks;
    size_t first = has_many(trial, send) ? (size_t)send->displs[me] : 0;
    if (end > 0)
        element_fill(&shape->element, seed, (struct span){0, end, shape->ranks, first, recv->counts[0]},
                     recv->wanted + recv->start);
}

void trial_spoil(struct trial *trial)
{
    memset(trial->send.memory, 0xa0 + trial->rank % 16, trial->send.len);
    memset(trial->recv.memory, 0xc0 + trial->rank % 16, trial->recv.len);
}

void trial_fill(struct trial *trial)
{
    uint64_t seed = scramble(trial->shape.seed, ++trial->pass);
    trial_spoil(trial);
    if (IS(trial->shape.collective, REDUCTIONS))
        fill_reduced(trial, seed);
    else
        fill_moved(trial, seed);
    memcpy(trial->send.wanted, trial->send.memory, trial->send.len);
}

static _Noreturn void reject(const struct trial *trial, const char *problem)
{
    const struct shape *shape = &trial->shape;
    const struct element *element = &shape->element;
    fail_at(__FILE__, __LINE__,
            "%s at rank %d of %d, root %d, %zu elements of %zu bytes (kind %d, type %d, op %d)%s, pass %u: %s",
            collective_names[shape->collective], trial->rank, shape->ranks, shape->root, shape->count, element->size,
            (int)element->kind, (int)element->type, (int)element->op, shape->in_place ? ", in place" : "", trial->pass,
            problem);
}

static void compare(const struct trial *trial, const struct buffer *buffer, size_t from, size_t to)
{
    if (memcmp(buffer->memory + from, buffer->wanted + from, to - from) == 0)
        return;
    while (from + 1 < to && buffer->memory[from] == buffer->wanted[from])
        from++;
    char problem[128];
    snprintf(problem, sizeof problem, "byte %td of %s is %#x, not %#x", (ptrdiff_t)(from - buffer->start),
             buffer == &trial->send ? "send" : "recv", buffer->memory[from], buffer->wanted[from]);
    reject(trial, problem);
}

void trial_check(const struct trial *trial, lmngr_status status)
{
    if (status != LMNGR_OK)
        reject(trial, lmngr_last_error());
    const struct buffer *recv = &trial->recv;
    /* After a reduce-scatter in place, the input beyond the result may hold anything. */
    bool has_spoils = IS(trial->shape.collective, REDUCE_SCATTERS) && trial->shape.in_place;
    compare(trial, recv, 0, has_spoils ? recv->start + recv->counts[0] * trial->unit : recv->len - GUARD);
    compare(trial, recv, recv->len - GUARD, recv->len);
    compare(trial, &trial->send, 0, trial->send.len);
}

void trial_run(lmcoll_team *team, const struct shape *shape, int rank, int passes)
{
    struct trial *trial = trial_create(shape, rank, scramble(shape->seed, (uint64_t)rank), NULL);
    for (int pass = 0; pass < passes; pass++) {
        trial_fill(trial);
        trial_check(trial, lmcoll_run(team, &trial->args));
    }
    trial_destroy(trial);
}
