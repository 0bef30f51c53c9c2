/* What ranks of a node share. Changing any of it means a new COLL_LAYOUT.
 *
 * For each team a rank has an area, a block of its endpoint's control pool:
 *
 *   header | a receipt for each peer | a ring of lines for each peer | ... | spare staging
 *
 * The owner writes its lines and receipts, and the peer concerned reads them. */
#ifndef BCOL_SHM_LAYOUT_H
#define BCOL_SHM_LAYOUT_H

#include "lmngr/core/base.h"
#include <lmngr/shm.h>
#include <stdatomic.h>

enum {
    SHM_INLINE_BYTES = 56,
    SHM_SPARE_PIECES = 4,
    SHM_SPARE_PIECE_BYTES = 4096,
    SHM_SPARE_BYTES = SHM_SPARE_PIECES * SHM_SPARE_PIECE_BYTES
};

/* Counts of lines start just short of where their shared 16- and 32-bit forms wrap, so that every run crosses it. */
#define SHM_FIRST_COUNT (((uint64_t)1 << 32) - 100)

struct shm_header {
    _Alignas(LMI_CACHE_LINE) _Atomic uint32_t asleep; /* a futex: the owner sets it, and whoever has news clears it */
    _Atomic uint32_t readers;                         /* peers that may still touch this area */
    _Atomic uint64_t failure;                         /* a lmcoll_failure, or 0 */
};

/* A buffer as a peer can reach it: by system call at `address`, or by mapping the region if region_len is not 0. */
struct shm_place {
    uint64_t address;
    uint64_t region_id, region_len, region_offset;
};

/* Kinds up to SHM_INLINE_BYTES are the length of a payload in the line itself. */
enum shm_kind { SHM_IN_AREA = 64, SHM_IN_BLOCK, SHM_OFFER };

struct shm_line {
    _Alignas(LMI_CACHE_LINE) union {
        char payload[SHM_INLINE_BYTES];
        struct {
            uint64_t offset, len;
        } staged;
        struct {
            struct shm_place place;
            uint64_t len;
        } offer;
    };
    /* Bits 0-15 count this line, bits 16-31 are its kind, and bits 32-63 repeat the receipt's `taken`. */
    _Atomic uint64_t flag;
};

/* How an offer stands. The receiver asks the sender to push a share, and may withdraw that between slices. */
enum shm_answer { SHM_UNANSWERED, SHM_ASKED, SHM_PUSHING, SHM_PUSHED, SHM_NOT_PUSHED, SHM_REFUSED };

struct shm_receipt {
    _Alignas(LMI_CACHE_LINE) _Atomic uint32_t taken; /* the peer's lines that the owner has finished with */
    _Atomic uint64_t answer;                         /* the offer's count << 8 | an enum shm_answer */
    struct shm_place target;                         /* where to push */
    uint64_t from;                                   /* the first byte to push or, after a refusal, to stage */
};

_Static_assert(sizeof(struct shm_header) == LMI_CACHE_LINE, "one cache line");
_Static_assert(sizeof(struct shm_line) == LMI_CACHE_LINE, "one cache line");
_Static_assert(sizeof(struct shm_receipt) == LMI_CACHE_LINE, "one cache line");

/* Rings are as deep as lets a small team's lines share one page. */
static inline unsigned shm_ring_depth(int peers)
{
    return peers == 1 ? 32 : peers <= 3 ? 16 : 8;
}

static inline size_t shm_control_bytes(int peers)
{
    return (1 + (size_t)peers * (1 + shm_ring_depth(peers))) * LMI_CACHE_LINE;
}

static inline struct shm_receipt *shm_receipt_in(char *area, int peer)
{
    return (struct shm_receipt *)(void *)area + 1 + peer;
}

static inline struct shm_line *shm_ring_in(char *area, int peers, int peer)
{
    return (struct shm_line *)(void *)area + 1 + peers + (size_t)peer * shm_ring_depth(peers);
}

#endif
