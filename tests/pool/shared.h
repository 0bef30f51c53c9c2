/* A pool with a shared-memory context and one lent block, and the key that reaches it. */
#ifndef POOL_SHARED_H
#define POOL_SHARED_H

#include "tests/pool/support.h"
#include <lmngr/shm.h>

struct shared {
    lmngr_pool *pool;
    lmngr_nc *nc;
    lmngr_block *block;
    char *bytes;
    lmngr_shm_key key;
    size_t offset;
};

static inline struct shared share(const lmngr_params *params)
{
    struct shared shared = {.pool = make_pool(params)};
    OK(lmngr_nc_create_shm(&shared.nc));
    OK(lmngr_append_nc(shared.pool, shared.nc));
    shared.bytes = lmngr_block_addr(shared.block = take(shared.pool));
    OK(lmngr_shm_find(shared.bytes, lmngr_block_size(shared.block), &shared.key, &shared.offset));
    return shared;
}

static inline void unshare_pool(const struct shared *shared)
{
    OK(lmngr_free(shared->block));
    OK(lmngr_destroy(shared->pool));
    OK(lmngr_nc_destroy(shared->nc));
}

/* Takes a struct shared, and adds one to its block's first byte through a mapping of its own. */
static inline void increment_as_peer(void *arg)
{
    const struct shared *shared = arg;
    void *view;
    CHECK(lmngr_shm_owner_alive(&shared->key));
    OK(lmngr_shm_attach(&shared->key, &view));
    ((char *)view)[shared->offset]++;
    OK(lmngr_shm_detach(&shared->key, view));
}

/* A client of this test's own owner that makes none of the library's checks and asks for `id`, or for nothing if 0. */
int connect_by_hand(const lmngr_shm_key *key, uint64_t id);

#endif
