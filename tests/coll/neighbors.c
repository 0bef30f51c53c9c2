/* LMCOLL_NEIGHBOR_ALLTOALLV on seeded graphs, with repeated edges, loops, absent neighbours and idle ranks. */
#include "harness/cases.h"

enum { MOST_EDGES = 96, MOST_BLOCKS = 2 * MOST_EDGES, SHORT_LEN = 4096, UNTOUCHED = 0xee, GAP = 3 };

struct edge {
    int from, to; /* one of them may be nobody */
    size_t sent, room;
    uint64_t seed;
};

/* One direction of a rank's lists. */
struct side {
    size_t count, len;
    int ranks[MOST_BLOCKS];
    size_t counts[MOST_BLOCKS];
    ptrdiff_t displs[MOST_BLOCKS];
    struct edge edges[MOST_BLOCKS];
};

static struct edge draw_edge(int size, bool rooms_differ, uint64_t *seed)
{
    static const size_t lens[] = {0, 1, 8, 56, 57, 1000, SHORT_LEN, SHORT_LEN + 1, 20000, 70000, 300000};
    struct edge edge = {.from = (int)draw(seed, (size_t)size + 1) - 1};
    edge.to = (int)draw(seed, (size_t)size + 1) - 1;
    edge.room = edge.sent = PICK(seed, lens);
    if (rooms_differ && edge.sent > 0 && one_in(seed, 2))
        edge.room =
            edge.sent <= SHORT_LEN && one_in(seed, 4) ? 1 + draw(seed, edge.sent) : edge.sent + PICK(seed, lens);
    edge.seed = *seed;
    return edge;
}

static void add_block(struct side *side, int rank, size_t len, struct edge edge)
{
    side->ranks[side->count] = rank;
    side->counts[side->count] = len;
    side->displs[side->count] = (ptrdiff_t)side->len;
    side->edges[side->count++] = edge;
    side->len += len + GAP;
}

static void check(const struct side *in, const uint8_t *recv, const size_t *received, lmngr_status status)
{
    REQUIRE(status == LMNGR_OK || status == LMNGR_ERR_TRUNCATED, "%s", lmngr_last_error());
    uint8_t *wanted = memset(allocate(in->len, 1), UNTOUCHED, in->len);
    bool is_cut = false;
    for (size_t i = 0; i < in->count; i++) {
        const struct edge *edge = &in->edges[i];
        bool arrives = edge->from >= 0;
        bytes_fill(edge->seed, wanted + in->displs[i], arrives ? least(edge->sent, edge->room) : 0);
        is_cut |= arrives && edge->sent > edge->room;
        REQUIRE(received[i] == (arrives && edge->sent < edge->room ? edge->sent : SIZE_MAX),
                "rank %d sent %zu bytes for a room of %zu, and `received` is %zu", edge->from, edge->sent, edge->room,
                received[i]);
    }
    REQUIRE(memcmp(recv, wanted, in->len) == 0, "the data is wrong");
    MUST_FAIL(status, is_cut ? LMNGR_ERR_TRUNCATED : LMNGR_OK, "");
    free(wanted);
}

static void exchange(lmcoll_team *team, struct rank *self, const struct side *out, const struct side *in)
{
    uint8_t *send = allocate(out->len, 1), *recv = memset(allocate(in->len, 1), UNTOUCHED, in->len);
    for (size_t i = 0; i < out->count; i++)
        bytes_fill(out->edges[i].seed, send + out->displs[i], out->counts[i]);
    size_t received[MOST_BLOCKS];
    memset(received, 0xff, sizeof received);
    lmcoll_neighbors neighbors = {in->count, out->count, in->ranks, out->ranks};
    const lmcoll_args args = {.struct_size = sizeof args,
                              .collective = LMCOLL_NEIGHBOR_ALLTOALLV,
                              .send = send,
                              .recv = recv,
                              .send_counts = out->counts,
                              .send_displs = out->displs,
                              .recv_counts = in->counts,
                              .recv_displs = in->displs,
                              .neighbors = &neighbors,
                              .received = received};
    lmcoll_request *request = NULL;
    if (one_in(&self->seed, 2)) {
        MUST(lmcoll_post(team, &args, &request));
        neighbors = (lmcoll_neighbors){0};
    }
    check(in, recv, received, request ? lmcoll_request_wait(request) : lmcoll_run(team, &args));
    if (request)
        MUST(lmcoll_request_free(request));
    free(send);
    free(recv);
}

