/* The native half of lmngr.Team, and its requests. */
#ifndef LMNGR_PYTHON_TEAM_H
#define LMNGR_PYTHON_TEAM_H

#include "hosts/python/native/binding.h"
#include <lmngr/coll.h>
#include <sys/queue.h>

struct team {
    PyObject ob_base;
    lmcoll_team *handle;
    int rank, size;
    unsigned generation; /* of the process that made it */
    bool is_open;
    size_t users; /* calls that use the handle without the GIL, other than through a request */
    /* A reference to each request that may still touch its buffers, so that dropping one is safe. */
    TAILQ_HEAD(, request) in_flight;
};

/** Raises StateError if the team is closed, or belongs to a parent process. */
bool team_is_usable(const struct team *team);

lmngr_status team_abort(struct team *team, const char *reason);

/* Team's methods that start a request. */
PyObject *request_collective(struct team *team, PyObject *args);
PyObject *request_message(struct team *team, PyObject *args);

/** Leaves the team with no request in flight. With `drain` it first lets the collectives finish that nobody gave up
 *  waiting for; the rest are aborted. Returns false if a signal handler raised meanwhile. */
bool request_end_all(struct team *team, bool drain);

#endif
