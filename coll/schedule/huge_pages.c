#include "coll/schedule/huge_pages.h"

#include "lmngr/core/collapse.h"

enum {
    HUGE_PAGE_LOG = 21,
    HUGE_PAGE = 1 << HUGE_PAGE_LOG,
    TABLE_ENTRIES = 1024,
    /* Collapsing costs about as much as a few copies. It is tried again later, in case the address has new pages. */
    FIRST_COLLAPSE = 3,
    COLLAPSE_EVERY = 256
};

/* The address of a huge page, plus the times that it was seen. Threads that race lose a count, and no more. */
static _Atomic uintptr_t sightings[TABLE_ENTRIES];

static void note_range(const char *buffer, size_t len)
{
    uintptr_t end = lmi_align_down((uintptr_t)buffer + len, HUGE_PAGE);
    for (uintptr_t page = lmi_align_up((uintptr_t)buffer, HUGE_PAGE); buffer && page < end; page += HUGE_PAGE) {
        _Atomic uintptr_t *entry = &sightings[(page >> HUGE_PAGE_LOG) % TABLE_ENTRIES];
        uintptr_t known = atomic_load_explicit(entry, memory_order_relaxed);
        uintptr_t seen = lmi_align_down(known, HUGE_PAGE) == page ? (known + 1) % COLLAPSE_EVERY : 1;
        atomic_store_explicit(entry, page + seen, memory_order_relaxed);
        if (seen == FIRST_COLLAPSE)
            lmi_collapse((const void *)page, HUGE_PAGE);
    }
}

static void note_side(const lmcoll_task *task, const lmcoll_blocks *blocks, bool has_blocks, const char *own)
{
    if (!has_blocks) {
        note_range(own, task->len);
    } else if (!blocks->counts) {
        note_range(blocks->base, blocks->len * (size_t)task->size);
    } else {
        for (int rank = 0; blocks->displs && rank < task->size; rank++) {
            struct bcol_span block = bcol_block(task, blocks, rank);
            note_range(block.at, block.len);
        }
    }
}

void coll_note_buffers(const struct coll_call *call)
{
    const lmcoll_task *task = &call->task;
    if (call->largest * (size_t)task->size < HUGE_PAGE || task->collective == LMCOLL_NEIGHBOR_ALLTOALLV)
        return;
    unsigned at_root = task->me == task->root ? COLL_GATHERS | COLL_SCATTERS : 0;
    bool sends_blocks =
        coll_is_one_of(call->task.collective, COLL_ALLTOALLS | COLL_REDUCE_SCATTERS | (at_root & COLL_SCATTERS));
    bool receives_blocks =
        coll_is_one_of(call->task.collective, COLL_ALLTOALLS | COLL_ALLGATHERS | (at_root & COLL_GATHERS));
    if (sends_blocks || !task->in_place)
        note_side(task, &task->in, sends_blocks, task->send);
    if (!sends_blocks || !task->in_place)
        note_side(task, &task->out, receives_blocks, task->recv);
}
