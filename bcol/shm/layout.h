/* What ranks of a node share. Changing any of it means a new COLL_LAYOUT.
 *
 * A node has one segment, a sparse file from which each rank takes what it needs. Places in it count cache lines.
 *
 *   area      a rank's part in one team: a header, and a directory of its channels
 *   channel   a receipt for each reader, then a ring of lines that the owner writes once for all of them
 *
 * A rank has a channel to each peer, and one for each level of the team's tree, which its group there reads. Each is
 * made when it first sends on it. */
#ifndef BCOL_SHM_LAYOUT_H
#define BCOL_SHM_LAYOUT_H

#include "bcol/task.h"
#include <stdatomic.h>

enum {
    SHM_INLINE_BYTES = 56,
    SHM_SPARE_PIECES = 4,
    SHM_SPARE_BYTES = SHM_SPARE_PIECES * BCOL_SHORT_BYTES,
    SHM_GROUP_DEPTH = 16
};

/* Counts of lines start just short of where their shared 16- and 32-bit forms wrap, so that every run crosses it. */
#define SHM_FIRST_COUNT (((uint64_t)1 << 32) - 100)

/* Faster paths that some rank must do without. */
enum shm_loss { SHM_NO_BLOCKS, SHM_NO_SINGLE_COPY, SHM_LOSSES };

struct shm_segment_header {
    _Atomic uint32_t chunks; /* that ranks have taken, beyond the first */
    _Atomic uint32_t claims; /* a bit for each number of lmcoll_module.claim */
    _Atomic uint32_t losses; /* a bit for each; whoever sets it writes the reason, before the ranks next agree */
    char reasons[SHM_LOSSES][320];
};

struct shm_area {
    _Alignas(LMI_CACHE_LINE) _Atomic uint32_t asleep; /* a futex: the owner sets it, and whoever has news clears it */
    _Atomic uint32_t readers;                         /* peers that may still touch this area and its channels */
    _Atomic uint64_t failure;                         /* an lmcoll_failure, or 0 */
    _Alignas(LMI_CACHE_LINE) _Atomic uint64_t stuck_in;
    _Alignas(LMI_CACHE_LINE) _Atomic uint32_t channels[]; /* by peer and then by level; 0 until made */
};

/* A buffer as a peer can reach it: by system call at `address`, or by mapping the region if region_len is not 0. */
struct shm_buffer {
    uint64_t address;
    uint64_t region_id, region_len, region_offset;
};

/* Kinds up to SHM_INLINE_BYTES are the length of a payload in the line itself. */
enum shm_kind { SHM_IN_SEGMENT = 64, SHM_IN_BLOCK, SHM_RENDEZVOUS };

struct shm_line {
    _Alignas(LMI_CACHE_LINE) union {
        char payload[SHM_INLINE_BYTES];
        struct {
            uint64_t message_len;
            uint64_t offset, len; /* of this chunk, in bytes */
        } staged;
        struct {
            uint64_t message_len;
            struct shm_buffer source;
        } rendezvous;
    };
    /* Bits 0-15 count this line, bits 16-31 are its kind, and bits 32-63 its call's signature. */
    _Atomic uint64_t flag;
};

/* How a rendezvous stands. The receiver asks the sender to push a share, and may withdraw that between slices. It
 * refuses one buffer, or all private ones from now on. */
enum shm_answer { SHM_UNANSWERED, SHM_ASKED, SHM_PUSHING, SHM_PUSHED, SHM_NOT_PUSHED, SHM_REFUSED, SHM_REFUSED_ALL };

struct shm_receipt {
    _Alignas(LMI_CACHE_LINE) _Atomic uint32_t taken; /* the lines that the reader has finished with */
    _Atomic uint32_t maps_blocks;                    /* the reader has mapped the owner's pool */
    _Atomic uint64_t answer;                         /* the rendezvous's count << 8 | an enum shm_answer */
    struct shm_buffer target;                        /* where to push */
    uint64_t from;                                   /* the first byte to push or, after a refusal, to stage */
};

_Static_assert(sizeof(struct shm_area) == 2 * (size_t)LMI_CACHE_LINE, "two cache lines before the directory");
_Static_assert(sizeof(struct shm_line) == LMI_CACHE_LINE, "one cache line");
_Static_assert(sizeof(struct shm_receipt) == LMI_CACHE_LINE, "one cache line");

/* Of a channel to one peer. */
static inline unsigned shm_pair_depth(int ranks)
{
    return ranks == 2 ? 32 : ranks <= 4 ? 16 : 8;
}

#endif
