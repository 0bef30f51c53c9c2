#include "tests/mpi/trial.h"

#include <pthread.h>

enum { GAP = 0x5a5a5a5a, MARGIN = 8, EVERYONE = MOST_RANKS };

/* Word j of an element lies at offsets[j], or at 2 j in a ONE_ELEMENT. Lengths are in words. */
struct description {
    enum style style;
    int words, extent, offsets[GRAIN];
    MPI_Aint address; /* what FROM_BOTTOM adds */
    MPI_Datatype type;
};

struct buffer {
    struct description is;
    int counts[MOST_RANKS], displs[MOST_RANKS]; /* in elements */
    size_t length, origin;
    uint32_t *memory, *expected;
    void *argument;
    /* The other forms of the arrays, which must last as long as a request. */
    MPI_Count large_counts[MOST_RANKS];
    MPI_Aint large_displs[MOST_RANKS], large_offsets[MOST_RANKS];
    int offsets[MOST_RANKS];
    MPI_Datatype types[MOST_RANKS];
};

struct run {
    struct trial trial;
    int rank, size;
    uint64_t own_state;
    struct buffer send, recv;
    MPI_Op op;
    MPI_Request request;
    struct run *older;
};

static const struct description descriptions[STYLES] = {
    [PLAIN] = {.words = 1, .extent = 1},
    [STRIDED] = {.words = 1, .extent = 2},
    [BACKWARDS] = {.words = 1, .extent = -1},
    [FROM_BOTTOM] = {.words = 1, .extent = 1},
    [CONTIGUOUS] = {.words = 3, .extent = 3, .offsets = {0, 1, 2}},
    [VECTOR] = {.words = 6, .extent = 8, .offsets = {0, 1, 3, 4, 6, 7}},
    [PERMUTED] = {.words = 3, .extent = 3, .offsets = {2, 0, 1}},
};

static bool is(const struct run *run, lmcoll_collective first, lmcoll_collective last)
{
    return run->trial.collective >= first && run->trial.collective <= last;
}

static bool reduces(const struct run *run)
{
    return is(run, LMCOLL_REDUCE, LMCOLL_ALLREDUCE) || is(run, LMCOLL_REDUCE_SCATTER, LMCOLL_EXSCAN);
}

static bool varies(const struct run *run)
{
    lmcoll_collective collective = run->trial.collective;
    return collective == LMCOLL_GATHERV || collective == LMCOLL_SCATTERV || collective == LMCOLL_ALLGATHERV ||
           collective == LMCOLL_ALLTOALLV || collective == LMCOLL_REDUCE_SCATTER;
}

/* Of the block that goes from one rank to another. In place, an alltoallv must be symmetric. */
static int block_words(const struct run *run, int from, int to)
{
    int words = run->trial.words, grain = words % GRAIN == 0 ? GRAIN : 1;
    /* Open MPI 4 loses count of its non-blocking calls on a rank that has nothing to move. */
    if (!varies(run) || (run->trial.form != BLOCKING && setting("PLAIN", 0)))
        return words;
    if (run->trial.collective == LMCOLL_REDUCE_SCATTER)
        from = 0;
    int pair = run->trial.in_place ? (from + 1) * (to + 1) : from * 99 + to;
    uint64_t state = mix(run->trial.seed + (uint64_t)pair);
    int choice = below(&state, 4);
    return choice == 0 ? 0 : choice == 1 ? words : below(&state, words / grain + 1) * grain;
}

static uint32_t block_word(const struct run *run, int from, int to, int index)
{
    return (uint32_t)mix(run->trial.seed + ((uint64_t)(from * 32 + to) << 32) + (uint64_t)index);
}

/* A word stands for the map x -> high * x + low on 16 bits, and these do not commute. */
static uint32_t compose(uint32_t left, uint32_t right)
{
    uint32_t factor = right >> 16 | 1;
    return ((left >> 16 | 1) * factor) << 16 | (((left & 0xffff) * factor + right) & 0xffff);
}

static uint32_t reduced_word(const struct run *run, int ranks, int to, int index)
{
    uint32_t result = block_word(run, 0, to, index);
    for (int from = 1; from < ranks; from++) {
        uint32_t word = block_word(run, from, to, index);
        result = run->trial.user_op ? compose(result, word) : result + word;
    }
    return result;
}

static ptrdiff_t position(const struct description *is, int first_element, int word)
{
    int within = word % is->words;
    return (ptrdiff_t)(first_element + word / is->words) * is->extent +
           (is->style == ONE_ELEMENT ? 2 * within : is->offsets[within]);
}

