/* What lmngr does for a module that has less than the built-in ones: no numbered ports, no cancel, or no way to start.
 */
#include "probe.h"

static void require_sum(struct rank *self, lmcoll_team *team)
{
    int sum = 1;
    MUST(lmcoll_allreduce(team, LMCOLL_IN_PLACE, &sum, 1, LMCOLL_INT32, LMCOLL_SUM));
    REQUIRE(sum == self->size, "the sum is %d", sum);
}

/* ---- Ports with ids ---- */

static lmngr_status open_bare_port(lmcoll_endpoint *endpoint, uint32_t *id, int size, const int *ranks,
                                   const uint32_t *ids, lmcoll_port **port)
{
    (void)id, (void)size, (void)ranks, (void)ids;
    *port = allocate(1, sizeof **port);
    (*port)->endpoint = endpoint;
    return LMNGR_OK;
}

static void close_bare_port(lmcoll_port *port)
{
    free(port);
}

static lmngr_status decline(lmcoll_port *port, const lmcoll_group_setup *setup, void **group)
{
    (void)port, (void)setup, (void)group;
    return LMNGR_ERR_UNSUPPORTED;
}

static void close_bare_group(void *group)
{
    (void)group;
}

/* A probe whose ports hold nothing. */
static void register_bare(lmngr_status (*group_open)(lmcoll_port *, const lmcoll_group_setup *, void **), size_t flags)
{
    struct probe *probe = probe_create("bare", 110, OPERATIONS);
    probe->module.flags = flags;
    probe->module.port_open = open_bare_port;
    probe->module.port_close = close_bare_port;
    probe->module.port_join = NULL;
    probe->module.fail = NULL;
    probe->module.group_open = group_open;
    probe->module.group_close = close_bare_group;
    MUST(lmcoll_module_register(&probe->module));
}

static lmngr_status duplicate(struct rank *self, lmcoll_team *world, lmcoll_team **team)
{
    return lmcoll_team_create_subset(world, self->world.ranks, self->size, &self->bootstrap, team);
}

static void make_too_many_subteams(struct rank *self)
{
    enum { MOST_TEAMS = 1 << LMCOLL_PORT_INDEX_BITS };
    static lmcoll_team *teams[MOST_TEAMS];
    register_bare(decline, 0);
    lmcoll_team *world = rank_join(self);
    MUST_FAIL(lmcoll_team_derive(world, self->world.ranks, self->size, 0, teams), LMNGR_ERR_UNSUPPORTED,
              "lmcoll_team_create_subset");
    for (int i = 1; i < MOST_TEAMS; i++)
        MUST(duplicate(self, world, &teams[i]));
    MUST_FAIL(duplicate(self, world, &teams[0]), LMNGR_ERR_LIMIT, "destroy some");
    MUST(lmcoll_team_destroy(teams[1]));
    MUST(duplicate(self, world, &teams[1]));
    require_sum(self, teams[1]);
    for (int i = 1; i < MOST_TEAMS; i++)
        MUST(lmcoll_team_destroy(teams[i]));
    MUST(lmcoll_team_destroy(world));
}

static void its_teams_need_an_exchange_and_one_too_many_is_refused(void)
{
    probe_job((struct job){.ranks = 2, .limit_s = JOB_LIMIT_S}, make_too_many_subteams);
}

/* ---- Offers for collectives whose ranks' lengths may differ ---- */

static lmngr_status run_nothing(void *group, lmcoll_task *task)
{
    (void)group;
    fail_at(__FILE__, __LINE__, "the module got a task of collective %d, which its other members may not",
            task->collective);
}

static const lmcoll_collective uneven[] = {LMCOLL_GATHERV, LMCOLL_SCATTERV, LMCOLL_ALLTOALLV,
                                           LMCOLL_GATHER,  LMCOLL_SCATTER,  LMCOLL_ALLTOALL};

static lmngr_status offer_uneven(lmcoll_port *port, const lmcoll_group_setup *setup, void **group)
{
    for (size_t i = 0; i < COUNT(uneven); i++)
        setup->operations[uneven[i]] = (lmcoll_operation){.run = run_nothing, .max_len = 4 * KIB};
    *group = port;
    return LMNGR_OK;
}

static void gather_long_and_short(struct rank *self)
{
    static const size_t counts[] = {8192, 8};
    static char in[8192], out[8200];
    register_bare(offer_uneven, LMCOLL_MODULE_ENVELOPES);
    lmcoll_team *team = rank_join(self);
    memset(in, self->rank + 1, sizeof in);
    const lmcoll_args args = {sizeof args,
                              LMCOLL_GATHERV,
                              0,
                              in,
                              out,
                              counts[self->rank],
                              .recv_counts = counts,
                              .recv_displs = (const ptrdiff_t[]){0, 8192}};
    MUST(lmcoll_run(team, &args));
    REQUIRE(self->rank == 1 || (out[8191] == 1 && out[8192] == 2 && out[8199] == 2), "the blocks are wrong");
    for (size_t i = 0; i < COUNT(uneven); i++) {
        const struct shape shape = shape_of_bytes(uneven[i], self->size, 100);
        trial_run(team, &shape, self->rank, 1);
    }
    MUST(lmcoll_team_destroy(team));
}

static void an_offer_that_only_some_members_would_get_is_refused(void)
{
    probe_job((struct job){.ranks = 2}, gather_long_and_short);
    probe_job((struct job){.ranks = 2, .layout.nodes = "1"}, gather_long_and_short);
}

/* ---- A network that writes late ---- */

