/* Matching gives what a search of plain lists would, at a cost that does not grow with what is waiting. */
#include "common.h"

#include "coll/progress/matching.h"
#include "tests/coll/harness/usage.h"

/* ---- Against plain lists ---- */

enum { MOST_WAITING = 600 };

struct list {
    struct waiting {
        int peer, tag;
        void *object;
    } items[MOST_WAITING];
    size_t count;
};

static bool fits(int one, int other)
{
    return one < 0 || other < 0 || one == other;
}

static void *take_oldest(struct list *list, int peer, int tag)
{
    for (struct waiting *item = list->items, *end = item + list->count; item < end; item++) {
        void *object = item->object;
        if (fits(item->peer, peer) && fits(item->tag, tag)) {
            memmove(item, item + 1, (size_t)(end - item - 1) * sizeof *item);
            list->count--;
            return object;
        }
    }
    return NULL;
}

static void receive(struct coll_matcher *matcher, struct list *receives, struct list *messages, int peer, int tag)
{
    void *message = coll_take_unexpected(matcher, peer, tag);
    REQUIRE(message == take_oldest(messages, peer, tag), "a receive from %d with tag %d took the wrong message", peer,
            tag);
    if (!message && receives->count < MOST_WAITING) {
        struct coll_posted_receive *posted = allocate(1, sizeof *posted);
        receives->items[receives->count++] = (struct waiting){peer, tag, posted};
        coll_add_receive(matcher, posted, peer, tag);
    }
    free(message);
}

static void arrive(struct coll_matcher *matcher, struct list *receives, struct list *messages, int peer, int tag)
{
    struct coll_posted_receive *posted = coll_find_receive(matcher, peer, tag);
    REQUIRE(posted == take_oldest(receives, peer, tag), "a message from %d with tag %d met the wrong receive", peer,
            tag);
    if (posted) {
        coll_remove_receive(matcher, posted);
    } else if (messages->count < MOST_WAITING) {
        struct coll_unexpected *message = allocate(1, sizeof *message);
        *message = (struct coll_unexpected){.peer = peer, .tag = tag};
        messages->items[messages->count++] = (struct waiting){peer, tag, message};
        coll_add_unexpected(matcher, message);
    }
    free(posted);
}

static void count_and_free(struct coll_posted_receive *posted, void *count)
{
    ++*(size_t *)count;
    free(posted);
}

static void seeded_traffic_matches_as_plain_lists_would(void)
{
    static const size_t spreads[] = {1, 3, 50, 5000}, strides[] = {1, 256, 65536};
    for (uint64_t number = 0; number < 60; number++) {
        uint64_t seed = ~number;
        size_t peers = PICK(&seed, spreads), tags = PICK(&seed, spreads), stride = PICK(&seed, strides);
        size_t rarity = 1 + PICK(&seed, spreads), receives_in_10 = 5, left = 0;
        struct coll_matcher matcher = {0};
        struct list receives = {0}, messages = {0};
        for (int step = 0; step < 5000; step++) {
            int peer = (int)draw(&seed, peers), tag = INT32_MAX - (int)(draw(&seed, tags) * stride);
            receives_in_10 = step % 500 == 0 ? draw(&seed, 11) : receives_in_10;
            if (draw(&seed, 10) >= receives_in_10) {
                arrive(&matcher, &receives, &messages, peer, tag);
                continue;
            }
            peer = one_in(&seed, rarity) ? LMCOLL_ANY_RANK : peer;
            receive(&matcher, &receives, &messages, peer, one_in(&seed, rarity) ? LMCOLL_ANY_TAG : tag);
        }
        coll_remove_receives(&matcher, count_and_free, &left);
        REQUIRE(left == receives.count, "%zu receives were left, not %zu", left, receives.count);
        coll_matcher_free(&matcher);
    }
}

/* ---- Many in flight ---- */

enum { FEW = 1000, MANY = 100000 };

