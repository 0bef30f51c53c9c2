/* Uses a pool, a cache and a team, as C or as C++. */
#include <lmngr/coll.h>
#include <lmngr/lmngr.h>
#include <lmngr/rcache.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void must(lmngr_status status)
{
    if (status != LMNGR_OK) {
        fprintf(stderr, "%s\n", lmngr_last_error());
        exit(EXIT_FAILURE);
    }
}

int main(void)
{
    lmngr_pool *pool;
    lmngr_block *block;
    must(lmngr_create(NULL, &pool));
    must(lmngr_alloc(pool, &block));
    int *values = (int *)lmngr_block_addr(block);

    lmngr_rcache *cache;
    must(lmngr_rcache_create(NULL, &cache));
    must(lmngr_rcache_destroy(cache));

    lmcoll_team *team;
    lmcoll_team_params params;
    memset(&params, 0, sizeof params);
    params.struct_size = sizeof params;
    params.size = 1;
    must(lmcoll_team_create(&params, &team));
    values[0] = 42;
    must(lmcoll_allreduce(team, &values[0], &values[1], 1, LMCOLL_INT32, LMCOLL_SUM));
    printf("sum %d\n", values[1]);

    must(lmcoll_team_destroy(team));
    must(lmngr_free(block));
    must(lmngr_destroy(pool));
    return EXIT_SUCCESS;
}
