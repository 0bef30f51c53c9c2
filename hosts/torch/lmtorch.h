/* All of the PyTorch backend that is not about tensors: making groups, starting and awaiting calls, and the report.
 *
 * backend/ is the C++ around it, which is compiled on the user's machine. This interface is private to the two.
 * Any thread may call any function. A failure sets lmngr_last_error(). */
#ifndef LMTORCH_H
#define LMTORCH_H

#include <lmngr/coll.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/queue.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct lmtorch_group lmtorch_group;
typedef struct lmtorch_call lmtorch_call;

/** As a call's timeout, it stands for the group's. */
enum { LMTORCH_NO_TIMEOUT = -1 };

/* ---- Groups ---- */

/** PyTorch's key-value store. A key is "<prefix>/<rank>". */
typedef struct lmtorch_store {
    void *arg;
    lmngr_status (*set)(void *arg, const char *prefix, int rank, const void *value, size_t len);
    /** Reads the values of `count` ranks from `first` on. LMNGR_PENDING unless all are there, with `len` bytes each. */
    lmngr_status (*get)(void *arg, const char *prefix, int first, int count, void *values, size_t len);
    lmngr_status (*remove)(void *arg, const char *prefix, int rank);
} lmtorch_store;

typedef struct lmtorch_group_params {
    int rank, size;
    int64_t timeout_ms;
    const lmtorch_store *store;
    /** Asked now and then by a thread that waits. If it gives true, the wait ends with LMNGR_ERR_ABORTED. */
    bool (*is_interrupted)(void);
} lmtorch_group_params;

/** Every rank calls it. If all are in an earlier group, the new group shares that group's memory and connections. */
LMNGR_API lmngr_status lmtorch_group_create(const lmtorch_group_params *params, lmtorch_group **group);

/** Makes a group of all ranks but those in `excluded`, with no exchange, also if `parent` has failed. */
LMNGR_API lmngr_status lmtorch_group_shrink(lmtorch_group *parent, const int64_t *excluded, size_t count,
                                            lmtorch_group **group, int *rank, int *size);

/** Fails the group, and has its survivors agree on which ranks are gone, as lmcoll_team_shrink() does. Every survivor
 *  calls it, and lmtorch_group_query() then lists those ranks. */
LMNGR_API lmngr_status lmtorch_group_find_lost(lmtorch_group *group);

/** Ends the group's calls and frees its team. With `drains`, collectives in flight may first finish, unless a wait for
 *  one was given up. It returns once all calls have been retired. It may be called again. */
LMNGR_API void lmtorch_group_close(lmtorch_group *group, bool drains);
LMNGR_API void lmtorch_close_all(bool drains);

/** Gives up the creator's reference to a closed group. */
LMNGR_API void lmtorch_group_release(lmtorch_group *group);

LMNGR_API void lmtorch_group_abort(lmtorch_group *group, const char *reason);
LMNGR_API lmngr_status lmtorch_group_query(lmtorch_group *group, lmcoll_team_info *info);

/** The timeout of the calls that start later and have none of their own. */
LMNGR_API void lmtorch_group_set_timeout(lmtorch_group *group, int64_t timeout_ms);
LMNGR_API int64_t lmtorch_group_timeout(const lmtorch_group *group);

/** A barrier in which rank 0 names a rank that did not come in time, or all of them. A failure fails the group. */
LMNGR_API lmngr_status lmtorch_monitored_barrier(lmtorch_group *group, int64_t timeout_ms, bool names_all);

/* ---- Calls ---- */

/** The host zeroes it, and sets the two callbacks. */
struct lmtorch_call {
    /** Called once the buffers are the host's again, before any wait ends. It runs on whichever thread moved the data,
     *  and must not wait. It is not called for a call that could not start. */
    void (*deliver)(lmtorch_call *call);
    /** Called last, exactly once, even for a call that could not start. It may wait, and may free the call. */
    void (*retire)(lmtorch_call *call);

    lmngr_status status;
    char *error;
    int source; /**< The rank that a receive matched. */

    /* The rest is the library's. The group's lock guards what changes. */
    lmtorch_group *group;
    TAILQ_ENTRY(lmtorch_call) link;
    lmcoll_request **requests;
    size_t request_count, unfinished;
    int64_t timeout_ms;
    int peer, tag;
    bool is_message, is_receive;
    bool is_driven;    /* a thread is using the requests, without the lock */
    bool is_abandoned; /* a wait for it ended early */
    bool is_delivered, is_done, retires_on_thread;
};

/** Starts `count` collectives as one call. A group's calls end in the order of their starts. With `blocks` it also
 *  waits, and an interruption then fails the group, since nothing else could give the buffers back. */
LMNGR_API lmngr_status lmtorch_collectives(lmtorch_group *group, lmtorch_call *call, const lmcoll_args *args,
                                           size_t count, int64_t timeout_ms, bool blocks);

/** Both start a message. The group's timeout runs only while somebody waits for it. */
LMNGR_API lmngr_status lmtorch_send(lmtorch_group *group, lmtorch_call *call, const void *data, size_t len, int peer,
                                    int tag);
LMNGR_API lmngr_status lmtorch_recv(lmtorch_group *group, lmtorch_call *call, void *data, size_t len, int peer,
                                    int tag);

/** Gives the call's outcome. After `timeout_ms`, or an interruption, it fails and the call goes on. */
LMNGR_API lmngr_status lmtorch_wait(lmtorch_call *call, int64_t timeout_ms);
LMNGR_API bool lmtorch_test(lmtorch_call *call);

/** Has the group's own thread retire the call, unless that has begun, so that users' callbacks run there in order.
 *  It gives false on that thread itself, where the caller must not wait for the retirement. */
LMNGR_API bool lmtorch_retire_on_thread(lmtorch_call *call);

/** Frees what a retired call holds. */
LMNGR_API void lmtorch_call_free(lmtorch_call *call);

/* ---- The report ---- */

/** Counts a call of the operator that went to another backend. */
LMNGR_API void lmtorch_count_forwarded(void);
LMNGR_API uint64_t lmtorch_handled(void);

#ifdef __cplusplus
}
#endif
#endif
