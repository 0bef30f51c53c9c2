/* Programs that bend the standard, and work on a plain MPI. */
#include "tests/mpi/trial.h"

enum { WINDOW_WORDS = 1 << 20, UNTOUCHED = -1 };

static const lmcoll_collective with_room[] = {LMCOLL_BCAST,    LMCOLL_GATHER,   LMCOLL_GATHERV,  LMCOLL_SCATTER,
                                              LMCOLL_SCATTERV, LMCOLL_ALLTOALL, LMCOLL_ALLTOALLV};

/* Every rank sends blocks of `sent` words, and offers room for `room`. The root is 0. */
struct mismatch {
    MPI_Comm comm;
    lmcoll_collective collective;
    enum form form;
    int sent, room;
    bool strided;
};

static int word_of(int from, int to, int index)
{
    return (from * MOST_RANKS + to) << 23 | index;
}

static int call(const struct mismatch *with, int *send, int *recv, MPI_Datatype type, MPI_Request *request)
{
    static int sents[MOST_RANKS], rooms[MOST_RANKS], send_places[MOST_RANKS], places[MOST_RANKS];
    int sent = with->sent, room = with->room;
    for (int i = 0; i < world_size; i++)
        sents[i] = sent, rooms[i] = room, send_places[i] = i * sent, places[i] = i * room;
#define CALL(Name, name, ...) CALL_IN_FORM(with->form, request, Name, name, , __VA_ARGS__, with->comm)
    switch (with->collective) {
    case LMCOLL_BCAST:
        return world_rank == 0 ? CALL(Bcast, bcast, send, sent, MPI_INT, 0) : CALL(Bcast, bcast, recv, room, type, 0);
    case LMCOLL_GATHER:
        return CALL(Gather, gather, send, sent, MPI_INT, recv, room, type, 0);
    case LMCOLL_GATHERV:
        return CALL(Gatherv, gatherv, send, sent, MPI_INT, recv, rooms, places, type, 0);
    case LMCOLL_SCATTER:
        return CALL(Scatter, scatter, send, sent, MPI_INT, recv, room, type, 0);
    case LMCOLL_SCATTERV:
        return CALL(Scatterv, scatterv, send, sents, send_places, MPI_INT, recv, room, type, 0);
    case LMCOLL_ALLTOALL:
        return CALL(Alltoall, alltoall, send, sent, MPI_INT, recv, room, type);
    default:
        return CALL(Alltoallv, alltoallv, send, sents, send_places, MPI_INT, recv, rooms, places, type);
    }
}

static int blocks_received(lmcoll_collective collective)
{
    if (collective == LMCOLL_BCAST)
        return world_rank > 0;
    if (collective <= LMCOLL_GATHERV)
        return world_rank == 0 ? world_size : 0;
    return collective <= LMCOLL_SCATTERV ? 1 : world_size;
}

/* Gives the error class. Unless that says that the communicator is lost, it checks every word of the room. */
static int run_mismatch(const struct mismatch *with)
{
    set_context("collective %d, form %d, %d words into %d, strided %d", with->collective, with->form, with->sent,
                with->room, with->strided);
    int step = with->strided ? 2 : 1, blocks = blocks_received(with->collective);
    size_t words = (size_t)world_size * (size_t)with->room * (size_t)step + 8;
    int *send = allocate((size_t)world_size * (size_t)with->sent * sizeof(int));
    int *recv = memset(allocate(words * sizeof(int)), UNTOUCHED, words * sizeof(int));
    for (int i = 0; i < world_size * with->sent; i++)
        send[i] = word_of(world_rank, i / with->sent, i % with->sent);
    MPI_Datatype type = MPI_INT;
    if (with->strided) {
        MPI_Type_create_resized(MPI_INT, 0, 2 * sizeof(int), &type);
        MPI_Type_commit(&type);
    }
    MPI_Request request;
    handled++;
    int class, code = call(with, send, recv, type, &request);
    if (with->form == POSTED && code == MPI_SUCCESS)
        code = MPI_Wait(&request, MPI_STATUS_IGNORE);
    MPI_Error_class(code, &class);
    int to = with->collective <= LMCOLL_GATHERV ? 0 : world_rank;
    for (int at = 0; (class == MPI_SUCCESS || with->sent < 1000) && at < (int)words; at++) {
        int block = at / step / with->room, i = at / step % with->room;
        CHECK(recv[at] == (at % step == 0 && block < blocks && i < with->sent ? word_of(block, to, i) : UNTOUCHED));
    }
    if (with->strided)
        MPI_Type_free(&type);
    free(send);
    free(recv);
    return class;
}

static MPI_Comm forgiving_comm(void)
{
    MPI_Comm comm;
    MPI_Comm_dup(MPI_COMM_WORLD, &comm);
    MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
    return comm;
}

static void mismatch_every_collective(int sent, int room, int variants)
{
    /* Open MPI raises the error of a collective's request there. */
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, through_component() ? MPI_ERRORS_RETURN : MPI_ERRORS_ARE_FATAL);
    struct mismatch with = {.comm = forgiving_comm(), .sent = sent, .room = room};
    for (size_t i = 0; i < LMI_COUNT(with_room); i++)
        for (int variant = 0; variant < variants; variant++) {
            /* Open MPI refuses these above a component. */
            if (through_component() && with_room[i] >= LMCOLL_ALLTOALL)
                continue;
            with.collective = with_room[i];
            with.strided = (variant + (int)i) & 1;
            with.form = variant & 2 ? POSTED : BLOCKING;
            bool is_cut = sent > room && blocks_received(with.collective) > 0;
            CHECK(run_mismatch(&with) == (is_cut ? MPI_ERR_TRUNCATE : MPI_SUCCESS));
            use_comm(with.comm, i);
        }
    MPI_Comm_free(&with.comm);
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_ARE_FATAL);
}

