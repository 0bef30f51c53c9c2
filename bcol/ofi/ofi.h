/* The module over libfabric. Every byte passes through the module's own registered blocks, because libfabric cannot
 * take back a transfer that has begun, and a failed team must give its callers' buffers back at once.
 *
 *   endpoint.c  the module's table; opening, joining and closing
 *   link.c      ports, and messages cut into fragments under flow control
 *   liveness.c  dead peers, failed teams and draining
 *   packet.c    posting and completing packets
 *   thread.c    progress while the program is elsewhere */
#ifndef BCOL_OFI_OFI_H
#define BCOL_OFI_OFI_H

#include "bcol/ofi/provider.h"
#include "bcol/ofi/wire.h"
#include <lmngr/lmngr.h>
#include <pthread.h>
#include <time.h>

#define OFI_MILLISECOND UINT64_C(1000000)
#define OFI_SECOND (1000 * OFI_MILLISECOND)

enum {
    OFI_SHORT_PACKET = 512,
    OFI_LONG_PACKET = 256 * 1024,
    OFI_FRAGMENT = OFI_LONG_PACKET - 64,
    OFI_MOST_POSTED_SENDS = 512
};

extern const lmcoll_module bcol_ofi;

struct ofi_packet {
    struct fi_context2 context; /* first, since a completion points to it */
    struct ofi_packet *next;
    lmngr_block *block;
    struct ofi_peer *peer; /* NULL in a receive */
    struct ofi_link *link; /* the open link whose data it carries, if any */
    size_t len;
    bool is_posted;
};

/* Data that has arrived, in a receive's block or else in `copy`. */
struct ofi_fragment {
    struct ofi_fragment *next;
    lmngr_block *block;
    const char *bytes;
    size_t len, message_len;
    uint32_t sequence, signature;
    _Alignas(16) char copy[];
};

struct ofi_peer {
    int rank;
    struct ofi_address address;
    fi_addr_t handle;
    bool has_handle, is_waiting;
    struct ofi_peer *next_waiting;
    struct ofi_packet *outgoing; /* oldest first; the posted ones come before the rest */
    uint32_t fragments_in_flight;
    uint32_t sent, acknowledged, received; /* counted packets; they wrap */
    uint32_t owed;                         /* what `received` must reach, by the peer's last status */
    uint64_t owed_since_ns, probed_ns, answered_ns, checked_ns;
    struct ofi_lifeline lifeline;
    const char *loss; /* why nothing more can be sent to it, or NULL */
    uint64_t lost_ns;
};

/* Positions count the bytes of a link's fragments, and a fixed cost for each. */
struct ofi_link {
    lmcoll_link base;
    struct ofi_port *port;
    struct ofi_peer *peer;
    int member;

    bool is_sending;
    uint32_t next_to_send, in_flight;
    uint64_t send_position, send_limit;

    struct ofi_fragment *first, *last; /* by sequence */
    uint32_t next_to_receive;
    uint64_t receive_position, receive_limit;

    uint64_t probed_ns, peers_call;
    uint64_t closed_ns; /* when the peer was found to have closed its port, or 0 */
};

struct ofi_port {
    lmcoll_port base;
    struct ofi_endpoint *endpoint;
    uint32_t id;
    int size, me;
    const int *ranks;
    const uint32_t *ids;
    bool has_failed, is_failure_announced, found_death;
    lmcoll_failure failure;
    uint64_t call;
    struct ofi_link *links[]; /* by member; made by link_open() or by the first packet */
};

struct ofi_endpoint {
    lmcoll_endpoint base;
    int rank, size;
    const lmcoll_place *places;
    struct ofi_address address;
    struct ofi_listener *listener;
    struct ofi_thread *thread;

    pthread_mutex_t lock; /* guards what follows, all that it points to, and every call to libfabric */
    struct ofi_provider provider;
    lmngr_nc *nc;
    /* Apart, so that data which waits to be used never keeps a send from its block. */
    lmngr_pool *short_blocks, *long_blocks, *receive_blocks;
    struct ofi_address *addresses; /* by rank, from the join on */
    struct ofi_peer **peers;       /* by rank, from their first use on */
    struct ofi_port **ports;       /* by the index in their ids */
    struct ofi_peer *waiting;      /* those with packets that are not posted yet */
    struct ofi_packet *receives;
    size_t receive_count, wanted_receives, posted_sends, held_blocks;
    uint64_t polls, completions;
    struct ofi_peer *greeted;
    uint64_t joining_since_ns, draining_since_ns;
    bool has_joined, trusts_lifelines, had_failure;
    lmngr_status error; /* once set, the endpoint is of no more use */
    char error_text[256];
};