/* Any thread may run an operation, and knows its operands by their datatype. */
static pthread_mutex_t runs_lock = PTHREAD_MUTEX_INITIALIZER;
static struct run *newest_run;

static struct description describe_operands(MPI_Datatype type)
{
    pthread_mutex_lock(&runs_lock);
    const struct run *run = newest_run;
    while (run && run->recv.is.type != type)
        run = run->older;
    CHECK(run);
    struct description description = run->recv.is;
    pthread_mutex_unlock(&runs_lock);
    return description;
}

static void list_run(struct run *run, bool is_live)
{
    pthread_mutex_lock(&runs_lock);
    struct run **link = &newest_run;
    while (!is_live && *link != run)
        link = &(*link)->older;
    if (is_live)
        run->older = *link;
    *link = is_live ? run : run->older;
    pthread_mutex_unlock(&runs_lock);
}

static void compose_elements(void *in, void *inout, int *count, MPI_Datatype *type)
{
    const struct description description = describe_operands(*type), *operands = &description;
    uint32_t *left = (uint32_t *)((uintptr_t)in + (uintptr_t)operands->address);
    uint32_t *right = (uint32_t *)((uintptr_t)inout + (uintptr_t)operands->address);
    for (int word = 0; word < *count * operands->words; word++) {
        ptrdiff_t at = position(operands, 0, word);
        right[at] = compose(left[at], right[at]);
    }
}

static enum style choose_style(struct run *run)
{
    if (reduces(run) && !run->trial.user_op)
        return PLAIN;
    /* The ranks of a reduction must agree on the words in an element. */
    uint64_t shared = run->trial.seed;
    int limit = run->trial.words % GRAIN == 0 ? STYLES : CONTIGUOUS;
    int style =
        run->trial.style != ANY_STYLE ? (int)run->trial.style : below(reduces(run) ? &shared : &run->own_state, limit);
    if (reduces(run) && style < CONTIGUOUS && run->trial.style == ANY_STYLE)
        style = below(&run->own_state, CONTIGUOUS);
    bool two_buffers = !run->trial.in_place || (run->trial.collective == LMCOLL_REDUCE && run->rank != run->trial.root);
    if (style == FROM_BOTTOM && reduces(run) && two_buffers)
        return PLAIN;
    return style == ONE_ELEMENT && (varies(run) || run->trial.words == 0) ? VECTOR : (enum style)style;
}

static MPI_Datatype make_type(const struct description *is)
{
    MPI_Datatype type;
    if (is->style == PLAIN)
        return MPI_UNSIGNED;
    if (is->style == FROM_BOTTOM)
        MPI_Type_create_hindexed_block(1, 1, &is->address, MPI_UNSIGNED, &type);
    else if (is->style == CONTIGUOUS)
        MPI_Type_contiguous(3, MPI_UNSIGNED, &type);
    else if (is->style == VECTOR)
        MPI_Type_vector(3, 2, 3, MPI_UNSIGNED, &type);
    else if (is->style == PERMUTED)
        MPI_Type_create_indexed_block(3, 1, is->offsets, MPI_UNSIGNED, &type);
    else if (is->style == ONE_ELEMENT)
        MPI_Type_vector(is->words, 1, 2, MPI_UNSIGNED, &type);
    else
        MPI_Type_create_resized(MPI_UNSIGNED, 0, (MPI_Aint)is->extent * 4, &type);
    MPI_Type_commit(&type);
    return type;
}

/* The v-forms that move data get their blocks in a rotated order, with gaps between them. */
static void make_buffer(struct run *run, struct buffer *buffer, enum style style, int blocks, const int *words)
{
    struct description *is = &buffer->is;
    *is = descriptions[style];
    if (style == ONE_ELEMENT)
        *is = (struct description){.words = run->trial.words, .extent = 2 * run->trial.words - 1};
    is->style = style;
    bool loose = varies(run) && !reduces(run) && blocks > 1;
    int elements = 0, first = loose ? below(&run->own_state, blocks) : 0;
    for (int i = 0; i < blocks; i++) {
        int block = (first + i) % blocks;
        buffer->displs[block] = elements += loose ? below(&run->own_state, 3) : 0;
        elements += buffer->counts[block] = words[block] / is->words;
    }
    buffer->length = (size_t)elements * (size_t)abs(is->extent) + 2 * MARGIN;
    buffer->origin = style == BACKWARDS ? buffer->length - MARGIN : MARGIN;
    buffer->memory = allocate(buffer->length * 4);
    buffer->expected = allocate(buffer->length * 4);
    memset(buffer->memory, GAP & 0xff, buffer->length * 4);
    memset(buffer->expected, GAP & 0xff, buffer->length * 4);
    buffer->argument = style == FROM_BOTTOM ? MPI_BOTTOM : buffer->memory + buffer->origin;
    if (style == FROM_BOTTOM)
        MPI_Get_address(buffer->memory + buffer->origin, &is->address);
    is->type = make_type(is);
    for (int i = 0; i < blocks; i++) {
        buffer->large_counts[i] = buffer->counts[i];
        buffer->large_displs[i] = buffer->displs[i];
        buffer->large_offsets[i] = buffer->offsets[i] = buffer->displs[i] * is->extent * 4;
        buffer->types[i] = is->type;
    }
}