CASE(short_messages_may_have_room_to_spare)
{
    mismatch_every_collective(2, 8, 4);
    mismatch_every_collective(300, 20000, 4);
    mismatch_every_collective(2, WINDOW_WORDS + 5, 1);
}

/* What is sent ends at a window's end, or just after it. */
CASE(long_messages_may_have_room_to_spare)
{
    mismatch_every_collective(20000, 30000, 4);
    mismatch_every_collective(WINDOW_WORDS, 2 * WINDOW_WORDS + 1, 1);
    mismatch_every_collective(WINDOW_WORDS + 1, 2 * WINDOW_WORDS + 1, 2);
}

CASE(too_little_room_truncates_and_the_next_call_works)
{
    mismatch_every_collective(8, 2, 4);
    mismatch_every_collective(900, 899, 4);
}

/* The room ends just where a window does, and the next broadcast must not get the rest. */
CASE(too_little_room_for_a_long_message_is_an_error)
{
    for (int strided = 0; strided < 2; strided++) {
        struct mismatch with = {forgiving_comm(), LMCOLL_BCAST, BLOCKING, 2 * WINDOW_WORDS, WINDOW_WORDS, strided};
        CHECK(run_mismatch(&with) != MPI_SUCCESS || world_rank == 0);
        with.sent = WINDOW_WORDS;
        run_mismatch(&with);
        MPI_Comm_free(&with.comm);
    }
}

/* On two ranks. Open MPI keeps the empty call from a component. */
CASE(an_empty_broadcast_does_not_give_the_next_ones_data)
{
    MPI_Comm comm = forgiving_comm();
    use_comm(comm, 1);
    int first = 0, second = 7;
    handled += 2;
    int code = MPI_Bcast(&first, world_rank, MPI_INT, 0, comm);
    MPI_Bcast(&second, 1, MPI_INT, 0, comm);
    CHECK(code != MPI_SUCCESS || first == 0);
    MPI_Comm_free(&comm);
}

/* On two ranks. Both are broadcasts of a word, so nothing but their kinds tells them apart. */
CASE(calls_in_opposite_orders_are_an_error)
{
    MPI_Comm comm = forgiving_comm();
    use_comm(comm, 1);
    int word = 5, words[] = {6, 7}, codes[2];
    for (int step = 0; step < 2; step++) {
        handled++;
        codes[step] = step == world_rank ? MPI_Bcast(&word, 1, MPI_INT, 0, comm)
                                         : MPI_Scatter(words, 1, MPI_INT, &word, 1, MPI_INT, 0, comm);
    }
    CHECK(world_rank == 0 || (codes[0] != MPI_SUCCESS && codes[1] != MPI_SUCCESS));
    expect_output("^lmngr: .*(bcast.*scatter|scatter.*bcast)");
    MPI_Comm_free(&comm);
}

static void fill_block(int *block, int words, int from, int to)
{
    for (int i = 0; i < words; i++)
        block[i] = word_of(from, to, i);
}

static void check_blocks(const int *blocks, int count, int words, int to)
{
    for (int i = 0; i < count * words; i++)
        CHECK(blocks[i] == word_of(i / words, to, i % words));
}

static void move_within_one_buffer(int words)
{
    int *buffer = allocate((size_t)world_size * (size_t)words * sizeof(int)), counts[MOST_RANKS], places[MOST_RANKS];
    int last = world_size - 1, *own = buffer + (size_t)world_rank * (size_t)words;
    for (int i = 0; i < world_size; i++)
        counts[i] = words, places[i] = i * words;
    for (int way = 0; way < 5; way++) {
        set_context("way %d, %d words", way, words);
        int *from = way == 0 ? own : buffer;
        memset(buffer, UNTOUCHED, (size_t)world_size * (size_t)words * sizeof(int));
        fill_block(from, words, world_rank, 0);
        HANDLED(way < 2    ? MPI_Allgather(from, words, MPI_INT, buffer, words, MPI_INT, MPI_COMM_WORLD)
                : way == 2 ? MPI_Allgatherv(from, words, MPI_INT, buffer, counts, places, MPI_INT, MPI_COMM_WORLD)
                : way == 3 ? MPI_Gather(from, words, MPI_INT, buffer, words, MPI_INT, last, MPI_COMM_WORLD)
                           : MPI_Gatherv(from, words, MPI_INT, buffer, counts, places, MPI_INT, last, MPI_COMM_WORLD));
        check_blocks(buffer, way < 3 || world_rank == last ? world_size : 0, words, 0);
    }
    for (int way = 0; way < 3; way++) {
        set_context("personal way %d, %d words", way, words);
        for (int to = 0; to < world_size; to++)
            fill_block(buffer + (size_t)to * (size_t)words, words, way == 2 ? 0 : world_rank, to);
        HANDLED(way == 0 ? MPI_Alltoall(buffer, words, MPI_INT, buffer, words, MPI_INT, MPI_COMM_WORLD)
                : way == 1
                    ? MPI_Alltoallv(buffer, counts, places, MPI_INT, buffer, counts, places, MPI_INT, MPI_COMM_WORLD)
                    : MPI_Scatter(buffer, words, MPI_INT, buffer, words, MPI_INT, last, MPI_COMM_WORLD));
        check_blocks(buffer, way == 2 ? 1 : world_size, words, world_rank);
    }
    free(buffer);
}

CASE(the_send_buffer_may_be_the_receive_buffer)
{
    move_within_one_buffer(1);
    move_within_one_buffer(30000);
    move_within_one_buffer(WINDOW_WORDS + 9);
    int sum = 1;
    HANDLED(MPI_Allreduce(&sum, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD));
    CHECK(sum == world_size);
}
