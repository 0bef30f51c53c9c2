/* Collective modules: how to give teams a new network, or whole operations such as a switch's reduction.
 *
 *   endpoint   a rank's use of a module, shared by a first team and all its subteams, on any threads
 *   port       one team's use of an endpoint; one thread at a time
 *   link       a port's ordered messages to and from one peer
 *   group      a port's whole operations among a node's ranks, or among the nodes' leaders
 *
 * A module offers messages, over which the library runs its own algorithms, or whole operations, or both. Unless it
 * says otherwise, no callback waits for another rank, and the library holds no lock while it calls one. Ranks are
 * those of the first team. The library allocates every struct that it passes, and later releases only append to them.
 * docs/modules.md is a guide. */
#ifndef LMNGR_BCOL_H
#define LMNGR_BCOL_H

#include <lmngr/coll.h>
#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/** The version of this interface. A library accepts modules written for its own or an earlier one. */
#define LMCOLL_MODULE_VERSION 1

struct lmngr_nc;
typedef struct lmcoll_module lmcoll_module;

/* A module's own structs start with these, and it fills them in. */
typedef struct lmcoll_endpoint {
    const lmcoll_module *module;
} lmcoll_endpoint;

typedef struct lmcoll_port {
    lmcoll_endpoint *endpoint;
} lmcoll_port;

typedef struct lmcoll_link {
    const lmcoll_module *module;
} lmcoll_link;

/* ---- Setting up ---- */

#define LMCOLL_DOMAINS 3
#define LMCOLL_NO_DOMAIN UINT16_MAX

/** Where a rank runs. */
typedef struct lmcoll_place {
    int32_t node;       /**< From 0, in the order of the nodes' first ranks. */
    int32_t local_rank; /**< Among the node's ranks. */
    /** Its last-level cache, NUMA node and package, the smaller first; LMCOLL_NO_DOMAIN if it is not bound in one. */
    uint16_t domains[LMCOLL_DOMAINS];
    uint16_t reserved;
} lmcoll_place;

/** What a rank knows when its first team is made. All that it points to outlasts the endpoint. */
typedef struct lmcoll_setup {
    int rank, size, nodes;
    const lmcoll_place *places; /**< By rank. */
    /** The team's pool, initialised. A module may append contexts, for lmcoll_module_drop_nc() in close(), and take
     *  blocks, but must never wait for one. Any block may hold a message's data. */
    struct lmngr_pool *pool;
    const lmcoll_p2p *p2p;  /**< NULL if the host has none, or LMNGR_TRANSPORTS does not allow it. */
    size_t team_flags;      /**< lmcoll_team_params.flags. */
    void *arg;              /**< The module's own. */
    const char *interfaces; /**< lmcoll_team_params.interfaces; NULL if the caller gave none. */
    size_t timeout_ms;      /**< The first team's, as it was made; 0 for none. */
} lmcoll_setup;

/** Ports of one endpoint that are open at once differ in these low bits of their ids. The rest change on reuse. */
#define LMCOLL_PORT_INDEX_BITS 15

/** Why a team cannot go on. It travels between ranks, so that all name the same cause. */
typedef struct lmcoll_failure {
    int32_t rank;
    int32_t status; /**< LMNGR_ERR_PEER if that rank died; otherwise the error that it met. */
} lmcoll_failure;

/* ---- Messages ---- */

/** A link has at most one send and one receive under way. A length is never 0, and both ends give the same unless
 *  the module has LMCOLL_MODULE_ENVELOPES. Algorithms are free of deadlock even if each send waits for its receive. */
