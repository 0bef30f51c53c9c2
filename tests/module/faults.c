/* A module that refuses, fails or breaks the rules gives a clear error or is passed over, on all ranks alike. */
#include "probe.h"

#include <errno.h>

enum { ALL_RANKS = -1 };

/* Ranks 0 and 2 lead their nodes. */
static const struct job two_nodes = {.ranks = 4, .layout.nodes = "2"};
static const int culprits[] = {2, ALL_RANKS};

struct injury {
    struct fault fault;
    lmngr_status status; /* that the program sees */
    const char *words;
};

static void injure(struct probe *probe, const struct rank *self, int culprit, struct fault fault)
{
    probe->fault = culprit == ALL_RANKS || culprit == self->rank ? fault : (struct fault){0};
    /* An older error must not pass for the module's reason. */
    lmcoll_module_error(LMNGR_ERR_ARG, "stale");
}

static void use(struct rank *self, lmcoll_team *team)
{
    const struct shape shape = shape_of_bytes(LMCOLL_ALLREDUCE, self->size, 100);
    trial_run(team, &shape, self->rank, 1);
}

static void require_alike(struct rank *self, const char *text)
{
    char own[512] = {0}, all[PROBE_RANKS][sizeof own];
    snprintf(own, sizeof own, "%s", text);
    circle_allgather(&self->world, own, all, sizeof own);
    REQUIRE(strcmp(own, all[0]) == 0, "rank 0 has \"%s\", and this rank \"%s\"", all[0], own);
}

static void with_a_bad_start(struct rank *self)
{
    static const struct injury injuries[] = {
        {{OPEN, LMNGR_ERR_UNSUPPORTED, false}, LMNGR_OK, "a cable is loose"},
        {{OPEN, LMNGR_ERR_SYSTEM, true}, LMNGR_OK, "no reason"},
        {{OPEN, LMNGR_PENDING, false}, LMNGR_OK, "probe is faulty: open gave 1"},
        {{OPEN, -256, false}, LMNGR_OK, "probe is faulty: open gave -256"},
        {{OPEN, LMNGR_OK, true}, LMNGR_OK, "probe is faulty: open gave no endpoint"},
        {{JOIN, LMNGR_ERR_PEER, false}, LMNGR_OK, "a cable is loose"},
        {{JOIN, LMNGR_ERR_TIMEOUT, true}, LMNGR_OK, "no reason"},
        {{JOIN, -256, false}, LMNGR_OK, "probe is faulty: join gave -256"},
        {{JOIN, ECONNRESET, false}, LMNGR_OK, "probe is faulty: join gave"}};
    struct probe *probe = probe_register("probe", 50, MESSAGES | OPERATIONS);
    for (size_t i = 0; i < 2 * COUNT(injuries); i++) {
        injure(probe, self, culprits[i % 2], injuries[i / 2].fault);
        lmcoll_team *team = rank_join(self);
        require_transports(team, "shm,p2p");
        require_note(team, i % 2 ? "no probe: rank 0: " : "no probe: rank 2: ", true);
        require_note(team, injuries[i / 2].words, true);
        REQUIRE(probe->objects == 0, "its endpoint is still open");
        use(self, team);
        MUST(lmcoll_team_destroy(team));
    }
    self->params.p2p = NULL;
    injure(probe, self, 2, injuries[0].fault);
    MUST_FAIL(lmcoll_team_create(&self->params, &(lmcoll_team *){NULL}), LMNGR_ERR_UNSUPPORTED, "a cable is loose");
}

static void a_module_that_cannot_start_is_passed_over(void)
{
    probe_job(two_nodes, with_a_bad_start);
}

