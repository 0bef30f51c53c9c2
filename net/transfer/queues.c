/* An agent's two queues: the notifications that have arrived, and the transfers that have finished. Each has an eventfd
 * that is readable while the queue is not empty. */
#include "net/transfer/state.h"
#include <limits.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/eventfd.h>

enum { CREDIT_BYTES = UNREAD_BYTES / 64 };

struct notification {
    lmngr_peer *peer; /* held while it is in the queue */
    char *payload;
    size_t len;
    STAILQ_ENTRY(notification) link;
};

static void set_readable(int fd, bool readable)
{
    eventfd_t count;
    if (fd >= 0 && readable)
        eventfd_write(fd, 1);
    else if (fd >= 0)
        eventfd_read(fd, &count);
}

/* Leaves the lock held if `has_one` came true in time. */
static lmngr_status await(lmngr_agent *agent, int fd, bool (*has_one)(const lmngr_agent *agent), uint64_t timeout_ms)
{
    for (uint64_t deadline_ns = deadline_after(timeout_ms);;) {
        lmngr_status status = lmi_agent_enter(agent);
        if (status != LMNGR_OK || has_one(agent))
            return status;
        lmi_agent_unlock(agent);
        uint64_t now = lmi_now_ns();
        if (now >= deadline_ns)
            return LMNGR_PENDING;
        poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, (int)lmi_min((deadline_ns - now) / 1000000 + 1, INT_MAX));
    }
}

/* ---- Notifications ---- */

static void free_notification(struct notification *notification)
{
    if (notification)
        free(notification->payload);
    free(notification);
}

void lmi_notification_begin(lmngr_peer *peer, struct net_arrival *arrival)
{
    if (arrival->len > LMNGR_MAX_NOTIFICATION || peer->unread + notification_cost(arrival->len) > UNREAD_BYTES) {
        lmi_peer_reject(peer, "more notifications than the limit");
        return;
    }
    struct notification *notification = calloc(1, sizeof *notification);
    if (!notification || !(notification->payload = calloc(1, arrival->len + 1))) {
        free(notification);
        return;
    }
    notification->len = arrival->len;
    arrival->piece = (struct iovec){notification->payload, arrival->len};
    arrival->count = 1;
    arrival->arg = notification;
}

/* A sender is told of success only if the program can still take the notification. */
void lmi_notification_end(lmngr_peer *peer, const struct net_arrival *arrival, lmngr_status status)
{
    lmngr_agent *agent = peer->agent;
    struct notification *notification = arrival->arg;
    if (status != LMNGR_OK || !notification || agent->is_closing) {
        free_notification(notification);
        lmi_peer_reply(peer, notification ? LMNGR_ERR_PEER : LMNGR_ERR_NOMEM);
        return;
    }
    notification->peer = peer;
    peer->holds++;
    peer->unread += notification_cost(notification->len);
    if (STAILQ_EMPTY(&agent->notifications))
        set_readable(agent->notification_fd, true);
    STAILQ_INSERT_TAIL(&agent->notifications, notification, link);
    lmi_peer_reply(peer, LMNGR_OK);
}

void lmi_notifications_clear(lmngr_agent *agent)
{
    for (struct notification *notification; (notification = STAILQ_FIRST(&agent->notifications));) {
        STAILQ_REMOVE_HEAD(&agent->notifications, link);
        lmi_peer_drop(notification->peer);
        free_notification(notification);
    }
}

static bool has_notification(const lmngr_agent *agent)
{
    return !STAILQ_EMPTY(&agent->notifications);
}

static void give_credit(lmngr_peer *peer, size_t cost)
{
    peer->unread -= cost;
    peer->credit += cost;
    if (peer->credit < CREDIT_BYTES)
        return;
    lmi_peer_send(peer, &(struct frame){.kind = CREDIT, .value = peer->credit}, sizeof(struct frame));
    peer->credit = 0;
}

lmngr_status lmngr_agent_notification(lmngr_agent *agent, uint64_t timeout_ms, lmngr_notification *notification)
{
    if (!agent || !notification || notification->struct_size < sizeof *notification)
        return LMI_FAIL(LMNGR_ERR_ARG, "the agent or the notification is NULL, or its struct_size is not set");
    lmngr_status status = await(agent, agent->notification_fd, has_notification, timeout_ms);
    if (status != LMNGR_OK)
        return status;
    struct notification *first = STAILQ_FIRST(&agent->notifications);
    STAILQ_REMOVE_HEAD(&agent->notifications, link);
    if (!has_notification(agent))
        set_readable(agent->notification_fd, false);
    give_credit(first->peer, notification_cost(first->len));
    agent->holds++;
    lmi_agent_unlock(agent);
    notification->peer = first->peer;
    notification->payload = first->payload;
    notification->len = first->len;
    free(first);
    return LMNGR_OK;
}

int lmngr_agent_notification_fd(const lmngr_agent *agent)
{
    return agent ? agent->notification_fd : -1;
}

/* ---- Completions ---- */

static bool has_completion(const lmngr_agent *agent)
{
    return !TAILQ_EMPTY(&agent->completions);
}

static void add_completion(lmngr_transfer *transfer)
{
    if (!has_completion(transfer->agent))
        set_readable(transfer->agent->completion_fd, true);
    lmi_transfer_enqueue(transfer, &transfer->agent->completions);
}

void lmi_transfer_deliver(lmngr_transfer *transfer)
{
    if (transfer->is_freed) {
        lmi_transfer_destroy(transfer);
        return;
    }
    if (transfer->is_reported)
        add_completion(transfer);
    /* Publishes the status and the blocks; pairs with is_finished(). The lock keeps the transfer from being freed. */
    if (atomic_fetch_or_explicit(&transfer->state, FINISHED_BIT, memory_order_release) & WAITED_BIT)
        lmi_futex_wake(&transfer->state);
}

void lmi_completion_remove(lmngr_transfer *transfer)
{
    if (transfer->queue != &transfer->agent->completions)
        return;
    lmi_transfer_enqueue(transfer, NULL);
    if (!has_completion(transfer->agent))
        set_readable(transfer->agent->completion_fd, false);
}

lmngr_status lmngr_transfer_report(lmngr_transfer *transfer, void *tag)
{
    lmngr_status status = transfer ? lmi_agent_enter(transfer->agent) : LMI_FAIL(LMNGR_ERR_ARG, "the transfer is NULL");
    if (status != LMNGR_OK)
        return status;
    transfer->is_reported = true;
    transfer->tag = tag;
    if (transfer->stage == FINISHED)
        add_completion(transfer);
    lmi_agent_unlock(transfer->agent);
    return LMNGR_OK;
}

lmngr_status lmngr_agent_completion(lmngr_agent *agent, uint64_t timeout_ms, void **tag)
{
    if (!agent || !tag)
        return LMI_FAIL(LMNGR_ERR_ARG, "the agent or the place for the tag is NULL");
    lmngr_status status = await(agent, agent->completion_fd, has_completion, timeout_ms);
    if (status != LMNGR_OK)
        return status;
    *tag = TAILQ_FIRST(&agent->completions)->tag;
    lmi_completion_remove(TAILQ_FIRST(&agent->completions));
    lmi_agent_unlock(agent);
    return LMNGR_OK;
}

int lmngr_agent_completion_fd(const lmngr_agent *agent)
{
    return agent ? agent->completion_fd : -1;
}
