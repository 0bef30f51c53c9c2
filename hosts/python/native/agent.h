/* The native half of lmngr.Agent, and its regions, peers and transfers. Each object holds what it was made from. */
#ifndef LMNGR_PYTHON_AGENT_H
#define LMNGR_PYTHON_AGENT_H

#include "hosts/python/native/pool.h"
#include <lmngr/transfer.h>
#include <sys/queue.h>

struct agent {
    PyObject ob_base;
    lmngr_agent *handle; /* NULL once closed */
    unsigned generation; /* of the process that made it */
    size_t users;        /* calls that use the handle without the GIL */
    /* Transfers that the program dropped unfinished. Each keeps its region open. */
    STAILQ_HEAD(, dropped) dropped;
};

struct region {
    struct lender lender;
    struct agent *agent;
    lmngr_local *handle; /* NULL once it is closed and has neither views nor users */
    struct buffer buffer;
    struct pool *pool;
    size_t users;
    bool is_writable, is_closed;
};

struct peer {
    PyObject ob_base;
    struct agent *agent;
    lmngr_peer *handle;
};

struct remote {
    PyObject ob_base;
    struct peer *peer;
    lmngr_remote *handle; /* NULL once it is closed and has no users */
    size_t users;
    bool is_closed;
};

extern PyTypeObject agent_type, region_type, peer_type, remote_type, transfer_type, notification_type;

/** Each keeps the handle from being freed until its use ends, or raises StateError if the object is closed. */
lmngr_agent *agent_use(struct agent *agent);
bool region_use(struct region *region);
void region_end_use(struct region *region);
bool remote_use(struct remote *remote);
void remote_end_use(struct remote *remote);

/* Agent's methods that make a region. */
PyObject *region_alloc(struct agent *agent, PyObject *args, PyObject *keywords);
PyObject *region_register(struct agent *agent, PyObject *args, PyObject *keywords);

/** Takes over the hold on the handle, after a failure too. */
PyObject *peer_wrap(struct agent *agent, lmngr_peer *handle);

/* Peer's methods that start a transfer. */
PyObject *transfer_put(struct peer *peer, PyObject *args, PyObject *keywords);
PyObject *transfer_get(struct peer *peer, PyObject *args, PyObject *keywords);
PyObject *transfer_notify(struct peer *peer, PyObject *payload);

/** Looks at up to `most` dropped transfers, and lets go of those that have finished. */
void transfer_collect_dropped(struct agent *agent, size_t most);

#endif
