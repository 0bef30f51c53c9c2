/* Ranks that pass different arguments, and peers that send nonsense. */
#include "harness/cases.h"

#include "bcol/shm/ring.h"
#include "coll/team/team.h"

static void combine_nothing(void *out, const void *left, const void *right, size_t count, void *arg)
{
    (void)out, (void)left, (void)right, (void)count, (void)arg;
}

static const lmcoll_user_op ordered = {sizeof ordered, combine_nothing, NULL, 4, 0},
                            commuting = {sizeof commuting, combine_nothing, NULL, 4, LMCOLL_OP_COMMUTATIVE},
                            wider = {sizeof wider, combine_nothing, NULL, 8, 0};
static const size_t ones[] = {1, 1, 1}, first_longer[] = {2, 1, 1};
static const ptrdiff_t displs[] = {0, 2, 4};

#define CALL(name, ...)                                                                                                \
    {                                                                                                                  \
        .collective = LMCOLL_##name, __VA_ARGS__                                                                       \
    }

static const struct {
    const char *words;
    lmcoll_args usual, rank_2;
} disagreements[] = {
    {"allreduce: rank 2 passed MAX, rank 0 passed SUM", CALL(ALLREDUCE, .count = 1),
     CALL(ALLREDUCE, .count = 1, .op = LMCOLL_MAX)},
    {"rank 2 called barrier, rank 0 called bcast", CALL(BCAST, .count = 1), CALL(BARRIER, .count = 0)},
    {"rank 2 called exscan, rank 0 called scan", CALL(SCAN, .count = 1), CALL(EXSCAN, .count = 1)},
    {"rank 2 passed root 1, rank 0 passed root 0", CALL(REDUCE, .count = 1), CALL(REDUCE, .count = 1, .root = 1)},
    {"rank 2 passed root 2", CALL(GATHERV, .count = 1, .recv_counts = ones),
     CALL(GATHERV, .count = 1, .recv_counts = ones, .root = 2)},
    {"rank 2 passed 20000 bytes, rank 0 passed 8 bytes", CALL(BCAST, .count = 8), CALL(BCAST, .count = 20000)},
    {"rank 2 passed 0 bytes", CALL(ALLGATHER, .count = 8), CALL(ALLGATHER, .count = 0)},
    {"rank 2 passed 4 bytes", CALL(SCATTER, .count = 1), CALL(SCATTER, .count = 1, .type = LMCOLL_INT32)},
    {"rank 2 passed FLOAT, rank 0 passed INT32", CALL(ALLREDUCE, .count = 1, .type = LMCOLL_INT32),
     CALL(ALLREDUCE, .count = 1, .type = LMCOLL_FLOAT)},
    {"rank 2 passed a user operation", CALL(SCAN, .count = 4), CALL(SCAN, .count = 1, .user_op = &commuting)},
    {"rank 2 passed an operation that commutes", CALL(REDUCE, .count = 1, .user_op = &ordered),
     CALL(REDUCE, .count = 1, .user_op = &commuting)},
    {"rank 2 passed elements of 8 bytes", CALL(REDUCE, .count = 2, .user_op = &ordered),
     CALL(REDUCE, .count = 1, .user_op = &wider)},
    {"rank 2 is in place", CALL(ALLTOALL, .count = 1), CALL(ALLTOALL, .count = 1, .send = LMCOLL_IN_PLACE)},
    {"rank 2 passed counts", CALL(ALLGATHERV, .count = 1, .recv_counts = ones),
     CALL(ALLGATHERV, .count = 1, .recv_counts = first_longer)},
    {"rank 2 passed counts", CALL(REDUCE_SCATTER, .recv_counts = ones),
     CALL(REDUCE_SCATTER, .recv_counts = first_longer)},
    {"rank 2 sends 2 bytes to rank 0, which expects 1", CALL(GATHERV, .count = 1, .recv_counts = ones),
     CALL(GATHERV, .count = 2)},
    {"rank 0 sends 1 bytes to rank 2, which expects 0", CALL(SCATTERV, .count = 1, .send_counts = ones),
     CALL(SCATTERV, .count = 0)},
    {"rank 2 sends 2 bytes to rank 0, which expects 1", CALL(ALLTOALLV, .send_counts = ones, .recv_counts = ones),
     CALL(ALLTOALLV, .send_counts = first_longer, .recv_counts = ones)},
};

static void disagree(struct rank *self)
{
    static char in[20000], out[20000];
    lmcoll_team *team = rank_join(self);
    for (size_t i = 0; i < 2 * COUNT(disagreements); i++) {
        lmcoll_args args = self->rank == 2 ? disagreements[i / 2].rank_2 : disagreements[i / 2].usual;
        args.struct_size = sizeof args;
        args.send = args.send ? args.send : in;
        args.recv = memset(out, 1 + self->rank, sizeof out);
        args.send_displs = args.recv_displs = displs;
        lmcoll_request *request = NULL;
        if (i % 2 == 1)
            MUST(lmcoll_post(team, &args, &request));
        MUST_FAIL(request ? lmcoll_request_wait(request) : lmcoll_run(team, &args), LMNGR_ERR_MISMATCH,
                  disagreements[i / 2].words);
        if (request)
            MUST(lmcoll_request_free(request));
        REQUIRE(out[0] == 1 + self->rank && !memcmp(out, out + 1, sizeof out - 1), "a refused call wrote a result");
    }
    run_mix(self, team, 15, 100000);
}

