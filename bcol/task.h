/* One collective over one group of ranks, and the judging of what arrives for it. */
#ifndef BCOL_TASK_H
#define BCOL_TASK_H

#include "lmngr/core/base.h"
#include <lmngr/bcol.h>
#include <stdlib.h>
#include <string.h>

/* For what a call of tens of nanoseconds passes through. */
#define BCOL_INLINE static inline __attribute__((always_inline))

#define BCOL_TRY(expression)                                                                                           \
    do {                                                                                                               \
        lmngr_status tried = (expression);                                                                             \
        if (LMI_UNLIKELY(tried != LMNGR_OK))                                                                           \
            return tried;                                                                                              \
    } while (0)

enum {
    BCOL_COLLECTIVE_COUNT = LMCOLL_NEIGHBOR_ALLTOALLV + 1,
    /* A short message travels in one piece, and its sender never waits for its receiver to call. */
    BCOL_SHORT_BYTES = 4096,
    /* Up to this many ranks of a node all talk to each other directly. */
    BCOL_DIRECT_RANKS = 16
};

/* calloc() for what every new team needs. Before version 2.41, glibc's own takes a lock where malloc() takes none. */
static inline void *bcol_zeroed(size_t len)
{
    void *memory = malloc(len);
    /* Or the compiler would turn this back into calloc(). */
    __asm__("" : "+r"(len));
    return memory ? memset(memory, 0, len) : NULL;
}

struct bcol_span {
    char *at;
    size_t len;
};

BCOL_INLINE struct bcol_span bcol_block(const lmcoll_task *task, const lmcoll_blocks *blocks, int member)
{
    size_t len = blocks->counts ? blocks->counts[member] * task->unit : blocks->len;
    if (len == 0)
        return (struct bcol_span){NULL, 0};
    ptrdiff_t offset = blocks->counts ? blocks->displs[member] * (ptrdiff_t)task->unit : member * (ptrdiff_t)len;
    return (struct bcol_span){blocks->base + offset, len};
}

/* Where the `index`th of `count` even parts of the vector starts, on a cache line if elements allow. */
static inline size_t bcol_cut(const lmcoll_task *task, int index, int count)
{
    size_t grain = LMI_CACHE_LINE % task->unit == 0 ? LMI_CACHE_LINE : task->unit;
    size_t grains = (task->len + grain - 1) / grain;
    return lmi_min(grains * (size_t)index / (size_t)count * grain, task->len);
}

static inline size_t bcol_part_start(const lmcoll_task *task, int member)
{
    return bcol_cut(task, member, task->size);
}

static inline size_t bcol_part_len(const lmcoll_task *task, int member)
{
    return bcol_part_start(task, member + 1) - bcol_part_start(task, member);
}

/* The member `distance` places from `member`, round the group; |distance| <= size. */
static inline int bcol_shift(const lmcoll_task *task, int member, int distance)
{
    int shifted = member + distance;
    return shifted < 0 ? shifted + task->size : shifted >= task->size ? shifted - task->size : shifted;
}

/* Whether a neighbour is another rank. */
static inline bool bcol_is_peer(const lmcoll_task *task, int neighbor)
{
    return neighbor >= 0 && neighbor != task->me;
}

/* Delivers the blocks of a neighbourhood exchange that this rank has for itself. */
lmngr_status bcol_copy_to_self(lmcoll_task *task);

/* A signature holds the low bits of a call's collective, of its place among the team's calls, and of its root. A
 * broadcast with BCOL_ANNOUNCES carries only the length of a long one, which follows. */
enum {
    BCOL_COLLECTIVE_MASK = 31,
    BCOL_ANNOUNCES = 32,
    BCOL_SEQUENCE_SHIFT = 6,
    BCOL_SEQUENCE_MASK = 1023,
    BCOL_ROOT_SHIFT = 16
};

BCOL_INLINE uint32_t bcol_signature(lmcoll_collective collective, uint64_t sequence, int root)
{
    return (uint32_t)collective | ((uint32_t)sequence & BCOL_SEQUENCE_MASK) << BCOL_SEQUENCE_SHIFT |
           (uint32_t)root << BCOL_ROOT_SHIFT;
}

/* What was unusual about the messages that a call received. */
enum { BCOL_TRUNCATED = 1, BCOL_ANNOUNCED = 2, BCOL_REJECTED = 4 };

struct lmcoll_receipts {
    unsigned unusual;
    size_t *received; /* the caller's, or NULL */
    /* The last message that was truncated or rejected. */
    int block;
    uint32_t signature;
    size_t sent_len, room;
};

BCOL_INLINE lmngr_status bcol_accept(lmcoll_task *task, int block, uint32_t signature, size_t sent_len, size_t *len)
{
    if (LMI_LIKELY(signature == task->signature && sent_len == *len))
        return LMNGR_OK;
    return lmcoll_task_accept(task, block, signature, sent_len, len);
}

#endif
