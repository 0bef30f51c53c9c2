/* Starting calls. */
#include "hosts/torch/group.h"
#include <stdlib.h>

/* ---- A blocking collective without requests, which wakes no other thread ---- */

static _Thread_local struct {
    lmtorch_group *group;
    int64_t asked_ms;
} running;

void lmtorch_watch_run(void *unused)
{
    (void)unused;
    if (!running.group)
        return;
    int64_t now_ms = lmtorch_now_ms();
    running.asked_ms = running.asked_ms ? running.asked_ms : now_ms;
    if (now_ms - running.asked_ms < LMTORCH_INTERRUPT_MS)
        return;
    running.asked_ms = now_ms;
    if (running.group->is_interrupted())
        lmcoll_team_abort(running.group->team, "a signal interrupted its call");
}

lmngr_status lmtorch_run(lmtorch_group *group, const lmcoll_args *args, int64_t timeout_ms)
{
    lmcoll_team_set_timeout(group->team, (size_t)lmtorch_timeout_of(group, timeout_ms));
    running.group = group;
    running.asked_ms = 0;
    lmngr_status status = lmcoll_run(group->team, args);
    running.group = NULL;
    return status;
}

/* ---- Calls with requests ---- */

/* For a call that never was in flight. */
static lmngr_status end_at_once(lmtorch_call *call, lmngr_status status)
{
    lmtorch_record(call, status);
    if (status == LMNGR_OK)
        call->deliver(call);
    call->retire(call);
    return lmtorch_outcome_of(call);
}

static void note_collective(void *arg, lmngr_status status)
{
    lmtorch_call *call = arg;
    lmtorch_group *group = call->group;
    pthread_mutex_lock(&group->lock);
    lmtorch_record(call, status);
    bool is_last = --call->unfinished == 0;
    /* The team has one timeout, which applies to the collective that it has in hand. */
    if (is_last && TAILQ_NEXT(call, link))
        lmcoll_team_set_timeout(group->team, (size_t)TAILQ_NEXT(call, link)->timeout_ms);
    if (is_last) {
        pthread_mutex_unlock(&group->lock);
        call->deliver(call);
        pthread_mutex_lock(&group->lock);
        call->is_delivered = true;
        lmtorch_finish_delivered(group);
    }
    pthread_mutex_unlock(&group->lock);
}

/* On success the call is a user of the team. */
static lmngr_status prepare(lmtorch_group *group, lmtorch_call *call, size_t count)
{
    lmngr_status status = lmtorch_hold_team(group);
    if (status != LMNGR_OK)
        return status;
    if ((status = lmtorch_need_thread(group)) == LMNGR_OK && !(call->requests = calloc(count, sizeof(void *))))
        status = LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a request; free some");
    if (status != LMNGR_OK)
        lmtorch_drop_team(group);
    return status;
}

static lmngr_status undo_preparing(lmtorch_group *group, lmtorch_call *call, lmngr_status status)
{
    while (call->request_count > 0)
        lmcoll_request_free(call->requests[--call->request_count]);
    free(call->requests);
    lmtorch_drop_team(group);
    return status;
}

/* All requests are made, and so their arguments checked, before any starts. On success the caller drives the call. */
static lmngr_status post(lmtorch_group *group, lmtorch_call *call, const lmcoll_args *args, size_t count)
{
    lmngr_status status = prepare(group, call, count);
    if (status != LMNGR_OK)
        return status;
    for (; call->request_count < count; call->request_count++) {
        lmcoll_request **request = &call->requests[call->request_count];
        if ((status = lmcoll_request_create(group->team, &args[call->request_count], request)) != LMNGR_OK)
            return undo_preparing(group, call, status);
        lmcoll_request_notify(*request, note_collective, call);
    }
    group->references++;
    call->group = group;
    call->unfinished = count;
    call->is_driven = true;
    pthread_mutex_lock(&group->lock);
    const lmtorch_call *before = TAILQ_LAST(&group->collectives, lmtorch_calls);
    if (!before || before->unfinished == 0)
        lmcoll_team_set_timeout(group->team, (size_t)call->timeout_ms);
    TAILQ_INSERT_TAIL(&group->collectives, call, link);
    group->queued++;
    pthread_mutex_unlock(&group->lock);
    for (size_t i = 0; i < count; i++)
        lmcoll_request_start(call->requests[i]);
    return LMNGR_OK;
}

