/* The short path: a blocking call of short messages among a few ranks of one node, with no plan and no steps. It sends
 * the very messages that the direct patterns would, so each rank may take it or not as suits its own arguments. */
#ifndef COLL_SHORT_H
#define COLL_SHORT_H

#include "bcol/copy.h"
#include "bcol/shm/mailbox.h"
#include "coll/call.h"
#include "coll/failure.h"
#include "coll/wait.h"

#define COLL_TRY(expression)                                                                                           \
    do {                                                                                                               \
        lmngr_status tried = (expression);                                                                             \
        if (LMI_UNLIKELY(tried != LMNGR_OK))                                                                           \
            return tried;                                                                                              \
    } while (0)

enum { SHORT_PREFETCH_ARRIVING_UP_TO = 512, SHORT_PREFETCH_SENT_FROM = 2048 };

/* Ranks from `first` up to `end`, without this one. */
struct short_range {
    int first, end;
};

/* Out of line, for when something is not there yet. `later` are the ranks that the call has still to hear from. */
lmngr_status coll_short_await_line(lmcoll_team *team, int peer, struct short_range later);
lmngr_status coll_short_await_room(lmcoll_team *team, int peer);
lmngr_status coll_short_await_staging(lmcoll_team *team, size_t len);

BCOL_INLINE struct shm_link *short_link(const lmcoll_team *team, int peer)
{
    return (struct shm_link *)team->routes.links[peer];
}

BCOL_INLINE struct short_range short_only(int rank)
{
    return (struct short_range){rank, rank + 1};
}

BCOL_INLINE bool coll_may_be_short(const lmcoll_team *team)
{
    /* Pairs with finish_first(), after which the team is ours alone. */
    return atomic_load_explicit(&team->queued, memory_order_acquire) == 0 && team->takes_short_path;
}

/* All sends come before any receive, so they must fit in staging that only earlier calls can be holding. */
BCOL_INLINE bool coll_fits_short(const struct coll_call *call)
{
    if (call->largest > BCOL_SHM_SHORT_BYTES)
        return false;
    size_t copies = (size_t)call->task.size - 1;
    return !coll_is_one_of(call->collective, COLL_SCATTERS | COLL_ALLTOALLS | COLL_REDUCE_SCATTERS) ||
           copies < SHM_SPARE_PIECES || copies * lmi_align_up(call->largest, LMI_CACHE_LINE) <= SHM_SPARE_PIECE_BYTES;
}

BCOL_INLINE lmngr_status short_send(lmcoll_team *team, struct short_range to, const char *data, size_t len)
{
    char *staged = NULL;
    for (int peer = to.first; peer < to.end && len > 0; peer++) {
        if (peer == team->rank)
            continue;
        struct shm_link *link = short_link(team, peer);
        if (LMI_UNLIKELY(!shm_has_room(link)))
            COLL_TRY(coll_short_await_room(team, peer));
        if (len <= SHM_INLINE_BYTES) {
            shm_post_inline(link, data, len);
            continue;
        }
        struct shm_staging *staging = &team->shm->spare;
        if (!staged) {
            while (LMI_UNLIKELY(!(staged = shm_staging_room(team->shm, staging, len))))
                COLL_TRY(coll_short_await_staging(team, len));
            bcol_copy_short(staged, data, len);
            shm_use_staging(staging, len);
        }
        shm_post_staged(link, staging, staged, len);
    }
    if (staged && len >= SHORT_PREFETCH_SENT_FROM)
        shm_prefetch_for_sending(team->shm, len);
    return LMNGR_OK;
}

/* Lends the peer's next message until shm_take(). */
BCOL_INLINE lmngr_status short_peek(lmcoll_team *team, int peer, int end, size_t len, const char **bytes)
{
    struct shm_link *link = short_link(team, peer);
    unsigned kind = shm_arrival(link);
    for (unsigned polls = team->wait.spin_polls; kind == 0 && polls > 0; polls--) {
        if (len > SHM_INLINE_BYTES && len <= SHORT_PREFETCH_ARRIVING_UP_TO)
            shm_prefetch_arrival(link, len);
        lmi_cpu_relax();
        kind = shm_arrival(link);
    }
    if (LMI_UNLIKELY(kind == 0)) {
        COLL_TRY(coll_short_await_line(team, peer, (struct short_range){peer, end}));
        kind = shm_arrival(link);
    }
    /* The peer will want an answer soon. Asking for that line now hides the time until the next call writes it. */
    if (len <= SHM_INLINE_BYTES)
        bcol_prefetch_to_write(shm_next_line(link));
    size_t arrived;
    *bytes = shm_payload(link, kind, &arrived);
    if (len > SHM_INLINE_BYTES)
        link->peer_spare_used = (uintptr_t)*bytes - (uintptr_t)link->peer_spare + lmi_align_up(len, LMI_CACHE_LINE);
    if (LMI_LIKELY(*bytes && arrived == len))
        return LMNGR_OK;
    lmngr_status status = coll_fail(team, bcol_shm_bad_line(link), peer);
    return status < 0 ? status : LMNGR_ERR_PEER;
}

BCOL_INLINE lmngr_status short_receive(lmcoll_team *team, int peer, int end, char *out, size_t len)
{
    const char *bytes;
    if (len == 0)
        return LMNGR_OK;
    COLL_TRY(short_peek(team, peer, end, len, &bytes));
    bcol_copy_short(out, bytes, len);
    shm_take(short_link(team, peer));
    return LMNGR_OK;
}

