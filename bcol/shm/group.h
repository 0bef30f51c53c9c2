/* Whole operations on short data among a node's ranks, and the steps that they are made of.
 *
 * An operation keeps its place in task->progress. It waits for all the lines of a step before it reads any, so a step
 * that has to wait has changed nothing. Between a pair it sends what the direct algorithms would, so ranks whose own
 * lengths differ need not agree on which to use. */
#ifndef BCOL_SHM_GROUP_H
#define BCOL_SHM_GROUP_H

#include "bcol/shm/staging.h"
#include "bcol/shm/swapping.h"
#include "bcol/tree.h"

/* Another rank's channel that this one reads. */
struct shm_source {
    struct shm_link *link;
    struct shm_receiver *receiver;
};

/* The children of this rank's subtree at one level. The top level has all that are left, at most BCOL_DIRECT_RANKS. */
struct shm_level {
    int count, own;
    struct shm_sender *sender; /* which the other children's leaders read */
    /* By child, its leader: by the channel that they all read, and by the one to this rank alone. */
    struct shm_source from_group[BCOL_DIRECT_RANKS], from_pair[BCOL_DIRECT_RANKS];
    uint8_t nearest_first[BCOL_DIRECT_RANKS]; /* the other children */
    int leaders[BCOL_DIRECT_RANKS];
    struct shm_reader readers[BCOL_DIRECT_RANKS];
    struct shm_sender own_sender;
};

struct shm_group {
    struct shm_port *port;
    int top;     /* -1 until the tree is built */
    int highest; /* the highest level at which this rank leads its own child */
    struct shm_level *levels[BCOL_TREE_LEVELS];
    /* Of a neighbourhood exchange. Blocks that come in are numbered through all exchanges. */
    int sent;
    uint64_t first_block, passes;
    const char *operand; /* what this rank has reduced so far */

    /* What the task last had to wait for: a channel's readers, some sources, or members from `first` up to `end`. */
    struct shm_wait {
        struct shm_sender *sender;
        const struct shm_source *sources;
        int first, end;
    } wait;

    struct bcol_tree tree;
    struct shm_source parent; /* in the last broadcast */
    /* Only a tree has sums to keep, and those are short, so an operand that is set aside fits behind them. */
    char *sum, *aside;
    char room[LMI_CACHE_LINE + BCOL_SHORT_BYTES]; /* `sum` is its first whole cache line */
};

lmngr_status bcol_shm_make_level(struct shm_group *group, int number);

/* The channel on which `member` writes to its group at the level where this rank meets it. */
lmngr_status bcol_shm_group_source(struct shm_group *group, int level, int member, struct shm_source *source);

/* tree_operations.c */
lmcoll_operation_fn bcol_shm_barrier, bcol_shm_bcast, bcol_shm_reduce, bcol_shm_allreduce;
lmcoll_operation_fn bcol_shm_pair_barrier, bcol_shm_pair_bcast, bcol_shm_pair_reduce, bcol_shm_pair_allreduce;
/* flat_operations.c */
lmcoll_operation_fn bcol_shm_gather, bcol_shm_scatter, bcol_shm_allgather, bcol_shm_alltoall, bcol_shm_reduce_scatter,
    bcol_shm_scan, bcol_shm_neighbors;

/* Level 0 comes with the tree. */
BCOL_INLINE lmngr_status shm_level_ready(struct shm_group *group, int level)
{
    return LMI_LIKELY(group->levels[level]) ? LMNGR_OK : bcol_shm_make_level(group, level);
}

lmngr_status bcol_shm_post_slowly(struct shm_group *group, struct shm_sender *sender, const lmcoll_task *task,
                                  const char *data, size_t len);

BCOL_INLINE lmngr_status shm_post(struct shm_group *group, struct shm_sender *sender, const lmcoll_task *task,
                                  const char *data, size_t len)
{
    if (LMI_UNLIKELY(len > SHM_INLINE_BYTES || !shm_knows_of_room(sender)))
        return bcol_shm_post_slowly(group, sender, task, data, len);
    shm_post_inline(sender, data, len, task->signature);
    return LMNGR_OK;
}

lmngr_status bcol_shm_await_slowly(struct shm_source source, unsigned polls, size_t len);

