#include "coll/schedule/stages.h"

#include "bcol/copy.h"

static const struct coll_hierarchy *hierarchy_of(const struct coll_pipeline *pipeline)
{
    return &pipeline->team->hierarchy;
}

static char *segment_in(const struct coll_pipeline *pipeline, const char *vector, size_t segment)
{
    return vector ? (char *)vector + segment * pipeline->segment_len : NULL;
}

static char *slot_for(const struct coll_pipeline *pipeline, size_t segment)
{
    return pipeline->between + segment % pipeline->slots * lmi_align_up(pipeline->segment_len, LMI_CACHE_LINE);
}

static bool set_vectors(const struct coll_pipeline *pipeline, size_t segment, lmcoll_task *task, int root,
                        const char *send, char *recv)
{
    task->root = root;
    task->send = send;
    task->recv = recv;
    task->len = lmi_min(pipeline->len - segment * pipeline->segment_len, pipeline->segment_len);
    task->in_place = send == recv;
    /* A broadcast cuts anywhere, whichever collective it serves. */
    if (task->collective == LMCOLL_BCAST)
        task->unit = 1;
    return task->size > 1;
}

/* As many slots as there are segments between the first stage and the last. */
static lmngr_status take_slots(struct coll_pipeline *pipeline)
{
    const struct coll_schedule *schedule = pipeline->schedule;
    size_t span = schedule->stages[schedule->count - 1].position - schedule->stages[0].position;
    pipeline->slots = lmi_min(span + 1, pipeline->segments);
    return coll_take_scratch(pipeline->team->context, &pipeline->shared,
                             pipeline->slots * lmi_align_up(pipeline->segment_len, LMI_CACHE_LINE), &pipeline->between);
}

/* What is too long for a network to copy, and fits in a block, is reduced into one. The network sends from there. */
static bool borrow_block(struct coll_pipeline *pipeline)
{
    return pipeline->len > BCOL_SHORT_BYTES && pipeline->segments == 1 &&
           coll_borrow_block(pipeline->team->context, pipeline->len, &pipeline->block);
}

bool coll_bind_whole(struct coll_pipeline *pipeline, size_t segment, lmcoll_task *task)
{
    if (pipeline->segments > 1) {
        size_t start = lmi_min(segment * pipeline->segment_len, task->len);
        task->len = lmi_min(task->len - start, pipeline->segment_len);
        task->send = task->send ? task->send + start : NULL;
        task->recv = task->recv ? task->recv + start : NULL;
    }
    return true;
}

/* ---- Allreduce ---- */

static bool scatters(const struct coll_pipeline *pipeline)
{
    return coll_is_one_of(pipeline->call->task.collective, COLL_REDUCE_SCATTERS);
}

static int rail_leader_of(const struct coll_pipeline *pipeline, size_t segment)
{
    size_t count = (size_t)pipeline->schedule->rail_leaders;
    return count > 1 ? hierarchy_of(pipeline)->rail_leaders[segment % count] : 0;
}

static char *result_of(const struct coll_pipeline *pipeline, size_t segment)
{
    return scatters(pipeline) ? slot_for(pipeline, segment) : segment_in(pipeline, pipeline->recv, segment);
}

static char *node_sum_of(const struct coll_pipeline *pipeline, size_t segment)
{
    return pipeline->block ? lmngr_block_addr(pipeline->block) : result_of(pipeline, segment);
}

lmngr_status coll_prepare_allreduce(struct coll_pipeline *pipeline)
{
    const struct coll_hierarchy *hierarchy = hierarchy_of(pipeline);
    if (hierarchy->layout.nodes > 1 && hierarchy->node.size > 1 && hierarchy->node.me == rail_leader_of(pipeline, 0))
        borrow_block(pipeline);
    return scatters(pipeline) ? take_slots(pipeline) : LMNGR_OK;
}

bool coll_bind_to_rail_leader(struct coll_pipeline *pipeline, size_t segment, lmcoll_task *task)
{
    int leader = rail_leader_of(pipeline, segment);
    return set_vectors(pipeline, segment, task, leader, segment_in(pipeline, pipeline->send, segment),
                       task->me == leader ? node_sum_of(pipeline, segment) : NULL);
}

bool coll_bind_top(struct coll_pipeline *pipeline, size_t segment, lmcoll_task *task)
{
    const struct coll_hierarchy *hierarchy = hierarchy_of(pipeline);
    bool has_node_sum = hierarchy->layout.nodes > 1 && hierarchy->node.size > 1;
    if (has_node_sum && hierarchy->node.me != rail_leader_of(pipeline, segment))
        return false;
    return set_vectors(pipeline, segment, task, 0,
                       has_node_sum ? node_sum_of(pipeline, segment) : segment_in(pipeline, pipeline->send, segment),
                       result_of(pipeline, segment));
}

