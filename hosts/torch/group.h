/* What the files of this folder share. */
#ifndef LMTORCH_GROUP_H
#define LMTORCH_GROUP_H

#include "hosts/torch/lmtorch.h"
#include "lmngr/core/error.h"
#include <pthread.h>
#include <stdatomic.h>

/* How long a wait goes between looks for Ctrl-C. */
enum { LMTORCH_INTERRUPT_MS = 50 };

TAILQ_HEAD(lmtorch_calls, lmtorch_call);

struct lmtorch_group {
    lmcoll_team *team; /* NULL once closed */
    int rank, size;
    uint64_t id;     /* the same on all ranks, and never 0 */
    bool is_offered; /* as a parent to new groups: it is a first team, or takes the place of a team that was shrunk */
    _Atomic uint64_t shrinks;
    lmcoll_team *survivors; /* once the lost ranks have been found; guarded by `starting` */
    bool (*is_interrupted)(void);
    _Atomic int64_t timeout_ms;
    atomic_bool is_open;
    bool is_inherited; /* this process is a forked child of the group's maker */
    atomic_size_t references;
    TAILQ_ENTRY(lmtorch_group) link;

    /* Held while a collective is started, and throughout a blocking collective that has no requests. */
    pthread_mutex_t starting;
    atomic_size_t queued; /* the length of `collectives` */

    pthread_mutex_t lock; /* guards the rest; never held while a team moves, nor across a callback */
    pthread_cond_t changed, thread_needed;
    size_t users; /* calls that have requests, and other threads that are using the team */
    struct lmtorch_calls collectives, messages, due;
    size_t watched_messages; /* those in `messages` that retire on the thread */
    bool has_thread, thread_is_idle, thread_must_end;
    pthread_t thread;
};

static inline int64_t lmtorch_now_ms(void)
{
    return (int64_t)(lmi_now_ns() / 1000000);
}

#define LMTORCH_INTERRUPTED() LMI_FAIL(LMNGR_ERR_ABORTED, "a signal interrupted the wait")

/* group.c */
lmngr_status lmtorch_check_open(const lmtorch_group *group);
/* Keeps the team of an open group from being freed until lmtorch_drop_team(). */
lmngr_status lmtorch_hold_team(lmtorch_group *group);
void lmtorch_drop_team(lmtorch_group *group);

/* start.c */
/* A blocking collective, for a thread that has `starting` while nothing is queued. */
lmngr_status lmtorch_run(lmtorch_group *group, const lmcoll_args *args, int64_t timeout_ms);
/* The team's progress callback, through which lmtorch_run() hears of an interruption. */
void lmtorch_watch_run(void *unused);

/* call.c */
int64_t lmtorch_timeout_of(const lmtorch_group *group, int64_t own_ms);
/* Keeps a call's first failure with the last error, and repeats it. */
void lmtorch_record(lmtorch_call *call, lmngr_status status);
lmngr_status lmtorch_outcome_of(const lmtorch_call *call);
/* With the lock. Collectives are done in the order of their starts, so a barrier also waits for the delivery of earlier
 * results. */
void lmtorch_finish_delivered(lmtorch_group *group);
/* With the lock. Gives true if the caller is to retire the call, once it has released the lock. */
bool lmtorch_stop_driving(lmtorch_call *call);
lmngr_status lmtorch_need_thread(lmtorch_group *group);
/* Leaves a group that is no longer open with no call in flight and no user of its team. */
void lmtorch_end_calls(lmtorch_group *group, bool drains);
void lmtorch_end_thread(lmtorch_group *group);

/* report.c */
enum { LMTORCH_SEND = LMCOLL_NEIGHBOR_ALLTOALLV + 1, LMTORCH_RECV, LMTORCH_KINDS };
/* `kind` is a collective, or one of the two above. */
void lmtorch_count(int kind);
/* For a process's first group, and then after the last of its groups has closed. */
void lmtorch_begin_report(lmcoll_team *team);
void lmtorch_print_report(void);

#endif
