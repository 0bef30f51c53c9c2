/* What the module offers a node's ranks, and their levels, each made when a task first needs it. */
#include "bcol/shm/group.h"

#include <stdlib.h>

/* Among many ranks, longer reductions are faster when all share the work. */
enum { LONGEST_TREE_REDUCTION = 512 };

/* The one level of a flat group's tree. */
static const int led_by_first[BCOL_DIRECT_RANKS];

lmngr_status bcol_shm_group_open(lmcoll_port *base, const lmcoll_group_setup *setup, void **opened)
{
    static lmcoll_operation_fn *const any_size[BCOL_COLLECTIVE_COUNT] = {[LMCOLL_BARRIER] = bcol_shm_barrier,
                                                                         [LMCOLL_BCAST] = bcol_shm_bcast,
                                                                         [LMCOLL_REDUCE] = bcol_shm_reduce,
                                                                         [LMCOLL_ALLREDUCE] = bcol_shm_allreduce,
                                                                         [LMCOLL_GATHER] = bcol_shm_gather,
                                                                         [LMCOLL_GATHERV] = bcol_shm_gather,
                                                                         [LMCOLL_SCATTER] = bcol_shm_scatter,
                                                                         [LMCOLL_SCATTERV] = bcol_shm_scatter,
                                                                         [LMCOLL_NEIGHBOR_ALLTOALLV] =
                                                                             bcol_shm_neighbors};
    static lmcoll_operation_fn *const few_ranks[BCOL_COLLECTIVE_COUNT] = {
        [LMCOLL_ALLGATHER] = bcol_shm_allgather,
        [LMCOLL_ALLGATHERV] = bcol_shm_allgather,
        [LMCOLL_ALLTOALL] = bcol_shm_alltoall,
        [LMCOLL_ALLTOALLV] = bcol_shm_alltoall,
        [LMCOLL_REDUCE_SCATTER] = bcol_shm_reduce_scatter,
        [LMCOLL_REDUCE_SCATTER_BLOCK] = bcol_shm_reduce_scatter,
        [LMCOLL_SCAN] = bcol_shm_scan,
        [LMCOLL_EXSCAN] = bcol_shm_scan};
    static lmcoll_operation_fn *const two_ranks[] = {[LMCOLL_BARRIER] = bcol_shm_pair_barrier,
                                                     [LMCOLL_BCAST] = bcol_shm_pair_bcast,
                                                     [LMCOLL_REDUCE] = bcol_shm_pair_reduce,
                                                     [LMCOLL_ALLREDUCE] = bcol_shm_pair_allreduce};
    if (setup->level != LMCOLL_LEVEL_NODE)
        return LMNGR_ERR_UNSUPPORTED;
    struct shm_group *group = malloc(sizeof *group);
    if (!group)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a node's group; free some");
    memset(group, 0, offsetof(struct shm_group, room));
    group->sum = (char *)lmi_align_up((uintptr_t)group->room, LMI_CACHE_LINE);
    group->port = (struct shm_port *)base;
    bool is_flat = setup->size <= BCOL_DIRECT_RANKS;
    group->top = is_flat ? 0 : -1;
    if (is_flat)
        group->tree = (struct bcol_tree){setup->size, 1, {(int *)led_by_first}};
    for (size_t i = 0; i < BCOL_COLLECTIVE_COUNT; i++)
        setup->operations[i] =
            (lmcoll_operation){any_size[i] || !is_flat ? any_size[i] : few_ranks[i], BCOL_SHORT_BYTES, UINT64_MAX,
                               UINT64_MAX, is_flat ? LMCOLL_OPERATION_ORDERED : 0};
    for (size_t i = 0; setup->size == 2 && i < LMI_COUNT(two_ranks); i++)
        setup->operations[i].run = two_ranks[i];
    group->aside = group->sum + (is_flat ? 0 : LONGEST_TREE_REDUCTION);
    if (!is_flat)
        setup->operations[LMCOLL_REDUCE].max_len = setup->operations[LMCOLL_ALLREDUCE].max_len = LONGEST_TREE_REDUCTION;
    *opened = group->port->group = group;
    return LMNGR_OK;
}

/* A group lasts as long as its port, whose staging and channels refer to the levels' senders. */
void bcol_shm_group_close(void *state)
{
    (void)state;
}

void bcol_shm_group_free(struct shm_group *group)
{
    for (int level = 0; level <= group->top; level++)
        free(group->levels[level]);
    if (group->port->count > BCOL_DIRECT_RANKS)
        bcol_tree_free(&group->tree);
    free(group);
}