static void checking_finds_every_kind_of_disagreement(void)
{
    set_option("LMNGR_CHECK", "1");
    job_run(&(struct job){.ranks = 3}, disagree);
    job_run(&(struct job){.ranks = 3, .layout.nodes = "2,1", .synchronous = true}, disagree);
}

/* Rank 1 must get an error that names rank 0, with nothing written outside its `len` bytes. */
static void receive_nonsense(lmcoll_team *team, lmcoll_collective collective, size_t len, lmngr_status status)
{
    const struct shape shape = shape_of_bytes(collective, 2, len);
    struct trial *trial = trial_create(&shape, 1, 0, NULL);
    trial_fill(trial);
    MUST_FAIL(lmcoll_run(team, &trial->args), status, "rank 0");
    memcpy(trial->recv.wanted + trial->recv.start, trial->recv.memory + trial->recv.start, len);
    trial_check(trial, LMNGR_OK);
    trial_destroy(trial);
}

static void send_too_much(struct rank *self)
{
    static const size_t lens[][2] = {{56, 8}, {4096, 100}, {4096, 56}, {20000, 5000}, {500000, 8}, {500000, 70000}};
    static char data[500000];
    lmcoll_team *world = rank_join(self);
    for (size_t i = 0; i < COUNT(lens); i++) {
        lmcoll_team *team = rank_subteam(self, world, self->world.ranks, 2);
        if (self->rank == 0 && lmcoll_bcast(team, data, lens[i][0], 0) != LMNGR_OK)
            MUST_FAIL(lmcoll_barrier(team), LMNGR_ERR_PEER, "rank 1");
        if (self->rank == 1)
            receive_nonsense(team, LMCOLL_BCAST, lens[i][1], lens[i][0] <= 4096 ? LMNGR_ERR_TRUNCATED : LMNGR_ERR_PEER);
        MUST(lmcoll_team_destroy(team));
    }
    run_mix(self, world, 5, 100000);
}

static void a_message_that_is_too_long_is_an_error_without_checking(void)
{
    job_run(&(struct job){.ranks = 2, .limit_s = 60}, send_too_much);
}

/* No call makes a rank send these, so the test writes them into that rank's own shared memory. */
static struct shm_link *link_to(lmcoll_team *team, int peer)
{
    lmcoll_link *link;
    lmcoll_port *port = team->routes.within_node;
    MUST(port->endpoint->module->link_open(port, peer, &link));
    return (struct shm_link *)link;
}

enum { SHORT_LEN = 100, LONG_LEN = 70000 };

static const struct forgery {
    unsigned kind;
    struct shm_line line;
    bool is_refused; /* an offer of memory that is not there is refused, and the receiver waits for staging */
} forgeries[] = {
    {SHM_IN_SEGMENT, {.staged = {0, UINT64_C(1) << 40, SHORT_LEN, {0}, 0, 0}}, false},
    {SHM_IN_SEGMENT, {.staged = {0, UINT64_MAX - 10, SHORT_LEN, {0}, 0, 0}}, false},
    {SHM_IN_SEGMENT, {.staged = {0, SHM_WINDOW_BYTES - SHORT_LEN, SHORT_LEN, {0}, 0, 0}}, false},
    {SHM_IN_SEGMENT, {.staged = {0, 0, 0, {0}, 0, 0}}, false},
    {SHM_IN_SEGMENT, {.staged = {0, 0, LONG_LEN + 1, {0}, 0, 0}}, false},
    {SHM_IN_SEGMENT, {.staged = {0, 64, UINT64_MAX, {0}, 0, 0}}, false},
    {SHM_IN_BLOCK, {.staged = {0, 4 * 4096 - SHORT_LEN + 1, SHORT_LEN, {0}, 0, 0}}, false},
    {SHM_SWAPPED, {.staged = {0, UINT64_C(1) << 40, SHORT_LEN, {0}, 0, 0}}, false},
    {SHM_SWAPPED, {.staged = {0, 0, 0, {0}, 0, 0}}, false},
    {0, {.staged = {0, 0, SHORT_LEN, {0}, 0, 0}}, false},
    {SHM_INLINE_BYTES + 1, {.staged = {0, 0, SHORT_LEN, {0}, 0, 0}}, false},
    {0xffff, {.staged = {0, 0, SHORT_LEN, {0}, 0, 0}}, false},
    {SHM_RENDEZVOUS, {.rendezvous = {LONG_LEN + 1, {0}, {0}}}, false},
    {SHM_RENDEZVOUS, {.rendezvous = {0, {8, 1, 4096, UINT64_MAX - 10}, {0}}}, true},
    {SHM_RENDEZVOUS, {.rendezvous = {0, {8, 1, UINT64_C(1) << 40, UINT64_C(1) << 39}, {0}}}, true},
    {SHM_RENDEZVOUS, {.rendezvous = {0, {8, 999, LONG_LEN, 0}, {0}}}, true},
};

