/* What a network must provide: ordered streams of bytes on each of its rails, and perhaps remote reads and writes.
 *
 * A driver has no thread, and knows nothing of frames, secrets, teams, credits or deaths. Its functions run with the
 * agent's lock held, and never wait. A stream may break at any byte; the layer above sends again what was lost. */
#ifndef NET_DRIVER_H
#define NET_DRIVER_H

#include "net/driver/adapters.h"
#include "net/driver/address.h"
#include <lmngr/coll.h>
#include <lmngr/rcache.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/uio.h>

#define NET_MS UINT64_C(1000000)
#define NET_SECOND (1000 * NET_MS)

#define NET_TRY(call)                                                                                                  \
    do {                                                                                                               \
        lmngr_status tried = (call);                                                                                   \
        if (LMI_UNLIKELY(tried != LMNGR_OK))                                                                           \
            return tried;                                                                                              \
    } while (0)

#define NET_CONTAINER(pointer, type, member) ((type *)(void *)((char *)(pointer)-offsetof(type, member)))

enum { NET_CARD_BYTES = 32 };

/* A driver's own struct for a connection starts with this, zeroed but for `network` and `rail`. */
struct net_stream {
    struct net_network *network;
    unsigned rail;
    bool is_surplus;   /* it was accepted only to tell the caller that this process has no descriptor left */
    uint64_t pending;  /* bytes that write() has taken, and that have yet to leave this process */
    uint64_t progress; /* changes whenever the far device confirms something, if the driver can see that */
    _Alignas(8) char card[NET_CARD_BYTES]; /* for the far end's link() */
    struct net_connection *owner;          /* the upper layer's */
};

/* What a driver reports. None of these frees a stream or calls poll(), but they may call write() and stop(). */
struct net_events {
    /* A stranger has connected. After false the driver closes the stream. */
    bool (*accepted)(struct net_stream *stream);
    void (*received)(struct net_stream *stream, const char *bytes, size_t len);
    /* To spare a copy: lists where the next bytes belong, if that is known, and takes note of those put there. */
    size_t (*room)(struct net_stream *stream, struct iovec *pieces, size_t most);
    void (*placed)(struct net_stream *stream, size_t len);
    /* write() may take more, or `pending` has fallen. */
    void (*writable)(struct net_stream *stream);
    /* The last error says why. LMNGR_ERR_NOT_FOUND means that the far machine refused the connection, LMNGR_ERR_PEER
     * that it broke, and anything else a fault of this process that another try would meet too. */
    void (*lost)(struct net_stream *stream, lmngr_status status);
    void (*linked)(struct net_stream *stream);
    void (*finished)(struct net_stream *stream, void *token, bool succeeded);
};

/* What the agent's epoll descriptor holds as each entry's data.ptr. */
struct net_watcher {
    void (*ready)(struct net_watcher *watcher, uint32_t events);
};

/* One driver in one agent. */
struct net_network {
    const struct net_driver *driver;
    const struct net_events *events;
    pthread_mutex_t *lock;
    int epoll_fd;
    const lmcoll_p2p *host;
    uint32_t host_token; /* these two are the same on all ranks, and set before any stream is made */
    int host_tag;
    const char *interfaces; /* only until open() returns */
    int peers;              /* the most that there can be */
    int local_rank, node_ranks;
    bool is_for_team;
    bool has_fallback; /* another network carries what this one turns away */

    /* The driver's to set. */
    void *state;
    unsigned rails, home_rail;
    int numa_nodes[NET_MOST_RAILS]; /* -1 at first */
    bool needs_thread;              /* service() has work */
};

/* One remote read or write. */
struct net_access {
    bool writes;
    bool
        is_flush; /* it reads a byte into the driver's own memory, which pushes earlier writes out of the far adapter */
    uint64_t local, remote;
    size_t len; /* the driver may lower it */
    uint32_t local_key, remote_key;
    void *token;
};

struct net_driver {
    const char *name;
    /* A connection that has not answered for so long is compared with the peer's others. */
    uint64_t patience_ns;

    /* Adds its part to the agent's address. close() follows even a failure, and comes after every disconnect(). */
    lmngr_status (*open)(struct net_network *network, struct net_address *address);
    void (*close)(struct net_network *network);
    void (*describe)(struct net_network *network, FILE *out); /* optional */

    /* Starts to connect to the nth place where the peer may be on that rail, or gives LMNGR_ERR_NOT_FOUND after the
     * last. LMNGR_ERR_PEER means that this place cannot be reached now, and any other error is final. */
    lmngr_status (*connect)(struct net_network *network, unsigned rail, const struct net_address *to, unsigned nth,
                            struct net_stream **stream);
    void (*disconnect)(struct net_stream *stream);
    /* Takes as many bytes as it can now, and keeps no pointer. After fewer than all it owes a writable() or lost(). */
    size_t (*write)(struct net_stream *stream, const struct iovec *pieces, size_t count);
    /* Reports what has happened, on that stream at least. With NULL it reports all that epoll would not. */
    void (*poll)(struct net_network *network, struct net_stream *stream);
    /* Optional. Before a sleep: gives the longest that may pass before the next poll, if epoll stays quiet. */
    uint64_t (*arm)(struct net_network *network);
    /* Optional. Whether the far machine has stopped answering, whatever its process does. Without it, a stream counts
     * as silent when the process is. */
    bool (*is_silent)(struct net_stream *stream);
    /* Optional. In a forked child: closes the descriptors that would keep the parent's connections alive. */
    void (*forked)(struct net_network *network);

    /* Optional, for streams that cannot listen. Both ends call connect(), and get each other's card over another
     * network. linked() or lost() follows. service() does the steps that may block, on the thread, and drops the lock
     * for them. */
    void (*link)(struct net_stream *stream, const void *card);
    void (*service)(struct net_network *network);

    /* Optional, all or none: remote reads and writes. access() gives false while the stream has enough under way, and
     * otherwise owes a finished(). Once stop() returns, none is owed and the stream touches no memory. */
    lmngr_rcache *(*cache)(struct net_network *network, size_t *longest);
    bool (*key)(struct net_network *network, const lmngr_reg *reg, const void *addr, size_t len, bool is_remote,
                struct net_key *key);
    bool (*access)(struct net_stream *stream, struct net_access *access);
    void (*stop)(struct net_stream *stream);
};

/* For a driver that sends packets: copies up to `room` bytes of the pieces, from `offset` on, and counts them. */
size_t net_gather(char *packet, size_t room, const struct iovec *pieces, size_t count, size_t offset);
size_t net_total(const struct iovec *pieces, size_t count);

/* The place of a name in a list as users type it, or -1. With a NULL name, the number of names. */
int net_find_name(const char *list, const char *name, size_t name_len);

/* The nth name of such a list and its length, or NULL. */
const char *net_nth_name(const char *list, int nth, size_t *len);

#endif
