/* Jobs whose wire is cut for a while. They mostly sleep, so several run side by side, beside a rank that cuts it. */
#include "tests/verbs/job.h"

enum { JOB_RANKS = 4, LONG_COUNT = 30000 };
enum { WHOLE, CUT, MENDING, MENDED };

static struct job *all;

static void await_wire(int state)
{
    while (all->wire < state)
        nap(20);
}

static lmcoll_team *ready_team(void)
{
    lmcoll_team *team;
    CHECK(create_team("abab", &team) == LMNGR_OK && sum(team, 1) == LMNGR_OK);
    barrier();
    all->flag++;
    return team;
}

static void finish_after_the_outage(lmcoll_team *team)
{
    CHECK(sum(team, LONG_COUNT) == LMNGR_OK && all->wire >= MENDING);
    CHECK(sum(team, 1) == LMNGR_OK && lmcoll_team_destroy(team) == LMNGR_OK);
}

/* The cut falls into whichever is under way, and the last is held back until it has. */
static void during_a_collective(void)
{
    lmcoll_team *team = ready_team();
    for (int cut = 0; !cut;) {
        cut = all->wire >= CUT;
        CHECK(sum(team, LONG_COUNT) == LMNGR_OK);
        CHECK(lmcoll_allreduce(team, LMCOLL_IN_PLACE, &cut, 1, LMCOLL_INT32, LMCOLL_MAX) == LMNGR_OK);
    }
    finish_after_the_outage(team);
}

static void between_two_collectives(void)
{
    lmcoll_team *team = ready_team();
    await_wire(MENDED);
    finish_after_the_outage(team);
}

static void while_ranks_first_connect(void)
{
    static char out[JOB_RANKS][40000], in[JOB_RANKS][sizeof *out];
    lmcoll_team *team = ready_team();
    for (int to = 0; to < size; to++)
        fill(out[to], sizeof *out, (size_t)size * (size_t)rank + (size_t)to);
    await_wire(CUT);
    CHECK(lmcoll_alltoall(team, out, in, sizeof *out) == LMNGR_OK);
    for (int from = 0; from < size; from++)
        CHECK(holds(in[from], sizeof *in, (size_t)size * (size_t)from + (size_t)rank));
    finish_after_the_outage(team);
}

static void idle_under_a_launcher_beyond_the_timeout(void)
{
    setenv("LMNGR_VERBS_TIMEOUT", "2", 1);
    team_flags = LMCOLL_TEAM_WATCHED;
    between_two_collectives();
}

static void beyond_the_timeout(void)
{
    setenv("LMNGR_VERBS_TIMEOUT", "2", 1);
    team_flags = LMCOLL_TEAM_WATCHED;
    lmcoll_team *team = ready_team();
    await_wire(CUT);
    CHECK(sum(team, 1) == LMNGR_ERR_PEER);
    double waited = (double)(lmi_now_ns() - all->moment) / 1e9;
    if (rank == 0)
        printf("  with a timeout of 2 s, after %.1f s: %s\n", waited, lmngr_last_error());
    CHECK(waited > 1.9);
    job->flag += strstr(lmngr_last_error(), "the network is down") && strstr(lmngr_last_error(), "LMNGR_VERBS_TIMEOUT");
    await_flag(1);
    all->failures++;
    CHECK(lmcoll_team_destroy(team) == LMNGR_OK);
}

static void (*const jobs[])(void) = {during_a_collective, between_two_collectives, while_ranks_first_connect,
                                     idle_under_a_launcher_beyond_the_timeout, beyond_the_timeout};

enum { RANKS = JOB_RANKS * LMI_COUNT(jobs) + 1 };

static void outage(unsigned seconds)
{
    all = job;
    if (rank < RANKS - 1) {
        jobs[split_job(JOB_RANKS)]();
        return;
    }
    await_flag(RANKS - 1);
    nap(500); /* for the last acknowledgements */
    job->moment = lmi_now_ns();
    cut_wire(true);
    job->wire = CUT;
    nap(1000 * seconds);
    while (job->failures < JOB_RANKS)
        nap(20);
    job->wire = MENDING;
    cut_wire(false);
    job->wire = MENDED;
}

static void short_outage(void)
{
    outage(6);
}

static void long_outage(void)
{
    outage(20);
}

const struct job_case outage_cases[] = {{"jobs outlast an outage of 6 s", RANKS, short_outage},
                                        {"jobs outlast an outage of 20 s", RANKS, long_outage},
                                        {0}};
