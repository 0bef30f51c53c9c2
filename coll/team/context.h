/* What a first team and all its subteams share: settings, the pool and the modules' endpoints. */
#ifndef COLL_CONTEXT_H
#define COLL_CONTEXT_H

#include "bcol/modules.h"
#include "bcol/reduce/reduce.h"
#include "coll/team/settings.h"
#include <pthread.h>
#include <stdatomic.h>

enum {
    COLL_PORT_INDICES = 1 << LMCOLL_PORT_INDEX_BITS,
    COLL_NOTES_BYTES = 2048,
    COLL_MOST_ENDPOINTS = 6,
    COLL_IDLE_SCRATCHES = 3
};

struct coll_endpoint {
    lmcoll_endpoint *endpoint;
    lmcoll_setup setup;
    uint64_t taken_indices[COLL_PORT_INDICES / 64]; /* of its ports' ids */
};

struct coll_context {
    /* Constant once the first team exists. */
    struct coll_settings settings;
    const struct bcol_kernels *kernels;
    lmcoll_setup setup; /* with the rank, the size, the places and the pool */
    lmcoll_place *places;
    bool crowded;       /* ranks outnumber the cores that this one may use */
    bool exceeds_quota; /* the same, by its cgroup's quota */
    bool owns_pool, has_thread;
    bool needs_ids; /* some module's ports have no numbers */
    size_t block_size;
    lmcoll_p2p p2p;
    void (*progress)(void *arg);
    void *progress_arg;
    char notes[COLL_NOTES_BYTES];

    /* By priority, but for a first one whose messages join a node's ranks. */
    struct coll_endpoint *endpoints[COLL_MOST_ENDPOINTS];
    int endpoint_count;
    struct coll_endpoint *within_node, *network; /* those whose messages are used; NULL if none is needed */

    atomic_size_t teams;
    _Atomic uint64_t exchanges;      /* counts those that this rank has begun, each for a new team */
    _Atomic(lmcoll_team *) given_up; /* destroyed subteams whose ports must not be used again; by next_listed */
    atomic_uint stall_warnings;
    _Atomic(void *) idle_scratch[COLL_IDLE_SCRATCHES]; /* kept from the last long collective for the next */
    _Atomic(char *) spare_records; /* lets a subteam's creation tell the others that memory has run out */

    pthread_mutex_t lock; /* guards the ports' ids */
    uint32_t generation;
};

static inline const lmcoll_module *coll_module_of(const struct coll_endpoint *endpoint)
{
    return endpoint->endpoint->module;
}

#endif
