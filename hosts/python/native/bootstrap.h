/* A team's bootstrap over a Python function, which takes this rank's bytes and returns every rank's. */
#ifndef LMNGR_PYTHON_BOOTSTRAP_H
#define LMNGR_PYTHON_BOOTSTRAP_H

#include "hosts/python/native/binding.h"
#include <lmngr/coll.h>
#include <pthread.h>

struct bootstrap {
    lmcoll_bootstrap ops;
    PyObject *allgather;
    Py_ssize_t ranks;
    pthread_t caller;
    const char *send;
    char *recv;
    Py_ssize_t len;
};

/** The function runs only on this thread, which therefore has its exception when the team's creation returns. */
void bootstrap_init(struct bootstrap *bootstrap, PyObject *allgather, int ranks);

#endif