/* The bits of a way to post. */
enum { REVERSED = 1, UNEXPECTED = 2, WILDCARDS = 4, WAYS = 8 };

static int values[2][MANY];
static lmcoll_request *requests[2][MANY];

static void post_sends(lmcoll_team *team, int to, int count)
{
    for (int i = 0; i < count; i++) {
        values[0][i] = i;
        MUST(lmcoll_post_send(team, &values[0][i], sizeof(int), to, i * 1024, &requests[0][i]));
    }
}

static void post_receives(lmcoll_team *team, int count, unsigned way)
{
    for (int turn = 0; turn < count; turn++) {
        int i = way & REVERSED ? count - 1 - turn : turn;
        bool any_rank = way & WILDCARDS && i % 2, any_tag = way & WILDCARDS && !(way & REVERSED) && i % 4 > 1;
        values[1][i] = -1;
        MUST(lmcoll_post_recv(team, &values[1][i], sizeof(int), any_rank ? LMCOLL_ANY_RANK : 0,
                              any_tag ? LMCOLL_ANY_TAG : i * 1024, &requests[1][i]));
        if (way & UNEXPECTED)
            MUST(lmcoll_request_wait(requests[1][i]));
    }
}

/* From rank 0 to the last rank, which may be the same. Gives the processor's time for one message. */
static double cost_of(struct rank *self, lmcoll_team *team, int count, unsigned way)
{
    bool sends = self->rank == 0, receives = self->rank == self->size - 1;
    double start = cpu_seconds();
    if (receives && !(way & UNEXPECTED))
        post_receives(team, count, way);
    if (sends)
        post_sends(team, self->size - 1, count);
    if (receives && way & UNEXPECTED)
        post_receives(team, count, way);
    for (int i = 0; sends && i < count; i++)
        MUST(wait_and_free(requests[0][i]));
    for (int i = 0; receives && i < count; i++) {
        MUST(wait_and_free(requests[1][i]));
        REQUIRE(values[1][i] == i, "receive %d got message %d", i, values[1][i]);
    }
    MUST(lmcoll_barrier(team));
    return (cpu_seconds() - start) / count;
}

/* A rank alone never waits, so its processor time is its own work. A search would make the ratio about 100. */
static void compare_costs(struct rank *self)
{
    self->params.flags = LMCOLL_TEAM_TAGGED;
    lmcoll_team *team = rank_join(self);
    for (unsigned way = 0; way < WAYS; way++) {
        double few = 0;
        for (int i = 0; i < 10; i++)
            few += cost_of(self, team, FEW, way) / 10;
        double many = cost_of(self, team, MANY, way);
        REQUIRE(many < 25 * few || many < 1e-5, "in way %u a message takes %.2f us among many, and %.2f among few", way,
                many * 1e6, few * 1e6);
    }
    MUST(lmcoll_team_destroy(team));
}

static void the_cost_of_a_message_does_not_grow(void)
{
    job_run(&(struct job){.ranks = 1, .limit_s = LIMIT_S}, compare_costs);
}

static void send_many(struct rank *self)
{
    self->params.flags = LMCOLL_TEAM_TAGGED;
    lmcoll_team *team = rank_join(self);
    cost_of(self, team, MANY / 5, REVERSED | WILDCARDS);
    cost_of(self, team, MANY / 5, REVERSED | UNEXPECTED);
    MUST(lmcoll_team_destroy(team));
}

static void many_between_ranks_meet_their_receives(void)
{
    job_run(&(struct job){.ranks = 2}, send_many);
    job_run(&(struct job){.ranks = 2, .layout.nodes = "1"}, send_many);
}

int main(int argc, char **argv)
{
    static const struct test_case cases[] = {CASE(seeded_traffic_matches_as_plain_lists_would),
                                             CASE(the_cost_of_a_message_does_not_grow),
                                             CASE(many_between_ranks_meet_their_receives)};
    return run_cases(argc, argv, cases, COUNT(cases));
}