static size_t index_of(const struct buffer *buffer, int block, int word)
{
    return buffer->origin + (size_t)position(&buffer->is, buffer->displs[block], word);
}

/* With `present` the block is there before the call as well as after it. */
static void put_block(const struct run *run, struct buffer *buffer, int block, int from, int to, bool present)
{
    for (int word = 0; word < buffer->counts[block] * buffer->is.words; word++) {
        size_t index = index_of(buffer, block, word);
        buffer->expected[index] = block_word(run, from, to, word);
        if (present)
            buffer->memory[index] = buffer->expected[index];
    }
}

static void prepare_reduction(struct run *run)
{
    bool scatters = is(run, LMCOLL_REDUCE_SCATTER, LMCOLL_REDUCE_SCATTER_BLOCK);
    bool receives = run->trial.collective != LMCOLL_REDUCE || run->rank == run->trial.root;
    bool in_place = run->trial.in_place && receives;
    int words[MOST_RANKS] = {0}, blocks = scatters ? run->size : 1, own = scatters ? run->rank : 0;
    for (int to = 0; to < blocks; to++)
        words[to] = block_words(run, 0, to);
    enum style style = choose_style(run);
    make_buffer(run, &run->send, style, blocks, words);
    make_buffer(run, &run->recv, style, in_place ? blocks : 1, in_place ? words : &words[own]);
    for (int to = 0; to < blocks; to++)
        put_block(run, in_place ? &run->recv : &run->send, to, run->rank, to, true);
    int ranks = is(run, LMCOLL_SCAN, LMCOLL_EXSCAN) ? run->rank + (run->trial.collective == LMCOLL_SCAN) : run->size;
    for (int word = 0; receives && ranks > 0 && word < words[own]; word++)
        run->recv.expected[index_of(&run->recv, 0, word)] = reduced_word(run, ranks, own, word);
    if (in_place)
        run->send.argument = MPI_IN_PLACE;
    if (!receives || (ranks == 0 && !in_place && !setting("PLAIN", 0)))
        run->recv.argument = below(&run->own_state, 2) ? NULL : (void *)8;
}

static void prepare_move(struct run *run)
{
    int root = run->trial.root, rank = run->rank, sent[MOST_RANKS] = {0}, received[MOST_RANKS] = {0};
    bool bcast = run->trial.collective == LMCOLL_BCAST, gathers = is(run, LMCOLL_GATHER, LMCOLL_GATHERV);
    bool scatters = is(run, LMCOLL_SCATTER, LMCOLL_SCATTERV), all = is(run, LMCOLL_ALLTOALL, LMCOLL_ALLTOALLV);
    bool personal = scatters || all, one_source = scatters || bcast;
    int send_blocks = bcast || (scatters && rank != root) ? 0 : personal ? run->size : 1;
    int recv_blocks = gathers && rank != root ? 0 : one_source ? 1 : run->size, me = personal ? rank : EVERYONE;
    bool in_place = run->trial.in_place && send_blocks > 0 && recv_blocks > 0;
    for (int i = 0; i < run->size; i++) {
        sent[i] = block_words(run, rank, personal ? i : EVERYONE);
        received[i] = block_words(run, one_source ? root : i, me);
    }
    make_buffer(run, &run->send, choose_style(run), send_blocks, sent);
    make_buffer(run, &run->recv, choose_style(run), in_place && scatters ? 0 : recv_blocks, received);
    for (int i = 0; i < send_blocks; i++)
        put_block(run, in_place && all ? &run->recv : &run->send, i, rank, personal ? i : EVERYONE, true);
    for (int i = 0; i < recv_blocks; i++)
        put_block(run, &run->recv, i, one_source ? root : i, me, bcast ? rank == root : in_place && i == rank);
    if (in_place)
        (scatters ? &run->recv : &run->send)->argument = MPI_IN_PLACE;
    if (send_blocks == 0)
        run->send.argument = (void *)8;
    if (recv_blocks == 0)
        run->recv.argument = (void *)8;
}

