/* What the suite's collectives leave out: envelopes, stuck calls, tagged messages, threads and aborts. */
#include "tests/coll/harness/cases.h"

#include <pthread.h>

static void run_on_own_nodes(int ranks, rank_body *body)
{
    job_run(&(struct job){.ranks = ranks, .layout.nodes = "1", .limit_s = 90}, body);
}

static void offer_other_room(lmcoll_team *team, int rank)
{
    static char data[600000];
    const size_t sent[] = {10, 300000, 100}, room[] = {1000, sizeof data, 60};
    for (size_t i = 0; i < COUNT(sent); i++) {
        memset(data, rank == 0 ? 1 : 2, sizeof data);
        lmngr_status status = lmcoll_bcast(team, data, rank == 0 ? sent[i] : room[i], 0);
        size_t kept = least(sent[i], room[i]);
        MUST_FAIL(status, rank == 1 && room[i] < sent[i] ? LMNGR_ERR_TRUNCATED : LMNGR_OK, "");
        REQUIRE(rank == 0 || (!memchr(data, 2, kept) && !memchr(data + kept, 1, sizeof data - kept)),
                "%zu bytes in a room of %zu are wrong", sent[i], room[i]);
    }
}

/* Each waits for the other's broadcast, so no message shows the mistake. */
static void bend_the_rules(struct rank *self)
{
    lmcoll_team *team = rank_join(self);
    offer_other_room(team, self->rank);
    char byte = 0;
    REQUIRE(lmcoll_bcast(team, &byte, 1, !self->rank) < 0, "broadcasts from different roots succeeded");
    MUST(lmcoll_team_destroy(team));
}

static void lengths_travel_with_messages_and_stuck_calls_are_compared(void)
{
    run_on_own_nodes(2, bend_the_rules);
}

static void finish(lmcoll_request *request)
{
    MUST(lmcoll_request_wait(request));
    MUST(lmcoll_request_free(request));
}

static void pass_around(struct rank *self, lmcoll_team *team, size_t len)
{
    int left = (self->rank + self->size - 1) % self->size;
    char *out = memset(allocate(len + 1, 1), 1 + self->rank, len), *in = allocate(len + 1, 1);
    lmcoll_request *send, *receive;
    MUST(lmcoll_post_send(team, out, len, (self->rank + 1) % self->size, (int)len, &send));
    MUST(lmcoll_post_recv(team, in, len + 1, LMCOLL_ANY_RANK, (int)len, &receive));
    run_each(team, self->rank, self->size, 100, 1);
    finish(receive);
    finish(send);
    REQUIRE(memcmp(in, memset(out, 1 + left, len), len + 1) == 0, "a message of %zu bytes is wrong", len);
    free(in);
    free(out);
}

static void *abort_soon(void *team)
{
    usleep(50000);
    MUST(lmcoll_team_abort(team, "enough"));
    return NULL;
}

static void send_then_abort(struct rank *self)
{
    lmcoll_team *team = NULL;
    self->params.flags = LMCOLL_TEAM_TAGGED | LMCOLL_TEAM_PROGRESS_THREAD;
    MUST(lmcoll_team_create(&self->params, &team));
    pass_around(self, team, 0);
    pass_around(self, team, 1000);
    pass_around(self, team, 2 * MIB);
    rank_meet(self);

    pthread_t aborter;
    bool aborts = self->rank == 1;
    REQUIRE(!aborts || pthread_create(&aborter, NULL, abort_soon, team) == 0, "cannot start a thread");
    if (self->rank == 2)
        rank_meet(self);
    /* A late rank may find all that its first barrier needs. */
    lmngr_status status = lmcoll_barrier(team);
    if (self->rank == 2 && status == LMNGR_OK)
        status = lmcoll_barrier(team);
    MUST_FAIL(status, aborts ? LMNGR_ERR_ABORTED : LMNGR_ERR_PEER, aborts ? "enough" : "rank 1 ");
    if (self->rank != 2)
        rank_meet(self);
    if (aborts)
        pthread_join(aborter, NULL);
    MUST(lmcoll_team_destroy(team));
}

static void tagged_messages_mix_with_collectives_until_another_thread_aborts(void)
{
    run_on_own_nodes(3, send_then_abort);
}

int main(int argc, char **argv)
{
    static const struct test_case cases[] = {CASE(lengths_travel_with_messages_and_stuck_calls_are_compared),
                                             CASE(tagged_messages_mix_with_collectives_until_another_thread_aborts)};
    return run_cases(argc, argv, cases, COUNT(cases));
}
