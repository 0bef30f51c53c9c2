/* Teams on the caller's pool, however it is tuned and however much of it the caller holds. */
#include "harness/cases.h"

#include <lmngr/lmngr.h>

enum { MOST_BLOCKS = 64 };

struct pool_case {
    lmngr_params params;
    int contexts;
    const char *lost; /* why staging through the pool is lost, or NULL */
};

static int count_registration(void *live, const lmngr_region *region, void **handle)
{
    ++*(int *)live;
    *handle = region->addr;
    return 0;
}

static int count_deregistration(void *live, void *handle)
{
    (void)handle;
    --*(int *)live;
    return 0;
}

static lmngr_pool_info query(lmngr_pool *pool)
{
    lmngr_pool_info info = {.struct_size = sizeof info};
    MUST(lmngr_query(pool, &info));
    return info;
}

static lmngr_pool *make_pool(struct rank *self, lmngr_params params)
{
    params.struct_size = sizeof params;
    MUST(lmngr_create(&params, &self->params.pool));
    return self->params.pool;
}

static void use_callers_pool(struct rank *self)
{
    static const lmngr_nc_ops ops = {sizeof ops, "counter", count_registration, count_deregistration,
                                     .flags = LMNGR_NC_NO_PIN};
    const struct pool_case *test = self->job->arg;
    lmngr_pool *pool = make_pool(self, test->params);
    lmngr_nc *contexts[LMNGR_MAX_CONTEXTS] = {0};
    int live = 0;
    for (int i = 0; i < test->contexts; i++) {
        MUST(lmngr_nc_create(&ops, &live, &contexts[i]));
        MUST(lmngr_append_nc(pool, contexts[i]));
    }
    lmcoll_team *team = rank_join(self);
    REQUIRE(live == test->contexts, "%d registrations with the caller's %d contexts", live, test->contexts);
    require_note(team, "no staging through the pool", test->lost != NULL);
    if (test->lost)
        require_note(team, test->lost, true);
    run_each(team, self->rank, self->size, 70001, 1);
    run_mix(self, team, 12, 600000);

    lmngr_pool_info info = query(pool);
    REQUIRE(info.lent == 0 && info.contexts == (size_t)test->contexts, "the team left %zu blocks and %zu contexts",
            info.lent, info.contexts);
    REQUIRE(test->lost || self->job->layout.nodes || info.peak > 0, "the team borrowed no block");
    MUST(lmngr_destroy(pool));
    REQUIRE(live == 0, "%d registrations remain", live);
    for (int i = 0; i < test->contexts; i++)
        MUST(lmngr_nc_destroy(contexts[i]));
}

static void any_pool_will_do(void)
{
    static const struct pool_case cases[] = {
        {{.block_size = 128 * KIB, .list_size = 8, .alignment = 64 * KIB}, 3, NULL},
        {{.block_size = 4097, .list_size = 5, .alignment = 1}, 1, NULL},
        {{.block_size = 70001, .list_size = 3, .alignment = 2}, 0, NULL},
        {{.block_size = 4096, .list_size = 1}, 0, NULL},
        {{.block_size = 8192, .list_size = 2, .max_list_size = 32}, 0, NULL},
        {{.block_size = 1, .list_size = 1, .alignment = 1}, 0, "too small"},
        {{.block_size = 100, .list_size = 1000, .alignment = 4}, 1, "too small"},
        {{.flags = LMNGR_POOL_PRIVATE}, 1, "cannot be shared"},
        {{.list_size = 8}, LMNGR_MAX_CONTEXTS, "cannot be shared"}};
    set_option("LMNGR_SHM_COPY", "staged");
    for (size_t i = 0; i < COUNT(cases); i++) {
        job_run(&(struct job){.ranks = 3, .seed = i, .arg = &cases[i]}, use_callers_pool);
        job_run(&(struct job){.ranks = 4, .layout.nodes = "2", .seed = i, .arg = &cases[i]}, use_callers_pool);
    }
}

static void check_and_free(lmngr_block **blocks, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        const unsigned char *bytes = lmngr_block_addr(blocks[i]);
        REQUIRE(bytes[0] == i && !memcmp(bytes, bytes + 1, lmngr_block_size(blocks[i]) - 1), "block %zu changed", i);
        MUST(lmngr_free(blocks[i]));
    }
}

static size_t take_all(lmngr_pool *pool, lmngr_block **blocks)
{
    size_t count = 0;
    for (; count < MOST_BLOCKS && lmngr_alloc(pool, &blocks[count]) == LMNGR_OK; count++)
        memset(lmngr_block_addr(blocks[count]), (int)count, lmngr_block_size(blocks[count]));
    REQUIRE(count > 0 && count < MOST_BLOCKS, "the application got %zu blocks", count);
    return count;
}

