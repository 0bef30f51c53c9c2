/* The names of a team's sockets, which every process can list, do not open its shared memory. */
#include "harness/cases.h"

#include "bcol/shm/state.h"
#include "coll/team/team.h"
#include <inttypes.h>

static bool is_listed(uint64_t word)
{
    char text[20];
    snprintf(text, sizeof text, "%" PRIx64, word);
    FILE *sockets = fopen("/proc/net/unix", "r");
    REQUIRE(sockets, "cannot list the unix sockets");
    bool found = false;
    for (char line[512]; !found && fgets(line, sizeof line, sockets);)
        found = strstr(line, text) != NULL;
    fclose(sockets);
    return found;
}

static void require_secret(const lmngr_shm_key *key)
{
    REQUIRE(!is_listed(key->owner[1]) && !is_listed(key->id), "a secret is in the list of unix sockets");
    void *at = NULL;
    for (uint64_t id = 1; id <= 4; id++) {
        const lmngr_shm_key counted = {{key->owner[0], key->owner[1]}, id, key->len};
        REQUIRE(lmngr_shm_attach(&counted, &at) == LMNGR_ERR_PEER, "a key with the id %" PRIu64 " was let in", id);
    }
    MUST(lmngr_shm_attach(key, &at));
    MUST(lmngr_shm_detach(key, at));
}

static void use_only_what_is_listed(struct rank *self)
{
    lmcoll_team *team = rank_join(self);
    const struct shm_peer *peer = ((struct shm_port *)team->routes.within_node)->members[!self->rank].peer;
    /* The list may skip a line while other sockets come and go. */
    for (int tries = 0; !is_listed(peer->process.address.key.owner[0]); tries++)
        REQUIRE(tries < 100, "the peer's socket is not in the list, so this test shows nothing");
    require_secret(&peer->process.address.key);
    require_secret(&peer->blocks_key);
    rank_meet(self);
    MUST(lmcoll_team_destroy(team));
}

static void the_segment_and_the_pools_need_a_secret_that_is_not_listed(void)
{
    job_run(&(struct job){.ranks = 2}, use_only_what_is_listed);
}

int main(int argc, char **argv)
{
    static const struct test_case cases[] = {CASE(the_segment_and_the_pools_need_a_secret_that_is_not_listed)};
    return run_cases(argc, argv, cases, COUNT(cases));
}
