/* Each member posts its vector on its board, and reads the others'. It does not say whom it waits for. */
#include "probe.h"

struct group {
    struct probe_port *port;
    lmcoll_group_setup setup;
    lmcoll_operation offer;
    size_t tasks;
};

static struct board *board_of(const struct group *group, int member)
{
    return &probe_area(group->port, group->setup.members[member])->boards[group->setup.level];
}

static void check_task(const struct group *group, const lmcoll_task *task)
{
    const lmcoll_operation *offer = &group->offer;
    REQUIRE(task->collective <= LMCOLL_ALLREDUCE && group->port->probe->collectives >> task->collective & 1,
            "the probe is asked for %s", collective_names[task->collective]);
    REQUIRE(task->size == group->setup.size && task->me == group->setup.me && task->exact, "a task is not the group's");
    REQUIRE(task->collective == LMCOLL_BARRIER || (task->len > 0 && task->len <= offer->max_len),
            "a task has %zu bytes, and max_len is %zu", task->len, offer->max_len);
    REQUIRE(!collective_reduces(task->collective) || (offer->types >> task->type & offer->ops >> task->op & 1),
            "type %d and operation %d were not offered", task->type, task->op);
}

/* Without LMCOLL_OPERATION_ORDERED it goes backwards, which spoils a reduction that it should not have had. */
static void fold(const struct group *group, const lmcoll_task *task)
{
    bool is_ordered = group->offer.flags & LMCOLL_OPERATION_ORDERED;
    for (int i = 0; i < task->size; i++) {
        const char *operand = board_of(group, is_ordered ? i : task->size - 1 - i)->vector;
        if (i == 0)
            memcpy(task->recv, operand, task->len);
        else
            task->combine(task->recv, task->recv, operand, task->len / task->unit, task->combine_arg);
    }
}

static lmngr_status operate(void *state, lmcoll_task *task)
{
    struct group *group = state;
    struct probe *probe = group->port->probe;
    struct board *own = board_of(group, task->me);
    lmngr_status status = probe_enter(probe, OPERATION);
    if (status != LMNGR_OK)
        return status;
    check_task(group, task);
    if (task->progress == 0) {
        for (int member = 0; member < task->size; member++)
            if (board_of(group, member)->finished < group->tasks)
                return LMNGR_PENDING;
        if (task->collective != LMCOLL_BARRIER)
            memcpy(own->vector, task->collective == LMCOLL_BCAST ? task->recv : task->send, task->len);
        own->posted = ++group->tasks;
        task->progress = 1;
    }
    for (int member = 0; member < task->size; member++)
        if (board_of(group, member)->posted < group->tasks)
            return LMNGR_PENDING;
    if (task->collective == LMCOLL_BCAST && task->me != task->root)
        memcpy(task->recv, board_of(group, task->root)->vector, task->len);
    if (task->collective == LMCOLL_ALLREDUCE || (task->collective == LMCOLL_REDUCE && task->me == task->root))
        fold(group, task);
    own->finished = group->tasks;
    probe->tasks[group->setup.level]++;
    return LMNGR_OK;
}

static lmngr_status open_group(lmcoll_port *base, const lmcoll_group_setup *setup, void **opened)
{
    struct probe_port *port = (struct probe_port *)base;
    struct probe *probe = port->probe;
    REQUIRE(setup->size >= 2 && setup->members[setup->me] == port->me, "a group's members are wrong");
    lmngr_status status = probe->levels >> setup->level & 1 ? probe_enter(probe, GROUP_OPEN) : LMNGR_ERR_UNSUPPORTED;
    if (status != LMNGR_OK)
        return status;
    struct group *group = probe_allocate(probe, sizeof *group);
    *group = (struct group){port, *setup, probe->offer, 0};
    group->offer.run = operate;
    for (int collective = 0; collective < COLLECTIVES; collective++)
        if (probe->collectives >> collective & 1)
            setup->operations[collective] = group->offer;
    *opened = group;
    return LMNGR_OK;
}

static void close_group(void *group)
{
    probe_free(((struct group *)group)->port->probe, group);
}

void probe_add_operations(lmcoll_module *module)
{
    module->group_open = open_group;
    module->group_close = close_group;
}
