/* What lmngr's own modules have beyond <lmngr/bcol.h>. */
#ifndef BCOL_BUILT_IN_H
#define BCOL_BUILT_IN_H

#include "bcol/task.h"
#include <stdatomic.h>

/* In lmcoll_module.flags: the module is the start of a struct bcol_built_in. No outside module can set it. */
#define BCOL_MODULE_BUILT_IN 0x100U

/* All that it points to lasts as long as the port. */
struct bcol_port_setup {
    int size, me;
    const int *ranks;                /* each member's rank in the first team */
    const atomic_size_t *timeout_ms; /* the team's, which any thread may change; 0 for none */
};

/* Its ports need no ids, so lmcoll_module's port_open and port_join are NULL. Peers find a port by its number, which
 * is the same on all members. No other port of the endpoint has had that number or will, and all 64 bits are well
 * mixed. A team's tagged messages have a port and a number of their own.
 *
 * Members open a port at any time, or never. So a peer may send, call fail() or close its port before this rank has
 * opened its own or after it has closed that. What the peer sent and said must be there once this rank starts. */
struct bcol_built_in {
    lmcoll_module module;

    /* Optional. As open(), but it keeps what it can of this module's endpoint of an earlier team, which may be closed
     * first. */
    lmngr_status (*open_after)(lmcoll_endpoint *predecessor, const lmcoll_setup *setup, void *address,
                               lmcoll_endpoint **endpoint);

    /* Allocates, and no more. The port may be closed without having been started. */
    lmngr_status (*port_open)(lmcoll_endpoint *endpoint, const struct bcol_port_setup *setup, lmcoll_port **port);
    /* Comes before any link, task, fail() or sleep(). It is apart from port_open() because ranks that exchange the
     * number also agree in that exchange that every port_open() succeeded. So it should not fail. */
    lmngr_status (*port_start)(lmcoll_port *port, uint64_t number);

    /* Optional, for a module that times its messages. A round is the messages and copies that run at once. The first is
     * called for each receive with room for more than BCOL_SHORT_BYTES, and the second for each message on which the
     * module has set `is_timed`. */
    void (*begin_round)(lmcoll_message *receive);
    void (*end_round)(lmcoll_message *message);
    /* Optional. True for only the first of a node's ranks that asks with this number, which is below 32. It keeps a
     * warning from being printed by all of them. */
    bool (*is_first_to_warn)(lmcoll_endpoint *endpoint, unsigned number);
};

/* NULL for a module that has only the public interface. */
static inline const struct bcol_built_in *bcol_built_in(const lmcoll_module *module)
{
    return module->flags & BCOL_MODULE_BUILT_IN ? (const struct bcol_built_in *)module : NULL;
}

/* Every message that the executor or a tagged request gives a link is the start of one of these. A module may ignore
 * the hints. */
struct bcol_message {
    lmcoll_message base;
    lmcoll_message *twin;  /* the next send of the same bytes; a module may do both, and set the twin's `done` */
    size_t whole_len;      /* of the vector of which it is a segment, or 0 */
    unsigned sender_share; /* of a receive: the sender has time to copy 1/sender_share of it, unless it is 0 */
    uint8_t collective;    /* an lmcoll_collective */
    bool is_operand;       /* of a receive: its bytes are reduced, not kept */
    bool streaming;        /* the result is too large to stay in cache */
    bool is_timed;
};

static inline struct bcol_message *bcol_hints(const lmcoll_message *message)
{
    return (struct bcol_message *)message;
}

static inline void bcol_begin_round(lmcoll_message *receive)
{
    const struct bcol_built_in *module = receive->len > BCOL_SHORT_BYTES ? bcol_built_in(receive->link->module) : NULL;
    if (module && module->begin_round)
        module->begin_round(receive);
}

static inline void bcol_end_round(lmcoll_message *message)
{
    if (LMI_UNLIKELY(bcol_hints(message)->is_timed))
        bcol_built_in(message->link->module)->end_round(message);
}

#endif