/* Polls for a message of about `len` bytes. */
BCOL_INLINE lmngr_status shm_await(struct shm_source source, const lmcoll_task *task, size_t len)
{
    const struct shm_line *line = source.receiver->next;
    uint16_t count = (uint16_t)(source.receiver->taken + 1);
    /* Pairs with shm_publish(). */
    for (unsigned polls = task->polls; (uint16_t)atomic_load_explicit(&line->flag, memory_order_acquire) != count;
         polls--) {
        if (LMI_UNLIKELY(polls == 0 || len > SHM_INLINE_BYTES || !source.receiver->ack))
            return bcol_shm_await_slowly(source, polls, len);
        lmi_cpu_relax();
    }
    return LMNGR_OK;
}

BCOL_INLINE lmngr_status shm_blocked(struct shm_group *group, lmngr_status status, const struct shm_source *sources,
                                     int first, int end)
{
    group->wait = (struct shm_wait){NULL, sources, first, end};
    return status;
}

/* A message that has arrived. */
struct shm_arrival {
    const char *bytes;
    size_t sent_len, kept;
};

lmngr_status bcol_shm_read_slowly(struct shm_source source, lmcoll_task *task, int block, size_t room,
                                  struct shm_arrival *arrival);

/* Lends it until shm_done(). */
BCOL_INLINE lmngr_status shm_read(struct shm_source source, lmcoll_task *task, size_t room, struct shm_arrival *arrival)
{
    const struct shm_line *line = source.receiver->next;
    uint64_t envelope = atomic_load_explicit(&line->flag, memory_order_relaxed) >> 16;
    if (LMI_LIKELY(room <= SHM_INLINE_BYTES && envelope == ((uint64_t)task->signature << 16 | room))) {
        *arrival = (struct shm_arrival){line->payload, room, room};
        return LMNGR_OK;
    }
    struct shm_arrival other;
    lmngr_status status = bcol_shm_read_slowly(source, task, source.link->reader.member, room, &other);
    *arrival = other;
    return status;
}

BCOL_INLINE void shm_done(struct shm_source source)
{
    shm_take_and_keep(source.link, source.receiver);
    shm_infer_acks(&source.link->out);
}

BCOL_INLINE lmngr_status shm_receive(struct shm_source source, lmcoll_task *task, struct bcol_span room)
{
    struct shm_arrival arrival;
    BCOL_TRY(shm_read(source, task, room.len, &arrival));
    bcol_copy_short(room.at, arrival.bytes, arrival.kept);
    shm_done(source);
    return LMNGR_OK;
}

/* The peer will want an answer soon. Asking for that line now hides the time until the next call writes it. */
BCOL_INLINE void shm_prefetch_answer(const struct shm_sender *sender, size_t len)
{
    if (len <= SHM_INLINE_BYTES)
        bcol_prefetch_to_write(sender->next);
}

/* Asked before a wait, so that the division is not in the way after it. Both fit in 32 bits, where it is quicker. */
BCOL_INLINE size_t shm_elements(const lmcoll_task *task)
{
    return (uint32_t)task->len / (uint32_t)task->unit;
}

/* out = x[0] op ... op x[count - 1], all of which have arrived. x[own] is `mine`, which may be `out`. */
BCOL_INLINE lmngr_status shm_fold(struct shm_group *group, lmcoll_task *task, const struct shm_source *sources,
                                  int count, int own, const char *mine, char *out, size_t elements)
{
    size_t len = task->len;
    if (LMI_UNLIKELY(mine == out && own >= 2 && own < count)) {
        bcol_copy_short(group->aside, mine, len);
        mine = group->aside;
    }
    struct shm_arrival left = {.bytes = mine}, right;
    if (own != 0)
        BCOL_TRY(shm_read(sources[0], task, len, &left));
    if (count == 1 && out != left.bytes)
        bcol_copy_short(out, left.bytes, len);
    for (int i = 1; i < count; i++, left.bytes = out) {
        right.bytes = mine;
        if (i != own)
            BCOL_TRY(shm_read(sources[i], task, len, &right));
        task->combine(out, left.bytes, right.bytes, elements, task->combine_arg);
        if (i != own)
            shm_done(sources[i]);
    }
    if (own != 0)
        shm_done(sources[0]);
    return LMNGR_OK;
}

#endif
