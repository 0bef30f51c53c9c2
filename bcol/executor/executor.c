#include "bcol/executor/executor.h"

#include "bcol/copy.h"
#include "bcol/modules.h"
#include <stdlib.h>

/* A local copy pauses after a slice. While messages move in chunks, its slices are as long as those, to keep pace. */
enum { SHORTEST_SLICE = 32 * 1024, USUAL_SLICE = 256 * 1024 };

bool bcol_round_grow(struct bcol_round *round)
{
    size_t capacity = lmi_max(8, 2 * round->capacity);
    struct bcol_step *steps = realloc(round->steps, capacity * sizeof *steps);
    if (!steps) {
        round->status = LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for %zu steps; free some", capacity);
        return false;
    }
    round->steps = steps;
    round->capacity = capacity;
    return true;
}

static bool is_local(const struct bcol_step *step)
{
    return step->kind == BCOL_COPY || step->kind == BCOL_LOCAL_FOLD;
}

static void prepare_receive(const struct bcol_executor *executor, struct bcol_step *step)
{
    lmcoll_message *message = &step->message;
    if (step->kind == BCOL_FOLD) {
        step->hints.is_operand = true;
        /* The operand may land where the result goes, unless the other operand is there. */
        message->data = step->out == step->left || step->out == step->right ? executor->round.scratch : step->out;
    }
    bcol_begin_round(message);
}

static lmngr_status prepare_round(struct bcol_executor *executor)
{
    struct bcol_round *round = &executor->round;
    /* A neighbour may get the same bytes twice, and a twin must not overtake the other. */
    bool has_twins = executor->task->collective != LMCOLL_NEIGHBOR_ALLTOALLV;
    lmcoll_message *last_send = NULL;
    for (struct bcol_step *step = round->steps; step != round->steps + round->count; step++) {
        if (is_local(step))
            continue;
        if (executor->group->members)
            step->peer = executor->group->members[step->peer];
        BCOL_TRY(bcol_route_ready(executor->routes, step->peer));
        lmcoll_message *message = &step->message;
        message->link = executor->routes->to[step->peer].link;
        step->hints.streaming = executor->copying.streaming;
        step->hints.whole_len = executor->copying.whole_len;
        step->hints.collective = (uint8_t)executor->task->collective;
        message->by_carrier = executor->copying.by_carrier;
        if (step->kind != BCOL_SEND) {
            prepare_receive(executor, step);
            continue;
        }
        message->signature = executor->task->signature;
        if (has_twins && last_send && last_send->data == message->data && last_send->len == message->len &&
            last_send->link->module == message->link->module)
            bcol_hints(last_send)->twin = message;
        last_send = message;
    }
    return LMNGR_OK;
}

/* Folds the whole elements among the bytes at message.done. Those cut in two by a module are joined first. */
static void fold_piece(const lmcoll_task *task, struct bcol_step *step, const char *bytes, size_t len)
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

static lmngr_status accept(lmcoll_task *task, struct bcol_step *step)
{
    const lmcoll_message *message = &step->message;
    step->accepted = true;
    step->kept = message->len;
    if (!step->arrived)
        return bcol_accept(task, step->block, message->signature, message->sent_len, &step->kept);
    *step->arrived = step->kept = lmi_min(message->len, message->sent_len);
    lmcoll_task exact = *task;
    exact.exact = true;
    return bcol_accept(&exact, step->block, message->signature, message->sent_len, &step->kept);
}

static lmngr_status take_piece(const struct bcol_executor *executor, struct bcol_step *step)
{
    lmcoll_message *message = &step->message;
    const lmcoll_module *module = message->link->module;
    const char *bytes = NULL;
    size_t len = 0;
    BCOL_TRY(module->peek(message, &bytes, &len));
    if (!step->accepted) {
        BCOL_TRY(accept(executor->task, step));
        step->sent_len = message->sent_len;
    }
    BCOL_TRY(bcol_check_lent(message, step->sent_len, bytes, len));
    if (step->kind == BCOL_FOLD)
        fold_piece(executor->task, step, bytes, len);
    else if (message->done < step->kept && bytes != message->data + message->done)
        bcol_copy_bytes(message->data + message->done, bytes, lmi_min(len, step->kept - message->done),
                        executor->copying.streaming);
    message->done += len;
    BCOL_TRY(module->release(message));
    return message->done < step->sent_len ? LMNGR_PENDING : LMNGR_OK;
}

