/* Barrier, bcast, reduce and allreduce, level by level. Data goes up to a leader, and down by one line that all its
 * children read. The top level's leaders all read each other. A root stands in for the leaders above it.
 *
 * Each is compiled a second time for two ranks, whose calls are so short that the loops would show. */
#include "bcol/shm/group.h"

struct work {
    struct shm_group *group;
    lmcoll_task *task;
    bool is_pair, has_data;
};

BCOL_INLINE int top_of(struct work work)
{
    return work.is_pair ? 0 : work.group->top;
}

BCOL_INLINE int children_of(struct work work, const struct shm_level *level)
{
    return work.is_pair ? 2 : level->count;
}

/* Who speaks for this rank's subtree at a level: the root if it is in there, and else its leader. */
BCOL_INLINE int speaker_for(struct work work, int level)
{
    const struct bcol_tree *tree = &work.group->tree;
    int root = work.task->root;
    if (work.is_pair || level == work.group->top)
        return root;
    int subtree = bcol_subtree(tree, level, work.task->me);
    return subtree == bcol_subtree(tree, level, root) ? root : subtree;
}

/* For a rank that is not the root: the first level at which another speaks for it. */
BCOL_INLINE int parents_level(struct work work)
{
    int level = 0;
    while (!work.is_pair && speaker_for(work, level) == work.task->me)
        level++;
    return level;
}

/* Combines `operand` with what a level's other children send. */
BCOL_INLINE lmngr_status combine(struct work work, const struct shm_level *level, const struct shm_source *sources,
                                 const char *operand, char *out)
{
    lmcoll_task *task = work.task;
    int count = children_of(work, level);
    size_t elements = work.has_data ? shm_elements(task) : 0;
    for (int i = 0; i < count - 1; i++) {
        const struct shm_source source = sources[level->nearest_first[i]];
        lmngr_status status = shm_await(source, task, work.has_data ? task->len : 1);
        if (LMI_UNLIKELY(status != LMNGR_OK))
            return shm_blocked(work.group, status, sources, 0, count);
        struct shm_arrival token;
        if (!work.has_data)
            BCOL_TRY(shm_read(source, task, 1, &token));
    }
    shm_prefetch_answer(level->sender, task->len);
    if (!work.has_data)
        return LMNGR_OK;
    if (work.is_pair)
        return level->own ? shm_fold(work.group, task, sources, 2, 1, operand, out, elements)
                          : shm_fold(work.group, task, sources, 2, 0, operand, out, elements);
    return shm_fold(work.group, task, sources, count, level->own, operand, out, elements);
}

/* What this rank has reduced so far. */
BCOL_INLINE const char *operand_of(struct work work)
{
    return work.is_pair || !work.has_data ? work.task->send : work.group->operand;
}

/* The first steps of an operation, one for each level below `end`. */
BCOL_INLINE lmngr_status collect(struct work work, int end, char *last_out)
{
    struct shm_group *group = work.group;
    if (!work.is_pair && work.task->progress == 0)
        group->operand = work.task->send;
    for (int number = work.is_pair ? 0 : (int)work.task->progress; number < end;
         work.task->progress = (uint32_t)++number) {
        BCOL_TRY(shm_level_ready(group, number));
        const struct shm_level *level = group->levels[number];
        char *out = number + 1 == end ? last_out : group->sum;
        if (children_of(work, level) == 1)
            continue;
        BCOL_TRY(combine(work, level, level->from_pair, operand_of(work), out));
        group->operand = out;
    }
    return LMNGR_OK;
}

/* The last steps, from `first_step` on: one for each level below `end`, the highest first. */
BCOL_INLINE lmngr_status spread(struct work work, int end, uint32_t first_step, const char *data, size_t len)
{
    int steps_done = work.is_pair ? 0 : (int)(work.task->progress - first_step);
    for (int number = end - 1 - steps_done; number >= 0; number--, work.task->progress++) {
        BCOL_TRY(shm_level_ready(work.group, number));
        const struct shm_level *level = work.group->levels[number];
        if (children_of(work, level) > 1)
            BCOL_TRY(shm_post(work.group, level->sender, work.task, data, len));
    }
    return LMNGR_OK;
}

/* A barrier takes its lines last, when it has let the others go. */
BCOL_INLINE void take_tokens(struct work work, int highest)
{
    for (int number = 0; number < highest + (highest == top_of(work)); number++) {
        const struct shm_level *level = work.group->levels[number];
        const struct shm_source *sources = number == top_of(work) ? level->from_group : level->from_pair;
        for (int i = 0; i < children_of(work, level) - 1; i++)
            shm_done(sources[level->nearest_first[i]]);
    }
}

