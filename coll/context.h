/* What a first team and all its subteams share: settings, the pool and the transports. */
#ifndef COLL_CONTEXT_H
#define COLL_CONTEXT_H

#include "bcol/reduce/reduce.h"
#include "bcol/shm/shm.h"
#include "coll/exchange.h"
#include "coll/location.h"
#include "coll/settings.h"
#include <pthread.h>
#include <stdatomic.h>

enum { COLL_PORT_INDICES = 1 << LMCOLL_PORT_INDEX_BITS, COLL_NOTES_BYTES = 2048 };

struct coll_context {
    /* Constant once the first team exists. */
    int rank, size;
    struct coll_settings settings;
    const struct bcol_kernels *kernels;
    struct coll_location *locations; /* by rank */
    lmcoll_place *places;
    size_t flags;
    bool crowded; /* ranks outnumber the cores that this one may use */
    lmngr_pool *pool;
    bool owns_pool;
    size_t block_size;
    lmcoll_p2p p2p;
    void (*progress)(void *arg);
    void *progress_arg;
    struct shm_endpoint *shm; /* NULL if this rank is alone on its node */
    lmcoll_endpoint *network; /* NULL if there is one node */
    char notes[COLL_NOTES_BYTES];

    atomic_size_t teams;
    _Atomic(void *) idle_scratch; /* kept from the last long collective for the next */

    pthread_mutex_t lock; /* guards the ports' ids */
    uint64_t taken_indices[COLL_PORT_INDICES / 64];
    uint32_t generation;
};

/* Collective over the exchange: all ranks succeed or fail. The caller holds the new context once. */
lmngr_status coll_context_create(const lmcoll_team_params *params, struct coll_exchange *exchange,
                                 struct coll_context **created);

void coll_context_hold(struct coll_context *context);
void coll_context_drop(struct coll_context *context);

lmngr_status coll_take_port_id(struct coll_context *context, uint32_t *id);
void coll_return_port_id(struct coll_context *context, uint32_t id);

#endif