/* First from before the team is made, then from a team that has been running, and until after it has gone. */
static void hold_every_block(struct rank *self)
{
    lmngr_pool *pool = make_pool(self, (lmngr_params){.list_size = 6, .max_list_size = self->rank == 1 ? 12 : 0});
    lmngr_block *blocks[MOST_BLOCKS];
    size_t count = take_all(pool, blocks);
    lmcoll_team *team = rank_join(self);
    run_each(team, self->rank, self->size, 300001, 1);
    run_each(team, self->rank, self->size, 5000, 1);
    check_and_free(blocks, count);
    run_each(team, self->rank, self->size, 100000, 1);
    count = take_all(pool, blocks);
    run_mix(self, team, 30, 600000);
    check_and_free(blocks, count);
    MUST(lmngr_destroy(pool));
}

static void collectives_complete_while_the_application_holds_every_block(void)
{
    set_option("LMNGR_SHM_COPY", "staged");
    job_run(&(struct job){.ranks = 3}, hold_every_block);
    job_run(&(struct job){.ranks = 4, .layout.nodes = "2"}, hold_every_block);
}

/* The pool is shared with peers, so they map these buffers instead of staging them. */
static void send_from_blocks(struct rank *self)
{
    enum { INTS = 20000, BLOCKS = 40 };
    lmngr_pool *pool =
        make_pool(self, (lmngr_params){.block_size = INTS * sizeof(int), .list_size = 1, .max_list_size = 48});
    lmcoll_team *team = rank_join(self);
    lmngr_block *blocks[BLOCKS];
    MUST(lmngr_alloc_bulk(pool, blocks, BLOCKS));
    for (int pass = 0; pass < 100; pass++) {
        int *in = lmngr_block_addr(blocks[pass % BLOCKS]), *out = lmngr_block_addr(blocks[(pass + 7) % BLOCKS]);
        for (int i = 0; i < INTS; i++)
            in[i] = i + pass * self->rank;
        MUST(lmcoll_allreduce(team, in, out, INTS, LMCOLL_INT32, LMCOLL_SUM));
        MUST(lmcoll_bcast(team, in, INTS * sizeof *in, 1));
        for (int i = 0; i < INTS; i++)
            REQUIRE(out[i] == 3 * (i + pass) && in[i] == i + pass, "element %d is wrong in pass %d", i, pass);
        if (pass % 30 == 29) {
            MUST(lmngr_free_bulk(blocks, BLOCKS));
            MUST(lmngr_trim(pool, NULL));
            MUST(lmngr_alloc_bulk(pool, blocks, BLOCKS));
        }
    }
    MUST(lmngr_free_bulk(blocks, BLOCKS));
    MUST(lmcoll_team_destroy(team));
    MUST(lmngr_destroy(pool));
}

static void buffers_may_be_blocks_of_a_pool_that_grows_and_shrinks(void)
{
    job_run(&(struct job){.ranks = 3}, send_from_blocks);
}

/* Messages of teams that lose their blocks are still unread, since rank 1 comes late. */
static void compete_for_blocks(struct rank *self)
{
    enum { TEAMS = 6 };
    lmngr_pool *pool = make_pool(self, (lmngr_params){.list_size = 4});
    lmcoll_team *teams[TEAMS] = {rank_join(self), rank_join(self)};
    for (int i = 2; i < TEAMS; i++)
        teams[i] = rank_subteam(self, teams[i % 2], self->world.ranks, self->size);
    uint64_t seed = self->job->seed;
    for (int round = 0; round < 300; round++) {
        struct shape shape = shape_of_bytes(LMCOLL_BCAST, self->size, 4097 + draw(&seed, 60000));
        if (self->rank == 1 && one_in(&self->seed, 8))
            usleep(500);
        trial_run(teams[draw(&seed, TEAMS)], &shape, self->rank, 1);
    }
    for (int i = 0; i < TEAMS; i++)
        MUST(lmcoll_team_destroy(teams[i]));
    MUST(lmngr_destroy(pool));
}

static void teams_share_a_few_blocks(void)
{
    set_option("LMNGR_SHM_COPY", "staged");
    job_run(&(struct job){.ranks = 3}, compete_for_blocks);
}

int main(int argc, char **argv)
{
    static const struct test_case cases[] = {
        CASE(any_pool_will_do), CASE(collectives_complete_while_the_application_holds_every_block),
        CASE(buffers_may_be_blocks_of_a_pool_that_grows_and_shrinks), CASE(teams_share_a_few_blocks)};
    return run_cases(argc, argv, cases, COUNT(cases));
}