/* All ranks have entered this task, so the lines before it are free. Writing to the next one now takes it out of its
 * old readers' caches, which the next call would otherwise wait for. */
static void claim_next_lines(struct shm_group *group)
{
    for (int number = 0; number <= group->highest; number++) {
        const struct shm_level *level = group->levels[number];
        if (level->count == 1)
            continue;
        bool writes_to_group = number < group->highest || number == group->top;
        struct shm_sender *sender = writes_to_group ? level->sender : &level->from_pair[0].link->out;
        shm_infer_acks(sender);
        sender->next->payload[0] = 0;
    }
}

BCOL_INLINE lmngr_status allreduce(struct work work)
{
    struct shm_group *group = work.group;
    lmcoll_task *task = work.task;
    BCOL_TRY(shm_level_ready(group, 0));
    int highest = work.is_pair ? 0 : group->highest;
    BCOL_TRY(collect(work, highest, group->sum));
    BCOL_TRY(shm_level_ready(group, highest));
    const struct shm_level *level = group->levels[highest];
    bool at_top = highest == top_of(work);
    size_t len = work.has_data ? task->len : 1;
    if (task->progress == (uint32_t)highest) {
        BCOL_TRY(shm_post(group, at_top ? level->sender : &level->from_pair[0].link->out, task, operand_of(work), len));
        task->progress++;
    }
    if (work.is_pair || task->progress == (uint32_t)highest + 1) {
        if (at_top) {
            BCOL_TRY(combine(work, level, level->from_group, operand_of(work), task->recv));
        } else {
            BCOL_TRY(shm_blocked(group, shm_await(level->from_group[0], task, len), level->from_group, 0, 1));
            BCOL_TRY(shm_receive(level->from_group[0], task, (struct bcol_span){task->recv, len}));
        }
        task->progress++;
    }
    BCOL_TRY(spread(work, highest, (uint32_t)highest + 2, task->recv, len));
    if (!work.has_data)
        take_tokens(work, highest);
    if (top_of(work) > 0)
        claim_next_lines(group);
    else if (!work.is_pair)
        shm_infer_acks(level->sender);
    return LMNGR_OK;
}

BCOL_INLINE lmngr_status reduce(struct work work)
{
    struct shm_group *group = work.group;
    lmcoll_task *task = work.task;
    BCOL_TRY(shm_level_ready(group, 0));
    if (task->me == task->root)
        return collect(work, top_of(work) + 1, task->recv);
    int above = parents_level(work), parent = speaker_for(work, above);
    BCOL_TRY(collect(work, above, group->sum));
    BCOL_TRY(shm_link_ready(group->port, parent));
    return shm_post(group, &group->port->members[parent].link->out, task, operand_of(work), task->len);
}

/* A rank passes on all that the root sent, straight from its parent's copy, however much room it has itself. */
BCOL_INLINE lmngr_status bcast(struct work work)
{
    struct shm_group *group = work.group;
    lmcoll_task *task = work.task;
    BCOL_TRY(shm_level_ready(group, 0));
    if (task->me == task->root)
        return spread(work, top_of(work) + 1, 0, task->recv, task->len);
    int above = parents_level(work), parent = speaker_for(work, above);
    BCOL_TRY(shm_level_ready(group, above));
    if (LMI_UNLIKELY(!group->parent.link || group->parent.link->reader.member != parent))
        BCOL_TRY(bcol_shm_group_source(group, above, parent, &group->parent));
    const struct shm_source source = group->parent;
    lmngr_status status = shm_await(source, task, task->len);
    if (LMI_UNLIKELY(status != LMNGR_OK))
        return shm_blocked(group, status, &group->parent, 0, 1);
    shm_prefetch_answer(group->levels[above]->sender, task->len);
    struct shm_arrival arrival;
    BCOL_TRY(shm_read(source, task, task->len, &arrival));
    BCOL_TRY(spread(work, above, 0, arrival.bytes, arrival.sent_len));
    bcol_copy_short(task->recv, arrival.bytes, arrival.kept);
    shm_done(source);
    return LMNGR_OK;
}

#define OPERATIONS(name, body, has_data)                                                                               \
    lmngr_status bcol_shm_##name(void *group, lmcoll_task *task)                                                       \
    {                                                                                                                  \
        return body((struct work){group, task, false, has_data});                                                      \
    }                                                                                                                  \
    lmngr_status bcol_shm_pair_##name(void *group, lmcoll_task *task)                                                  \
    {                                                                                                                  \
        return body((struct work){group, task, true, has_data});                                                       \
    }

OPERATIONS(barrier, allreduce, false)
OPERATIONS(allreduce, allreduce, true)
OPERATIONS(reduce, reduce, true)
OPERATIONS(bcast, bcast, true)
