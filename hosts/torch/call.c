/* Awaiting and retiring calls.
 *
 * A call is delivered, then done, then retired. Any number of threads may wait for it: one drives its requests, and the
 * others sleep. A call that is done while a thread drives it is retired by that thread, which costs no wake-up. Any
 * other call is retired by the group's own thread, which starts when the first call needs requests. */
#include "hosts/torch/group.h"
#include "lmngr/core/process.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* A message has no callback, so the group's thread polls those that nobody waits for. */
enum { WATCHED_POLL_MS = 1, DROPPED_POLL_MS = 20, MOST_POLLED_IN_VAIN = 16 };

int64_t lmtorch_timeout_of(const lmtorch_group *group, int64_t own_ms)
{
    int64_t timeout_ms = own_ms < 0 ? atomic_load_explicit(&group->timeout_ms, memory_order_relaxed) : own_ms;
    return timeout_ms < 1 ? 1 : timeout_ms; /* To a team, 0 would mean for ever. */
}

void lmtorch_record(lmtorch_call *call, lmngr_status status)
{
    if (status == LMNGR_OK || call->status != LMNGR_OK)
        return;
    call->status = status;
    call->error = strdup(lmngr_last_error());
}

lmngr_status lmtorch_outcome_of(const lmtorch_call *call)
{
    return call->status == LMNGR_OK ? LMNGR_OK
                                    : LMI_FAIL(call->status, "%s", call->error ? call->error : "memory has run out");
}

/* ---- With the group's lock ---- */

static void sleep_on(lmtorch_group *group, pthread_cond_t *condition, int64_t ms)
{
    uint64_t until_ns = lmi_now_ns() + (uint64_t)ms * 1000000;
    const struct timespec until = {(time_t)(until_ns / 1000000000), (long)(until_ns % 1000000000)};
    pthread_cond_timedwait(condition, &group->lock, &until);
}

static void free_requests(lmtorch_call *call)
{
    for (size_t i = 0; i < call->request_count; i++)
        lmcoll_request_free(call->requests[i]);
    free(call->requests);
    call->requests = NULL;
    call->group->users--;
    pthread_cond_broadcast(&call->group->changed);
}

static void hand_to_thread(lmtorch_call *call)
{
    free_requests(call);
    TAILQ_INSERT_TAIL(&call->group->due, call, link);
    pthread_cond_signal(&call->group->thread_needed);
}

void lmtorch_finish_delivered(lmtorch_group *group)
{
    lmtorch_call *call;
    while ((call = TAILQ_FIRST(&group->collectives)) && call->is_delivered) {
        TAILQ_REMOVE(&group->collectives, call, link);
        group->queued--;
        call->is_done = true;
        if (!call->is_driven)
            hand_to_thread(call);
    }
    pthread_cond_broadcast(&group->changed);
}

bool lmtorch_stop_driving(lmtorch_call *call)
{
    call->is_driven = false;
    pthread_cond_broadcast(&call->group->changed);
    if (!call->is_done)
        return false;
    if (call->retires_on_thread) {
        hand_to_thread(call);
        return false;
    }
    free_requests(call);
    return true;
}

static void finish_message(lmtorch_call *call, lmngr_status status)
{
    lmtorch_group *group = call->group;
    lmcoll_envelope envelope = {.struct_size = sizeof envelope};
    lmtorch_record(call, status);
    if (call->is_receive && status == LMNGR_OK && lmcoll_request_envelope(call->requests[0], &envelope) == LMNGR_OK)
        call->source = envelope.peer;
    call->deliver(call);
    pthread_mutex_lock(&group->lock);
    TAILQ_REMOVE(&group->messages, call, link);
    group->watched_messages -= call->retires_on_thread;
    call->is_done = true;
}

/* Moves a call that is not done for up to `ms`, or sleeps while another thread does. It releases the lock meanwhile,
 * and gives whether the call is done. By then the call may have been freed, unless the caller's host keeps it. */
