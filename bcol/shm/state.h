/* What the shared-memory module keeps in private memory. */
#ifndef BCOL_SHM_STATE_H
#define BCOL_SHM_STATE_H

#include "bcol/modules.h"
#include "bcol/shm/segment.h"
#include <lmngr/shm.h>

enum { SHM_BLOCK_PIECES = 8, SHM_PIECES = SHM_SPARE_PIECES + SHM_BLOCK_PIECES };

struct shm_address {
    /* Its key is the beacon's: a page that shows that the rank lives. The node's first rank's is the segment's start.
     */
    struct net_local_address process;
    lmngr_shm_key blocks; /* its len is 0 if the pool cannot be shared */
};

/* A process of the node. */
struct shm_peer {
    int rank;
    struct shm_index *index;
    lmngr_shm_key blocks_key;
    _Atomic(char *) blocks; /* its pool, from when it first sends a long message */
    atomic_uint attempts;   /* to map that */
    atomic_bool maps_our_blocks;
    atomic_bool refuses_private; /* it may not use process_vm_readv on us */
    struct net_local_peer process;
};

struct shm_endpoint {
    lmcoll_endpoint base;
    struct shm_segment segment;
    lmcoll_setup setup;
    lmngr_nc *nc;
    lmngr_pool *beacon;
    bool appended;   /* the team's pool has `nc` */
    char *pool_base; /* of the region that peers map; NULL if the pool is not shared */
    size_t block_size, block_allowance;
    size_t copying; /* LMNGR_SHM_COPY */
    struct shm_address address;

    struct net_local_cache mappings;
    atomic_uint swap_buffers; /* that this rank has made */

    pthread_mutex_t lock; /* guards the next five, and changes to this rank's index */
    struct shm_port *borrowers;
    size_t blocks_borrowed;
    struct shm_port *first_closed, *last_closed; /* whose areas peers may still need */
    struct shm_extent *idle_areas;

    int count, me;
    struct shm_peer peers[]; /* by local rank */
};

struct shm_reader {
    _Atomic uint32_t *asleep;
    struct shm_ack *ack;
    int member, index; /* in the port, and among the channel's acks */
};

/* Where a channel is found, and its shape. */
struct shm_channel {
    int slot; /* in its owner's directory */
    int acks; /* the lines before the ring */
    unsigned depth;
};

/* How a channel's staging is written; see writing.c. */
enum shm_way { SHM_PLAIN, SHM_PREFETCHED, SHM_STREAMED, SHM_WAYS };

struct shm_writing {
    enum shm_way way;
    uint32_t writes;
    uint32_t costs[SHM_WAYS]; /* in nanoseconds for 64 KiB; 0 until timed */
};

/* The owner's end of a channel. Until that is made, it looks full. */
struct shm_sender {
    struct shm_line *next;          /* the line that the next post publishes; write it only after shm_room() */
    _Atomic uint32_t *first_asleep; /* readers[0].asleep */
    struct shm_line *ring;
    uint64_t ring_mask;
    uint64_t sent, acknowledged; /* lines; acknowledged <= sent <= acknowledged + ring depth */
    struct shm_reader *readers;
    int reader_count;
    struct shm_channel channel;
    struct shm_writing short_writing, long_writing;
    struct shm_sender *next_made;
    struct shm_extent *reserve; /* staging of its own, for when others hold all the port's */
    /* By piece of staging: the last line that refers to it, or 0; and the next sender that has such a line. */
    uint64_t last_in_piece[SHM_PIECES];
    struct shm_sender *next_in_piece[SHM_PIECES];
};

/* A reader's end. Until the owner has made the channel, it looks empty. */
struct shm_receiver {
    const struct shm_line *next, *ring;
    uint64_t ring_mask, taken;
    struct shm_ack *ack; /* NULL until then */
    struct shm_channel channel;
    int index; /* of that ack */
};

/* All that belongs to a pair, made when it first talks. */
struct shm_link {
    lmcoll_link base;
    struct shm_port *port;
    struct shm_reader reader;
    struct shm_receiver in, from_group;
    const char *peer_spare;
    size_t peer_spare_used; /* up to the end of the last short message from it */
    struct shm_peer *peer;
    struct shm_sender out;
    struct shm_area *area; /* the peer's, held from when it is found until the port is closed */

    uint64_t next_block, missed_in; /* see bcol_shm_neighbors() */

    /* The rendezvous being received. */
    struct net_local_buffer source;
    const char *mapped_source;
    struct net_local_mapping *mapping;
    bool own_share_read;

    uint64_t trial_ended_ns; /* when the last round in which this end sent a trial ended */

    /* The long message being sent. */
    unsigned transfer;  /* an enum shm_transfer */
    size_t swapped_len; /* its first bytes, that went in swapped buffers */

    struct shm_swapping {
        bool is_two_way;
        unsigned made, held;
        struct shm_swap_buffer {
            char *at;
            uint64_t offset;
        } buffers[2 * SHM_SWAP_BUFFERS];
    } swapping;

