/* A ring of bytes for each direction. Its length is prime, so what it lends is cut and aligned in every way. */
#include "probe.h"

struct link {
    lmcoll_link base;
    struct probe *probe;
    struct area *own;
    struct ring *out, *in;
    size_t lent;
};

static lmngr_status open_link(lmcoll_port *base, int member, lmcoll_link **opened)
{
    const struct probe_port *port = (struct probe_port *)base;
    struct probe *probe = port->probe;
    lmngr_status status = probe_enter(probe, LINK_OPEN);
    if (status != LMNGR_OK)
        return status;
    struct link *link = probe_allocate(probe, sizeof *link);
    struct area *own = probe_area(port, port->me);
    *link = (struct link){.base = {probe->fault.callback == LINK_OPEN ? NULL : &probe->module},
                          .probe = probe,
                          .own = own,
                          .out = &probe_area(port, member)->from[port->me],
                          .in = &own->from[member]};
    *opened = &link->base;
    return LMNGR_OK;
}

static void close_link(lmcoll_link *link)
{
    probe_free(((struct link *)link)->probe, link);
}

static lmngr_status send_some(lmcoll_message *message)
{
    const struct link *link = (struct link *)message->link;
    lmngr_status status = probe_enter(link->probe, SEND);
    if (status != LMNGR_OK)
        return status;
    REQUIRE(message->done < message->len, "a send of %zu bytes goes on after %zu", message->len, message->done);
    struct ring *ring = link->out;
    size_t at = ring->written % PROBE_RING, room = PROBE_RING - (ring->written - ring->read);
    size_t len = least(message->len - message->done, least(room, PROBE_RING - at));
    memcpy(ring->bytes + at, message->data + message->done, len);
    ring->written += len;
    message->done += len;
    if (message->done < message->len)
        return LMNGR_PENDING;
    link->probe->sends++;
    link->probe->carried += message->by_carrier;
    return LMNGR_OK;
}

static lmngr_status peek(lmcoll_message *message, const char **bytes, size_t *len)
{
    struct link *link = (struct link *)message->link;
    lmngr_status status = probe_enter(link->probe, PEEK);
    if (status != LMNGR_OK)
        return status;
    struct ring *ring = link->in;
    size_t at = ring->read % PROBE_RING;
    *bytes = ring->bytes + at;
    *len = link->lent = least(message->len - message->done, least(ring->written - ring->read, PROBE_RING - at));
    if (link->lent > 0 && link->probe->fault.callback == PEEK)
        *len = message->len + 1;
    return link->lent > 0 ? LMNGR_OK : LMNGR_PENDING;
}

static lmngr_status release(lmcoll_message *message)
{
    const struct link *link = (struct link *)message->link;
    link->in->read += link->lent;
    return probe_enter(link->probe, RELEASE);
}

static bool broken(lmcoll_link *link, lmcoll_failure *failure)
{
    uint64_t word = ((struct link *)link)->own->failure;
    if (word != 0)
        memcpy(failure, &word, sizeof word);
    return word != 0;
}

void probe_add_messages(lmcoll_module *module)
{
    module->link_open = open_link;
    module->link_close = close_link;
    module->send = send_some;
    module->peek = peek;
    module->release = release;
    module->broken = broken;
}