typedef struct lmcoll_message {
    lmcoll_link *link;
    char *data; /**< What to send, or room for all that arrives. */
    size_t len;
    size_t done;     /**< Of a receive: the bytes released so far. Of a send: the module's to keep, from 0. */
    uintptr_t state; /**< The module's to keep, from 0. */

    /* With LMCOLL_MODULE_ENVELOPES, a send carries `signature` and its length. Each peek() that
     * gives LMNGR_OK has stored them here. It lends what was sent, and writes nothing beyond data + len. */
    uint32_t signature;
    size_t sent_len;

    uint8_t reserved[15];
    bool by_carrier; /**< A hint: the node's other carriers are sending as much at the same time. */
} lmcoll_message;

/* ---- Whole operations ---- */

/** A buffer with a block for each member: of `len` bytes each, or else of counts[i] elements at displs[i]. */
typedef struct lmcoll_blocks {
    char *base;
    size_t len;
    const size_t *counts;
    const ptrdiff_t *displs;
} lmcoll_blocks;

/** One collective on one group. Every member gets the same tasks in the same order, one at a time. */
typedef struct lmcoll_task {
    lmcoll_collective collective;
    int size, me, root; /**< Members count from 0. */
    /** The vector, or this member's own block. A broadcast uses `recv` alone. send == recv if it is in place. */
    const char *send;
    char *recv;
    size_t len;
    size_t unit;           /**< Bytes in an element. */
    lmcoll_blocks in, out; /**< What is scattered, and what is gathered. */
    lmcoll_combine_fn *combine;
    void *combine_arg;
    uint8_t type, op; /**< An lmcoll_type and an lmcoll_op, or LMCOLL_USER_OP. */
    bool in_place;    /**< `in` is overwritten by the result. */
    bool exact;       /**< What a member receives must fill its room. Always set without LMCOLL_MODULE_ENVELOPES. */

    unsigned polls;    /**< How often the module may poll before it gives LMNGR_PENDING. */
    uint32_t progress; /**< The module's to keep, from 0. It should change whenever the task gets further. */

    /* With LMCOLL_MODULE_ENVELOPES, what members send carries `signature`, and lmcoll_task_accept() judges it. */
    uint32_t signature;
    struct lmcoll_receipts *receipts;
    const lmcoll_neighbors *neighbors; /**< Set only in LMCOLL_NEIGHBOR_ALLTOALLV. */
} lmcoll_task;

#define LMCOLL_USER_OP 63

/** Called with the same task until it stops giving LMNGR_PENDING. Any error ends the team. */
typedef lmngr_status lmcoll_operation_fn(void *group, lmcoll_task *task);

/** Operands are combined from left to right in the members' order, so it suits every reduction. Without this flag
 *  an operation gets neither those that do not commute nor any under LMNGR_REPRODUCIBLE. */
#define LMCOLL_OPERATION_ORDERED 1U

/** An offer to run one collective. All members of a reduction must get the same bits, and the same in every run. */
typedef struct lmcoll_operation {
    lmcoll_operation_fn *run; /**< NULL if it is not offered. */
    size_t max_len;           /**< Of the vector or block, rounded down to a power of two. */
    uint64_t types, ops;      /**< Of a reduction: bit 1 << type for each type that it takes, and likewise. */
    size_t flags;
} lmcoll_operation;

typedef enum lmcoll_level {
    LMCOLL_LEVEL_NODE = 0, /**< The team's ranks on one node. */
    LMCOLL_LEVEL_NETWORK   /**< The first of the team's ranks on each node. */
} lmcoll_level;

typedef struct lmcoll_group_setup {
    lmcoll_level level;
    int size, me;       /**< At least 2 members. */
    const int *members; /**< Ascending indices into the port's `ranks`. They last as long as the group. */
    /** Zeroed, by lmcoll_collective, for the module to fill in. An offer is taken if all members make the same. The
     *  library asks a module without LMCOLL_MODULE_ENVELOPES only for barrier, bcast, reduce and allreduce. It refuses
     *  every offer of a gather, a scatter, an alltoall, their v forms or a neighbourhood exchange, since their members'
     *  lengths may differ. */
    lmcoll_operation *operations;
} lmcoll_group_setup;

