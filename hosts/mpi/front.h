/* The seam between MPI's semantics and a front end: the preload (hosts/pmpi), or Open MPI's component (hosts/openmpi),
 * which compiles this folder with DROPIN_COMPONENT. call/collectives.def describes each function's arguments, and
 * call/entry.h makes its body. Each folder uses only those listed before it:
 *
 *     base/      the host's functions and messages, a call's arguments, errors
 *     report/    counting and timing calls
 *     datatype/  where a datatype's bytes lie
 *     comm/      a communicator's record and its team
 *     work/      any call as native ones, with packing and users' operations
 *     forward/   whether lmngr or the host runs a call
 *     call/      running blocking, non-blocking and persistent calls
 *     start/     MPI_Init and MPI_Finalize
 *
 * A result is DROPIN_FORWARD or an MPI error code. In the preload the code has been through the communicator's error
 * handler; Open MPI does that for a component. */
#ifndef HOSTS_MPI_FRONT_H
#define HOSTS_MPI_FRONT_H

#include "hosts/mpi/report/report.h"

/* ---- Starting and stopping ---- */

/* Collective over the world, once the host can communicate. `front_end` is its name in the report. Gives false if
 * every call will be forwarded. */
bool dropin_start(const char *front_end);

/* In place of starting and stopping: every call is forwarded, because lmngr could not start. It involves no other rank.
 */
void dropin_stand_aside(void);

/* Collective over the world, while the host still works. Later calls are forwarded. */
void dropin_stop(void);

/* Has MPI_Finalize call `stop`, after the callbacks that the program attaches to MPI_COMM_SELF from now on. */
void dropin_at_finalize(void (*stop)(void));

/* ---- Calls ---- */

/* Runs a blocking call. Calls that the semantics make to the host for themselves may come back here or to
 * dropin_request_create(): they are forwarded with the reason DROPIN_OWN_CALL. */
int dropin_call_run(struct dropin_call *call);

/* Counts a call whose `reason` and `bytes` have been set. `began` is from dropin_report_begin(). */
void dropin_call_count(const struct dropin_call *call, uint64_t began);

/* ---- Non-blocking and persistent calls ---- */

struct dropin_request;

/* `error` is an MPI error class that has been through no handler. It is called with no lock held, on whichever thread
 * moved the request: perhaps inside dropin_request_start(), or on the progress thread. It must not wait. */
typedef void dropin_done_fn(void *arg, int error);

/* Checks and prepares a call of DROPIN_FORM_POSTED or DROPIN_FORM_PERSISTENT without waiting for any rank. From then
 * on the program may free the communicator, the types and the operation. */
int dropin_request_create(struct dropin_call *call, struct dropin_request **request);

/* done() is called once for each start. A posted request is started once, straight after it is made, and frees
 * itself. Ranks may start persistent ones in different orders. */
void dropin_request_start(struct dropin_request *request, dropin_done_fn *done, void *arg);

/* Frees a request that is persistent and not in flight, or that was never started. */
void dropin_request_free(struct dropin_request *request);

/* How many requests are in flight. Other ranks may be waiting for them, so while there are any
 * the front end calls dropin_progress() from inside every MPI call that waits or polls. */
extern __attribute__((visibility("hidden"))) atomic_size_t dropin_in_flight;

/* Gives how many things moved. Any thread may call it, also from inside a call that the semantics made to the host. */
int dropin_progress(void);

/* The same for a thread that may not call the host. It does nothing in a job whose nodes may talk through the host's
 * messages. */
int dropin_progress_without_host(void);

/* For the preload's MPI_Op_free: true if a call still uses the operation, and will free it when it ends. */
bool dropin_op_defer_free(MPI_Op op);

/* ---- Communicators ---- */

struct dropin_comm;

/* Ends a record from dropin_front_attach(), before the host can give the handle to another communicator. */
void dropin_comm_release(struct dropin_comm *record);

/* ---- What a front end provides ---- */

/* Sets *record to what was attached to the communicator, or NULL, and gives DROPIN_HANDLED; or gives a reason to
 * forward this call. Neither is asked about MPI_COMM_WORLD, MPI_COMM_SELF or MPI_COMM_NULL. */
enum dropin_reason dropin_front_recall(MPI_Comm handle, struct dropin_comm **record);

/* It sets the record's number, if the front end keeps that itself. False if there is no memory. */
bool dropin_front_attach(MPI_Comm handle, struct dropin_comm *record);

/* Fills the first `size` of `ranks` with the communicator's ranks in the world, and may use the next `size` as scratch.
 * False if a member is from another world; every member then sees such a one. */
bool dropin_front_find_members(MPI_Comm handle, int size, int *ranks);

/* Called whenever dropin_in_flight has left 0, from the MPI call that started the work. */
void dropin_front_wake(void);

#endif