static void run_graphs(struct rank *self)
{
    lmcoll_team *team = rank_join(self);
    uint64_t seed = self->job->seed;
    for (int graph = 0; graph < 60; graph++) {
        struct side out = {0}, in = {0};
        for (size_t left = draw(&seed, one_in(&seed, 4) ? MOST_EDGES : 8); left > 0; left--) {
            struct edge edge = draw_edge(self->size, graph % 2, &seed);
            if (edge.from == self->rank)
                add_block(&out, edge.to, edge.sent, edge);
            if (edge.to == self->rank)
                add_block(&in, edge.from, edge.room, edge);
        }
        if (out.count + in.count > 0 || one_in(&self->seed, 2))
            exchange(team, self, &out, &in);
        if (one_in(&seed, 4))
            finish_trial(post_trial(team, self, (lmcoll_collective)draw(&seed, COLLECTIVES), 100));
    }
    MUST(lmcoll_team_destroy(team));
}

static void blocks_follow_the_edges_of_any_graph(void)
{
    job_run(&(struct job){.ranks = 1}, run_graphs);
    run_on_layouts((struct job){.ranks = 2, .seed = 10}, run_graphs);
    run_on_layouts((struct job){.ranks = 5, .seed = 20, .synchronous = true}, run_graphs);
    set_option("LMNGR_LIST_SIZE", "1");
    job_run(&(struct job){.ranks = 20, .layout.nodes = "18,2", .seed = 30}, run_graphs);
}

/* Along a periodic line of two, the left neighbour is also the right one. Both get the same block. */
static void run_ring_and_refusals(struct rank *self)
{
    lmcoll_team *team = rank_join(self);
    int ranks[] = {1 - self->rank, 1 - self->rank}, own = 70 + self->rank, got[2] = {0};
    lmcoll_neighbors neighbors = {2, 2, ranks, ranks};
    lmcoll_args args = {.struct_size = sizeof args,
                        .collective = LMCOLL_NEIGHBOR_ALLTOALLV,
                        .send = &own,
                        .recv = got,
                        .type = LMCOLL_INT32,
                        .send_counts = (size_t[]){1, 1},
                        .send_displs = (ptrdiff_t[]){0, 0},
                        .recv_counts = (size_t[]){1, 1},
                        .recv_displs = (ptrdiff_t[]){1, 0}};
    MUST_FAIL(lmcoll_run(team, &args), LMNGR_ERR_ARG, "needs its neighbors");
    args.neighbors = &(lmcoll_neighbors){2, 2, ranks, (int[]){0, 2}};
    MUST_FAIL(lmcoll_run(team, &args), LMNGR_ERR_ARG, "destinations[1] is 2");
    args.neighbors = &(lmcoll_neighbors){2, 2, ranks, (int[]){0, 1}};
    MUST_FAIL(lmcoll_run(team, &args), LMNGR_ERR_ARG, "among its sources as often");
    args.neighbors = &(lmcoll_neighbors){2, 2, NULL, ranks};
    MUST_FAIL(lmcoll_run(team, &args), LMNGR_ERR_ARG, "as many sources");
    args.neighbors = &neighbors;
    MUST(lmcoll_run(team, &args));
    REQUIRE(got[0] == 71 - self->rank && got[1] == got[0], "the blocks are %d and %d", got[0], got[1]);
    MUST(lmcoll_team_destroy(team));
}

static void bad_lists_are_refused_and_sent_blocks_may_overlap(void)
{
    run_on_layouts((struct job){.ranks = 2}, run_ring_and_refusals);
    set_option("LMNGR_CHECK", "1");
    job_run(&(struct job){.ranks = 2}, run_ring_and_refusals);
}

int main(int argc, char **argv)
{
    static const struct test_case cases[] = {CASE(blocks_follow_the_edges_of_any_graph),
                                             CASE(bad_lists_are_refused_and_sent_blocks_may_overlap)};
    return run_cases(argc, argv, cases, COUNT(cases));
}