static bool advance(lmtorch_call *call, int64_t ms)
{
    lmtorch_group *group = call->group;
    if (call->is_driven) {
        if (ms > 0)
            sleep_on(group, &group->changed, ms);
        return false;
    }
    call->is_driven = true;
    pthread_mutex_unlock(&group->lock);
    lmcoll_request *last = call->requests[call->request_count - 1];
    lmngr_status status = ms > 0 ? lmcoll_request_wait_for(last, (size_t)ms) : lmcoll_request_test(last);
    if (call->is_message && status != LMNGR_PENDING)
        finish_message(call, status);
    else
        pthread_mutex_lock(&group->lock);
    /* Another thread may still be delivering a collective. */
    while (ms > 0 && status != LMNGR_PENDING && !call->is_done)
        pthread_cond_wait(&group->changed, &group->lock);
    bool is_done = call->is_done;
    if (lmtorch_stop_driving(call)) {
        pthread_mutex_unlock(&group->lock);
        call->retire(call);
        pthread_mutex_lock(&group->lock);
    }
    return is_done;
}

/* ---- The group's thread ---- */

static void poll_messages(lmtorch_group *group)
{
    const lmtorch_call *first_in_vain = NULL;
    lmtorch_call *call;
    for (int in_vain = 0; in_vain < MOST_POLLED_IN_VAIN && (call = TAILQ_FIRST(&group->messages)) != first_in_vain;) {
        if (!call)
            return;
        TAILQ_REMOVE(&group->messages, call, link);
        TAILQ_INSERT_TAIL(&group->messages, call, link);
        if (!advance(call, 0) && in_vain++ == 0)
            first_in_vain = call;
    }
}

static void *serve(void *arg)
{
    lmtorch_group *group = arg;
    pthread_setname_np(pthread_self(), "lmngr-futures");
    pthread_mutex_lock(&group->lock);
    for (lmtorch_call *call; (call = TAILQ_FIRST(&group->due)) || !group->thread_must_end;) {
        if (call) {
            TAILQ_REMOVE(&group->due, call, link);
            pthread_mutex_unlock(&group->lock);
            call->retire(call);
            pthread_mutex_lock(&group->lock);
        } else if (TAILQ_EMPTY(&group->messages)) {
            group->thread_is_idle = true;
            pthread_cond_wait(&group->thread_needed, &group->lock);
            group->thread_is_idle = false;
        } else {
            sleep_on(group, &group->thread_needed, group->watched_messages > 0 ? WATCHED_POLL_MS : DROPPED_POLL_MS);
            poll_messages(group);
        }
    }
    pthread_mutex_unlock(&group->lock);
    lmtorch_group_release(group);
    return NULL;
}

lmngr_status lmtorch_need_thread(lmtorch_group *group)
{
    pthread_mutex_lock(&group->lock);
    int error = group->has_thread ? 0 : lmi_start_thread(&group->thread, serve, group);
    group->references += !group->has_thread && error == 0;
    group->has_thread = error == 0;
    pthread_mutex_unlock(&group->lock);
    return error == 0 ? LMNGR_OK
                      : LMI_FAIL(LMNGR_ERR_SYSTEM, "cannot start a thread: %s; raise `ulimit -u`", strerror(error));
}

void lmtorch_end_thread(lmtorch_group *group)
{
    pthread_mutex_lock(&group->lock);
    group->thread_must_end = true;
    pthread_cond_signal(&group->thread_needed);
    pthread_mutex_unlock(&group->lock);
    /* A future's callback may destroy its own group. */
    if (group->has_thread && pthread_equal(group->thread, pthread_self()))
        pthread_detach(group->thread);
    else if (group->has_thread)
        pthread_join(group->thread, NULL);
}

bool lmtorch_retire_on_thread(lmtorch_call *call)
{
    lmtorch_group *group = call->group;
    if (!group || group->is_inherited)
        return true;
    pthread_mutex_lock(&group->lock);
    bool is_elsewhere = !pthread_equal(group->thread, pthread_self());
    if (is_elsewhere && !call->is_done && !call->retires_on_thread) {
        call->retires_on_thread = true;
        if (call->is_message && group->watched_messages++ == 0)
            pthread_cond_signal(&group->thread_needed);
    }
    pthread_mutex_unlock(&group->lock);
    return is_elsewhere;
}

/* ---- Waiting ---- */

static lmngr_status give_up_message(lmtorch_call *call, int64_t waited_ms)
{
    char peer[32] = "any rank", reason[128];
    if (call->peer != LMCOLL_ANY_RANK)
        snprintf(peer, sizeof peer, "rank %d", call->peer);
    snprintf(reason, sizeof reason, "rank %d has waited %.1f s to %s %s with tag %d", call->group->rank,
             (double)waited_ms / 1e3, call->is_receive ? "receive from" : "send to", peer, call->tag);
    lmtorch_group_abort(call->group, reason);
    lmtorch_wait(call, INT32_MAX); /* The buffer is the caller's again only after this. */
    return LMI_FAIL(LMNGR_ERR_TIMEOUT, "%s; raise the timeout if that is normal", reason);
}