static lmngr_status build_tree(struct shm_group *group)
{
    const struct shm_port *port = group->port;
    int *members = malloc((size_t)port->count * sizeof *members);
    if (!members)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a list of %d ranks; free some", port->count);
    for (int member = 0; member < port->count; member++)
        members[member] = port->members[member].rank;
    lmngr_status status =
        bcol_tree_build(&group->tree, port->count, port->endpoint->setup.places, port->setup.ranks, members);
    free(members);
    BCOL_TRY(status);
    group->top = bcol_tree_top(&group->tree, BCOL_DIRECT_RANKS);
    while (group->highest < group->top && bcol_subtree(&group->tree, group->highest, port->me) == port->me)
        group->highest++;
    return LMNGR_OK;
}

static struct shm_channel channel_at(const struct shm_group *group, int level, int children)
{
    return (struct shm_channel){group->port->count + level, children, SHM_GROUP_DEPTH};
}

/* Two ranks need no channel besides their pair's. */
static lmngr_status open_source(struct shm_group *group, int number, const struct shm_level *level, int member,
                                struct shm_source *source)
{
    BCOL_TRY(shm_link_ready(group->port, member));
    struct shm_link *link = group->port->members[member].link;
    if (!link->from_group.next)
        bcol_shm_receiver_init(&link->from_group, channel_at(group, number, level->count), level->own);
    *source = (struct shm_source){link, group->port->count == 2 ? &link->in : &link->from_group};
    return LMNGR_OK;
}

lmngr_status bcol_shm_group_source(struct shm_group *group, int level, int member, struct shm_source *source)
{
    return open_source(group, level, group->levels[level], member, source);
}

static void list_children(const struct shm_group *group, int number, struct shm_level *level)
{
    const struct bcol_tree *tree = &group->tree;
    int me = group->port->me, others = 0;
    for (int member = 0; member < tree->size; member++) {
        if (bcol_subtree(tree, number - 1, member) != member ||
            (number < group->top && bcol_subtree(tree, number, member) != bcol_subtree(tree, number, me)))
            continue;
        if (member == bcol_subtree(tree, number - 1, me))
            level->own = level->count;
        level->leaders[level->count++] = member;
    }
    /* Near lines come first, and while a rank waits for those it leaves the far ones to their writers. */
    for (int meeting = number; meeting < tree->levels; meeting++)
        for (int distance = 1; distance < level->count; distance++) {
            int child = (level->own + distance) % level->count;
            if (bcol_meeting_level(tree, me, level->leaders[child]) == meeting)
                level->nearest_first[others++] = (uint8_t)child;
        }
}

static lmngr_status link_children(struct shm_group *group, int number, struct shm_level *level)
{
    for (int i = 0; i < level->count - 1; i++) {
        int child = level->nearest_first[i], member = level->leaders[child];
        BCOL_TRY(open_source(group, number, level, member, &level->from_group[child]));
        struct shm_link *link = level->from_group[child].link;
        level->from_pair[child] = (struct shm_source){link, &link->in};
        level->readers[i] = (struct shm_reader){.asleep = link->reader.asleep, .member = member, .index = child};
    }
    bcol_shm_sender_init(&level->own_sender, channel_at(group, number, level->count), level->readers, level->count - 1);
    level->sender = group->port->count == 2 ? &level->from_pair[!level->own].link->out : &level->own_sender;
    return LMNGR_OK;
}

lmngr_status bcol_shm_make_level(struct shm_group *group, int number)
{
    if (group->top < 0)
        BCOL_TRY(build_tree(group));
    struct shm_level *level = calloc(1, sizeof *level);
    if (!level)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a level of a node's ranks; free some");
    list_children(group, number, level);
    lmngr_status status = link_children(group, number, level);
    if (status == LMNGR_OK)
        group->levels[number] = level;
    else
        free(level);
    return status;
}

static bool is_missing(struct shm_source source)
{
    uint64_t flag;
    return source.link && shm_poll(source.link, source.receiver, &flag) != LMNGR_OK;
}

size_t bcol_shm_awaited(void *state, const lmcoll_task *task, int *members, size_t room)
{
    struct shm_group *group = state;
    const struct shm_wait *wait = &group->wait;
    size_t count = 0;
    for (int i = 0; wait->sender && i < wait->sender->reader_count && count < room; i++)
        if (atomic_load(&wait->sender->readers[i].ack->taken) != (uint32_t)wait->sender->sent)
            members[count++] = wait->sender->readers[i].member;
    for (int i = wait->first; i < wait->end && count < room; i++) {
        if (!wait->sources && (i == task->me || shm_link_ready(group->port, i) != LMNGR_OK))
            continue;
        struct shm_link *link = wait->sources ? wait->sources[i].link : group->port->members[i].link;
        if (is_missing(wait->sources ? wait->sources[i] : (struct shm_source){link, &link->in}))
            members[count++] = link->reader.member;
    }
    return count;
}
