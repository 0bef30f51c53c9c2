/* The other way. Where the host has a network, each direction of a link starts on it, and a last message there says
 * that the rest will come by verbs. So a connection that is slow to make, refused or impossible holds nobody up. */
#include "bcol/verbs/verbs.h"
#include <string.h>

enum { HEAD_DATA = 240 };

/* Both ends must give the host the same length, so a message is this head and then whatever does not fit in it. */
struct head {
    uint64_t len;
    uint32_t signature, is_last;
    _Alignas(16) char data[HEAD_DATA];
};

struct direction {
    enum { IDLE, HEAD, TAIL } part;
    lmcoll_message message;
    struct head head;
};

struct verbs_host_link {
    lmcoll_link *link;
    struct direction out, in;
    char *overflow; /* takes a tail for which the receive has too little room */
};

lmngr_status bcol_verbs_transfer(lmcoll_message *message, bool sends)
{
    const lmcoll_module *module = message->link->module;
    lmngr_status status = sends ? module->send(message) : LMNGR_OK;
    while (!sends && status == LMNGR_OK && message->done < message->len) {
        const char *bytes;
        size_t len;
        if ((status = module->peek(message, &bytes, &len)) != LMNGR_OK)
            break;
        if (bytes != message->data + message->done)
            memcpy(message->data + message->done, bytes, lmi_min(len, message->len - message->done));
        message->done += len;
        status = module->release(message);
    }
    return status;
}

lmngr_status bcol_verbs_host_open(struct verbs_link *link, int member)
{
    if (!(link->host = calloc(1, sizeof *link->host)))
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a link to rank %d", link->port->ranks[member]);
    link->sends_by_host = link->receives_by_host = true;
    lmngr_status status = bcol_p2p.link_open(link->port->host, member, &link->host->link);
    if (status != LMNGR_OK)
        bcol_verbs_host_close(link);
    return status;
}

void bcol_verbs_host_close(struct verbs_link *link)
{
    if (!link->host)
        return;
    if (link->host->link)
        bcol_p2p.link_close(link->host->link);
    free(link->host->overflow);
    free(link->host);
    link->host = NULL;
}

static void start(const struct verbs_host_link *host, struct direction *direction, void *data, size_t len)
{
    direction->part = direction->part == IDLE ? HEAD : TAIL;
    direction->message = (lmcoll_message){.link = host->link, .data = data, .len = len};
}

lmngr_status bcol_verbs_host_send(lmcoll_message *message)
{
    struct verbs_link *link = (struct verbs_link *)message->link;
    struct direction *out = &link->host->out;
    if (out->part == IDLE) {
        message->state = VERBS_SENDING;
        out->head.len = message->len;
        out->head.signature = message->signature;
        out->head.is_last = link->peer && atomic_load_explicit(&link->peer->proven, memory_order_relaxed);
        if (message->len > 0)
            memcpy(out->head.data, message->data, lmi_min(message->len, HEAD_DATA));
        start(link->host, out, &out->head, sizeof out->head);
    }
    lmngr_status status = bcol_p2p.send(&out->message);
    if (status == LMNGR_OK && out->part == HEAD && message->len > HEAD_DATA) {
        start(link->host, out, message->data + HEAD_DATA, message->len - HEAD_DATA);
        status = bcol_p2p.send(&out->message);
    }
    if (status == LMNGR_OK) {
        message->done = message->len;
        out->part = IDLE;
        link->sends_by_host = !out->head.is_last;
    }
    return status;
}

static lmngr_status start_tail(struct verbs_host_link *host, const lmcoll_message *message)
{
    size_t len = host->in.head.len - HEAD_DATA;
    if (host->in.head.len > message->len && !(host->overflow = malloc(len)))
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a message of %zu bytes where %zu were expected",
                        len + HEAD_DATA, message->len);
    start(host, &host->in, host->overflow ? host->overflow : message->data + HEAD_DATA, len);
    return LMNGR_OK;
}

lmngr_status bcol_verbs_host_peek(lmcoll_message *message, const char **bytes, size_t *len)
{
    struct verbs_host_link *host = ((struct verbs_link *)message->link)->host;
    struct direction *in = &host->in;
    lmngr_status status = LMNGR_OK;
    if (in->part == IDLE)
        start(host, in, &in->head, sizeof in->head);
    else if (in->part == HEAD && message->done > 0)
        status = start_tail(host, message);
    if (status != LMNGR_OK || (status = bcol_verbs_transfer(&in->message, false)) != LMNGR_OK)
        return status;
    message->signature = in->head.signature;
    message->sent_len = in->head.len;
    *bytes = in->part == HEAD ? in->head.data : in->message.data;
    *len = in->part == HEAD ? lmi_min(in->head.len, HEAD_DATA) : in->message.len;
    return LMNGR_OK;
}

lmngr_status bcol_verbs_host_release(lmcoll_message *message)
{
    struct verbs_link *link = (struct verbs_link *)message->link;
    struct verbs_host_link *host = link->host;
    if (message->done < host->in.head.len)
        return LMNGR_OK;
    free(host->overflow);
    host->overflow = NULL;
    host->in.part = IDLE;
    link->receives_by_host = !host->in.head.is_last;
    if (host->in.head.is_last && !link->peer)
        return LMI_FAIL(LMNGR_ERR_MISMATCH, "a peer turned to verbs, which this rank does not use");
    return LMNGR_OK;
}

void bcol_verbs_host_cancel(lmcoll_message *message)
{
    struct verbs_host_link *host = ((struct verbs_link *)message->link)->host;
    struct direction *direction = message->state & VERBS_SENDING ? &host->out : &host->in;
    if (direction->part != IDLE)
        bcol_p2p.cancel(&direction->message);
    direction->part = IDLE;
}