static lmngr_status advance_local(const struct bcol_executor *executor, struct bcol_step *step, size_t slice)
{
    const lmcoll_task *task = executor->task;
    lmcoll_message *message = &step->message;
    if (step->kind == BCOL_LOCAL_FOLD) {
        task->combine(step->out, step->left, step->right, message->len / task->unit, task->combine_arg);
        return LMNGR_OK;
    }
    size_t len = lmi_min(message->len - message->done, slice);
    bcol_copy_bytes(step->out + message->done, step->left + message->done, len, executor->copying.streaming);
    message->done += len;
    return message->done < message->len ? LMNGR_PENDING : LMNGR_OK;
}

static lmngr_status advance_message(const struct bcol_executor *executor, struct bcol_step *step)
{
    struct bcol_route *route = &executor->routes->to[step->peer];
    bool *busy = step->kind == BCOL_SEND ? &route->sending : &route->receiving;
    if (!step->begun && *busy)
        return LMNGR_PENDING;
    step->begun = true;
    lmngr_status status =
        step->kind == BCOL_SEND ? route->link->module->send(&step->message) : take_piece(executor, step);
    *busy = status != LMNGR_OK;
    return status;
}

static lmngr_status advance_round(struct bcol_executor *executor)
{
    bool may_fold = true;
    size_t slice = USUAL_SLICE;
    for (size_t i = executor->first_unfinished; i < executor->round.count; i++) {
        struct bcol_step *step = &executor->round.steps[i];
        if (!step->finished && (may_fold || (step->kind != BCOL_FOLD && step->kind != BCOL_LOCAL_FOLD))) {
            size_t done_before = step->message.done;
            lmngr_status status =
                is_local(step) ? advance_local(executor, step, slice) : advance_message(executor, step);
            if (LMI_UNLIKELY(status != LMNGR_OK && status != LMNGR_PENDING)) {
                executor->failed_peer = step->peer;
                return status < 0 ? status : bcol_blame(step->message.link->module, "a message", status);
            }
            step->finished = status == LMNGR_OK;
            if (step->finished || step->message.done != done_before)
                executor->task->progress++;
            if (!step->finished && !is_local(step) && step->message.done > 0)
                slice = lmi_max(step->message.done - done_before, SHORTEST_SLICE);
        }
        may_fold &= step->finished || step->kind == BCOL_SEND;
        if (step->finished && i == executor->first_unfinished)
            executor->first_unfinished++;
    }
    return executor->first_unfinished == executor->round.count ? LMNGR_OK : LMNGR_PENDING;
}

lmngr_status bcol_executor_advance(struct bcol_executor *executor)
{
    executor->failed_peer = -1;
    for (;;) {
        if (executor->round.count > 0)
            BCOL_TRY(advance_round(executor));
        for (size_t i = 0; i < executor->round.count; i++)
            bcol_end_round(&executor->round.steps[i].message);
        executor->round.count = executor->first_unfinished = 0;
        bool has_round = executor->list_round(executor->task, executor->next_round++, &executor->round);
        BCOL_TRY(executor->round.status);
        if (!has_round) {
            executor->list_round = NULL;
            return LMNGR_OK;
        }
        BCOL_TRY(prepare_round(executor));
    }
}

/* A fold that is not yet due counts only where we can see that its operand is missing. */
static bool is_awaited(const struct bcol_step *step)
{
    lmcoll_link *link = step->message.link;
    if (step->finished || !link)
        return false;
    return step->begun || (step->kind == BCOL_FOLD && link->module->has_arrival && !link->module->has_arrival(link));
}

size_t bcol_executor_awaited(const struct bcol_executor *executor, int *ranks, size_t room)
{
    size_t count = 0;
    for (size_t i = 0; executor->list_round && i < executor->round.count && count < room; i++)
        if (is_awaited(&executor->round.steps[i]))
            ranks[count++] = executor->round.steps[i].peer;
    return count;
}

void bcol_executor_cancel(struct bcol_executor *executor)
{
    for (size_t i = 0; i < executor->round.count; i++) {
        lmcoll_message *message = &executor->round.steps[i].message;
        if (executor->round.steps[i].begun && !executor->round.steps[i].finished && message->link->module->cancel)
            message->link->module->cancel(message);
    }
    executor->list_round = NULL;
    executor->round.count = 0;
}

void bcol_executor_free(struct bcol_executor *executor)
{
    free(executor->round.steps);
}