static inline uint64_t ofi_now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * OFI_SECOND + (uint64_t)now.tv_nsec;
}

/* For counters that wrap. */
static inline bool ofi_is_before(uint32_t a, uint32_t b)
{
    return (int32_t)(a - b) < 0;
}

/* ---- packet.c; the caller holds the lock ---- */

lmngr_status bcol_ofi_packets_open(struct ofi_endpoint *endpoint);
void bcol_ofi_packets_close(struct ofi_endpoint *endpoint);

/* Ends the endpoint, with the last error as its reason. bcol_ofi_check() then repeats it. */
void bcol_ofi_fail(struct ofi_endpoint *endpoint, lmngr_status status);
lmngr_status bcol_ofi_check(const struct ofi_endpoint *endpoint);

/* Zeroed. Without memory it ends the endpoint and gives NULL, and so do the functions that use it. */
void *bcol_ofi_allocate(struct ofi_endpoint *endpoint, size_t size);
struct ofi_peer *bcol_ofi_peer_of(struct ofi_endpoint *endpoint, int rank);
void bcol_ofi_lose_peer(struct ofi_endpoint *endpoint, struct ofi_peer *peer, const char *why);

/* Copies a packet and sends it as soon as it can. Returns false if the peer is lost or no block is free. `link` is
 * given with OFI_DATA. */
bool bcol_ofi_send(struct ofi_endpoint *endpoint, struct ofi_peer *peer, struct ofi_link *link,
                   struct ofi_header header, const void *body, size_t len);
void bcol_ofi_progress(struct ofi_endpoint *endpoint);

/* Takes the body out of a finished receive. */
struct ofi_fragment *bcol_ofi_fragment_take(struct ofi_endpoint *endpoint, struct ofi_packet *receive);
void bcol_ofi_fragment_free(struct ofi_endpoint *endpoint, struct ofi_fragment *fragment);

/* ---- link.c ---- */

/* The caller holds the lock. The link that a packet came by, or NULL if its port is closed. */
struct ofi_link *bcol_ofi_link_of(struct ofi_endpoint *endpoint, const struct ofi_header *header);
struct ofi_header bcol_ofi_header_to(const struct ofi_port *port, int member, enum ofi_kind kind);
bool bcol_ofi_link_has_arrival(const struct ofi_link *link);
void bcol_ofi_receive_data(struct ofi_endpoint *endpoint, const struct ofi_header *header, struct ofi_packet *receive);
void bcol_ofi_receive_credit(struct ofi_endpoint *endpoint, const struct ofi_header *header);

lmngr_status bcol_ofi_port_open(lmcoll_endpoint *base, uint32_t *id, int size, const int *ranks, const uint32_t *ids,
                                lmcoll_port **opened);
void bcol_ofi_port_close(lmcoll_port *base);
lmngr_status bcol_ofi_link_open(lmcoll_port *base, int member, lmcoll_link **opened);
void bcol_ofi_link_close(lmcoll_link *base);
lmngr_status bcol_ofi_link_send(lmcoll_message *message);
lmngr_status bcol_ofi_link_peek(lmcoll_message *message, const char **bytes, size_t *len);
lmngr_status bcol_ofi_link_release(lmcoll_message *message);
void bcol_ofi_link_cancel(lmcoll_message *message);

/* ---- liveness.c ---- */

/* The caller holds the lock. */
void bcol_ofi_receive_probe(struct ofi_endpoint *endpoint, struct ofi_peer *peer, const struct ofi_header *header);
void bcol_ofi_receive_status(struct ofi_endpoint *endpoint, struct ofi_peer *peer, const struct ofi_header *header,
                             const struct ofi_status *status);
void bcol_ofi_receive_failure(struct ofi_endpoint *endpoint, const struct ofi_header *header, lmcoll_failure failure);
void bcol_ofi_check_peer(struct ofi_endpoint *endpoint, struct ofi_peer *peer, uint64_t now_ns);

void bcol_ofi_port_fail(lmcoll_port *base, lmcoll_failure failure);
bool bcol_ofi_link_broken(lmcoll_link *base, lmcoll_failure *failure);
uint64_t bcol_ofi_link_compare_calls(lmcoll_link *base, uint64_t call);
bool bcol_ofi_drained(lmcoll_endpoint *base);

/* ---- thread.c ---- */

lmngr_status bcol_ofi_thread_start(struct ofi_endpoint *endpoint);
void bcol_ofi_thread_stop(struct ofi_endpoint *endpoint);

#endif
