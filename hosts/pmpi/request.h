/* Non-blocking collectives as the host's generalized requests, which mix with its own in every wait and test. */
#ifndef HOSTS_PMPI_REQUEST_H
#define HOSTS_PMPI_REQUEST_H

#include "hosts/mpi/front.h"

/* Starts the call, whose entry point returns to `caller`. The result is as front.h says. */
int dropin_post(struct dropin_call *call, const void *caller, MPI_Request *handle);

/* The requests that the host does not yet know to be complete. */
extern __attribute__((visibility("hidden"))) atomic_size_t dropin_open_requests;

/* Tells the host of those that have finished, and gives how many. Only for a thread that may call it. */
int dropin_requests_complete(void);

/* A hint, which may be stale, of the request that dropin_wait_for_latest() can end. */
extern __attribute__((visibility("hidden"))) MPI_Request _Atomic dropin_latest_handle;

/* Does what MPI_Wait would, if this is the request last started and it soon succeeds. False leaves that to the host. */
bool dropin_wait_for_latest(MPI_Request *handle, MPI_Status *status);

/* Frees what is kept for the next request, while the host still works. */
void dropin_requests_stop(void);

/* The host would take a generalized request's error to the handler of MPI_COMM_WORLD or MPI_COMM_SELF. So it is told
 * of none, and the wait or test that ends a failed request raises the error itself, if this flag is set. */
extern __attribute__((visibility("hidden"))) atomic_bool dropin_any_request_failed;

/* Precedes a wait or test. */
void dropin_forget_failure(void);

/* Both follow a wait or test that gave `code`, and give what it is to return. The second is for those with an array of
 * statuses. */
int dropin_raise_failure(int code);
int dropin_raise_failures(int code, int count, MPI_Status *statuses);

#endif
