/* A rank keeps a bounded set of mappings of its peers' shared buffers. */
#include "harness/cases.h"
#include "harness/mix.h"
#include "harness/usage.h"

#include <lmngr/mpool.h>

enum { PART_BYTES = 2 << 20, PARTS = 300, MOST_MAPPED = 128, OTHER_MAPPINGS = 8, LEN = 32 << 10, IDLE_AFTER = 1100 };

/* From the root's shared buffer into private memory, so that only the receiver maps. */
static void send_part(struct rank *self, lmcoll_team *team, char *buffer, size_t part)
{
    static uint64_t own[LEN / sizeof(uint64_t)], calls;
    uint64_t *data = self->rank == 0 ? (void *)(buffer + part * PART_BYTES) : own;
    calls++;
    if (self->rank == 0)
        data[0] = data[COUNT(own) - 1] = calls;
    MUST(lmcoll_bcast(team, data, LEN, 0));
    REQUIRE(data[0] == calls && data[COUNT(own) - 1] == calls, "part %zu came wrong", part);
}

static void roam_and_settle(struct rank *self)
{
    struct mix mix;
    void *buffer;
    mix_open(&mix, self, rank_join(self), 0, true);
    lmcoll_team *team = mix.teams[0].team;
    MUST(lmngr_mem_alloc(mix.allocator, (size_t)PARTS * PART_BYTES, 0, &buffer));
    size_t before = usage_now().shared_mappings;
    for (int lap = 0; lap < 4; lap++) {
        size_t first = draw(&mix.seed, PARTS);
        for (size_t i = 0; i < PARTS - 1; i++)
            send_part(self, team, buffer, (first + i) % PARTS);
        size_t full = usage_now().shared_mappings - before;
        for (int i = 0; i < IDLE_AFTER; i++)
            send_part(self, team, buffer, first);
        send_part(self, team, buffer, (first + PARTS - 1) % PARTS);
        send_part(self, team, buffer, (first + PARTS - 2) % PARTS);
        size_t settled = usage_now().shared_mappings - before;
        REQUIRE(self->rank == 0 || (full >= MOST_MAPPED - OTHER_MAPPINGS && full <= MOST_MAPPED + OTHER_MAPPINGS &&
                                    settled <= OTHER_MAPPINGS),
                "%zu parts were mapped at most, and %zu once nearly all were idle", full, settled);
    }
    MUST(lmngr_mem_free(mix.allocator, buffer));
    mix_close(&mix);
}

static void idle_mappings_make_room_for_new_ones(void)
{
    /* The tuner might find that a copy is quicker than a new mapping. */
    set_option("LMNGR_SHM_COPY", "staged");
    job_run(&(struct job){.ranks = 2}, roam_and_settle);
}

int main(int argc, char **argv)
{
    static const struct test_case cases[] = {CASE(idle_mappings_make_room_for_new_ones)};
    return run_cases(argc, argv, cases, COUNT(cases));
}
