/* Receivers that offer more room than is sent, or less. */
#include "harness/cases.h"

enum { SHORT_LEN = 4096, UNTOUCHED = 0xee, MOST_ALLTOALL_RANKS = 16 };

static const lmcoll_collective tolerant[] = {LMCOLL_BCAST,    LMCOLL_GATHER,   LMCOLL_GATHERV,  LMCOLL_SCATTER,
                                             LMCOLL_SCATTERV, LMCOLL_ALLTOALL, LMCOLL_ALLTOALLV};
static const size_t short_lens[] = {1, 2, 8, 55, 56, 57, 128, 129, 600, 1024, 1025, 4095, SHORT_LEN};
static const size_t long_lens[] = {SHORT_LEN + 1, 16384, 16385, 70000, 140000, 300000, 1100000};

/* What all ranks agree on. */
struct exchange {
    lmcoll_collective collective;
    int size, root;
    size_t len; /* the most that is sent in a block */
    bool cuts;  /* some rooms are too small */
    uint64_t seed;
};

struct block {
    size_t sent, room;
};

static size_t draw_room(const struct exchange *exchange, size_t sent, uint64_t seed)
{
    const size_t extras[] = {0, 1, 60, sent, sent < SHORT_LEN ? SHORT_LEN - sent : 0, SHORT_LEN + 1, 300000};
    return exchange->cuts && one_in(&seed, 2) ? 1 + draw(&seed, sent) : sent + PICK(&seed, extras);
}

static size_t draw_sent(const struct exchange *exchange, uint64_t seed)
{
    return one_in(&seed, 2) ? exchange->len : 1 + draw(&seed, exchange->len);
}

static struct block block_between(const struct exchange *exchange, int from, int to)
{
    uint64_t of_sender = scramble(exchange->seed, (uint64_t)from), of_receiver = scramble(exchange->seed, (uint64_t)to);
    uint64_t of_pair = scramble(of_sender, (uint64_t)to);
    size_t sent = draw_sent(exchange, of_pair), room = draw_room(exchange, sent, ~of_pair);
    switch (exchange->collective) {
    case LMCOLL_BCAST:
    case LMCOLL_SCATTER:
        sent = exchange->len;
        room = draw_room(exchange, sent, of_pair);
        /* fall through */
    case LMCOLL_SCATTERV:
        return from != exchange->root ? (struct block){0, 0} : (struct block){sent, from == to ? sent : room};
    case LMCOLL_GATHER:
        room = draw_room(exchange, exchange->len, exchange->seed);
        /* fall through */
    case LMCOLL_GATHERV:
        return to != exchange->root ? (struct block){0, 0} : (struct block){from == to ? room : sent, room};
    case LMCOLL_ALLTOALL:
        return (struct block){draw_sent(exchange, of_sender), draw_sent(exchange, of_receiver)};
    default:
        return (struct block){sent, from == to ? sent : room};
    }
}

static void fill_block(const struct exchange *exchange, int from, int to, uint8_t *out, size_t len)
{
    uint64_t name = exchange->collective == LMCOLL_BCAST ? 0 : (uint64_t)from * MOST_RANKS + (uint64_t)to;
    bytes_fill(scramble(exchange->seed, name), out, len);
}

/* One rank's buffers, with the blocks packed in rank order. */
struct buffers {
    size_t send_counts[MOST_RANKS], recv_counts[MOST_RANKS], received[MOST_RANKS], send_len, recv_len;
    ptrdiff_t send_displs[MOST_RANKS], recv_displs[MOST_RANKS];
    uint8_t *send, *recv;
};

static void fill(const struct exchange *exchange, int me, struct buffers *buffers)
{
    for (int peer = 0; peer < exchange->size; peer++) {
        buffers->send_displs[peer] = (ptrdiff_t)buffers->send_len;
        buffers->recv_displs[peer] = (ptrdiff_t)buffers->recv_len;
        buffers->send_len += buffers->send_counts[peer] = block_between(exchange, me, peer).sent;
        buffers->recv_len += buffers->recv_counts[peer] = block_between(exchange, peer, me).room;
        buffers->received[peer] = SIZE_MAX;
    }
    buffers->send = allocate(buffers->send_len, 1);
    buffers->recv = memset(allocate(buffers->recv_len + 1, 1), UNTOUCHED, buffers->recv_len + 1);
    for (int peer = 0; peer < exchange->size; peer++)
        fill_block(exchange, me, peer, buffers->send + buffers->send_displs[peer], buffers->send_counts[peer]);
    if (exchange->collective == LMCOLL_BCAST && me == exchange->root)
        memcpy(buffers->recv, buffers->send, buffers->recv_len);
}

