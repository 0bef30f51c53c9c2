/* One rank of a job that a launcher started. */
#include "tests/coll/harness/cases.h"

#include <lmngr/pmix.h>
#include <sys/wait.h>

static void refuse_arguments(void)
{
    lmcoll_team *team = NULL;
    MUST_FAIL(lmcoll_team_create_pmix(NULL, NULL), LMNGR_ERR_ARG, "a place for the team");
    MUST_FAIL(lmcoll_team_create_pmix(&(lmcoll_team_params){0}, &team), LMNGR_ERR_ARG, "struct_size");
    MUST_FAIL(lmcoll_team_create_pmix(&(lmcoll_team_params){sizeof(lmcoll_team_params), .size = 2}, &team),
              LMNGR_ERR_ARG, "leave them zero");
    REQUIRE(!team, "a team was made");
    puts("refused 3");
}

/* Its exit must not end the parent's connection either. */
static void refuse_a_forked_child(void)
{
    pid_t child = fork();
    if (child == 0) {
        lmcoll_team *team = NULL;
        MUST_FAIL(lmcoll_team_create_pmix(NULL, &team), LMNGR_ERR_STATE, "forked child");
        exit(0);
    }
    int status = -1;
    REQUIRE(waitpid(child, &status, 0) == child && status == 0, "the child ended with %#x", status);
}

static void make_teams(void)
{
    lmcoll_team *first = NULL, *second = NULL;
    lmcoll_team_info info = {.struct_size = sizeof info};
    MUST(lmcoll_team_create_pmix(NULL, &first));
    MUST(lmcoll_team_query(first, &info));
    const char *launchers_rank = getenv("PMIX_RANK");
    REQUIRE(launchers_rank && info.rank == atoi(launchers_rank), "the rank is %d", info.rank);
    current_rank = info.rank;
    refuse_a_forked_child();

    set_option("LMNGR_RADIX", info.rank == 1 ? "none" : NULL);
    MUST_FAIL(lmcoll_team_create_pmix(NULL, &second), LMNGR_ERR_ARG, "rank 1: LMNGR_RADIX");
    set_option("LMNGR_RADIX", NULL);
    MUST(lmcoll_team_create_pmix(&(lmcoll_team_params){sizeof(lmcoll_team_params), .timeout_ms = 100000}, &second));

    run_each(first, info.rank, info.size, 100, 1);
    run_each(second, info.rank, info.size, 100000, 1);
    if (info.rank == 0)
        printf("%d ranks on %d nodes over %s\n", info.size, info.nodes, info.transports);
    MUST(lmcoll_team_destroy(first));
    MUST(lmcoll_team_destroy(second));
}

int main(int argc, char **argv)
{
    REQUIRE(argc == 2, "usage: pmix-job arguments|teams");
    if (strcmp(argv[1], "arguments") == 0)
        refuse_arguments();
    else
        make_teams();
    return 0;
}
