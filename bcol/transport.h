/* The seam between algorithms and whatever moves their bytes.
 *
 *   endpoint   a rank's use of one transport, shared by a first team and all its subteams, on any threads
 *   port       one team's use of an endpoint; one thread at a time
 *   link       a port's ordered messages to and from one peer
 *
 * Both ends of a message know its length, which is never 0. A link has at most one send and one receive under way.
 * Algorithms stay free of deadlock even if every send waits for its receive. No call on a link ever waits. */
#ifndef BCOL_TRANSPORT_H
#define BCOL_TRANSPORT_H

#include "lmngr/core/error.h"
#include <lmngr/coll.h>

/* A transport's own structs start with these. */
struct bcol_endpoint {
    const struct bcol_transport *transport;
};

struct bcol_port {
    struct bcol_endpoint *endpoint;
};

struct bcol_link {
    const struct bcol_transport *transport;
};

struct bcol_message {
    struct bcol_link *link;
    char *data; /* what to send, or room for all that arrives */
    size_t len;
    size_t done;     /* of a receive: the bytes released so far. Of a send: the transport's to keep, from 0 */
    uintptr_t state; /* the transport's to keep, from 0 */

    /* Hints, which a transport may ignore. */
    struct bcol_message *twin; /* the next send of the same bytes; a transport may do both and set that one's `done` */
    unsigned sender_share;     /* of a receive: the sender has time to copy 1/sender_share of it; 0 if it has none */
    bool is_operand;           /* of a receive: its bytes are folded, not kept */
    bool streaming;            /* the result is too large to stay in cache */
};

/* Why a team cannot go on. It travels between ranks, so that all name the same cause. */
struct bcol_failure {
    int32_t rank;   /* in the first team */
    int32_t status; /* LMNGR_ERR_PEER if that rank died; otherwise the error that it met */
};

/* What a rank knows when its first team is made. */
struct bcol_setup {
    int rank, size;
    struct lmngr_pool *pool; /* initialised; any block of it may hold a message's data */
    const lmcoll_p2p *p2p;   /* NULL if the host has none */
};

/* Ports of one endpoint that are open at once differ in their ids' low bits, and the rest change on reuse. */
enum { BCOL_PORT_INDEX_BITS = 15 };

/* A call that fails sets the last error. Ranks are those of the first team. */
struct bcol_transport {
    const char *name;

    /* Called until it stops giving LMNGR_PENDING. After LMNGR_OK the data may be overwritten, and the message arrives
     * even if this rank never calls the transport again, short of closing the endpoint. */
    lmngr_status (*send)(struct bcol_message *message);
    /* Lends the next bytes, from `done` on, until release(). It may instead put them at data + done, and lend that. */
    lmngr_status (*peek)(struct bcol_message *message, const char **bytes, size_t *len);
    /* Gives back all that peek() lent; `done` already counts it. */
    lmngr_status (*release)(struct bcol_message *message);
    /* Abandons an unfinished message of a team that has failed. Afterwards nothing touches its data. */
    void (*cancel)(struct bcol_message *message);

    /* Optional. Called about every 100 ms on a link whose message does not move. True if it never will, because the
     * peer is dead (a stopped or late one is not) or some rank has called fail() on this team. A network then
     * sets the last error to what it saw. */
    bool (*broken)(struct bcol_link *link, struct bcol_failure *failure);
    /* Optional. Tells the team's other ranks, linked or not, that it has failed here. */
    void (*fail)(struct bcol_port *port, struct bcol_failure failure);

    /* The rest is for networks. All ranks call open(), exchange addresses, call join() if every open() succeeded, and
     * then agree whether to keep the endpoint. join() fails within seconds if peers cannot be reached. */
    size_t address_len;
    lmngr_status (*open)(const struct bcol_setup *setup, void *address, struct bcol_endpoint **endpoint);
    lmngr_status (*join)(struct bcol_endpoint *endpoint, const void *addresses);
    /* Optional. Writes lines for the report: rails chosen, and faster paths lost. */
    void (*describe)(struct bcol_endpoint *endpoint, char *text, size_t room);
    /* Its ports are closed. What was sent to living peers still arrives. */
    void (*close)(struct bcol_endpoint *endpoint);

    /* Opened before any peer learns `id`, at no more cost than an allocation. `ranks` and `ids` are filled in by
     * the time of the first link, and last as long as the port: each member's rank, and the id of its port. */
    lmngr_status (*port_open)(struct bcol_endpoint *endpoint, uint32_t id, int size, const int *ranks,
                              const uint32_t *ids, struct bcol_port **port);
    /* Its links are closed. Never waits for a peer. */
    void (*port_close)(struct bcol_port *port);
    /* Opens the link to the team's rank `member` at its first use, which may be after that rank's first send. */
    lmngr_status (*link_open)(struct bcol_port *port, int member, struct bcol_link **link);
    void (*link_close)(struct bcol_link *link);
};

extern const struct bcol_transport bcol_p2p, bcol_verbs;

#endif