bool coll_bind_from_rail_leader(struct coll_pipeline *pipeline, size_t segment, lmcoll_task *task)
{
    return set_vectors(pipeline, segment, task, rail_leader_of(pipeline, segment), NULL, result_of(pipeline, segment));
}

/* In place, the block moves towards the start, over input that has been reduced. */
bool coll_keep_own_block(struct coll_pipeline *pipeline, size_t segment, lmcoll_task *task)
{
    size_t own = task->len == 0 ? 0 : (size_t)(bcol_block(task, &task->in, task->me).at - task->in.base);
    size_t start = segment * pipeline->segment_len;
    size_t from = lmi_max(own, start), to = lmi_min(own + task->len, start + pipeline->segment_len);
    if (from < to)
        memcpy(task->recv + (from - own), slot_for(pipeline, segment) + (from - start), to - from);
    return false;
}

/* ---- Bcast and reduce ---- */

static int root_of(const struct coll_pipeline *pipeline)
{
    return pipeline->call->task.root;
}

static int roots_node(const struct coll_pipeline *pipeline)
{
    return coll_node_of(hierarchy_of(pipeline), root_of(pipeline));
}

static bool is_in_roots_node(const struct coll_pipeline *pipeline)
{
    return roots_node(pipeline) == hierarchy_of(pipeline)->leaders.me;
}

static bool leads(const struct coll_pipeline *pipeline)
{
    return hierarchy_of(pipeline)->node.me == 0;
}

lmngr_status coll_prepare_bcast(struct coll_pipeline *pipeline)
{
    const lmcoll_task *task = &pipeline->call->task;
    if (task->exact || task->me == task->root)
        return LMNGR_OK;
    pipeline->len = pipeline->segment_len = BCOL_SHORT_BYTES;
    task->receipts->received = NULL;
    return coll_take_scratch(pipeline->team->context, &pipeline->shared, BCOL_SHORT_BYTES, &pipeline->recv);
}

static bool bind_bcast(const struct coll_pipeline *pipeline, size_t segment, lmcoll_task *task, int root)
{
    return set_vectors(pipeline, segment, task, root, NULL, segment_in(pipeline, pipeline->recv, segment));
}

bool coll_bind_bcast_in_roots_node(struct coll_pipeline *pipeline, size_t segment, lmcoll_task *task)
{
    return is_in_roots_node(pipeline) &&
           bind_bcast(pipeline, segment, task, coll_index_in_node(hierarchy_of(pipeline), root_of(pipeline)));
}

bool coll_bind_bcast_across(struct coll_pipeline *pipeline, size_t segment, lmcoll_task *task)
{
    return leads(pipeline) && bind_bcast(pipeline, segment, task, roots_node(pipeline));
}

bool coll_bind_bcast_in_other_node(struct coll_pipeline *pipeline, size_t segment, lmcoll_task *task)
{
    return !is_in_roots_node(pipeline) && bind_bcast(pipeline, segment, task, 0);
}

bool coll_bind_bcast_to_all(struct coll_pipeline *pipeline, size_t segment, lmcoll_task *task)
{
    return bind_bcast(pipeline, segment, task, root_of(pipeline));
}

bool coll_deliver_bcast(struct coll_pipeline *pipeline, size_t segment, lmcoll_task *task)
{
    (void)segment;
    if (pipeline->recv == task->recv)
        return false;
    size_t len = task->len;
    task->receipts->received = pipeline->call->received;
    pipeline->status = bcol_accept(task, task->root, pipeline->signature, pipeline->len, &len);
    bcol_copy_short(task->recv, pipeline->recv, len);
    return false;
}

lmngr_status coll_prepare_reduce(struct coll_pipeline *pipeline)
{
    if (!leads(pipeline) || hierarchy_of(pipeline)->node.size == 1)
        return LMNGR_OK;
    if (!borrow_block(pipeline))
        return take_slots(pipeline);
    pipeline->between = lmngr_block_addr(pipeline->block);
    pipeline->slots = 1;
    return LMNGR_OK;
}

/* A leader that is the root needs no slot. */
static char *leaders_sum(const struct coll_pipeline *pipeline, size_t segment)
{
    return pipeline->team->rank == root_of(pipeline) ? segment_in(pipeline, pipeline->recv, segment)
                                                     : slot_for(pipeline, segment);
}

bool coll_bind_reduce_in_other_node(struct coll_pipeline *pipeline, size_t segment, lmcoll_task *task)
{
    return !is_in_roots_node(pipeline) && task->size > 1 &&
           set_vectors(pipeline, segment, task, 0, segment_in(pipeline, pipeline->send, segment),
                       leads(pipeline) ? leaders_sum(pipeline, segment) : NULL);
}