static lmcoll_module real;
static lmcoll_message stuck; /* a long receive that never ends */
static int late_writes;

static lmngr_status peek_unless_long(lmcoll_message *message, const char **bytes, size_t *len)
{
    if (message->len <= KIB)
        return real.peek(message, bytes, len);
    stuck = *message;
    memset(stuck.data, 0x5a, stuck.len);
    return LMNGR_PENDING;
}

static void write_late(void)
{
    for (size_t i = 0; i < stuck.len; i++)
        REQUIRE(stuck.data[i] == 0x5a, "byte %zu of a receive's room was used again before the module let go", i);
    memset(stuck.data, 0xa5, stuck.len);
    stuck.len = 0;
    late_writes++;
}

static void cancel_late(lmcoll_message *message)
{
    if (stuck.len > 0 && message->data == stuck.data)
        write_late();
}

static void close_link_late(lmcoll_link *link)
{
    if (stuck.len > 0 && link == stuck.link)
        write_late();
    real.link_close(link);
}

/* In place, the peer's operand lands in lmngr's scratch. Another team then needs scratch of the same kind. */
static void fail_with_scratch_lent(struct rank *self)
{
    static char vector[12000];
    struct probe *network = probe_create("network", 50, MESSAGES);
    real = network->module;
    network->module.peek = peek_unless_long;
    network->module.cancel = self->job->seed ? cancel_late : NULL;
    network->module.link_close = close_link_late;
    MUST(lmcoll_module_register(&network->module));
    lmcoll_team *world = rank_join(self), *team = rank_subteam(self, world, self->world.ranks, 2);
    const lmcoll_args args = {sizeof args, LMCOLL_ALLREDUCE, 0, LMCOLL_IN_PLACE, vector, .count = sizeof vector};
    lmcoll_request *request;
    MUST(lmcoll_post(team, &args, &request));
    while (stuck.len == 0)
        MUST_FAIL(lmcoll_request_wait_for(request, 1), LMNGR_PENDING, "");
    REQUIRE((size_t)(stuck.data - vector) >= sizeof vector, "the receive is not into scratch");
    rank_meet(self);
    MUST(lmcoll_team_abort(team, NULL));
    MUST_FAIL(lmcoll_request_wait(request), LMNGR_ERR_ABORTED, "");
    MUST(lmcoll_request_free(request));
    REQUIRE(late_writes == (int)self->job->seed, "the call ended before the module's cancel");
    MUST(lmcoll_allreduce(world, LMCOLL_IN_PLACE, vector, KIB, LMCOLL_BYTE, LMCOLL_SUM));
    MUST(lmcoll_team_destroy(team));
    REQUIRE(late_writes == 1, "the module never let go");
    MUST(lmcoll_team_destroy(world));
}

static void scratch_outlasts_the_cancel_or_without_one_the_link(void)
{
    set_option("LMNGR_ALGORITHM", "allreduce:ring");
    for (uint64_t has_cancel = 0; has_cancel < 2; has_cancel++)
        probe_job((struct job){.ranks = 2, .layout.nodes = "1", .seed = has_cancel}, fail_with_scratch_lent);
}

/* ---- Networks that do not work ---- */

static void fall_through_networks(struct rank *self)
{
    struct probe *first = probe_register("first", 90, MESSAGES), *second = probe_register("second", 80, MESSAGES);
    struct probe *third = probe_register("third", 70, MESSAGES), *last = probe_register("last", 65, MESSAGES);
    first->fault = (struct fault){self->rank == 1 ? OPEN : NOWHERE, LMNGR_ERR_NOMEM, false};
    second->fault = (struct fault){self->rank == 2 ? JOIN : NOWHERE, LMNGR_ERR_TIMEOUT, false};
    lmcoll_team *team = rank_join(self);
    require_transports(team, "third");
    require_note(team, "no first: rank 1", true);
    require_note(team, "no second: rank 2", true);
    require_sum(self, team);
    REQUIRE(third->sends > 0 && last->opens == 0, "the wrong network was used");
    MUST(lmcoll_team_destroy(team));
}

static void one_that_cannot_start_or_join_gives_way_on_all_ranks(void)
{
    probe_job((struct job){.ranks = 3, .layout.nodes = "1"}, fall_through_networks);
}

static bool never_drained(lmcoll_endpoint *endpoint)
{
    (void)endpoint;
    return false;
}

static void destroy_undrained(struct rank *self)
{
    struct probe *network = probe_create("network", 50, MESSAGES);
    network->module.drained = never_drained;
    MUST(lmcoll_module_register(&network->module));
    lmcoll_team *team = rank_join(self);
    MUST(lmcoll_team_set_timeout(team, 50));
    double start = seconds_now();
    MUST(lmcoll_team_destroy(team));
    REQUIRE(seconds_now() - start >= 0.05, "it did not wait for the module");
}

static void one_that_never_drains_is_closed_at_the_timeout(void)
{
    probe_job((struct job){.ranks = 2, .layout.nodes = "1"}, destroy_undrained);
}

int main(int argc, char **argv)
{
    static const struct test_case cases[] = {CASE(its_teams_need_an_exchange_and_one_too_many_is_refused),
                                             CASE(an_offer_that_only_some_members_would_get_is_refused),
                                             CASE(scratch_outlasts_the_cancel_or_without_one_the_link),
                                             CASE(one_that_cannot_start_or_join_gives_way_on_all_ranks),
                                             CASE(one_that_never_drains_is_closed_at_the_timeout)};
    return run_cases(argc, argv, cases, COUNT(cases));
}
