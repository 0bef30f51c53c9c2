/* Sleeps until a peer has sent or taken a line, and learns that none will.
 *
 * A peer posts and then reads `asleep` with no fence between, which keeps short calls short. So its read can miss our
 * flag while our poll misses its line. That line is then already on its way, so the first sleep after raising the flag
 * is brief, and the poll after it sees the line. Any later line finds the flag up. Teams may share a flag, which at
 * worst wakes a thread for nothing, or lets one sleep run to its limit. */
#include "bcol/shm/areas.h"

#include <limits.h>
#include <linux/futex.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { FIRST_SLEEP_NS = 50000 };

void bcol_shm_wake(_Atomic uint32_t *asleep)
{
    if (atomic_exchange(asleep, 0))
        syscall(SYS_futex, asleep, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

void bcol_shm_sleep(lmcoll_port *base, uint64_t ns)
{
    struct shm_port *port = (struct shm_port *)base;
    _Atomic uint32_t *asleep = shm_futex_of(port, port->me);
    if (!atomic_load(asleep)) {
        atomic_store(asleep, 1);
        port->about_to_sleep = true;
        return;
    }
    if (atomic_exchange(&port->about_to_sleep, false))
        ns = lmi_min(ns, FIRST_SLEEP_NS);
    struct timespec limit = {(time_t)(ns / 1000000000), (long)(ns % 1000000000)};
    syscall(SYS_futex, asleep, FUTEX_WAIT, 1, &limit, NULL, 0);
}

/* The first failure stands. True if this is that one. */
static bool record_failure(struct shm_area *area, uint64_t failure)
{
    uint64_t none = 0;
    return atomic_compare_exchange_strong(&area->failure, &none, failure);
}

/* A rank that fails records that in its own area and then in the others'. A rank that starts publishes its area and
 * then looks at the others'. So however the two overlap, the starting rank's area gets the failure. */
void bcol_shm_fail(lmcoll_port *base, lmcoll_failure failure)
{
    struct shm_port *port = (struct shm_port *)base;
    uint64_t word;
    memcpy(&word, &failure, sizeof word);
    if (record_failure(port->area, word))
        port->failed_first = true;
    atomic_store(&port->endpoint->segment.header->has_failure, true);
    for (int member = 0; member < port->count; member++) {
        struct shm_area *area;
        if (member != port->me && bcol_shm_hold_area(port, member, &area) == LMNGR_OK) {
            record_failure(area, atomic_load(&port->area->failure));
            bcol_shm_drop_area(area, false);
        }
        bcol_shm_wake(shm_futex_of(port, member));
    }
}

void bcol_shm_inherit_failure(struct shm_port *port)
{
    if (LMI_LIKELY(!atomic_load(&port->endpoint->segment.header->has_failure)))
        return;
    for (int member = 0; member < port->count; member++) {
        struct shm_area *area;
        if (member != port->me && bcol_shm_hold_area(port, member, &area) == LMNGR_OK) {
            record_failure(port->area, atomic_load(&area->failure));
            bcol_shm_drop_area(area, false);
        }
    }
}

bool bcol_shm_broken(lmcoll_link *base, lmcoll_failure *failure)
{
    const struct shm_link *link = (struct shm_link *)base;
    bool is_dead = !shm_is_alive(link->peer);
    /* Read last: a rank that left because the team failed said why before it did. */
    uint64_t reported = atomic_load(&link->port->area->failure);
    if (reported != 0)
        memcpy(failure, &reported, sizeof *failure);
    else if (is_dead)
        *failure = (lmcoll_failure){link->peer->rank, LMNGR_ERR_PEER};
    return reported != 0 || is_dead;
}

uint64_t bcol_shm_compare_calls(lmcoll_link *base, uint64_t call)
{
    struct shm_link *link = (struct shm_link *)base;
    atomic_store(&link->port->area->stuck_in, call);
    return shm_area_ready(link) == LMNGR_OK ? atomic_load(&link->area->stuck_in) : 0;
}
