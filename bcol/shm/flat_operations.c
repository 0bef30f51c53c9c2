/* Operations in which each rank reads straight from those that have data for it. Steps up to the group's size send to
 * a member each, and the next as many receive from one. */
#include "bcol/shm/group.h"

BCOL_INLINE lmngr_status send_to(struct shm_group *group, const lmcoll_task *task, int member, const char *data,
                                 size_t len)
{
    if (member == task->me || len == 0)
        return LMNGR_OK;
    BCOL_TRY(shm_link_ready(group->port, member));
    return shm_post(group, &group->port->members[member].link->out, task, data, len);
}

/* The ranks from `member` up to `end` are those that have still to send. */
BCOL_INLINE lmngr_status receive_from(struct shm_group *group, lmcoll_task *task, int member, int end,
                                      struct bcol_span room)
{
    if (member == task->me || room.len == 0)
        return LMNGR_OK;
    BCOL_TRY(shm_link_ready(group->port, member));
    struct shm_link *link = group->port->members[member].link;
    const struct shm_source source = {link, &link->in};
    lmngr_status status = shm_await(source, task, room.len);
    if (LMI_UNLIKELY(status != LMNGR_OK))
        return shm_blocked(group, status, NULL, member, end);
    shm_prefetch_answer(&link->out, room.len);
    return shm_receive(source, task, room);
}

BCOL_INLINE void copy_own(struct bcol_span room, const char *own)
{
    if (own && room.at != own && room.len > 0)
        bcol_copy_short(room.at, own, room.len);
}

BCOL_INLINE lmngr_status send_blocks(struct shm_group *group, lmcoll_task *task)
{
    for (int member; (member = (int)task->progress) < task->size; task->progress++) {
        struct bcol_span block = bcol_block(task, &task->in, member);
        BCOL_TRY(send_to(group, task, member, block.at, block.len));
    }
    return LMNGR_OK;
}

BCOL_INLINE lmngr_status receive_blocks(struct shm_group *group, lmcoll_task *task, const char *own)
{
    if (task->progress <= (uint32_t)task->size) {
        copy_own(bcol_block(task, &task->out, task->me), own);
        task->progress = (uint32_t)task->size + 1;
    }
    for (int member; (member = (int)task->progress - task->size - 1) < task->size; task->progress++)
        BCOL_TRY(receive_from(group, task, member, task->out.counts ? member + 1 : task->size,
                              bcol_block(task, &task->out, member)));
    return LMNGR_OK;
}

lmngr_status bcol_shm_gather(void *group, lmcoll_task *task)
{
    return task->me == task->root ? receive_blocks(group, task, task->send)
                                  : send_to(group, task, task->root, task->send, task->len);
}

lmngr_status bcol_shm_scatter(void *group, lmcoll_task *task)
{
    const struct bcol_span room = {task->recv, task->len};
    if (task->me != task->root)
        return receive_from(group, task, task->root, task->root + 1, room);
    BCOL_TRY(send_blocks(group, task));
    copy_own(room, bcol_block(task, &task->in, task->me).at);
    return LMNGR_OK;
}

lmngr_status bcol_shm_alltoall(void *group, lmcoll_task *task)
{
    BCOL_TRY(send_blocks(group, task));
    return receive_blocks(group, task, bcol_block(task, &task->in, task->me).at);
}

static lmngr_status send_to_neighbors(struct shm_group *group, lmcoll_task *task)
{
    for (int i; (i = group->sent) < (int)task->neighbors->destination_count; group->sent++, task->progress++) {
        struct bcol_span block = bcol_block(task, &task->in, i);
        if (task->neighbors->destinations[i] >= 0)
            BCOL_TRY(send_to(group, task, task->neighbors->destinations[i], block.at, block.len));
    }
    return LMNGR_OK;
}

/* Several lines may have gone to a neighbour, so no ack can be inferred from its answer. */
static lmngr_status receive_block(lmcoll_task *task, int block, struct bcol_span room, struct shm_link *link)
{
    const struct shm_source source = {link, &link->in};
    struct shm_arrival arrival;
    BCOL_TRY(shm_await(source, task, room.len));
    BCOL_TRY(bcol_shm_read_slowly(source, task, block, room.len, &arrival));
    bcol_copy_short(room.at, arrival.bytes, arrival.kept);
    shm_take_and_keep(link, &link->in);
    task->progress++;
    return LMNGR_OK;
}

