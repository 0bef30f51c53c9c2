/* Tagged messages: matching, order, lengths, and living beside collectives. */
#include "common.h"

#include <signal.h>

static lmcoll_team *join_tagged(struct rank *self)
{
    self->params.flags = LMCOLL_TEAM_TAGGED;
    return rank_join(self);
}

static lmcoll_request *post_send(lmcoll_team *team, const void *data, size_t len, int peer, int tag)
{
    lmcoll_request *request = NULL;
    MUST(lmcoll_post_send(team, data, len, peer, tag, &request));
    return request;
}

static lmcoll_request *post_recv(lmcoll_team *team, void *data, size_t len, int peer, int tag)
{
    lmcoll_request *request = NULL;
    MUST(lmcoll_post_recv(team, data, len, peer, tag, &request));
    return request;
}

static lmcoll_envelope envelope_of(lmcoll_request *request)
{
    lmcoll_envelope envelope = {.struct_size = sizeof envelope};
    MUST(lmcoll_request_envelope(request, &envelope));
    return envelope;
}

static void expect(lmcoll_request *receive, const int *value, int peer, int tag, int wanted)
{
    MUST(lmcoll_request_wait(receive));
    lmcoll_envelope got = envelope_of(receive);
    REQUIRE(*value == wanted && got.peer == peer && got.tag == tag && got.len == sizeof *value,
            "message %d came from rank %d with tag %d, not message %d", *value, got.peer, got.tag, wanted);
    MUST(lmcoll_request_free(receive));
}

/* Every rank sends to rank 0 in turn, itself too: once to receives that wait, and once before they are posted. */
static void match_in_order(struct rank *self)
{
    enum { ANY = LMCOLL_ANY_TAG, LAST_TAG = INT32_MAX };
    static const int numbers[] = {0, 1, 2, 3, 4, 5}, tags[] = {7, 0, 7, 0, 3, LAST_TAG};
    static const struct {
        int tag, number;
    } order[] = {{LAST_TAG, 5}, {0, 1}, {ANY, 0}, {3, 4}, {ANY, 2}, {0, 3}};
    lmcoll_team *team = join_tagged(self);
    for (int turn = 0; turn < 2 * self->size; turn++) {
        int sender = turn / 2, values[COUNT(order)];
        bool receives = self->rank == 0, sends = self->rank == sender, waits = turn % 2;
        lmcoll_request *out[COUNT(order)], *in[COUNT(order)];
        for (size_t i = 0; i < COUNT(order) && receives && waits; i++)
            in[i] = post_recv(team, &values[i], sizeof(int), i % 2 ? sender : LMCOLL_ANY_RANK, order[i].tag);
        rank_meet(self);
        for (size_t i = 0; i < COUNT(order) && sends; i++)
            out[i] = post_send(team, &numbers[i], sizeof(int), 0, tags[i]);
        for (size_t i = 0; i < COUNT(order) && receives; i++) {
            if (!waits)
                in[i] = post_recv(team, &values[i], sizeof(int), i % 2 ? LMCOLL_ANY_RANK : sender, order[i].tag);
            expect(in[i], &values[i], sender, tags[order[i].number], order[i].number);
        }
        for (size_t i = 0; i < COUNT(order) && sends; i++)
            MUST(wait_and_free(out[i]));
    }
    MUST(lmcoll_team_destroy(team));
}

static void a_receive_takes_the_oldest_message_that_it_matches(void)
{
    run_on_layouts((struct job){.ranks = 3}, match_in_order);
}

/* ---- A seeded script, which every rank can work out for every other ---- */

enum { ROUNDS = 6, MESSAGES = 12, TAGS = 3, GUARD = 16, JUNK = 0xee };

struct message {
    int to, tag;
    size_t len;
    uint64_t seed;
};

static struct message message_of(const struct rank *self, int round, int from, int index)
{
    static const size_t lens[] = {0, 1, 56, 57, 128, 129, 4096, 4097, 8193, 32767, 32768, 70000, 300000};
    uint64_t seed = scramble(scramble(self->job->seed, (uint64_t)round), (uint64_t)from * MESSAGES + (uint64_t)index);
    struct message message = {.to = (int)draw(&seed, (size_t)self->size)};
    message.tag = round * TAGS + (int)draw(&seed, TAGS);
    message.len = one_in(&seed, 3) ? draw(&seed, 9000) : PICK(&seed, lens);
    message.seed = seed;
    return message;
}

struct transfer {
    lmcoll_request *request;
    uint8_t *data;
    size_t room;
    int peer, tag;
};

static struct transfer start_send(lmcoll_team *team, struct message message)
{
    uint8_t *data = allocate(message.len, 1);
    bytes_fill(message.seed, data, message.len);
    return (struct transfer){post_send(team, data, message.len, message.to, message.tag), .data = data};
}

static struct transfer start_receive(struct rank *self, lmcoll_team *team, size_t len, int peer, int tag)
{
    size_t room = one_in(&self->seed, 2) ? len : draw(&self->seed, 2 * len + 2);
    uint8_t *data = memset(allocate(room + GUARD, 1), JUNK, room + GUARD);
    return (struct transfer){post_recv(team, data, room, peer, tag), data, room, peer, tag};
}