/* ---- The module ---- */

/** Its messages join the ranks of one node only. Without this flag they join nodes. */
#define LMCOLL_MODULE_WITHIN_NODE 1U
/** It carries each message's signature and length itself. Otherwise the library sends them in a first message of
 *  `short_len` bytes, together with as much of the data as fits. */
#define LMCOLL_MODULE_ENVELOPES 2U

/** A callback that fails says why by lmcoll_module_error(). */
struct lmcoll_module {
    size_t struct_size;
    int version; /**< LMCOLL_MODULE_VERSION. */
    /** Higher ones are asked first. The built-in ones have: shm 100, verbs 60, p2p 40, ofi 20 and tcp 10. */
    int priority;
    const char *name; /**< Up to 15 letters, digits and underscores. */
    size_t flags;
    void *arg;

    /* All ranks call open(), exchange addresses, call join() if every open() succeeded, and then agree whether to keep
     * the module. After any error but LMNGR_ERR_ARG, which fails the team, all pass it over. */
    size_t address_len;
    lmngr_status (*open)(const lmcoll_setup *setup, void *address, lmcoll_endpoint **endpoint);
    /** Optional. Called until it stops giving LMNGR_PENDING, within seconds if peers cannot be reached. `addresses`
     *  has one for each rank, and lasts only until then. */
    lmngr_status (*join)(lmcoll_endpoint *endpoint, const void *addresses);
    /** Optional. Writes lines for the report: what was chosen, and faster paths that were lost. */
    void (*describe)(lmcoll_endpoint *endpoint, char *text, size_t room);
    /** Optional. After join(): how many of a node's ranks it takes to keep its network busy, and which: `local_ranks`
     *  has room for `room`. The count must not depend on timing. By default it takes one. */
    size_t (*carriers)(lmcoll_endpoint *endpoint, int node, int *local_ranks, size_t room);
    /** Optional. Once its ports are closed, called until it says that what was sent to living peers has left, or until
     *  the last team's timeout. */
    bool (*drained)(lmcoll_endpoint *endpoint);
    void (*close)(lmcoll_endpoint *endpoint);

    /** Opened before any peer learns its id, at little more cost than an allocation. *id has a unique one, which the
     *  module may replace. `ranks` has each member's rank, and `ids` the id of its port by the time that any link is
     *  opened or task is run. Both last as long as the port. A failure here or in port_join() fails the team's
     *  creation on all ranks. */
    lmngr_status (*port_open)(lmcoll_endpoint *endpoint, uint32_t *id, int size, const int *ranks, const uint32_t *ids,
                              lmcoll_port **port);
    /** Optional. Called once `ids` is filled in, so peers know of the port. With it, a team takes one more
     *  allgather to make. */
    lmngr_status (*port_join)(lmcoll_port *port);
    /** Its links and groups are closed. */
    void (*port_close)(lmcoll_port *port);
    /** Optional. Tells the team's other ranks that it has failed here. Any thread may call it, at any time. */
    void (*fail)(lmcoll_port *port, lmcoll_failure failure);
    /** Optional. Sleeps until a peer has news, for at most `ns`. The caller polls between calls. */
    void (*sleep)(lmcoll_port *port, uint64_t ns);

