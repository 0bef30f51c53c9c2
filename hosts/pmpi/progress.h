/* Moving our requests while the rank is inside the host.
 *
 * Open MPI calls us from its progress engine. Other hosts cannot, so while anything is in flight their waits and
 * blocking messages become loops of tests, and a helper thread covers the calls that have no non-blocking form. */
#ifndef HOSTS_PMPI_PROGRESS_H
#define HOSTS_PMPI_PROGRESS_H

#include "hosts/pmpi/request.h"

#ifdef OPEN_MPI
#define DROPIN_HOST_POLLS_US 1
#else
#define DROPIN_HOST_POLLS_US 0
#endif

/* Whether a call to the host must be preceded by dropin_poll(), and may not block. */
static inline bool dropin_must_poll(void)
{
    return !DROPIN_HOST_POLLS_US && LMI_UNLIKELY(atomic_load_explicit(&dropin_open_requests, memory_order_relaxed) |
                                                 atomic_load_explicit(&dropin_in_flight, memory_order_relaxed));
}

/* Gives how many things moved. */
int dropin_poll(void);

/* Precedes a test of `count` requests, which takes the host a time in proportion. It polls for about as long, so that
 * a wait for many requests does not test them all after each step of one. Start *idle_turns at 0. */
void dropin_poll_before_testing(int count, unsigned *idle_turns);

/* The helper thread moves requests between these two. */
void dropin_helper_take_over(void);
void dropin_helper_hand_back(void);

/* Evaluates a call that may block in the host. */
#define DROPIN_BLOCK_IN_HOST(host_call)                                                                                \
    __extension__({                                                                                                    \
        bool needs_helper = dropin_must_poll() && (dropin_poll(), dropin_open_requests > 0);                           \
        if (needs_helper)                                                                                              \
            dropin_helper_take_over();                                                                                 \
        int host_code = (host_call);                                                                                   \
        if (needs_helper)                                                                                              \
            dropin_helper_hand_back();                                                                                 \
        host_code;                                                                                                     \
    })

/* The result of `blocking`, or that of `test` once that fails or makes `is_done` true. Both are for `count`
 * requests. */
#define DROPIN_WAIT_FOR_MANY(count, blocking, test, is_done)                                                           \
    __extension__({                                                                                                    \
        int host_code = DROPIN_FORWARD;                                                                                \
        for (unsigned idle_turns = 0; host_code == DROPIN_FORWARD && dropin_must_poll();) {                            \
            dropin_poll_before_testing(count, &idle_turns);                                                            \
            if ((host_code = (test)) == MPI_SUCCESS && !(is_done))                                                     \
                host_code = DROPIN_FORWARD;                                                                            \
        }                                                                                                              \
        host_code == DROPIN_FORWARD ? (blocking) : host_code;                                                          \
    })

#define DROPIN_WAIT_IN_HOST(blocking, test, is_done) DROPIN_WAIT_FOR_MANY(1, blocking, test, is_done)

#endif
