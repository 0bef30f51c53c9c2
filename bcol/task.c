#include "bcol/task.h"

#include "lmngr/core/error.h"
#include <string.h>

static void record(lmcoll_task *task, unsigned what, int block, uint32_t signature, size_t sent_len, size_t room)
{
    struct lmcoll_receipts *receipts = task->receipts;
    *receipts =
        (struct lmcoll_receipts){receipts->unusual | what, receipts->received, block, signature, sent_len, room};
}

lmngr_status lmcoll_task_accept(lmcoll_task *task, int block, uint32_t signature, size_t sent_len, size_t *len)
{
    bool is_bcast = task->collective == LMCOLL_BCAST && !task->exact;
    uint32_t differences = (signature ^ task->signature) & ~(is_bcast ? (uint32_t)BCOL_ANNOUNCES : 0);
    bool overflows = sent_len > *len;
    if (differences != 0 || (sent_len != *len && task->exact) || (overflows && sent_len > BCOL_SHORT_BYTES)) {
        record(task, BCOL_REJECTED, block, signature, sent_len, *len);
        return LMI_FAIL(LMNGR_ERR_PEER, "a message is not the one expected");
    }
    if (overflows)
        record(task, BCOL_TRUNCATED, block, signature, sent_len, *len);
    bool has_one_block = is_bcast || task->collective == LMCOLL_SCATTER || task->collective == LMCOLL_SCATTERV;
    if (signature & BCOL_ANNOUNCES && is_bcast)
        task->receipts->unusual |= BCOL_ANNOUNCED;
    else if (sent_len < *len && task->receipts->received)
        task->receipts->received[has_one_block ? 0 : block] = sent_len;
    *len = lmi_min(*len, sent_len);
    /* What this member passes on is what the root sent. */
    if (is_bcast) {
        task->len = *len;
        task->signature = signature;
    }
    return LMNGR_OK;
}

lmngr_status bcol_copy_to_self(lmcoll_task *task)
{
    const lmcoll_neighbors *neighbors = task->neighbors;
    for (int i = 0, own = 0; i < (int)neighbors->source_count; i++) {
        if (neighbors->sources[i] != task->me)
            continue;
        while (neighbors->destinations[own] != task->me)
            own++;
        struct bcol_span block = bcol_block(task, &task->in, own++), room = bcol_block(task, &task->out, i);
        BCOL_TRY(bcol_accept(task, i, task->signature, block.len, &room.len));
        if (block.len > 0 && room.len > 0 && room.at != block.at)
            memcpy(room.at, block.at, room.len);
    }
    return LMNGR_OK;
}