static void check(const struct exchange *exchange, int me, const struct buffers *buffers, lmngr_status status)
{
    lmcoll_collective collective = exchange->collective;
    bool has_one_block = collective == LMCOLL_BCAST || collective == LMCOLL_SCATTER || collective == LMCOLL_SCATTERV;
    bool is_cut = false;
    char name[128];
    snprintf(name, sizeof name, "%s of %zu bytes among %d with root %d", collective_names[collective], exchange->len,
             exchange->size, exchange->root);
    REQUIRE(status == LMNGR_OK || status == LMNGR_ERR_TRUNCATED, "%s: %s", name, lmngr_last_error());
    uint8_t *wanted = memset(allocate(buffers->recv_len + 1, 1), UNTOUCHED, buffers->recv_len + 1);
    for (int peer = 0; peer < exchange->size; peer++) {
        struct block block = block_between(exchange, peer, me);
        fill_block(exchange, peer, me, wanted + buffers->recv_displs[peer], least(block.sent, block.room));
        is_cut |= block.sent > block.room;
        size_t received = buffers->received[has_one_block ? 0 : peer];
        REQUIRE(block.room == 0 || received == (block.sent < block.room ? block.sent : SIZE_MAX),
                "%s: rank %d sent %zu bytes for a room of %zu, and `received` is %zu", name, peer, block.sent,
                block.room, received);
    }
    REQUIRE(memcmp(buffers->recv, wanted, buffers->recv_len + 1) == 0, "%s: the data is wrong", name);
    require_status(__FILE__, __LINE__, name, status, is_cut ? LMNGR_ERR_TRUNCATED : LMNGR_OK, is_cut ? "has room" : "");
    free(wanted);
}

/* A persistent request must offer its whole room again at its second start. */
static void run_exchange(lmcoll_team *team, struct rank *self, const struct exchange *exchange)
{
    lmcoll_collective collective = exchange->collective;
    struct buffers buffers = {0};
    fill(exchange, self->rank, &buffers);
    bool gathers = collective == LMCOLL_GATHER || collective == LMCOLL_GATHERV;
    const lmcoll_args args = {sizeof args,
                              collective,
                              exchange->root,
                              buffers.send,
                              buffers.recv,
                              .count = (gathers ? buffers.send_counts : buffers.recv_counts)[exchange->root],
                              .send_counts = buffers.send_counts,
                              .send_displs = buffers.send_displs,
                              .recv_counts = buffers.recv_counts,
                              .recv_displs = buffers.recv_displs,
                              .received = buffers.received};
    lmcoll_request *request = NULL;
    if (one_in(&self->seed, 2))
        MUST(lmcoll_request_create(team, &args, &request));
    for (int pass = 0; pass < 2; pass++) {
        memset(buffers.received, 0xff, sizeof buffers.received);
        if (request)
            MUST(lmcoll_request_start(request));
        check(exchange, self->rank, &buffers, request ? lmcoll_request_wait(request) : lmcoll_run(team, &args));
    }
    if (request)
        MUST(lmcoll_request_free(request));
    free(buffers.send);
    free(buffers.recv);
}

static void run_lens(struct rank *self, const size_t *lens, size_t count, bool cuts)
{
    lmcoll_team *team = rank_join(self);
    uint64_t seed = self->job->seed;
    for (size_t i = 0; i < count * COUNT(tolerant); i++) {
        struct exchange exchange = {tolerant[i % COUNT(tolerant)], self->size, .len = lens[i / COUNT(tolerant)],
                                    .cuts = cuts};
        exchange.root = (int)draw(&seed, (size_t)self->size);
        exchange.seed = seed;
        bool is_all = exchange.collective >= LMCOLL_ALLTOALL, is_many = self->size > MOST_ALLTOALL_RANKS;
        if (is_all && (is_many || (exchange.collective == LMCOLL_ALLTOALL && exchange.len > SHORT_LEN)))
            continue;
        run_exchange(team, self, &exchange);
        if (one_in(&seed, 4))
            finish_trial(post_trial(team, self, LMCOLL_ALLREDUCE, 100));
    }
    MUST(lmcoll_team_destroy(team));
}