/* Takes what has come from any neighbour. A link's next_block is its first that may still be missing. */
static lmngr_status receive_from_neighbors(struct shm_group *group, lmcoll_task *task)
{
    lmngr_status outcome = LMNGR_OK;
    uint64_t pass = ++group->passes;
    for (int i = 0; i < (int)task->neighbors->source_count; i++) {
        int member = task->neighbors->sources[i];
        if (!bcol_is_peer(task, member))
            continue;
        struct bcol_span room = bcol_block(task, &task->out, i);
        if (room.len == 0)
            continue;
        BCOL_TRY(shm_link_ready(group->port, member));
        struct shm_link *link = group->port->members[member].link;
        if (link->missed_in == pass || link->next_block > group->first_block + (uint64_t)i)
            continue;
        lmngr_status status = receive_block(task, i, room, link);
        if (status < 0)
            return status;
        if (status == LMNGR_OK) {
            link->next_block = group->first_block + (uint64_t)i + 1;
            continue;
        }
        link->missed_in = pass;
        task->polls = 0;
        outcome = shm_blocked(group, status, NULL, member, member + 1);
    }
    return outcome;
}

/* Neighbours may have more for each other than their channels hold, so a rank receives while its sends wait. */
lmngr_status bcol_shm_neighbors(void *state, lmcoll_task *task)
{
    struct shm_group *group = state;
    if (task->progress == 0) {
        BCOL_TRY(bcol_copy_to_self(task));
        group->sent = 0;
        task->progress++;
    }
    lmngr_status sent = send_to_neighbors(group, task);
    if (sent < 0)
        return sent;
    BCOL_TRY(receive_from_neighbors(group, task));
    if (sent == LMNGR_OK)
        group->first_block += task->neighbors->source_count;
    return sent;
}

/* The rest are for groups of one level. */

lmngr_status bcol_shm_allgather(void *state, lmcoll_task *task)
{
    struct shm_group *group = state;
    BCOL_TRY(shm_level_ready(group, 0));
    const struct shm_level *level = group->levels[0];
    if (task->progress == 0) {
        if (task->len > 0)
            BCOL_TRY(shm_post(group, level->sender, task, task->send, task->len));
        copy_own(bcol_block(task, &task->out, task->me), task->send);
        task->progress++;
    }
    for (int member; (member = (int)task->progress - 1) < task->size; task->progress++) {
        struct bcol_span room = bcol_block(task, &task->out, member);
        if (member == task->me || room.len == 0)
            continue;
        lmngr_status status = shm_await(level->from_group[member], task, room.len);
        if (LMI_UNLIKELY(status != LMNGR_OK))
            return shm_blocked(group, status, level->from_group, member, task->out.counts ? member + 1 : task->size);
        shm_prefetch_answer(level->sender, room.len);
        BCOL_TRY(shm_receive(level->from_group[member], task, room));
    }
    if (!task->out.counts)
        shm_infer_acks(level->sender);
    return LMNGR_OK;
}

/* task->recv = the fold of the first `count` members' operands. */
static lmngr_status fold_first(struct shm_group *group, lmcoll_task *task, int count, const char *mine)
{
    if (task->len == 0 || count == 0)
        return LMNGR_OK;
    BCOL_TRY(shm_level_ready(group, 0));
    const struct shm_source *sources = group->levels[0]->from_pair;
    for (int member = 0; member < count; member++)
        if (member != task->me)
            BCOL_TRY(shm_blocked(group, shm_await(sources[member], task, task->len), sources, member, count));
    if (task->in_place && mine != task->recv)
        mine = memcpy(group->aside, mine, task->len);
    return shm_fold(group, task, sources, count, task->me, mine, task->recv, shm_elements(task));
}

lmngr_status bcol_shm_reduce_scatter(void *group, lmcoll_task *task)
{
    BCOL_TRY(send_blocks(group, task));
    return fold_first(group, task, task->size, bcol_block(task, &task->in, task->me).at);
}

/* Scans flow one way, so a sender can run ahead of its readers. */
lmngr_status bcol_shm_scan(void *group, lmcoll_task *task)
{
    for (int member; (member = task->me + 1 + (int)task->progress) < task->size; task->progress++) {
        BCOL_TRY(send_to(group, task, member, task->send, task->len));
        if (task->len > 0)
            shm_prefetch_burst(&((struct shm_group *)group)->port->members[member].link->out);
    }
    return fold_first(group, task, task->me + (task->collective == LMCOLL_SCAN), task->send);
}
