/* What ranks of a node share. Changing any of it means a new COLL_LAYOUT.
 *
 * A node has one segment, a sparse file from which each rank takes what it needs. Places in it count cache lines.
 *
 *   index     a rank's table of its areas, by their teams' numbers. Its place follows from the rank
 *   area      a rank's part in one team: a header, and a directory of its channels
 *   channel   an acknowledgement (ack) for each reader, then a ring of lines that the owner writes once for all of them
 *
 * A rank has a channel to each peer, and one for each level of the team's tree, which its group there reads. Each is
 * made when it first sends on it. */
#ifndef BCOL_SHM_LAYOUT_H
#define BCOL_SHM_LAYOUT_H

#include "bcol/task.h"
#include "net/local/local.h"

enum {
    SHM_INLINE_BYTES = 56,
    SHM_SPARE_PIECES = 4,
    SHM_SPARE_BYTES = SHM_SPARE_PIECES * BCOL_SHORT_BYTES,
    SHM_SWAP_BYTES = 128 * 1024,
    SHM_SWAP_BUFFERS = 4, /* that each end of a link may make */
    SHM_GROUP_DEPTH = 16,
    SHM_WISH_WORDS = 11,
    SHM_FUTEXES = 15,
    SHM_BUCKETS = 3840
};

/* Counts of lines start just short of where their shared 16- and 32-bit forms wrap, so that every run crosses it. */
#define SHM_FIRST_COUNT (((uint64_t)1 << 32) - 100)

/* Faster paths that some rank must do without. */
enum shm_loss { SHM_NO_BLOCKS, SHM_NO_SINGLE_COPY, SHM_LOSSES };

struct shm_segment_header {
    _Atomic uint32_t chunks;   /* that ranks have taken, beyond the header and the indexes */
    _Atomic uint32_t warnings; /* a bit for each that some rank has printed */
    _Atomic uint32_t losses;   /* a bit for each; whoever sets it writes the reason, before the ranks next agree */
    char reasons[SHM_LOSSES][320];
    _Alignas(LMI_CACHE_LINE) _Atomic uint32_t has_failure; /* of any team, ever */
};

struct shm_index {
    /* A team's number picks one. The owner sets it before it sleeps, and a peer that has sent or taken clears it. */
    struct {
        _Alignas(LMI_CACHE_LINE) _Atomic uint32_t asleep;
    } futexes[SHM_FUTEXES];
    _Alignas(LMI_CACHE_LINE) _Atomic uint32_t is_closing;           /* the owner will read no more messages */
    _Alignas(LMI_CACHE_LINE) _Atomic uint32_t buckets[SHM_BUCKETS]; /* see areas.c */
};

struct shm_area {
    _Alignas(LMI_CACHE_LINE) _Atomic uint64_t stuck_in;
    /* The owner's latest push into a peer's buffer, which that peer may withdraw; see rendezvous.c. */
    struct shm_push {
        _Atomic uint64_t address, len; /* a struct iovec */
        _Atomic int32_t thread;        /* that makes the system call; 0 for a plain copy */
    } push;

    _Alignas(LMI_CACHE_LINE) _Atomic uint64_t number;
    _Atomic uint64_t users;      /* the low half counts holders, and the high half the members that have left */
    _Atomic uint64_t failure;    /* an lmcoll_failure, or 0 */
    _Atomic uint32_t next;       /* in its bucket */
    _Atomic uint32_t channels[]; /* by peer and then by level; 0 until made */
};

/* Kinds up to SHM_INLINE_BYTES are the length of a payload in the line itself. */
enum shm_kind { SHM_IN_SEGMENT = 64, SHM_IN_BLOCK, SHM_SWAPPED, SHM_RENDEZVOUS };

/* What the sender of a long message tells the tuner. */
struct shm_stamp {
    uint64_t began_ns;      /* when it began on this line; 0 unless the message is a trial */
    uint64_t last_ended_ns; /* when its last round with a trial ended */
};

struct shm_line {
    _Alignas(LMI_CACHE_LINE) union {
        char payload[SHM_INLINE_BYTES];
        struct {
            uint64_t message_len;
            uint64_t offset, len; /* of this chunk, in bytes */
            struct shm_stamp stamp;
            uint32_t spent_ns; /* on staging the chunk, in a trial */
            uint32_t transfer; /* an enum shm_transfer */
        } staged;
        struct {
            uint64_t message_len;
            struct net_local_buffer source;
            struct shm_stamp stamp;
        } rendezvous;
    };
    /* Bits 0-15 count this line, bits 16-31 are its kind, and bits 32-63 its call's signature. */
    _Atomic uint64_t flag;
};

/* How a rendezvous stands. The receiver asks the sender to push a share, and may withdraw that request. It
 * refuses one buffer, or all private ones from now on. */
enum shm_answer {
    SHM_UNANSWERED,
    SHM_ASKED,
    SHM_PUSHING,
    SHM_WITHDRAWN,
    SHM_PUSHED,
    SHM_NOT_PUSHED,
    SHM_REFUSED,
    SHM_REFUSED_ALL
};

struct shm_ack {
    _Alignas(LMI_CACHE_LINE) _Atomic uint32_t taken; /* the lines that the reader has finished with */
    _Atomic uint32_t maps_blocks;                    /* the reader has mapped the owner's pool */
    _Atomic uint64_t answer;                         /* the rendezvous's count << 8 | an enum shm_answer */
    struct net_local_buffer target;                  /* where to push */
    uint64_t from;                                   /* the first byte to push or, after a refusal, to stage */
};

/* In a channel to one peer this follows the ack. It says how the reader wants long messages sent, with a word for each
 * collective; see tuner.h. It has its own line, since it seldom changes. */
struct shm_wishes {
    _Alignas(LMI_CACHE_LINE) _Atomic uint32_t words[SHM_WISH_WORDS];
};

_Static_assert(sizeof(struct shm_index) == 16384, "no index crosses a window");
_Static_assert(offsetof(struct shm_push, len) == offsetof(struct iovec, iov_len) && sizeof(struct iovec) == 16,
               "the kernel reads a push as an iovec");
_Static_assert(sizeof(struct shm_line) == LMI_CACHE_LINE, "one cache line");
_Static_assert(sizeof(struct shm_ack) == LMI_CACHE_LINE && sizeof(struct shm_wishes) == LMI_CACHE_LINE,
               "one cache line");

/* Of a channel to one peer. */
static inline unsigned shm_pair_depth(int ranks)
{
    return ranks == 2 ? 32 : ranks <= 4 ? 16 : 8;
}

#endif