    /* Messages: all of these up to release(), or none. */
    /** Opens the link to the team's rank `member` at its first use, which may be after that rank's first send. */
    lmngr_status (*link_open)(lmcoll_port *port, int member, lmcoll_link **link);
    void (*link_close)(lmcoll_link *link);
    /** Called until it stops giving LMNGR_PENDING. After LMNGR_OK the data may be overwritten, and the message
     *  arrives even if this rank never calls the module again, short of closing the endpoint. */
    lmngr_status (*send)(lmcoll_message *message);
    /** Lends the next bytes, from `done` on, until release(). It may instead put them at data + done, and lend that. */
    lmngr_status (*peek)(lmcoll_message *message, const char **bytes, size_t *len);
    /** Gives back all that peek() lent; `done` already counts it. */
    lmngr_status (*release)(lmcoll_message *message);
    /** Optional. Abandons an unfinished message of a team that has failed. Afterwards nothing touches its data. */
    void (*cancel)(lmcoll_message *message);
    /** Optional. Called about every 100 ms on the link to a rank that is awaited. True if the wait cannot end, because
     *  the peer is dead (a stopped or late one is not) or some rank has called fail() on this team. */
    bool (*broken)(lmcoll_link *link, lmcoll_failure *failure);
    /** Optional. Called along with broken(), to show the peer which call this rank is stuck in. Gives the last one
     *  that the peer has shown, or 0. */
    uint64_t (*compare_calls)(lmcoll_link *link, uint64_t call);
    /** Without LMCOLL_MODULE_ENVELOPES: the length, from 64 to 1024, that costs no more to send than one byte. */
    size_t short_len;

    /* Whole operations. */
    /** Optional. Asks for an offer, before the ports' ids are known. LMNGR_ERR_UNSUPPORTED declines the group, and any
     *  other error fails the team's creation on all ranks. */
    lmngr_status (*group_open)(lmcoll_port *port, const lmcoll_group_setup *setup, void **group);
    /** Also abandons a task of a team that has failed. Afterwards nothing touches its buffers. */
    void (*group_close)(void *group);
    /** Optional. Lists up to `room` members that an unfinished task waits for, and gives their number.
     *  Without it, only the module can notice that one has died. */
    size_t (*awaited)(void *group, const lmcoll_task *task, int *members, size_t room);

    /** Optional. Whether the link's next message has begun to arrive. It tells a late rank from one that is not. */
    bool (*has_arrival)(lmcoll_link *link);
};

/** Adds a module for the first teams made from now on. It must last until the process ends. A team uses the modules
 *  that all its ranks have. A library named in LMNGR_MODULES calls this from its lmcoll_module_init().
 *  @retval LMNGR_ERR_ARG It lacks a callback that it needs, its name is bad or taken, or another field is wrong.
 *  @retval LMNGR_ERR_LIMIT The process has registered 8 already.
 *  @retval LMNGR_ERR_UNSUPPORTED It was written for a later version of this interface. */
LMNGR_API lmngr_status lmcoll_module_register(const lmcoll_module *module);

/** What a library named in LMNGR_MODULES defines. It is not called again once it has succeeded, and must make no
 *  team. A failure fails the team that is being made. */
LMNGR_API lmngr_status lmcoll_module_init(void);

/** Sets what lmngr_last_error() gives, which may itself be an argument, and returns `status`. */
LMNGR_API __attribute__((format(printf, 2, 3))) lmngr_status lmcoll_module_error(lmngr_status status,
                                                                                 const char *format, ...);

/** Removes a context from the pool, if that has it, and destroys it once the blocks that are lent now have come back.
 *  A host may keep some beyond close(), so the context's `arg` must last until its `destroy`. It ignores a NULL
 *  context, and leaves lmngr_last_error() alone. */
LMNGR_API void lmcoll_module_drop_nc(struct lmngr_pool *pool, struct lmngr_nc *nc);

/** The text of one of lmngr's options, such as "LMNGR_NODE_ID", or else its default. NULL if there is none such. */
LMNGR_API const char *lmcoll_module_option(const char *name);

/** For a module with LMCOLL_MODULE_ENVELOPES whose task gets `sent_len` bytes under `signature` for a block (a
 *  member's, or a neighbour's index), where it expected *len under its own. After LMNGR_OK it keeps the first *len
 *  bytes, and goes on. */
LMNGR_API lmngr_status lmcoll_task_accept(lmcoll_task *task, int block, uint32_t signature, size_t sent_len,
                                          size_t *len);

#ifdef __cplusplus
}
#endif
#endif
