/* Barrier, bcast, reduce and allreduce, level by level. Data goes up to a leader, and down by one line that all its
 * children read. The top level's leaders all read each other. A root stands in for the leaders above it. */
#include "bcol/shm/group.h"

/* `member` speaks for its subtree at this level if it is the root, or leads a subtree that lacks the root. */
BCOL_INLINE int speaker_for(const struct shm_group *group, int level, int member, int root)
{
    if (level == group->top)
        return root;
    int subtree = bcol_subtree(&group->tree, level, member);
    return subtree == bcol_subtree(&group->tree, level, root) ? root : subtree;
}

/* The first level at which another rank speaks for this one; one above the top for the root. */
BCOL_INLINE int parents_level(const struct shm_group *group, const lmcoll_task *task)
{
    int level = 0;
    while (level <= group->top && speaker_for(group, level, task->me, task->root) == task->me)
        level++;
    return level;
}

/* Combines what a level's children have sent with group->operand. */
BCOL_INLINE lmngr_status combine(struct shm_group *group, lmcoll_task *task, const struct shm_level *level,
                                 const struct shm_source *sources, char *out, bool has_data)
{
    BCOL_TRY(shm_await_level(group, level, sources, task));
    shm_prefetch_answer(level->sender, task->len);
    if (has_data)
        return shm_fold(group, task, sources, level->count, level->own, group->operand, out, task->len);
    for (int i = 0; i < level->count; i++) {
        struct shm_arrival token;
        if (i != level->own && LMI_UNLIKELY(shm_signature_of(shm_arrival(sources[i].receiver)) != task->signature))
            BCOL_TRY(shm_read(sources[i], task, task->len, &token));
    }
    return LMNGR_OK;
}

/* A barrier takes its lines last, when it has let the others go. */
BCOL_INLINE void take_tokens(struct shm_group *group)
{
    for (int number = 0; number < group->highest + (group->highest == group->top); number++) {
        const struct shm_level *level = group->levels[number];
        for (int i = 0; i < level->count; i++)
            if (i != level->own)
                shm_done(number == group->top ? level->from_group[i] : level->from_pair[i]);
    }
}

/* The first steps of an operation, one for each level below `end`. */
BCOL_INLINE lmngr_status collect(struct shm_group *group, lmcoll_task *task, int end, char *last_out, bool has_data)
{
    if (task->progress == 0)
        group->operand = task->send;
    for (int number; (number = (int)task->progress) < end; task->progress++) {
        BCOL_TRY(shm_level_ready(group, number));
        const struct shm_level *level = group->levels[number];
        char *out = number + 1 == end ? last_out : group->sum;
        if (level->count == 1)
            continue;
        BCOL_TRY(combine(group, task, level, level->from_pair, out, has_data));
        group->operand = has_data ? out : group->operand;
    }
    return LMNGR_OK;
}

/* The last steps, from `first_step` on: one for each level below `end`, the highest first. */
BCOL_INLINE lmngr_status spread(struct shm_group *group, lmcoll_task *task, int end, uint32_t first_step,
                                const char *data, size_t len)
{
    for (int number; (number = end - 1 - (int)(task->progress - first_step)) >= 0; task->progress++) {
        BCOL_TRY(shm_level_ready(group, number));
        if (group->levels[number]->count > 1)
            BCOL_TRY(shm_post(group, group->levels[number]->sender, task, data, len));
    }
    return LMNGR_OK;
}

/* All ranks have entered this task, so the lines before it are free. Writing to the next one now takes it out of its
 * old readers' caches, which the next call would otherwise wait for. */
static void claim_next_lines(struct shm_group *group)
{
    for (int number = 0; number <= group->highest; number++) {
        const struct shm_level *level = group->levels[number];
        bool writes_to_group = number < group->highest || number == group->top;
        struct shm_sender *sender = writes_to_group ? level->sender : &level->from_pair[0].link->out;
        if (level->count == 1)
            continue;
        shm_infer_receipts(sender);
        shm_next_line(sender)->payload[0] = 0;
    }
}

BCOL_INLINE lmngr_status allreduce(struct shm_group *group, lmcoll_task *task, bool has_data)
{
    BCOL_TRY(shm_level_ready(group, 0));
    int highest = group->highest;
    BCOL_TRY(collect(group, task, highest, group->sum, has_data));
    BCOL_TRY(shm_level_ready(group, highest));
    const struct shm_level *level = group->levels[highest];
    bool at_top = highest == group->top;
    if (task->progress == (uint32_t)highest) {
        BCOL_TRY(
            shm_post(group, at_top ? level->sender : &level->from_pair[0].link->out, task, group->operand, task->len));
        task->progress++;
    }
    if (task->progress == (uint32_t)highest + 1) {
        if (at_top) {
            BCOL_TRY(combine(group, task, level, level->from_group, task->recv, has_data));
        } else {
            BCOL_TRY(shm_blocked(group, shm_await(level->from_group[0], task, task->len), level->from_group, 0, 1));
            BCOL_TRY(shm_receive(level->from_group[0], task, (struct bcol_span){task->recv, task->len}));
        }
        task->progress++;
    }
    if (highest > 0)
        BCOL_TRY(spread(group, task, highest, (uint32_t)highest + 2, task->recv, task->len));
    if (!has_data)
        take_tokens(group);
    if (group->top > 0)
        claim_next_lines(group);
    else
        shm_infer_receipts(level->sender);
    return LMNGR_OK;
}

lmngr_status bcol_shm_barrier(void *group, lmcoll_task *task)
{
    return allreduce(group, task, false);
}

lmngr_status bcol_shm_allreduce(void *group, lmcoll_task *task)
{
    return allreduce(group, task, true);
}

lmngr_status bcol_shm_reduce(void *state, lmcoll_task *task)
{
    struct shm_group *group = state;
    BCOL_TRY(shm_level_ready(group, 0));
    int above = parents_level(group, task);
    /* Only leaders send to a leader, and the root's child is its own. */
    BCOL_TRY(collect(group, task, above, task->me == task->root ? task->recv : group->sum, true));
    if (task->me == task->root)
        return LMNGR_OK;
    int parent = speaker_for(group, above, task->me, task->root);
    BCOL_TRY(shm_link_ready(group->port, parent));
    return shm_post(group, &group->port->members[parent].link->out, task, group->operand, task->len);
}

/* A rank passes on all that the root sent, straight from its parent's copy, however much room it has itself. */
lmngr_status bcol_shm_bcast(void *state, lmcoll_task *task)
{
    struct shm_group *group = state;
    BCOL_TRY(shm_level_ready(group, 0));
    if (task->me == task->root)
        return spread(group, task, group->top + 1, 0, task->recv, task->len);
    int above = parents_level(group, task), parent = speaker_for(group, above, task->me, task->root);
    BCOL_TRY(shm_level_ready(group, above));
    struct shm_source *source = &group->root_source;
    if (!source->link || source->link->reader.member != parent)
        BCOL_TRY(bcol_shm_group_source(group, above, parent, source));
    lmngr_status status = shm_await(*source, task, task->len);
    if (LMI_UNLIKELY(status != LMNGR_OK))
        return shm_blocked(group, status, source, 0, 1);
    shm_prefetch_answer(group->levels[above]->sender, task->len);
    struct shm_arrival arrival;
    BCOL_TRY(shm_read(*source, task, task->len, &arrival));
    BCOL_TRY(spread(group, task, above, 0, arrival.bytes, arrival.sent_len));
    bcol_copy_short(task->recv, arrival.bytes, arrival.kept);
    shm_done(*source);
    return LMNGR_OK;
}
