/* What the shared-memory transport keeps in private memory. */
#ifndef BCOL_SHM_STATE_H
#define BCOL_SHM_STATE_H

#include "bcol/shm/layout.h"
#include "bcol/shm/shm.h"
#include <pthread.h>
#include <sys/types.h>

enum {
    SHM_AREAS = 8192,
    SHM_BLOCK_PIECES = 8,
    SHM_PIECES = SHM_SPARE_PIECES + SHM_BLOCK_PIECES,
    SHM_MAPPINGS = 16 /* of one peer's regions, kept at once */
};

struct shm_mapping {
    lmngr_shm_key key;
    char *base; /* NULL if the entry is free */
    unsigned users;
    uint64_t last_used;
};

/* Another process of the node. */
struct shm_peer {
    int rank;
    struct bcol_shm_address address;
    char *areas, *blocks;
    atomic_bool unreadable;      /* we may not use process_vm_readv on it */
    atomic_bool refuses_private; /* nor it on us */
    struct shm_mapping mappings[SHM_MAPPINGS];
};

struct shm_endpoint {
    lmcoll_endpoint base;
    lmngr_nc *nc;
    lmngr_pool *areas, *pool;
    bool appended;                /* `pool` has `nc` */
    char *areas_base, *pool_base; /* of the regions that peers map; pool_base is NULL if the pool is not shared */
    size_t area_bytes, block_size, block_allowance;
    struct bcol_shm_address address;

    pthread_mutex_t lock; /* guards the next four, and the peers' mappings */
    struct shm_port *borrowers, *closed;
    size_t blocks_borrowed;
    uint64_t mapping_clock;

    int count, me;
    struct shm_peer peers[]; /* by ascending rank; this rank's own entry has only that */
};

/* Staging is a ring of pieces, each filled from its start. It is reused once all who were sent any of it took that. */
struct shm_staging {
    unsigned first, count; /* among the port's pieces */
    unsigned current;
    size_t piece_bytes, used;
    char *region; /* from which offsets count */
    enum shm_kind kind;
};

struct shm_link {
    lmcoll_link base;
    struct shm_line *out, *in;
    uint64_t ring_mask;
    uint64_t sent, acknowledged, taken; /* lines; acknowledged <= sent <= acknowledged + ring depth */
    struct shm_receipt *receipt, *peer_receipt;
    struct shm_header *peer_header; /* NULL until linked */
    struct shm_port *port;
    struct shm_peer *peer;
    uint64_t last_in_piece[SHM_PIECES]; /* the last line that refers to each piece */
    const char *peer_spare;
    size_t peer_spare_used; /* up to the end of the last short message from it */

    /* The offer being received. */
    struct shm_place source;
    const char *mapped_source;
    struct shm_mapping *mapping;
    bool own_share_read;
};

struct shm_port {
    struct shm_endpoint *endpoint;
    struct shm_header *header;
    char *pieces[SHM_PIECES];
    struct shm_staging spare, borrowed;
    struct shm_link *blocker; /* whose reading we last had to wait for, to reuse a piece */
    struct bcol_shm_way way;
    bool about_to_sleep;

    atomic_flag borrowed_in_use; /* guards `borrowed` and its blocks against another team that wants them */
    lmngr_block *blocks[SHM_BLOCK_PIECES];
    unsigned block_count;

    lmngr_block *area;
    struct shm_port *next_borrower, *next_closed;
    bool left; /* it has stopped reading peers' areas */
    int me, peer_count;
    struct shm_link links[];
};

/* A message's state. */
enum { SHM_NEW, SHM_STAGING, SHM_STAGING_FOR_TWINS, SHM_STAGED_BY_TWIN, SHM_OFFERED, SHM_READING, SHM_HELPED };

/* With the endpoint's lock held if the port has blocks. */
void bcol_shm_port_free(struct shm_port *port);

#endif
