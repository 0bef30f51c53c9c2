/* The process's one connection to its launcher. One thread at a time may use it. */
#ifndef COLL_PMIX_CLIENT_H
#define COLL_PMIX_CLIENT_H

#include <lmngr/coll.h>

/* Connects at the first call, and gives a bootstrap over the whole job. */
lmngr_status coll_pmix_connect(int *rank, int *size, lmcoll_bootstrap *bootstrap);

/* Why the bootstrap failed, or NULL if it has not. */
const char *coll_pmix_failure(void);

#endif
