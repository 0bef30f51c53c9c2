/* Sleeping until a peer has news, and learning that none will come.
 *
 * A peer posts and then reads `asleep` with no fence between, which keeps short calls short. So its read can miss our
 * flag while our poll misses its news. That news is then already on its way, so the first sleep after raising the flag
 * is brief, and the poll after it sees the news. Any later news finds the flag up. */
#include "bcol/shm/state.h"

#include <limits.h>
#include <linux/futex.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { FIRST_SLEEP_NS = 50000 };

void bcol_shm_wake(struct shm_area *area)
{
    if (atomic_exchange(&area->asleep, 0))
        syscall(SYS_futex, &area->asleep, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

void bcol_shm_sleep(lmcoll_port *base, uint64_t ns)
{
    struct shm_port *port = (struct shm_port *)base;
    if (!atomic_load(&port->area->asleep)) {
        atomic_store(&port->area->asleep, 1);
        port->about_to_sleep = true;
        return;
    }
    if (atomic_exchange(&port->about_to_sleep, false))
        ns = lmi_min(ns, FIRST_SLEEP_NS);
    struct timespec limit = {(time_t)(ns / 1000000000), (long)(ns % 1000000000)};
    syscall(SYS_futex, &port->area->asleep, FUTEX_WAIT, 1, &limit, NULL, 0);
}

static void report_failure(struct shm_area *area, lmcoll_failure failure)
{
    uint64_t none = 0, word;
    memcpy(&word, &failure, sizeof word);
    atomic_compare_exchange_strong(&area->failure, &none, word);
    bcol_shm_wake(area);
}

void bcol_shm_fail(lmcoll_port *base, lmcoll_failure failure)
{
    struct shm_port *port = (struct shm_port *)base;
    report_failure(port->area, failure);
    for (int member = 0; member < port->count; member++) {
        struct shm_area *area = bcol_shm_area_of(port, member);
        if (area)
            report_failure(area, failure);
    }
}

bool bcol_shm_broken(lmcoll_link *base, lmcoll_failure *failure)
{
    const struct shm_link *link = (struct shm_link *)base;
    bool is_dead = !lmngr_shm_owner_alive(&link->peer->address.beacon);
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
    const struct shm_link *link = (struct shm_link *)base;
    atomic_store(&link->port->area->stuck_in, call);
    return atomic_load(&link->reader.area->stuck_in);
}