static void offer_more_for_short(struct rank *self)
{
    run_lens(self, short_lens, COUNT(short_lens), false);
}

static void offer_more_for_long(struct rank *self)
{
    run_lens(self, long_lens, COUNT(long_lens) - (self->size > MOST_ALLTOALL_RANKS ? 2 : 0), false);
}

static void offer_less(struct rank *self)
{
    run_lens(self, short_lens, COUNT(short_lens), true);
}

static void run_everywhere(rank_body *body)
{
    job_run(&(struct job){.ranks = 2, .limit_s = 60}, body);
    run_on_layouts((struct job){.ranks = 5, .seed = 10}, body);
    job_run(&(struct job){.ranks = 19, .layout.binding = BIND_SCATTERED, .seed = 20}, body);
    job_run(&(struct job){.ranks = 21, .layout = {"17,3,1", ORDER_SHUFFLED, BIND_PACKED}, .seed = 30}, body);
}

static void short_blocks_leave_spare_room_untouched(void)
{
    run_everywhere(offer_more_for_short);
}

static void long_blocks_leave_spare_room_untouched(void)
{
    run_everywhere(offer_more_for_long);
}

static void short_blocks_are_truncated_and_the_team_goes_on(void)
{
    run_everywhere(offer_less);
}

/* The sender may wait for ever over a host's messages, so it gives up once the receiver has. */
static void offer_too_little_for_long(struct rank *self)
{
    atomic_int *refusals = (atomic_int *)self->job->arg;
    lmcoll_team *world = rank_join(self);
    static const size_t rooms[] = {100, SHORT_LEN, 69999};
    static uint8_t send[2 * 70000], recv[2 * 70000];
    for (int i = 0; i < 3 * (int)COUNT(rooms); i++) {
        static const lmcoll_collective collectives[] = {LMCOLL_BCAST, LMCOLL_SCATTER, LMCOLL_GATHER};
        lmcoll_team *team = rank_subteam(self, world, self->world.ranks, 2);
        size_t count = self->rank == 0 ? 70000 : rooms[i / 3], end = i % 3 == 2 ? 2 * count : count;
        const lmcoll_args args = {sizeof args, collectives[i % 3], i % 3 == 2, send, recv, .count = count};
        memset(recv, self->rank == 0 ? 0 : UNTOUCHED, sizeof recv);
        lmcoll_request *request;
        MUST(lmcoll_post(team, &args, &request));
        if (self->rank == 1) {
            MUST_FAIL(lmcoll_request_wait(request), LMNGR_ERR_PEER, " bytes");
            REQUIRE(recv[end] == UNTOUCHED, "the room has overflowed");
            ++*refusals;
        }
        while (lmcoll_request_wait_for(request, 1) == LMNGR_PENDING)
            if (*refusals > i)
                MUST(lmcoll_team_abort(team, NULL));
        rank_meet(self);
        MUST(lmcoll_request_free(request));
        MUST(lmcoll_team_destroy(team));
    }
    rank_meet(self);
    *refusals = 0;
    MUST(lmcoll_team_destroy(world));
}

static void a_long_block_with_too_little_room_is_an_error(void)
{
    run_on_layouts((struct job){.ranks = 2, .arg = job_share(sizeof(atomic_int))}, offer_too_little_for_long);
}

int main(int argc, char **argv)
{
    static const struct test_case cases[] = {
        CASE(short_blocks_leave_spare_room_untouched), CASE(long_blocks_leave_spare_room_untouched),
        CASE(short_blocks_are_truncated_and_the_team_goes_on), CASE(a_long_block_with_too_little_room_is_an_error)};
    return run_cases(argc, argv, cases, COUNT(cases));
}