/* Odd ranks post their team, and wait for that. A NULL parent asks for a first team. */
static lmngr_status create(struct rank *self, lmcoll_team *parent, lmcoll_team **team)
{
    if (self->rank % 2 == 0)
        return parent ? lmcoll_team_create_subset(parent, self->world.ranks, self->size, &self->bootstrap, team)
                      : lmcoll_team_create(&self->params, team);
    MUST(parent ? lmcoll_team_post_subset(parent, self->world.ranks, self->size, &self->bootstrap, team)
                : lmcoll_team_post(&self->params, team));
    lmngr_status status;
    while ((status = lmcoll_team_test(*team)) == LMNGR_PENDING)
        usleep(50);
    return status;
}

static void fail_creation(struct rank *self, lmcoll_team *parent, const struct injury *injury)
{
    lmcoll_team *team = NULL;
    MUST_FAIL(create(self, parent, &team), injury->status, injury->words);
    require_alike(self, lmngr_last_error());
    if (team)
        MUST(lmcoll_team_destroy(team));
}

static void with_a_bad_creation(struct rank *self)
{
    static const struct injury injuries[] = {
        {{OPEN, LMNGR_ERR_ARG, false}, LMNGR_ERR_ARG, "probe failed in open: a cable is loose"},
        {{JOIN, LMNGR_ERR_ARG, false}, LMNGR_ERR_ARG, "probe failed in join: a cable is loose"},
        {{PORT_OPEN, LMNGR_ERR_LIMIT, false}, LMNGR_ERR_LIMIT, "probe failed in port_open: a cable is loose"},
        {{PORT_OPEN, LMNGR_ERR_UNSUPPORTED, true}, LMNGR_ERR_UNSUPPORTED, "no reason"},
        {{PORT_OPEN, -256, false}, LMNGR_ERR_SYSTEM, "probe is faulty: port_open gave -256"},
        {{PORT_OPEN, LMNGR_OK, true}, LMNGR_ERR_SYSTEM, "probe is faulty: port_open gave no port"},
        {{PORT_JOIN, LMNGR_ERR_PEER, false}, LMNGR_ERR_PEER, "probe failed in port_join: a cable is loose"},
        {{PORT_JOIN, LMNGR_ERR_NOMEM, true}, LMNGR_ERR_NOMEM, "no reason"},
        {{PORT_JOIN, LMNGR_PENDING, false}, LMNGR_ERR_SYSTEM, "probe is faulty: port_join gave 1"},
        {{GROUP_OPEN, LMNGR_ERR_NOMEM, false}, LMNGR_ERR_NOMEM, "probe failed in group_open: a cable is loose"},
        {{GROUP_OPEN, LMNGR_ERR_SYSTEM, true}, LMNGR_ERR_SYSTEM, "no reason"},
        {{GROUP_OPEN, LMNGR_PENDING, false}, LMNGR_ERR_SYSTEM, "probe is faulty: group_open gave 1"}};
    struct probe *probe = probe_register("probe", 50, OPERATIONS);
    lmcoll_team *parent = rank_join(self);
    size_t objects = probe->objects;
    for (const struct injury *injury = injuries; injury < injuries + COUNT(injuries); injury++) {
        for (int is_subteam = 0; is_subteam <= (injury->fault.callback > JOIN); is_subteam++) {
            injure(probe, self, (int)self->job->seed - 1, injury->fault);
            fail_creation(self, is_subteam ? parent : NULL, injury);
            REQUIRE(probe->objects == objects, "the failed team left %zu objects", probe->objects - objects);
        }
        use(self, parent);
    }
    probe->fault = (struct fault){0};
    lmcoll_team *team = NULL;
    MUST(create(self, parent, &team));
    use(self, team);
    MUST(lmcoll_team_destroy(team));
    MUST(lmcoll_team_destroy(parent));
}

static void a_failed_creation_fails_on_all_ranks(void)
{
    struct job job = two_nodes;
    for (size_t i = 0; i < COUNT(culprits); i++) {
        job.seed = (uint64_t)culprits[i] + 1;
        probe_job(job, with_a_bad_creation);
    }
}