lmngr_status lmtorch_wait(lmtorch_call *call, int64_t timeout_ms)
{
    lmtorch_group *group = call->group;
    if (!group)
        return lmtorch_outcome_of(call);
    if (group->is_inherited)
        return call->is_done ? lmtorch_outcome_of(call) : lmtorch_check_open(group);
    int64_t limit_ms = timeout_ms >= 0    ? timeout_ms
                       : call->is_message ? lmtorch_timeout_of(group, timeout_ms)
                                          : INT64_MAX;
    int64_t start_ms = 0, waited_ms = 0;
    bool is_interrupted = false;
    pthread_mutex_lock(&group->lock);
    while (!call->is_done && !is_interrupted && waited_ms < limit_ms) {
        start_ms = start_ms ? start_ms : lmtorch_now_ms();
        if (advance(call, (int64_t)lmi_min((size_t)(limit_ms - waited_ms), LMTORCH_INTERRUPT_MS)) || call->is_done)
            break;
        pthread_mutex_unlock(&group->lock);
        waited_ms = lmtorch_now_ms() - start_ms;
        is_interrupted = waited_ms >= LMTORCH_INTERRUPT_MS && group->is_interrupted();
        pthread_mutex_lock(&group->lock);
    }
    bool is_done = call->is_done;
    call->is_abandoned = !is_done;
    pthread_mutex_unlock(&group->lock);
    if (is_interrupted)
        return LMTORCH_INTERRUPTED();
    if (is_done)
        return lmtorch_outcome_of(call);
    if (timeout_ms < 0)
        return give_up_message(call, waited_ms);
    return LMI_FAIL(LMNGR_ERR_TIMEOUT, "the operation has not finished after %g s; it goes on, so wait again",
                    (double)timeout_ms / 1e3);
}

bool lmtorch_test(lmtorch_call *call)
{
    lmtorch_group *group = call->group;
    if (!group || group->is_inherited)
        return !group || call->is_done;
    pthread_mutex_lock(&group->lock);
    bool is_done = call->is_done || advance(call, 0);
    pthread_mutex_unlock(&group->lock);
    return is_done;
}

/* Collectives finish in order, so none is worth waiting for once a wait for one has been given up. */
static bool is_worth_draining(const lmtorch_group *group)
{
    for (const lmtorch_call *call = TAILQ_FIRST(&group->collectives); call; call = TAILQ_NEXT(call, link))
        if (call->is_abandoned)
            return false;
    return true;
}

void lmtorch_end_calls(lmtorch_group *group, bool drains)
{
    static const char reason[] = "it destroyed the group with calls in flight";
    /* Another thread may be in a blocking collective. */
    if (pthread_mutex_trylock(&group->starting) != 0) {
        if (!drains)
            lmcoll_team_abort(group->team, reason);
        pthread_mutex_lock(&group->starting);
    }
    pthread_mutex_unlock(&group->starting);

    pthread_mutex_lock(&group->lock);
    drains = drains && is_worth_draining(group);
    for (lmtorch_call *call; drains && (call = TAILQ_FIRST(&group->collectives));) {
        if (advance(call, LMTORCH_INTERRUPT_MS))
            continue;
        pthread_mutex_unlock(&group->lock);
        drains = !group->is_interrupted();
        pthread_mutex_lock(&group->lock);
    }
    poll_messages(group);
    for (bool is_aborted = false; group->users > 0;) {
        lmtorch_call *call = TAILQ_FIRST(TAILQ_EMPTY(&group->collectives) ? &group->messages : &group->collectives);
        if (call && !is_aborted) {
            pthread_mutex_unlock(&group->lock);
            lmcoll_team_abort(group->team, reason);
            pthread_mutex_lock(&group->lock);
            is_aborted = true;
        } else if (call) {
            advance(call, LMTORCH_INTERRUPT_MS);
        } else {
            pthread_cond_wait(&group->changed, &group->lock);
        }
    }
    pthread_mutex_unlock(&group->lock);
}

void lmtorch_call_free(lmtorch_call *call)
{
    free(call->error);
    if (call->group)
        lmtorch_group_release(call->group);
}