    struct shm_tuner *tuner; /* NULL until a long message comes */
};

/* Staging is a ring of pieces, each filled from its start. It is reused once all who were sent any of it took that. */
struct shm_staging {
    unsigned first, count; /* among the port's pieces */
    unsigned current;
    size_t piece_bytes, used;
    uintptr_t origin; /* from which offsets count */
    enum shm_kind kind;
};

struct shm_member {
    struct shm_link *link;
    struct shm_peer *peer;
    int rank; /* in the team */
};

struct shm_port {
    lmcoll_port base;
    struct shm_endpoint *endpoint;
    struct shm_area *area;
    char *pieces[SHM_PIECES];
    struct shm_sender *piece_users[SHM_PIECES];
    struct shm_staging spare, borrowed;
    atomic_bool about_to_sleep;

    /* Guards `borrowed`, its blocks and its pieces' users against another team that wants the blocks. */
    atomic_flag borrowed_in_use;
    lmngr_block *blocks[SHM_BLOCK_PIECES];
    unsigned block_count;

    struct bcol_port_setup setup; /* what it points to is gone once the port is closed */
    uint64_t number;
    struct shm_extent *area_extent, *extents;
    struct shm_sender *senders; /* those that have a channel */
    struct shm_group *group;
    struct shm_port *next_borrower, *next_closed;
    bool is_started;
    atomic_bool failed_first; /* no peer had told it of a failure, so late members must learn of that from its area */
    int me, count;
    struct shm_member members[]; /* the team's ranks on this node */
};

/* A message's state. */
enum { SHM_NEW, SHM_STAGING, SHM_STAGING_FOR_TWINS, SHM_STAGED_BY_TWIN, SHM_IN_RENDEZVOUS, SHM_READING, SHM_HELPED };

/* port.c */
lmngr_status bcol_shm_port_open(lmcoll_endpoint *base, const struct bcol_port_setup *setup, lmcoll_port **opened);
lmngr_status bcol_shm_port_start(lmcoll_port *base, uint64_t number);
void bcol_shm_port_close(lmcoll_port *base);
bool bcol_shm_drained(lmcoll_endpoint *base);
/* At the endpoint's end. Their areas stay in the segment, for late peers. */
void bcol_shm_free_closed_ports(struct shm_endpoint *endpoint);
/* The port keeps it until it is freed. */
lmngr_status bcol_shm_port_extent(struct shm_port *port, size_t len, struct shm_extent **extent);
lmngr_status bcol_shm_make_link(struct shm_port *port, int member);
lmngr_status bcol_shm_link_open(lmcoll_port *base, int rank, lmcoll_link **link);
void bcol_shm_link_close(lmcoll_link *link);

/* message.c */
lmngr_status bcol_shm_send(lmcoll_message *message);
lmngr_status bcol_shm_peek(lmcoll_message *message, const char **bytes, size_t *len);
lmngr_status bcol_shm_release(lmcoll_message *message);
void bcol_shm_cancel(lmcoll_message *message);
bool bcol_shm_has_arrival(lmcoll_link *base);

/* liveness.c */
void bcol_shm_sleep(lmcoll_port *base, uint64_t ns);
void bcol_shm_wake(_Atomic uint32_t *asleep);
/* For a port that has just been published: takes over a failure that came before. */
void bcol_shm_inherit_failure(struct shm_port *port);
void bcol_shm_fail(lmcoll_port *base, lmcoll_failure failure);
bool bcol_shm_broken(lmcoll_link *base, lmcoll_failure *failure);
uint64_t bcol_shm_compare_calls(lmcoll_link *base, uint64_t call);

/* group.c */
lmngr_status bcol_shm_group_open(lmcoll_port *base, const lmcoll_group_setup *setup, void **opened);
void bcol_shm_group_close(void *state);
void bcol_shm_group_free(struct shm_group *group);
size_t bcol_shm_awaited(void *state, const lmcoll_task *task, int *members, size_t room);

static inline _Atomic uint32_t *shm_futex_of(const struct shm_port *port, int member)
{
    return &port->members[member].peer->index->futexes[port->number % SHM_FUTEXES].asleep;
}

static inline bool shm_is_alive(const struct shm_peer *peer)
{
    return lmngr_shm_owner_alive(&peer->process.address.key);
}

static inline size_t shm_timeout_ms(const struct shm_port *port)
{
    return atomic_load_explicit(port->setup.timeout_ms, memory_order_relaxed);
}

/* A peer may lend to one team a swapped buffer that another thread wrote for a team that is closed. That order runs
 * through the peer's process, where ThreadSanitizer cannot see it. */
#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>
#define SHM_NOTE_ORDER(side, endpoint) __tsan_##side(&(endpoint)->swap_buffers)
#else
#define SHM_NOTE_ORDER(side, endpoint) ((void)0)
#endif

BCOL_INLINE lmngr_status shm_link_ready(struct shm_port *port, int member)
{
    return LMI_LIKELY(port->members[member].link) ? LMNGR_OK : bcol_shm_make_link(port, member);
}

#endif
