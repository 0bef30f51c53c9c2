/* The module of examples/module, which LMNGR_MODULES names, beyond what its demo shows. */
#include "probe.h"

#include "examples/module/switch.h"
#include <lmngr/lmngr.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>

static const struct job three_nodes = {.ranks = 4, .layout.nodes = "2,1,1"};
static pid_t device;

static void run_with_switch(struct job job, rank_body *body)
{
    char folder[] = "/tmp/switch-XXXXXX";
    REQUIRE(mkdtemp(folder), "cannot make a folder");
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s/socket", folder);
    set_option("SWITCH_SOCKET", address.sun_path);
    int listener = socket(AF_UNIX, SOCK_SEQPACKET, 0);
    REQUIRE(bind(listener, (struct sockaddr *)&address, sizeof address) == 0 && listen(listener, SOMAXCONN) == 0 &&
                (device = fork()) >= 0,
            "cannot start the switch");
    if (device == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        switch_serve(listener);
    }
    close(listener);
    probe_job(job, body);
    kill(device, SIGKILL);
    waitpid(device, NULL, 0);
    unlink(address.sun_path);
    rmdir(folder);
}

static void sum(struct rank *self, lmcoll_team *team, lmcoll_type type, size_t count)
{
    const struct shape shape = {.collective = LMCOLL_ALLREDUCE,
                                .ranks = self->size,
                                .element = {type, LMCOLL_SUM, 8, BUILT_IN},
                                .count = count};
    trial_run(team, &shape, self->rank, 1);
}

static void with_the_mix(struct rank *self)
{
    lmcoll_team *team = rank_join(self);
    sum(self, team, LMCOLL_DOUBLE, 1);
    sum(self, team, LMCOLL_INT64, 8192);
    sum(self, team, LMCOLL_INT64, 8193);
    require_note(team, self->rank == 1 ? "switch: 0 sums" : "switch: 2 sums", true);
    lmcoll_team *reversed = rank_subteam(self, team, (const int[]){3, 2, 1, 0}, 4);
    int64_t value = self->rank;
    MUST(lmcoll_allreduce(reversed, LMCOLL_IN_PLACE, &value, 1, LMCOLL_INT64, LMCOLL_SUM));
    REQUIRE(value == 6, "the sum is %lld", (long long)value);
    require_note(team,
                 self->rank == 1   ? "switch: 1 sums"
                 : self->rank == 0 ? "switch: 2 sums"
                                   : "switch: 3 sums",
                 true);
    MUST(lmcoll_team_destroy(reversed));
    run_mix(self, team, 32, 100000);
}

static void it_sums_for_teams_and_subteams(void)
{
    run_with_switch(three_nodes, with_the_mix);
}

/* Rank 2 holds all of its pool, beyond the team's end. */
static void with_a_lent_pool(struct rank *self)
{
    lmngr_pool *pool;
    lmngr_block *block = NULL;
    MUST(lmngr_create(&(lmngr_params){.struct_size = sizeof(lmngr_params), .list_size = 1}, &pool));
    self->params.pool = pool;
    lmcoll_team *team = rank_join(self);
    sum(self, team, LMCOLL_DOUBLE, 10);
    require_transports(team, "shm,switch,p2p");
    MUST(lmcoll_team_destroy(team));

    if (self->rank == 2)
        MUST(lmngr_alloc(pool, &block));
    team = rank_join(self);
    sum(self, team, LMCOLL_DOUBLE, 10);
    require_transports(team, "shm,p2p");
    MUST(lmcoll_team_destroy(team));
    if (block)
        MUST(lmngr_free(block));
    lmngr_pool_info info = {.struct_size = sizeof info};
    MUST(lmngr_query(pool, &info));
    REQUIRE(info.contexts == 0 && info.lent == 0, "the pool has %zu contexts, %zu lent", info.contexts, info.lent);
    MUST(lmngr_destroy(pool));
}

static void it_declines_without_a_block_and_leaves_the_pool_as_it_was(void)
{
    run_with_switch(three_nodes, with_a_lent_pool);
}

static void without_a_switch(struct rank *self)
{
    for (int i = 0; i < 2; i++) {
        if (self->rank == 3)
            set_option("SWITCH_SOCKET", i ? "/dev/null/socket" : NULL);
        lmcoll_team *team = rank_join(self);
        require_note(team, "no switch: rank 3: ", true);
        require_note(team, i ? "Not a directory" : "set SWITCH_SOCKET", true);
        sum(self, team, LMCOLL_DOUBLE, 10);
        MUST(lmcoll_team_destroy(team));
    }
}

static void it_is_passed_over_if_a_rank_has_no_switch(void)
{
    run_with_switch(three_nodes, without_a_switch);
}

enum mishap { RANK_DIES, RANK_ABORTS, SWITCH_DIES, MISHAPS };

static void with_a_mishap(struct rank *self)
{
    enum mishap mishap = (enum mishap)self->job->seed;
    lmcoll_team *team = rank_join(self);
    sum(self, team, LMCOLL_DOUBLE, 10);
    rank_meet(self);
    if (self->rank == 3 && mishap == RANK_ABORTS)
        MUST(lmcoll_team_abort(team, NULL));
    else if (self->rank == 3)
        kill(mishap == RANK_DIES ? getpid() : device, SIGKILL);
    /* The switch may yet answer once. */
    lmngr_status status = LMNGR_OK;
    for (double value = 0; status == LMNGR_OK && (self->rank != 3 || mishap != RANK_ABORTS);)
        if ((status = lmcoll_allreduce(team, LMCOLL_IN_PLACE, &value, 1, LMCOLL_DOUBLE, LMCOLL_SUM)) != LMNGR_OK)
            MUST_FAIL(status, self->rank == 1 ? LMNGR_ERR_PEER : LMNGR_ERR_SYSTEM,
                      self->rank == 1 ? "rank 0 gave up" : "a member or the switch has failed");
    if (mishap == RANK_ABORTS)
        rank_meet(self);
    MUST(lmcoll_team_destroy(team));
}

static void a_lost_member_or_switch_fails_all_ranks(void)
{
    struct job job = three_nodes;
    job.may_die = 1 << 3;
    for (job.seed = 0; job.seed < MISHAPS; job.seed++)
        run_with_switch(job, with_a_mishap);
}

int main(int argc, char **argv)
{
    static const struct test_case cases[] = {
        CASE(it_sums_for_teams_and_subteams), CASE(it_declines_without_a_block_and_leaves_the_pool_as_it_was),
        CASE(it_is_passed_over_if_a_rank_has_no_switch), CASE(a_lost_member_or_switch_fails_all_ranks)};
    return run_cases(argc, argv, cases, COUNT(cases));
}
