#include "bcol/walk.h"

#include "bcol/copy.h"
#include <stdlib.h>

bool bcol_round_grow(struct bcol_round *round)
{
    size_t capacity = lmi_max(8, 2 * round->capacity);
    struct bcol_step *steps = realloc(round->steps, capacity * sizeof *steps);
    if (!steps) {
        round->out_of_memory = true;
        return false;
    }
    round->steps = steps;
    round->capacity = capacity;
    return true;
}

static lmngr_status connect_step(struct bcol_walk *walk, struct bcol_step *step)
{
    if (walk->group->members)
        step->peer = walk->group->members[step->peer];
    lmcoll_link **link = &walk->routes->links[step->peer];
    if (LMI_UNLIKELY(!*link)) {
        lmcoll_port *port = walk->routes->network;
        lmngr_status status = port->endpoint->module->link_open(port, step->peer, link);
        if (status != LMNGR_OK)
            return status;
    }
    step->message.link = *link;
    return LMNGR_OK;
}

static lmngr_status prepare_round(struct bcol_walk *walk)
{
    struct bcol_round *round = &walk->round;
    if (LMI_UNLIKELY(round->out_of_memory))
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for the steps to %d ranks; free some", walk->task.size);
    lmcoll_message *last_send = NULL;
    for (struct bcol_step *step = round->steps; step != round->steps + round->count; step++) {
        if (step->kind == BCOL_COPY || step->kind == BCOL_LOCAL_FOLD)
            continue;
        lmngr_status status = connect_step(walk, step);
        if (LMI_UNLIKELY(status != LMNGR_OK))
            return status;
        lmcoll_message *message = &step->message;
        message->streaming = walk->streaming;
        if (step->kind == BCOL_FOLD) {
            message->is_operand = true;
            /* The operand may land where the result goes, unless the other operand is there. */
            message->data = step->out == step->left || step->out == step->right ? walk->task.scratch : step->out;
        } else if (step->kind == BCOL_SEND) {
            if (last_send && last_send->data == message->data && last_send->len == message->len &&
                last_send->link->module == message->link->module)
                last_send->twin = message;
            last_send = message;
        }
    }
    return LMNGR_OK;
}

/* Folds the whole elements among the bytes at message.done. Those cut in two by a transport are joined first. */
static void fold_piece(const struct bcol_task *task, struct bcol_step *step, const char *bytes, size_t len)
{
    lmcoll_message *message = &step->message;
    size_t start = step->folded, count = (message->done + len - start) / task->unit;
    if (LMI_UNLIKELY(start != message->done || count * task->unit != len)) {
        if (bytes != message->data + message->done)
            memcpy(message->data + message->done, bytes, len);
        bytes = message->data + start;
    }
    if (count > 0)
        task->combine(step->out + start, step->left ? step->left + start : bytes,
                      step->right ? step->right + start : bytes, count, task->combine_arg);
    step->folded += count * task->unit;
}

static lmngr_status take_piece(const struct bcol_walk *walk, struct bcol_step *step)
{
    lmcoll_message *message = &step->message;
    const lmcoll_module *transport = message->link->module;
    const char *bytes;
    size_t len;
    lmngr_status status = transport->peek(message, &bytes, &len);
    if (status != LMNGR_OK)
        return status;
    if (step->kind == BCOL_FOLD)
        fold_piece(&walk->task, step, bytes, len);
    else if (bytes != message->data + message->done)
        bcol_copy_bytes(message->data + message->done, bytes, len, walk->streaming);
    message->done += len;
    status = transport->release(message);
    return status == LMNGR_OK && message->done < message->len ? LMNGR_PENDING : status;
}

static lmngr_status copy_slice(const struct bcol_walk *walk, struct bcol_step *step)
{
    lmcoll_message *message = &step->message;
    size_t len = lmi_min(message->len - message->done, walk->copy_slice);
    bcol_copy_bytes(step->out + message->done, step->left + message->done, len, walk->streaming);
    message->done += len;
    return message->done < message->len ? LMNGR_PENDING : LMNGR_OK;
}

static lmngr_status advance_step(const struct bcol_walk *walk, struct bcol_step *step)
{
    const struct bcol_task *task = &walk->task;
    switch (step->kind) {
    case BCOL_SEND:
        return step->message.link->module->send(&step->message);
    case BCOL_COPY:
        return copy_slice(walk, step);
    case BCOL_LOCAL_FOLD:
        task->combine(step->out, step->left, step->right, step->message.len / task->unit, task->combine_arg);
        return LMNGR_OK;
    default:
        return take_piece(walk, step);
    }
}

static lmngr_status advance_round(struct bcol_walk *walk, bool *moved)
{
    bool may_fold = true;
    for (size_t i = walk->first_unfinished; i < walk->round.count; i++) {
        struct bcol_step *step = &walk->round.steps[i];
        if (!step->finished && (may_fold || (step->kind != BCOL_FOLD && step->kind != BCOL_LOCAL_FOLD))) {
            step->begun = true;
            size_t done_before = step->message.done;
            lmngr_status status = advance_step(walk, step);
            if (LMI_UNLIKELY(status < 0)) {
                walk->failed_peer = step->peer;
                return status;
            }
            step->finished = status == LMNGR_OK;
            *moved |= step->finished || step->message.done != done_before;
        }
        if (step->kind != BCOL_SEND)
            may_fold = step->finished;
        if (step->finished && i == walk->first_unfinished)
            walk->first_unfinished++;
    }
    return walk->first_unfinished == walk->round.count ? LMNGR_OK : LMNGR_PENDING;
}

lmngr_status bcol_walk_advance(struct bcol_walk *walk, bool *moved)
{
    walk->failed_peer = -1;
    for (;;) {
        lmngr_status status = walk->round.count > 0 ? advance_round(walk, moved) : LMNGR_OK;
        if (status != LMNGR_OK)
            return status;
        walk->round.count = walk->first_unfinished = 0;
        if (!walk->pattern(&walk->task, walk->next_round++, &walk->round)) {
            walk->pattern = NULL;
            return LMNGR_OK;
        }
        status = prepare_round(walk);
        if (LMI_UNLIKELY(status != LMNGR_OK))
            return status;
    }
}

void bcol_walk_cancel(struct bcol_walk *walk)
{
    for (size_t i = 0; i < walk->round.count; i++) {
        struct bcol_step *step = &walk->round.steps[i];
        if (step->begun && !step->finished && step->message.link)
            step->message.link->module->cancel(&step->message);
    }
    walk->pattern = NULL;
    walk->round.count = 0;
}

void bcol_walk_free(struct bcol_walk *walk)
{
    free(walk->round.steps);
}
