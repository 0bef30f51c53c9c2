/* The thread that makes connections, carries news and empties the receive queues while the application is busy. */
#include "bcol/verbs/verbs.h"
#include "lmngr/core/process.h"
#include <errno.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

enum { WAKE, MAIL, FIRST_RAIL };

static void handle_event(struct verbs_endpoint *ep, unsigned index, const struct ibv_async_event *event)
{
    struct verbs_rail *rail = &ep->rails[index];
    const char *words = ibv_event_type_str(event->event_type);
    switch (event->event_type) {
    case IBV_EVENT_QP_FATAL:
    case IBV_EVENT_QP_REQ_ERR:
    case IBV_EVENT_QP_ACCESS_ERR:
        if (event->element.qp->qp_context) {
            struct verbs_peer *peer = event->element.qp->qp_context;
            bcol_verbs_poll(ep); /* a completion says more */
            bcol_verbs_lose(peer, VERBS_SEVERED, "the connection to rank %d on %s broke: %s", peer->rank, rail->name,
                            words);
            break;
        }
        __attribute__((fallthrough));
    case IBV_EVENT_DEVICE_FATAL:
    case IBV_EVENT_CQ_ERR:
    case IBV_EVENT_SRQ_ERR:
        bcol_verbs_adapter_failed(ep, index, words);
        break;
    case IBV_EVENT_PORT_ERR: /* an outage, which may end */
    case IBV_EVENT_PORT_ACTIVE:
        if (event->element.port_num == rail->port)
            rail->is_down = event->event_type == IBV_EVENT_PORT_ERR;
        break;
    default:
        break;
    }
}

/* False if the device is gone. */
static bool read_event(struct verbs_endpoint *ep, unsigned rail)
{
    struct ibv_async_event event;
    if (ibv_get_async_event(ep->rails[rail].events, &event) != 0)
        return errno == EAGAIN || errno == EINTR;
    handle_event(ep, rail, &event);
    ibv_ack_async_event(&event);
    return true;
}

static void read_sources(struct verbs_endpoint *ep, struct pollfd *sources)
{
    eventfd_t wakes;
    if (sources[WAKE].revents)
        eventfd_read(ep->wake_fd, &wakes);
    for (unsigned i = MAIL; i < FIRST_RAIL + ep->rail_count; i++) {
        unsigned rail = i == MAIL ? 0 : i - FIRST_RAIL;
        if (sources[i].revents && !(i == MAIL ? bcol_verbs_mailbox_rearm(ep) : read_event(ep, rail))) {
            sources[i].fd = -1; /* it would stay readable */
            bcol_verbs_adapter_failed(ep, rail, "its driver has let go of it");
        }
    }
}

static void tick(struct verbs_endpoint *ep, uint64_t now)
{
    bcol_verbs_poll(ep);
    bcol_verbs_nudge(ep, now);
    bcol_verbs_unpin_due(ep, now);
    if (ep->joined && !ep->closing && verbs_is_leader(ep, ep->rank))
        bcol_verbs_watch_ring(ep);
}

static void *serve(void *arg)
{
    struct verbs_endpoint *ep = arg;
    struct pollfd sources[FIRST_RAIL + VERBS_MAX_RAILS] = {
        [WAKE] = {ep->wake_fd, POLLIN, 0}, [MAIL] = {bcol_verbs_mailbox_fd(ep), POLLIN, 0}};
    for (unsigned rail = 0; rail < ep->rail_count; rail++)
        sources[FIRST_RAIL + rail] = (struct pollfd){ep->rails[rail].events->async_fd, POLLIN, 0};
    verbs_lock(&ep->lock);
    bcol_verbs_lock_visit(&ep->lock);
    if (!verbs_is_leader(ep, ep->rank))
        bcol_verbs_notify(ep, verbs_leader_at(ep, ep->rank, 0), (struct verbs_news){.kind = VERBS_HELLO}, true);
    for (uint64_t next_tick = 0; !ep->stopping;) {
        read_sources(ep, sources);
        bcol_verbs_read_mail(ep);
        uint64_t now = lmi_now_ns();
        if (now >= next_tick) {
            next_tick = now + VERBS_TICK;
            tick(ep, now);
        }
        uint64_t due = lmi_min(next_tick, bcol_verbs_attend(ep));
        due = lmi_min(due, bcol_verbs_send_notices(ep));
        bcol_verbs_add_receives(ep);
        verbs_unlock(&ep->lock);
        poll(sources, FIRST_RAIL + ep->rail_count, (int)((due - lmi_min(due, lmi_now_ns())) / VERBS_MS) + 1);
        verbs_lock(&ep->lock);
    }
    ep->lock.has_visitor = false;
    verbs_unlock(&ep->lock);
    return NULL;
}

void bcol_verbs_wake(const struct verbs_endpoint *ep)
{
    eventfd_write(ep->wake_fd, 1);
}

lmngr_status bcol_verbs_service_start(struct verbs_endpoint *ep)
{
    if ((ep->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) < 0)
        return LMI_FAIL(LMNGR_ERR_SYSTEM, "eventfd failed: %m; the limit on descriptors (ulimit -n) may be too low");
    int error = lmi_start_thread(&ep->service, serve, ep);
    if (error) {
        close(ep->wake_fd);
        ep->wake_fd = -1;
        errno = error;
        return LMI_FAIL(LMNGR_ERR_SYSTEM, "cannot start a thread to make connections: %m");
    }
    pthread_setname_np(ep->service, "lmngr-verbs");
    return LMNGR_OK;
}

void bcol_verbs_service_stop(struct verbs_endpoint *ep)
{
    if (ep->wake_fd < 0)
        return;
    verbs_lock(&ep->lock);
    ep->stopping = true;
    verbs_unlock(&ep->lock);
    bcol_verbs_wake(ep);
    pthread_join(ep->service, NULL);
    close(ep->wake_fd);
    ep->wake_fd = -1;
}