static void forge_lines(struct rank *self)
{
    self->params.timeout_ms = 100;
    lmcoll_team *world = rank_join(self);
    for (size_t i = 0; i < 2 * COUNT(forgeries); i++) {
        const struct forgery *forgery = &forgeries[i / 2];
        lmcoll_team *team = rank_subteam(self, world, self->world.ranks, 2);
        if (self->rank == 0) {
            static char data[LONG_LEN];
            struct shm_sender *sender = &link_to(team, 1)->out;
            /* A real call makes the channel, and has the peer map the pool. */
            MUST(lmcoll_bcast(team, data, LONG_LEN, 0));
            struct shm_line *line = sender->next;
            memcpy(line->payload, forgery->line.payload, sizeof line->payload);
            if (line->staged.message_len == 0)
                line->staged.message_len = i % 2 ? LONG_LEN : SHORT_LEN;
            atomic_store(&line->flag, shm_next_flag(sender, forgery->kind, bcol_signature(LMCOLL_SCATTER, 1, 0)));
        } else {
            static char data[LONG_LEN];
            MUST(lmcoll_bcast(team, data, LONG_LEN, 0));
        }
        rank_meet(self);
        if (self->rank == 1)
            receive_nonsense(team, LMCOLL_SCATTER, i % 2 ? LONG_LEN : SHORT_LEN,
                             i % 2 && forgery->is_refused ? LMNGR_ERR_TIMEOUT : LMNGR_ERR_PEER);
        rank_meet(self);
        MUST(lmcoll_team_destroy(team));
    }
    MUST(lmcoll_team_destroy(world));
}

static void offsets_and_lengths_in_a_peers_lines_are_checked(void)
{
    set_option("LMNGR_BLOCK_SIZE", "4096");
    set_option("LMNGR_LIST_SIZE", "4");
    job_run(&(struct job){.ranks = 2}, forge_lines);
}

static void forge_refusal(struct rank *self)
{
    static char data[LONG_LEN];
    lmcoll_team *team = rank_join(self);
    lmcoll_request *request = NULL;
    const lmcoll_args args = {sizeof args, LMCOLL_GATHER, 1, data, .count = sizeof data};
    if (self->rank == 0)
        MUST(lmcoll_post(team, &args, &request));
    rank_meet(self);
    if (self->rank == 1) {
        struct shm_link *link = link_to(team, 0);
        REQUIRE(link->base.module->has_arrival(&link->base), "the offer has not come");
        link->in.ack->from = sizeof data + 1;
        atomic_store(&link->in.ack->answer, (link->in.taken + 1) << 8 | SHM_REFUSED);
        atomic_store(&link->in.ack->taken, (uint32_t)link->in.taken + 1);
    } else {
        MUST_FAIL(lmcoll_request_wait(request), LMNGR_ERR_PEER, "rank 1");
        MUST(lmcoll_request_free(request));
    }
    rank_meet(self);
    MUST(lmcoll_team_destroy(team));
}

static void a_refusal_from_beyond_the_message_is_rejected(void)
{
    set_option("LMNGR_SHM_COPY", "single");
    job_run(&(struct job){.ranks = 2, .limit_s = 60}, forge_refusal);
}

static void forge_area(struct rank *self)
{
    lmcoll_team *team = rank_join(self);
    const struct shm_port *port = (struct shm_port *)team->routes.within_node;
    for (size_t i = 0; self->rank == 0 && i < SHM_BUCKETS; i++)
        port->members[0].peer->index->buckets[i] = 0x7f7f7f7e;
    rank_meet(self);
    if (self->rank == 1)
        MUST_FAIL(lmcoll_barrier(team), LMNGR_ERR_NOMEM, "outside the node's shared memory");
    rank_meet(self);
    _exit(0);
}

static void an_area_outside_a_peers_memory_is_rejected(void)
{
    job_run(&(struct job){.ranks = 2}, forge_area);
}

int main(int argc, char **argv)
{
    static const struct test_case cases[] = {
        CASE(checking_finds_every_kind_of_disagreement), CASE(a_message_that_is_too_long_is_an_error_without_checking),
        CASE(offsets_and_lengths_in_a_peers_lines_are_checked), CASE(a_refusal_from_beyond_the_message_is_rejected),
        CASE(an_area_outside_a_peers_memory_is_rejected)};
    return run_cases(argc, argv, cases, COUNT(cases));
}