/* out = x[0] op ... op x[count - 1], where this rank's operand is `mine`, which may overlap `out`. */
BCOL_INLINE lmngr_status short_fold(lmcoll_team *team, const struct bcol_task *task, int count, char *out,
                                    const char *mine, size_t len)
{
    _Alignas(LMI_CACHE_LINE) char aside[BCOL_SHM_SHORT_BYTES];
    if (len == 0 || count == 0)
        return LMNGR_OK;
    if (task->in_place && (task->me >= 2 || out != mine)) {
        bcol_copy_short(aside, mine, len);
        mine = aside;
    }
    const char *left = mine, *right;
    if (task->me != 0)
        COLL_TRY(short_peek(team, 0, count, len, &left));
    if (count == 1 && out != left)
        bcol_copy_short(out, left, len);
    /* Both fit in 32 bits, where division is quicker. */
    size_t elements = len == task->unit ? 1 : (uint32_t)len / (uint32_t)task->unit;
    for (int rank = 1; rank < count; rank++, left = out) {
        right = mine;
        if (rank != task->me)
            COLL_TRY(short_peek(team, rank, count, len, &right));
        task->combine(out, left, right, elements, task->combine_arg);
        if (rank != task->me)
            shm_take(short_link(team, rank));
    }
    if (task->me != 0)
        shm_take(short_link(team, 0));
    return LMNGR_OK;
}

BCOL_INLINE lmngr_status short_send_blocks(lmcoll_team *team, const struct bcol_task *task)
{
    for (int peer = 0; peer < task->size; peer++) {
        struct bcol_span block = bcol_block(task, &task->in, peer);
        COLL_TRY(short_send(team, short_only(peer), block.at, block.len));
    }
    return LMNGR_OK;
}

BCOL_INLINE void short_copy_own(char *out, const char *in, size_t len)
{
    if (in && out != in && len > 0)
        bcol_copy_short(out, in, len);
}

BCOL_INLINE lmngr_status short_receive_blocks(lmcoll_team *team, const struct bcol_task *task, const char *own)
{
    struct bcol_span block = bcol_block(task, &task->out, task->me);
    short_copy_own(block.at, own, block.len);
    for (int peer = 0; peer < task->size; peer++) {
        block = bcol_block(task, &task->out, peer);
        if (peer != task->me)
            COLL_TRY(short_receive(team, peer, task->out.counts ? peer + 1 : task->size, block.at, block.len));
    }
    return LMNGR_OK;
}

BCOL_INLINE lmngr_status short_barrier(lmcoll_team *team)
{
    char token = 0;
    COLL_TRY(short_send(team, (struct short_range){0, team->size}, &token, sizeof token));
    for (int peer = 0; peer < team->size; peer++)
        if (peer != team->rank)
            COLL_TRY(short_receive(team, peer, team->size, &token, sizeof token));
    return LMNGR_OK;
}

lmngr_status coll_short_reduce_scatter(lmcoll_team *team, struct bcol_task task);

BCOL_INLINE lmngr_status coll_run_short(lmcoll_team *team, lmcoll_collective collective, const struct bcol_task *task)
{
    const struct short_range all = {0, task->size};
    bool is_root = task->me == task->root;
    team->wait.collective = collective;
    team->wait.warned = false;
    switch (collective) {
    case LMCOLL_BARRIER:
        return short_barrier(team);
    case LMCOLL_BCAST:
        return is_root ? short_send(team, all, task->recv, task->len)
                       : short_receive(team, task->root, task->root + 1, task->recv, task->len);
    case LMCOLL_REDUCE:
        return is_root ? short_fold(team, task, task->size, task->recv, task->send, task->len)
                       : short_send(team, short_only(task->root), task->send, task->len);
    case LMCOLL_ALLREDUCE:
        COLL_TRY(short_send(team, all, task->send, task->len));
        return short_fold(team, task, task->size, task->recv, task->send, task->len);
    case LMCOLL_SCAN:
    case LMCOLL_EXSCAN:
        COLL_TRY(short_send(team, (struct short_range){task->me + 1, task->size}, task->send, task->len));
        return short_fold(team, task, task->me + (collective == LMCOLL_SCAN), task->recv, task->send, task->len);
    case LMCOLL_GATHER:
    case LMCOLL_GATHERV:
        return is_root ? short_receive_blocks(team, task, task->send)
                       : short_send(team, short_only(task->root), task->send, task->len);
    case LMCOLL_SCATTER:
    case LMCOLL_SCATTERV:
        if (!is_root)
            return short_receive(team, task->root, task->root + 1, task->recv, task->len);
        COLL_TRY(short_send_blocks(team, task));
        short_copy_own(task->recv, bcol_block(task, &task->in, task->me).at, task->len);
        return LMNGR_OK;
    case LMCOLL_ALLGATHER:
    case LMCOLL_ALLGATHERV:
        COLL_TRY(short_send(team, all, task->send, task->len));
        return short_receive_blocks(team, task, task->send);
    case LMCOLL_ALLTOALL:
    case LMCOLL_ALLTOALLV:
        COLL_TRY(short_send_blocks(team, task));
        return short_receive_blocks(team, task, bcol_block(task, &task->in, task->me).at);
    default:
        return coll_short_reduce_scatter(team, *task);
    }
}

#endif