/* A rank whose own part was done hears of the failure in its next call. */
static void fail_call(struct rank *self, struct probe *probe, int culprit, const struct injury *injury)
{
    lmcoll_team *team = rank_join(self);
    injure(probe, self, culprit, injury->fault);
    char vector[100] = {0};
    lmngr_status status = lmcoll_allreduce(team, LMCOLL_IN_PLACE, vector, sizeof vector, LMCOLL_BYTE, LMCOLL_SUM);
    if (status == LMNGR_OK && self->rank != culprit)
        status = lmcoll_barrier(team);
    if (self->rank == culprit)
        MUST_FAIL(status, injury->status, injury->words);
    else if (culprit != ALL_RANKS)
        MUST_FAIL(status, LMNGR_ERR_PEER, "rank 2 gave up");
    REQUIRE(status < 0 && lmcoll_barrier(team) == status, "the team goes on");
    MUST(lmcoll_team_destroy(team));
    probe->fault = (struct fault){0};
}

/* Peers look for news only every 100 ms, so only the first injury hits all ranks too. */
static void fail_calls(struct rank *self, struct probe *probe, const struct injury *injuries, size_t count)
{
    for (size_t i = 0; i < count; i++)
        fail_call(self, probe, 2, &injuries[i]);
    fail_call(self, probe, ALL_RANKS, &injuries[0]);
}

static void with_bad_messages(struct rank *self)
{
    static const struct injury injuries[] = {
        {{SEND, LMNGR_ERR_SYSTEM, false}, LMNGR_ERR_SYSTEM, "probe failed in send: a cable is loose"},
        {{SEND, EIO, false}, LMNGR_ERR_SYSTEM, "probe is faulty: send gave 5"},
        {{LINK_OPEN, LMNGR_ERR_ARG, false}, LMNGR_ERR_PEER, "probe failed in link_open: a cable is loose"},
        {{LINK_OPEN, LMNGR_OK, true}, LMNGR_ERR_SYSTEM, "probe is faulty: link_open gave no link"},
        {{PEEK, LMNGR_ERR_MISMATCH, false}, LMNGR_ERR_PEER, "probe failed in peek: a cable is loose"},
        {{PEEK, LMNGR_OK, true}, LMNGR_ERR_PEER, "probe lent 65 bytes"},
        {{RELEASE, LMNGR_PENDING, false}, LMNGR_ERR_SYSTEM, "probe is faulty: release gave 1"}};
    fail_calls(self, probe_register("probe", 50, MESSAGES), injuries, COUNT(injuries));
}

static void a_failed_message_ends_the_team(void)
{
    probe_job((struct job){.ranks = 3, .layout.nodes = "1"}, with_bad_messages);
}

static void with_bad_operations(struct rank *self)
{
    static const struct injury injuries[] = {
        {{OPERATION, LMNGR_ERR_TRUNCATED, false}, LMNGR_ERR_PEER, "probe failed in an operation: a cable is loose"},
        {{OPERATION, EIO, false}, LMNGR_ERR_SYSTEM, "probe is faulty: an operation gave 5"}};
    struct probe *probe = probe_register("probe", 110, MESSAGES | OPERATIONS);
    probe->levels = self->job->layout.nodes ? BIT(LEVEL_NETWORK) : BIT(LEVEL_NODE);
    fail_calls(self, probe, injuries, COUNT(injuries));
}

static void a_failed_operation_ends_the_team(void)
{
    probe_job((struct job){.ranks = 3}, with_bad_operations);
    probe_job(two_nodes, with_bad_operations);
}

int main(int argc, char **argv)
{
    static const struct test_case cases[] = {
        CASE(a_module_that_cannot_start_is_passed_over), CASE(a_failed_creation_fails_on_all_ranks),
        CASE(a_failed_message_ends_the_team), CASE(a_failed_operation_ends_the_team)};
    return run_cases(argc, argv, cases, COUNT(cases));
}
