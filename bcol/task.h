/* One collective over one group of ranks, as a pattern sees it. */
#ifndef BCOL_TASK_H
#define BCOL_TASK_H

#include "lmngr/core/base.h"
#include <lmngr/coll.h>

/* For the short path, which takes tens of nanoseconds. */
#define BCOL_INLINE static inline __attribute__((always_inline))

struct bcol_span {
    char *at;
    size_t len;
};

/* A buffer that has a block for each member. */
struct bcol_blocks {
    char *base;
    size_t len;           /* of every block, unless there are counts */
    const size_t *counts; /* in elements, as are the displacements */
    const ptrdiff_t *displs;
};

struct bcol_task {
    int size, me, root;
    int radix;
    size_t unit; /* bytes in an element */
    lmcoll_combine_fn *combine;
    void *combine_arg;

    /* The vector, or this member's own block. send == recv where the call is in place. */
    const char *send;
    char *recv;
    size_t len;

    struct bcol_blocks in, out;
    size_t window_start, window_len; /* the part of each block that this task covers */
    bool in_place;                   /* `in` is overwritten by the result */

    char *scratch; /* as much as the algorithm asks for */
};

BCOL_INLINE struct bcol_span bcol_block(const struct bcol_task *task, const struct bcol_blocks *blocks, int member)
{
    size_t len = blocks->counts ? blocks->counts[member] * task->unit : blocks->len;
    if (len <= task->window_start)
        return (struct bcol_span){NULL, 0};
    ptrdiff_t offset = blocks->counts ? blocks->displs[member] * (ptrdiff_t)task->unit : member * (ptrdiff_t)len;
    return (struct bcol_span){blocks->base + offset + task->window_start,
                              lmi_min(len - task->window_start, task->window_len)};
}

/* Where a member's part starts when the vector is shared out evenly, on cache lines if elements allow. */
static inline size_t bcol_part_start(const struct bcol_task *task, int member)
{
    size_t grain = LMI_CACHE_LINE % task->unit == 0 ? LMI_CACHE_LINE : task->unit;
    size_t grains = (task->len + grain - 1) / grain;
    return lmi_min(grains * (size_t)member / (size_t)task->size * grain, task->len);
}

static inline size_t bcol_part_len(const struct bcol_task *task, int member)
{
    return bcol_part_start(task, member + 1) - bcol_part_start(task, member);
}

/* The member `distance` places from `member`, round the group; |distance| <= size. */
static inline int bcol_shift(const struct bcol_task *task, int member, int distance)
{
    int shifted = member + distance;
    return shifted < 0 ? shifted + task->size : shifted >= task->size ? shifted - task->size : shifted;
}

/* A reduction's scratch is three vectors: one where operands may land, and two spare ones for the pattern. */
enum { BCOL_SCRATCH_VECTORS = 3 };

static inline size_t bcol_vector_room(const struct bcol_task *task)
{
    return lmi_align_up(task->len, LMI_CACHE_LINE);
}

static inline char *bcol_spare(const struct bcol_task *task, int which)
{
    return task->scratch + (size_t)(1 + which) * bcol_vector_room(task);
}

#endif
