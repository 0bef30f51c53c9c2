/* Sleeping until a peer has news.
 *
 * A peer posts and then reads `asleep` with no fence between, which keeps the short path short. So its read can miss
 * our flag while our poll misses its news. That news is then already on its way, so the first sleep after raising the
 * flag is brief, and the poll after it sees the news. Any later news finds the flag up. */
#include "bcol/shm/mailbox.h"

#include <linux/futex.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { FIRST_SLEEP_NS = 50000 };

void bcol_shm_wake(struct shm_header *header)
{
    if (atomic_exchange(&header->asleep, 0))
        syscall(SYS_futex, &header->asleep, FUTEX_WAKE, 1, NULL, NULL, 0);
}

void bcol_shm_sleep(struct shm_port *port, uint64_t ns)
{
    if (!atomic_load(&port->header->asleep)) {
        atomic_store(&port->header->asleep, 1);
        port->about_to_sleep = true;
        return;
    }
    if (port->about_to_sleep)
        ns = lmi_min(ns, FIRST_SLEEP_NS);
    port->about_to_sleep = false;
    struct timespec limit = {(time_t)(ns / 1000000000), (long)(ns % 1000000000)};
    syscall(SYS_futex, &port->header->asleep, FUTEX_WAIT, 1, &limit, NULL, 0);
}

static void report_failure(struct shm_header *header, lmcoll_failure failure)
{
    uint64_t none = 0, word;
    memcpy(&word, &failure, sizeof word);
    atomic_compare_exchange_strong(&header->failure, &none, word);
    bcol_shm_wake(header);
}

void bcol_shm_fail(struct shm_port *port, lmcoll_failure failure)
{
    report_failure(port->header, failure);
    for (int i = 0; i < port->peer_count; i++)
        report_failure(port->links[i].peer_header, failure);
}