/* Arguments that the standard says are ignored get junk. */
static bool is_junk(const struct run *run, const struct buffer *buffer)
{
    return !reduces(run) && (buffer->argument == MPI_IN_PLACE || buffer->argument == (void *)8);
}

#define UNLESS_JUNK(side, value, junk) (is_junk(run, &run->side) ? (junk) : run->side.value)
#define BLOCK(side) run->side.argument, UNLESS_JUNK(side, counts[0], -7), UNLESS_JUNK(side, is.type, MPI_DATATYPE_NULL)
#define BLOCKS(side, size)                                                                                             \
    run->side.argument, UNLESS_JUNK(side, size##counts, NULL), UNLESS_JUNK(side, size##displs, NULL),                  \
        UNLESS_JUNK(side, is.type, MPI_DATATYPE_NULL)
#define TYPED_BLOCKS(side, size)                                                                                       \
    run->side.argument, UNLESS_JUNK(side, size##counts, NULL), UNLESS_JUNK(side, size##offsets, NULL),                 \
        UNLESS_JUNK(side, types, NULL)
#define CALL(Name, name, suffix, ...)                                                                                  \
    CALL_IN_FORM(run->trial.form, &run->request, Name, name, suffix, __VA_ARGS__, run->trial.comm)

#define DEFINE_CALL(function, suffix, size)                                                                            \
    static int function(struct run *run)                                                                               \
    {                                                                                                                  \
        int root = run->trial.root;                                                                                    \
        void *send = run->send.argument;                                                                               \
        switch (run->trial.collective) {                                                                               \
        case LMCOLL_BCAST:                                                                                             \
            return CALL(Bcast, bcast, suffix, BLOCK(recv), root);                                                      \
        case LMCOLL_GATHER:                                                                                            \
            return CALL(Gather, gather, suffix, BLOCK(send), BLOCK(recv), root);                                       \
        case LMCOLL_GATHERV:                                                                                           \
            return CALL(Gatherv, gatherv, suffix, BLOCK(send), BLOCKS(recv, size), root);                              \
        case LMCOLL_SCATTER:                                                                                           \
            return CALL(Scatter, scatter, suffix, BLOCK(send), BLOCK(recv), root);                                     \
        case LMCOLL_SCATTERV:                                                                                          \
            return CALL(Scatterv, scatterv, suffix, BLOCKS(send, size), BLOCK(recv), root);                            \
        case LMCOLL_ALLGATHER:                                                                                         \
            return CALL(Allgather, allgather, suffix, BLOCK(send), BLOCK(recv));                                       \
        case LMCOLL_ALLGATHERV:                                                                                        \
            return CALL(Allgatherv, allgatherv, suffix, BLOCK(send), BLOCKS(recv, size));                              \
        case LMCOLL_ALLTOALL:                                                                                          \
            return CALL(Alltoall, alltoall, suffix, BLOCK(send), BLOCK(recv));                                         \
        case LMCOLL_ALLTOALLV:                                                                                         \
            if (run->trial.typed)                                                                                      \
                return CALL(Alltoallw, alltoallw, suffix, TYPED_BLOCKS(send, size), TYPED_BLOCKS(recv, size));         \
            return CALL(Alltoallv, alltoallv, suffix, BLOCKS(send, size), BLOCKS(recv, size));                         \
        case LMCOLL_REDUCE:                                                                                            \
            return CALL(Reduce, reduce, suffix, send, BLOCK(recv), run->op, root);                                     \
        case LMCOLL_ALLREDUCE:                                                                                         \
            return CALL(Allreduce, allreduce, suffix, send, BLOCK(recv), run->op);                                     \
        case LMCOLL_REDUCE_SCATTER:                                                                                    \
            return CALL(Reduce_scatter, reduce_scatter, suffix, send, run->recv.argument, run->send.size##counts,      \
                        run->recv.is.type, run->op);                                                                   \
        case LMCOLL_REDUCE_SCATTER_BLOCK:                                                                              \
            return CALL(Reduce_scatter_block, reduce_scatter_block, suffix, send, BLOCK(recv), run->op);               \
        case LMCOLL_SCAN:                                                                                              \
            return CALL(Scan, scan, suffix, send, BLOCK(recv), run->op);                                               \
        case LMCOLL_EXSCAN:                                                                                            \
            return CALL(Exscan, exscan, suffix, send, BLOCK(recv), run->op);                                           \
        default:                                                                                                       \
            return CALL_IN_FORM(run->trial.form, &run->request, Barrier, barrier, , run->trial.comm);                  \
        }                                                                                                              \
    }

DEFINE_CALL(call, , )
#if MPI_VERSION >= 4
DEFINE_CALL(call_large, _c, large_)
#else
DEFINE_CALL(call_large, , )
#endif

/* Beyond its result, an in-place reduce_scatter may leave anything in the elements of its buffer. */
static void excuse_spent_input(struct run *run)
{
    struct buffer *recv = &run->recv;
    int words = 0;
    for (int block = 0; block < run->size; block++)
        words += recv->counts[block] * recv->is.words;
    for (int word = recv->counts[run->rank] * recv->is.words; word < words; word++)
        recv->expected[index_of(recv, 0, word)] = recv->memory[index_of(recv, 0, word)];
}

static void check_and_free(struct buffer *buffer)
{
    CHECK(!buffer->memory || memcmp(buffer->memory, buffer->expected, buffer->length * 4) == 0);
    free(buffer->memory);
    free(buffer->expected);
}

static void free_handles(struct run *run)
{
    if (run->op != MPI_SUM)
        MPI_Op_free(&run->op);
    for (const struct buffer *buffer = &run->send; buffer <= &run->recv; buffer++) {
        MPI_Datatype type = buffer->is.type;
        if (buffer->is.style != PLAIN)
            MPI_Type_free(&type);
    }
}

static void describe_run(const struct run *run)
{
    const struct trial *trial = &run->trial;
    set_context(
        "collective %d, form %d, rank %d of %d, root %d, in place %d, %d words, user op %d, typed %d, styles %d "
        "and %d",
        trial->collective, trial->form, run->rank, run->size, trial->root, trial->in_place, trial->words,
        trial->user_op, trial->typed, run->send.is.style, run->recv.is.style);
}

struct run *begin_trial(const struct trial *trial)
{
    struct run *run = allocate(sizeof *run);
    run->trial = *trial;
    run->trial.user_op &= trial->form == BLOCKING || host_always_moves_requests();
    run->op = MPI_SUM;
    MPI_Comm_rank(trial->comm, &run->rank);
    MPI_Comm_size(trial->comm, &run->size);
    CHECK(run->size <= MOST_RANKS);
    run->own_state = mix(trial->seed + (uint64_t)run->rank + 1);
    if (trial->collective != LMCOLL_BARRIER)
        (reduces(run) ? prepare_reduction : prepare_move)(run);
    describe_run(run);
    list_run(run, true);
    if (run->trial.user_op)
        MPI_Op_create(compose_elements, 0, &run->op);
    count_and_start(trial->form, below(&run->own_state, 2) ? call_large(run) : call(run), &run->request);
    if (trial->form != PERSISTENT)
        free_handles(run);
    return run;
}

MPI_Request *request_of(struct run *run)
{
    return &run->request;
}

void finish_trial(struct run *run)
{
    describe_run(run);
    finish_call(run->trial.form, &run->request);
    list_run(run, false);
    if (run->trial.form == PERSISTENT)
        free_handles(run);
    if (run->trial.in_place && is(run, LMCOLL_REDUCE_SCATTER, LMCOLL_REDUCE_SCATTER_BLOCK))
        excuse_spent_input(run);
    check_and_free(&run->send);
    check_and_free(&run->recv);
    free(run);
}

void run_trial(const struct trial *trial)
{
    finish_trial(begin_trial(trial));
}

struct trial random_trial(uint64_t *state, MPI_Comm comm, int most_words)
{
    int size;
    MPI_Comm_size(comm, &size);
    struct trial trial = {.comm = comm, .style = ANY_STYLE};
    trial.collective = (lmcoll_collective)below(state, LMCOLL_EXSCAN + 1);
    trial.root = below(state, size);
    trial.in_place = below(state, 3) == 0;
    trial.user_op = below(state, 2);
    trial.typed = below(state, 2);
    trial.words = below(state, (most_words >> below(state, 16)) + 8);
    if (below(state, 2))
        trial.words -= trial.words % GRAIN;
    /* The hosts do not take every description. */
    if (below(state, 4) == 0 || setting("PLAIN", 0))
        trial.style = PLAIN;
    trial.seed = mix(++*state);
    return trial;
}

void use_comm(MPI_Comm comm, uint64_t seed)
{
    struct trial trial = {.collective = LMCOLL_ALLREDUCE, .comm = comm, .words = 2, .seed = seed};
    run_trial(&trial);
    trial.collective = LMCOLL_BCAST;
    run_trial(&trial);
}
