/* The module over the host's own send and receive. A message's tag is the index of its receiver's port. */
#include <lmngr/bcol.h>
#include <stdlib.h>

extern const lmcoll_module bcol_p2p;

enum {
    /* A host sends this much in about the time of one byte. */
    SHORT_LEN = 144,
    LARGEST_PIECE = 1 << 30,
    /* A host queues what a slow receiver has not asked for yet, so now and then a send waits for its receive. */
    UNCONFIRMED_BYTES = 1 << 20,
    BYTES_PER_QUEUED_MESSAGE = 1024
};

struct p2p_endpoint {
    lmcoll_endpoint base;
    lmcoll_p2p host;
};

struct p2p_port {
    lmcoll_port base;
    uint32_t id;
    const int *ranks;
    const uint32_t *ids;
};

struct p2p_link {
    lmcoll_link base;
    const lmcoll_p2p *host;
    int peer, send_tag, receive_tag;
    size_t unconfirmed;
    void *send_request, *receive_request;
};

/* A message's state. */
enum { IDLE, SENDING, RECEIVING };

static int tag_of(uint32_t id)
{
    return (int)(id & ((1U << LMCOLL_PORT_INDEX_BITS) - 1));
}

static size_t piece_len(const lmcoll_message *message)
{
    return message->len - message->done < LARGEST_PIECE ? message->len - message->done : LARGEST_PIECE;
}

static lmngr_status host_failed(const struct p2p_link *link, const char *what, lmngr_status status)
{
    return lmcoll_module_error(status, "the host's %s rank %d gave %s; see the host's own messages", what, link->peer,
                               lmngr_status_name(status));
}

static lmngr_status start_send(struct p2p_link *link, const lmcoll_message *message)
{
    unsigned flags = 0;
    if (link->unconfirmed >= UNCONFIRMED_BYTES) {
        link->unconfirmed = 0;
        flags = LMCOLL_SEND_SYNCHRONOUS;
    }
    link->unconfirmed += piece_len(message) + BYTES_PER_QUEUED_MESSAGE;
    return link->host->send(link->host->arg, link->peer, link->send_tag, message->data + message->done,
                            piece_len(message), flags, &link->send_request);
}

static lmngr_status p2p_send(lmcoll_message *message)
{
    struct p2p_link *link = (struct p2p_link *)message->link;
    lmngr_status status =
        message->state == IDLE ? start_send(link, message) : link->host->test(link->host->arg, link->send_request);
    message->state = status == LMNGR_PENDING ? SENDING : IDLE;
    if (status != LMNGR_OK)
        return status < 0 ? host_failed(link, "send to", status) : status;
    message->done += piece_len(message);
    return message->done < message->len ? LMNGR_PENDING : LMNGR_OK;
}

static lmngr_status p2p_peek(lmcoll_message *message, const char **bytes, size_t *len)
{
    struct p2p_link *link = (struct p2p_link *)message->link;
    const lmcoll_p2p *host = link->host;
    char *landing = message->data + message->done;
    lmngr_status status = message->state == IDLE ? host->recv(host->arg, link->peer, link->receive_tag, landing,
                                                              piece_len(message), &link->receive_request)
                                                 : host->test(host->arg, link->receive_request);
    message->state = status == LMNGR_PENDING ? RECEIVING : IDLE;
    *bytes = landing;
    *len = piece_len(message);
    return status < 0 ? host_failed(link, "receive from", status) : status;
}

static lmngr_status p2p_release(lmcoll_message *message)
{
    (void)message;
    return LMNGR_OK;
}

static void p2p_cancel(lmcoll_message *message)
{
    struct p2p_link *link = (struct p2p_link *)message->link;
    if (message->state != IDLE && link->host->cancel)
        link->host->cancel(link->host->arg, message->state == SENDING ? link->send_request : link->receive_request);
}

static lmngr_status no_memory(void)
{
    return lmcoll_module_error(LMNGR_ERR_NOMEM, "no memory for the p2p module; free some");
}

static lmngr_status p2p_open(const lmcoll_setup *setup, void *address, lmcoll_endpoint **opened)
{
    (void)address;
    if (!setup->p2p)
        return lmcoll_module_error(LMNGR_ERR_UNSUPPORTED, "the host gave no p2p callbacks");
    struct p2p_endpoint *endpoint = malloc(sizeof *endpoint);
    if (!endpoint)
        return no_memory();
    *endpoint = (struct p2p_endpoint){{&bcol_p2p}, *setup->p2p};
    *opened = &endpoint->base;
    return LMNGR_OK;
}

static void p2p_close(lmcoll_endpoint *endpoint)
{
    free(endpoint);
}

static lmngr_status p2p_port_open(lmcoll_endpoint *endpoint, uint32_t *id, int size, const int *ranks,
                                  const uint32_t *ids, lmcoll_port **opened)
{
    (void)size;
    size_t max_tag = ((struct p2p_endpoint *)endpoint)->host.max_tag;
    if (max_tag != 0 && (size_t)tag_of(*id) > max_tag)
        return lmcoll_module_error(LMNGR_ERR_LIMIT,
                                   "each team needs a tag, and the host's end at %zu; destroy some teams", max_tag);
    struct p2p_port *port = malloc(sizeof *port);
    if (!port)
        return no_memory();
    *port = (struct p2p_port){{endpoint}, *id, ranks, ids};
    *opened = &port->base;
    return LMNGR_OK;
}

static void p2p_port_close(lmcoll_port *port)
{
    free(port);
}

static lmngr_status p2p_link_open(lmcoll_port *base, int member, lmcoll_link **opened)
{
    const struct p2p_port *port = (struct p2p_port *)base;
    struct p2p_link *link = malloc(sizeof *link);
    if (!link)
        return no_memory();
    *link = (struct p2p_link){.base = {&bcol_p2p},
                              .host = &((struct p2p_endpoint *)base->endpoint)->host,
                              .peer = port->ranks[member],
                              .send_tag = tag_of(port->ids[member]),
                              .receive_tag = tag_of(port->id)};
    *opened = &link->base;
    return LMNGR_OK;
}

static void p2p_link_close(lmcoll_link *link)
{
    free(link);
}

const lmcoll_module bcol_p2p = {.struct_size = sizeof bcol_p2p,
                                .version = LMCOLL_MODULE_VERSION,
                                .priority = 40,
                                .name = "p2p",
                                .short_len = SHORT_LEN,
                                .send = p2p_send,
                                .peek = p2p_peek,
                                .release = p2p_release,
                                .cancel = p2p_cancel,
                                .open = p2p_open,
                                .close = p2p_close,
                                .port_open = p2p_port_open,
                                .port_close = p2p_port_close,
                                .link_open = p2p_link_open,
                                .link_close = p2p_link_close};