static lmngr_status wait_to_the_end(lmtorch_call *call)
{
    lmngr_status status = lmtorch_wait(call, LMTORCH_NO_TIMEOUT);
    if (lmtorch_test(call))
        return status == LMNGR_ERR_ABORTED && call->status == LMNGR_OK ? LMTORCH_INTERRUPTED()
                                                                       : lmtorch_outcome_of(call);
    lmtorch_group_abort(call->group, "a signal interrupted its call");
    while (!lmtorch_test(call))
        lmtorch_wait(call, LMTORCH_NO_TIMEOUT);
    return LMTORCH_INTERRUPTED();
}

lmngr_status lmtorch_collectives(lmtorch_group *group, lmtorch_call *call, const lmcoll_args *args, size_t count,
                                 int64_t timeout_ms, bool blocks)
{
    /* A forked child may have inherited the mutex locked. */
    lmngr_status status = lmtorch_check_open(group);
    if (status != LMNGR_OK || count == 0)
        return end_at_once(call, status);
    call->timeout_ms = lmtorch_timeout_of(group, timeout_ms);
    pthread_mutex_lock(&group->starting);
    if (!blocks || count > 1 || group->queued > 0)
        status = post(group, call, args, count);
    else if ((status = lmtorch_check_open(group)) == LMNGR_OK)
        status = lmtorch_run(group, args, call->timeout_ms);
    pthread_mutex_unlock(&group->starting);
    if (status == LMNGR_OK)
        lmtorch_count((int)args->collective);
    if (!call->group)
        return end_at_once(call, status);

    pthread_mutex_lock(&group->lock);
    bool retires = lmtorch_stop_driving(call);
    pthread_mutex_unlock(&group->lock);
    if (retires)
        call->retire(call);
    return blocks ? wait_to_the_end(call) : LMNGR_OK;
}

static lmngr_status post_message(lmtorch_group *group, lmtorch_call *call, void *data, size_t len, int peer, int tag)
{
    if (tag < 0)
        return end_at_once(call, LMI_FAIL(LMNGR_ERR_ARG, "the tag is %d; give one from 0 up", tag));
    lmngr_status status = prepare(group, call, 1);
    if (status != LMNGR_OK)
        return end_at_once(call, status);
    status = call->is_receive ? lmcoll_post_recv(group->team, data, len, peer, tag, call->requests)
                              : lmcoll_post_send(group->team, data, len, peer, tag, call->requests);
    if (status != LMNGR_OK)
        return end_at_once(call, undo_preparing(group, call, status));
    lmtorch_count(call->is_receive ? LMTORCH_RECV : LMTORCH_SEND);
    group->references++;
    call->group = group;
    call->request_count = 1;
    call->is_message = true;
    call->peer = peer;
    call->tag = tag;
    pthread_mutex_lock(&group->lock);
    TAILQ_INSERT_TAIL(&group->messages, call, link);
    pthread_cond_broadcast(&group->changed);
    if (group->thread_is_idle)
        pthread_cond_signal(&group->thread_needed);
    pthread_mutex_unlock(&group->lock);
    return LMNGR_OK;
}

lmngr_status lmtorch_send(lmtorch_group *group, lmtorch_call *call, const void *data, size_t len, int peer, int tag)
{
    return post_message(group, call, (void *)data, len, peer, tag);
}

lmngr_status lmtorch_recv(lmtorch_group *group, lmtorch_call *call, void *data, size_t len, int peer, int tag)
{
    call->is_receive = true;
    return post_message(group, call, data, len, peer, tag);
}
