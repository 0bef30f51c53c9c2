/* The other way. Where the host has a network, each direction of a link starts on it, and an empty message there says
 * that the rest will come by verbs. So a connection that is slow to make, refused or impossible holds nobody up. */
#include "bcol/executor/framing.h"
#include "bcol/verbs/verbs.h"

struct verbs_host_link {
    lmcoll_link *framed;
    lmcoll_message out, in; /* stand for the caller's, while those are VERBS_ON_HOST */
};

lmngr_status bcol_verbs_host_open(struct verbs_link *link, int member)
{
    struct verbs_host_link *host = malloc(sizeof *host);
    lmcoll_link *plain;
    if (!host)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a link to rank %d", link->port->ranks[member]);
    lmngr_status status = bcol_p2p.link_open(link->port->host, member, &plain);
    if (status != LMNGR_OK || (status = bcol_frame_link(plain, &host->framed)) != LMNGR_OK) {
        free(host);
        return status;
    }
    link->host = host;
    link->sends_by_host = link->receives_by_host = true;
    return LMNGR_OK;
}

void bcol_verbs_host_close(struct verbs_link *link)
{
    if (link->host)
        link->host->framed->module->link_close(link->host->framed);
    free(link->host);
    link->host = NULL;
}

lmngr_status bcol_verbs_host_send(lmcoll_message *message)
{
    struct verbs_link *link = (struct verbs_link *)message->link;
    struct verbs_host_link *host = link->host;
    if (!message->state) {
        bool moves = link->peer && atomic_load_explicit(&link->peer->proven, memory_order_relaxed);
        host->out = (lmcoll_message){.link = host->framed,
                                     .data = message->data,
                                     .len = moves ? 0 : message->len,
                                     .signature = message->signature};
        message->state = VERBS_SENDING | VERBS_ON_HOST;
    }
    lmngr_status status = host->framed->module->send(&host->out);
    message->done = host->out.done;
    if (status != LMNGR_OK || host->out.len > 0)
        return status;
    link->sends_by_host = false;
    message->state = 0;
    return LMNGR_OK;
}

lmngr_status bcol_verbs_host_peek(lmcoll_message *message, const char **bytes, size_t *len)
{
    struct verbs_link *link = (struct verbs_link *)message->link;
    struct verbs_host_link *host = link->host;
    if (!message->state) {
        host->in = (lmcoll_message){.link = host->framed, .data = message->data, .len = message->len};
        message->state = VERBS_ON_HOST;
    }
    lmngr_status status = host->framed->module->peek(&host->in, bytes, len);
    message->signature = host->in.signature;
    message->sent_len = host->in.sent_len;
    if (status != LMNGR_OK || message->sent_len > 0)
        return status;
    if (!link->peer)
        return LMI_FAIL(LMNGR_ERR_SYSTEM, "a peer turned to verbs, which this rank does not use");
    link->receives_by_host = false;
    message->state = 0;
    return host->framed->module->release(&host->in);
}

lmngr_status bcol_verbs_host_release(lmcoll_message *message)
{
    struct verbs_host_link *host = ((struct verbs_link *)message->link)->host;
    host->in.done = message->done;
    return host->framed->module->release(&host->in);
}

void bcol_verbs_host_cancel(lmcoll_message *message)
{
    struct verbs_host_link *host = ((struct verbs_link *)message->link)->host;
    host->framed->module->cancel(message->state & VERBS_SENDING ? &host->out : &host->in);
}