/* It must have got its sender's first message that it matches, of those that no earlier receive has taken. */
static void check_receive(struct rank *self, int round, struct transfer receive, bool taken[][MESSAGES])
{
    lmngr_status status = lmcoll_request_wait(receive.request);
    lmcoll_envelope got = envelope_of(receive.request);
    MUST_FAIL(status, got.len > receive.room ? LMNGR_ERR_TRUNCATED : LMNGR_OK, status ? "give it more" : "");
    REQUIRE(got.peer == receive.peer || receive.peer == LMCOLL_ANY_RANK, "it came from rank %d", got.peer);
    struct message sent;
    for (int index = 0;; index++) {
        REQUIRE(index < MESSAGES, "rank %d sent no such message", got.peer);
        sent = message_of(self, round, got.peer, index);
        if (sent.to == self->rank && !taken[got.peer][index] &&
            (receive.tag == sent.tag || receive.tag == LMCOLL_ANY_TAG)) {
            taken[got.peer][index] = true;
            break;
        }
    }
    REQUIRE(got.tag == sent.tag && got.len == sent.len, "got %zu bytes with tag %d, not %zu with %d", got.len, got.tag,
            sent.len, sent.tag);
    size_t len = receive.room + GUARD;
    uint8_t *wanted = allocate(len + sent.len, 1);
    bytes_fill(sent.seed, wanted, sent.len);
    memset(wanted + least(sent.len, receive.room), JUNK, len - least(sent.len, receive.room));
    REQUIRE(memcmp(wanted, receive.data, len) == 0, "%zu bytes in a room of %zu are wrong", sent.len, receive.room);
    free(wanted);
    free(receive.data);
    MUST(lmcoll_request_free(receive.request));
}

/* A round's receives all leave the same parts open, so that none takes a message that only another could match. */
static void run_round(struct rank *self, lmcoll_team *team, int round)
{
    bool any_rank = one_in(&self->seed, 2), any_tag = one_in(&self->seed, 2), taken[MOST_RANKS][MESSAGES] = {0};
    int order[MOST_RANKS * MESSAGES], count = self->size * MESSAGES, sent = 0, posted = 0;
    struct transfer sends[MESSAGES], *receives = allocate((size_t)count, sizeof *receives);
    shuffle(order, count, &self->seed);
    struct posted collective = post_trial(team, self, (lmcoll_collective)(round * 3 % COLLECTIVES), 100000);
    for (int next = 0; next < count || sent < MESSAGES;) {
        if (sent < MESSAGES && (next == count || one_in(&self->seed, 3))) {
            sends[sent] = start_send(team, message_of(self, round, self->rank, sent));
            sent++;
            continue;
        }
        int from = order[next] / MESSAGES;
        struct message message = message_of(self, round, from, order[next++] % MESSAGES);
        if (message.to == self->rank)
            receives[posted++] = start_receive(self, team, message.len, any_rank ? LMCOLL_ANY_RANK : from,
                                               any_tag ? LMCOLL_ANY_TAG : message.tag);
        if (one_in(&self->seed, 8))
            usleep(50);
    }
    if (one_in(&self->seed, 2))
        MUST(lmcoll_request_wait(collective.request));
    for (int i = 0; i < MESSAGES; i++) {
        MUST(wait_and_free(sends[i].request));
        free(sends[i].data);
    }
    for (int i = 0; i < posted; i++)
        check_receive(self, round, receives[i], taken);
    finish_trial(collective);
    free(receives);
    MUST(lmcoll_barrier(team));
}

static void run_script(struct rank *self)
{
    lmcoll_team *world = join_tagged(self), *team = rank_subteam(self, world, self->world.ranks, self->size);
    for (int round = 0; round < ROUNDS; round++)
        run_round(self, round % 3 ? world : team, round);
    MUST(lmcoll_team_destroy(world));
    MUST(lmcoll_team_destroy(team));
}

/* SCRIPTS asks for a longer run. */
static void seeded_messages_arrive_whole_and_in_order_beside_collectives(void)
{
    static const char *const nodes[] = {NULL, "2,1", "1"}, *const copies[] = {"auto", "staged", "single"};
    const char *more = getenv("SCRIPTS");
    for (uint64_t number = 0; number < (more ? strtoull(more, NULL, 10) : 9); number++) {
        uint64_t seed = ~number;
        struct job job = {.seed = number, .layout.nodes = nodes[number % 3], .limit_s = LIMIT_S};
        job.ranks = 2 + (int)draw(&seed, 3);
        job.synchronous = one_in(&seed, 2);
        job.delays = one_in(&seed, 2);
        set_option("LMNGR_SHM_COPY", copies[number / 3 % 3]);
        set_option("LMNGR_LIST_SIZE", one_in(&seed, 2) ? "1" : NULL);
        job_run(&job, run_script);
    }
}