bool coll_bind_reduce_across(struct coll_pipeline *pipeline, size_t segment, lmcoll_task *task)
{
    bool has_node_sum = !is_in_roots_node(pipeline) && hierarchy_of(pipeline)->node.size > 1;
    return leads(pipeline) &&
           set_vectors(pipeline, segment, task, roots_node(pipeline),
                       has_node_sum ? leaders_sum(pipeline, segment) : segment_in(pipeline, pipeline->send, segment),
                       is_in_roots_node(pipeline) ? leaders_sum(pipeline, segment) : NULL);
}

bool coll_bind_reduce_in_roots_node(struct coll_pipeline *pipeline, size_t segment, lmcoll_task *task)
{
    return is_in_roots_node(pipeline) &&
           set_vectors(pipeline, segment, task, coll_index_in_node(hierarchy_of(pipeline), root_of(pipeline)),
                       leads(pipeline) ? leaders_sum(pipeline, segment) : segment_in(pipeline, pipeline->send, segment),
                       segment_in(pipeline, pipeline->recv, segment));
}

/* ---- Allgather ---- */

/* The packed blocks, with tables in bytes for this node's members and for the nodes. */
static lmcoll_blocks packed_blocks(const struct coll_pipeline *pipeline, bool by_node)
{
    const struct coll_hierarchy *hierarchy = hierarchy_of(pipeline);
    size_t members = (size_t)hierarchy->node.size, entries = members + (size_t)hierarchy->layout.nodes;
    size_t *counts = (size_t *)(void *)pipeline->between, first = by_node ? members : 0;
    return (lmcoll_blocks){(char *)(counts + 2 * entries), 0, counts + first, (ptrdiff_t *)(counts + entries) + first};
}

lmngr_status coll_prepare_allgather(struct coll_pipeline *pipeline)
{
    const struct coll_hierarchy *hierarchy = hierarchy_of(pipeline);
    const struct bcol_layout *layout = &hierarchy->layout;
    const lmcoll_task *task = &pipeline->call->task;
    size_t total = 0, tables_len = 2 * (size_t)(hierarchy->node.size + layout->nodes) * sizeof(size_t);
    for (int rank = 0; rank < task->size; rank++)
        total += bcol_block(task, &task->out, rank).len;
    BCOL_TRY(coll_take_scratch(pipeline->team->context, &pipeline->shared, tables_len + total, &pipeline->between));
    lmcoll_blocks members = packed_blocks(pipeline, false), nodes = packed_blocks(pipeline, true);
    ptrdiff_t at = 0;
    for (int node = 0; node < layout->nodes; node++) {
        ((ptrdiff_t *)nodes.displs)[node] = at;
        for (const int *rank = layout->order + layout->starts[node]; rank < layout->order + layout->starts[node + 1];
             rank++) {
            size_t len = bcol_block(task, &task->out, *rank).len;
            if (node == hierarchy->leaders.me) {
                ((size_t *)members.counts)[coll_index_in_node(hierarchy, *rank)] = len;
                ((ptrdiff_t *)members.displs)[coll_index_in_node(hierarchy, *rank)] = at;
            }
            at += (ptrdiff_t)len;
        }
        ((size_t *)nodes.counts)[node] = (size_t)(at - nodes.displs[node]);
    }
    pipeline->len = pipeline->segment_len = total;
    return LMNGR_OK;
}

bool coll_bind_gather_in_node(struct coll_pipeline *pipeline, size_t segment, lmcoll_task *task)
{
    (void)segment;
    task->out = packed_blocks(pipeline, false);
    task->unit = 1;
    return true;
}

bool coll_bind_allgather_across(struct coll_pipeline *pipeline, size_t segment, lmcoll_task *task)
{
    (void)segment;
    task->out = packed_blocks(pipeline, true);
    task->unit = 1;
    struct bcol_span own = bcol_block(task, &task->out, task->me);
    task->send = own.at;
    task->len = own.len;
    return leads(pipeline);
}

bool coll_bind_bcast_blocks(struct coll_pipeline *pipeline, size_t segment, lmcoll_task *task)
{
    return set_vectors(pipeline, segment, task, 0, NULL, packed_blocks(pipeline, true).base);
}

bool coll_unpack_blocks(struct coll_pipeline *pipeline, size_t segment, lmcoll_task *task)
{
    (void)segment;
    const char *packed = packed_blocks(pipeline, true).base;
    for (int position = 0; position < task->size; position++) {
        struct bcol_span block = bcol_block(task, &task->out, hierarchy_of(pipeline)->layout.order[position]);
        if (block.len > 0)
            bcol_copy_short(block.at, packed, block.len);
        packed += block.len;
    }
    return false;
}