/* Rank 0's long send has no receive until the collectives are over. */
static void send_across_collectives(struct rank *self)
{
    lmcoll_team *team = join_tagged(self);
    size_t len = 3 * MIB;
    uint8_t *sent = allocate(len, 1), *got = allocate(len, 1);
    bytes_fill(1, sent, len);
    lmcoll_request *send = self->rank == 0 ? post_send(team, sent, len, 1, 0) : NULL;
    run_each(team, self->rank, self->size, 40000, 1);
    MUST(wait_and_free(send ? send : post_recv(team, got, len, 0, 0)));
    REQUIRE(send || memcmp(sent, got, len) == 0, "the message is wrong");
    free(sent);
    free(got);
    MUST(lmcoll_team_destroy(team));
}

static void an_unmatched_send_holds_up_no_collective(void)
{
    job_run(&(struct job){.ranks = 2, .limit_s = LIMIT_S}, send_across_collectives);
    job_run(&(struct job){.ranks = 2, .layout.nodes = "1", .limit_s = LIMIT_S}, send_across_collectives);
    set_option("LMNGR_SHM_COPY", "staged");
    set_option("LMNGR_LIST_SIZE", "1");
    job_run(&(struct job){.ranks = 2, .limit_s = LIMIT_S}, send_across_collectives);
}

static void outlive_a_sender(struct rank *self)
{
    self->params.timeout_ms = 1;
    lmcoll_team *team = join_tagged(self);
    int value = -1;
    if (self->rank == 2)
        raise(SIGKILL);
    if (self->rank == 1) {
        usleep(250000);
        MUST(wait_and_free(post_send(team, &self->rank, sizeof(int), 0, 5)));
    } else {
        expect(post_recv(team, &value, sizeof value, LMCOLL_ANY_RANK, 5), &value, 1, 5, 1);
        MUST_FAIL(wait_and_free(post_recv(team, &value, sizeof value, 2, 5)), LMNGR_ERR_PEER, "rank 2 died");
    }
    MUST(lmcoll_team_destroy(team));
}

static void only_a_receive_that_needs_a_dead_rank_fails_and_none_times_out(void)
{
    job_run(&(struct job){.ranks = 3, .may_die = 1 << 2, .limit_s = LIMIT_S}, outlive_a_sender);
}

static void refuse(struct rank *self)
{
    lmcoll_request *request = NULL;
    lmcoll_envelope envelope = {.struct_size = sizeof envelope};
    lmcoll_team *team = rank_join(self);
    MUST_FAIL(lmcoll_post_send(team, "", 1, 0, 0, &request), LMNGR_ERR_STATE, "LMCOLL_TEAM_TAGGED");
    MUST(lmcoll_team_destroy(team));
    self->p2p.cancel = NULL;
    team = join_tagged(self);
    MUST_FAIL(lmcoll_post_send(team, "", 1, 1, 0, &request), LMNGR_ERR_ARG, "peer 1");
    MUST_FAIL(lmcoll_post_send(team, "", 1, LMCOLL_ANY_RANK, 0, &request), LMNGR_ERR_ARG, "peer -1");
    MUST_FAIL(lmcoll_post_send(team, "", 1, 0, LMCOLL_ANY_TAG, &request), LMNGR_ERR_ARG, "tag is -1");
    MUST_FAIL(lmcoll_post_recv(team, NULL, 1, 0, 0, &request), LMNGR_ERR_ARG, "buffer");
    MUST_FAIL(lmcoll_post_recv(team, NULL, 0, 0, 0, NULL), LMNGR_ERR_ARG, "place");
    MUST_FAIL(lmcoll_post_recv(team, NULL, 0, LMCOLL_ANY_RANK, 0, &request), LMNGR_ERR_UNSUPPORTED, "cancel");
    REQUIRE(!request, "a failed call wrote its output");
    request = post_recv(team, NULL, 0, 0, 0);
    MUST_FAIL(lmcoll_request_envelope(request, &envelope), LMNGR_ERR_STATE, "no message");
    lmcoll_request *send = post_send(team, NULL, 0, 0, 0);
    MUST_FAIL(lmcoll_request_envelope(send, &envelope), LMNGR_ERR_ARG, "lmcoll_post_recv");
    MUST_FAIL(lmcoll_team_destroy(team), LMNGR_ERR_STATE, "2 requests");
    MUST(wait_and_free(send));
    MUST(wait_and_free(request));
    MUST(lmcoll_team_destroy(team));
}

static void bad_arguments_are_named(void)
{
    job_run(&(struct job){.ranks = 1, .limit_s = LIMIT_S}, refuse);
}

int main(int argc, char **argv)
{
    static const struct test_case cases[] = {CASE(a_receive_takes_the_oldest_message_that_it_matches),
                                             CASE(seeded_messages_arrive_whole_and_in_order_beside_collectives),
                                             CASE(an_unmatched_send_holds_up_no_collective),
                                             CASE(only_a_receive_that_needs_a_dead_rank_fails_and_none_times_out),
                                             CASE(bad_arguments_are_named)};
    return run_cases(argc, argv, cases, COUNT(cases));
}
