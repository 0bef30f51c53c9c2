#include "coll/progress/request.h"

#include "coll/progress/queue.h"
#include "coll/progress/tagged.h"
#include <stdlib.h>
#include <string.h>

enum { MOST_SPINS = 8, SLOTS = 32 };

#define MESSAGE_BYTES (offsetof(lmcoll_request, message) + sizeof(struct coll_message))

static lmngr_status repeat_outcome(const lmcoll_request *request, lmngr_status status)
{
    return status < 0 ? LMI_FAIL(status, "%s", request->error ? request->error : lmngr_status_name(status)) : status;
}

static void publish(lmcoll_request *request)
{
    /* Pairs with status_of(). */
    atomic_store_explicit(&request->status, request->outcome, memory_order_release);
}

static lmngr_status status_of(lmcoll_request *request)
{
    return atomic_load_explicit(&request->status, memory_order_acquire);
}

static void append(struct coll_callbacks *list, lmcoll_request *first, lmcoll_request *last)
{
    *(list->first ? &list->last->next : &list->first) = first;
    list->last = last;
}

void coll_finish_request(lmcoll_request *request, lmngr_status outcome, struct coll_callbacks *due)
{
    request->outcome = outcome;
    if (LMI_UNLIKELY(outcome != LMNGR_OK)) {
        free(request->error);
        request->error = strdup(lmngr_last_error());
    }
    request->next = NULL;
    if (request->done)
        append(due, request, request);
    else
        publish(request);
}

/* A callback that starts a request which ends at once would otherwise recurse without bound. */
void coll_run_callbacks(struct coll_callbacks *due)
{
    static _Thread_local struct coll_callbacks *running;
    if (running) {
        append(running, due->first, due->last);
        return;
    }
    running = due;
    for (lmcoll_request *request; (request = due->first);) {
        due->first = request->next;
        void (*done)(void *, lmngr_status) = request->done;
        void *arg = request->done_arg;
        lmngr_status outcome = repeat_outcome(request, request->outcome);
        publish(request);
        done(arg, outcome);
    }
    running = NULL;
}

static void init(lmcoll_request *request, lmcoll_team *team, enum coll_request_kind kind)
{
    request->team = team;
    request->kind = kind;
    request->done = NULL;
    request->error = NULL;
    atomic_init(&request->status, LMNGR_OK);
}

static lmcoll_request *slot_at(const lmcoll_team *team, size_t index)
{
    return (lmcoll_request *)(void *)(team->slots + index * MESSAGE_BYTES);
}

/* Slots are taken in turn, so one look is enough for requests that end in about the order of their starts. */
static lmcoll_request *take_slot(lmcoll_team *team)
{
    if (!team->slots && !(team->slots = calloc(SLOTS, MESSAGE_BYTES)))
        return NULL;
    lmcoll_request *slot = slot_at(team, team->next_slot++ % SLOTS);
    /* Pairs with lmcoll_request_free(). */
    return atomic_load_explicit(&slot->is_in_slot, memory_order_acquire) ? NULL : slot;
}

lmcoll_request *coll_allocate_request(lmcoll_team *team, enum coll_request_kind kind, bool has_claim)
{
    static const size_t lens[] = {[COLL_COLLECTIVE] = sizeof(lmcoll_request),
                                  [COLL_SEND] = offsetof(lmcoll_request, message.posted),
                                  [COLL_RECEIVE] = MESSAGE_BYTES};
    lmcoll_request *slot = has_claim ? take_slot(team) : NULL;
    lmcoll_request *request = slot ? slot : malloc(lens[kind]);
    if (!request)
        return LMI_FAIL(NULL, "no memory for a request; free some");
    init(request, team, kind);
    atomic_store_explicit(&request->is_in_slot, slot != NULL, memory_order_relaxed);
    if (!slot)
        atomic_fetch_add_explicit(&team->requests, 1, memory_order_relaxed);
    return request;
}

size_t coll_count_requests(const lmcoll_team *team)
{
    size_t count = team->requests;
    for (size_t i = 0; team->slots && i < SLOTS; i++)
        count += slot_at(team, i)->is_in_slot;
    return count;
}

static lmcoll_port *port_to_sleep_on(const lmcoll_request *request)
{
    lmcoll_team *team = request->team;
    if (team->made != LMNGR_OK)
        return NULL;
    return bcol_port_to_sleep_on(request->kind == COLL_COLLECTIVE ? &team->routes : coll_tagged_routes(team));
}

static void wait_slowly(lmcoll_request *request, uint64_t timeout_ns)
{
    lmcoll_team *team = request->team;
    uint64_t start_ns = 0;
    while (status_of(request) == LMNGR_PENDING) {
        bool is_made = team->made == LMNGR_OK, spins = is_made && coll_keeps_spinning(team, &request->patience);
        if (coll_advance_team(team, !spins))
            request->patience = (struct coll_patience){0};
        else if (spins)
            continue;
        if (request->patience.polls == 0 && timeout_ns == UINT64_MAX && is_made && team->spin_polls > 0)
            continue;
        uint64_t now_ns = lmi_now_ns();
        start_ns = start_ns ? start_ns : now_ns;
        if (now_ns - start_ns >= timeout_ns) {
            /* It may never have rested, and a peer may be waiting on another team. */
            coll_advance_teams(COLL_ALL_TEAMS, team);
            return;
        }
        if (status_of(request) == LMNGR_PENDING)
            coll_rest(team, &request->patience, now_ns, port_to_sleep_on(request));
    }
}

static lmngr_status await(lmcoll_request *request, uint64_t timeout_ns)
{
    lmcoll_team *team = request->team;
    /* Other messages may end before this one. */
    for (int spins = request->kind == COLL_COLLECTIVE ? 1 : MOST_SPINS; spins > 0; spins--)
        if (status_of(request) != LMNGR_PENDING || !coll_spin_on_team(team))
            break;
    if (status_of(request) == LMNGR_PENDING) {
        team->waiters++;
        wait_slowly(request, timeout_ns);
        team->waiters--;
    }
    return repeat_outcome(request, status_of(request));
}

lmngr_status coll_run_behind_queue(lmcoll_team *team, const struct coll_call *call)
{
    lmcoll_request request;
    init(&request, team, COLL_COLLECTIVE);
    request.call = *call;
    coll_enqueue(&request);
    lmngr_status status = await(&request, UINT64_MAX);
    free(request.error);
    return status;
}

lmngr_status lmcoll_request_create(lmcoll_team *team, const lmcoll_args *args, lmcoll_request **created)
{
    if (!created)
        return LMI_FAIL(LMNGR_ERR_ARG, "the place for the request is NULL");
    if (!team)
        return coll_read_any_args(&(struct coll_call){0}, team, args);
    lmcoll_request *request = coll_allocate_request(team, COLL_COLLECTIVE, false);
    lmngr_status status = request ? coll_read_args(&request->call, team, args) : LMNGR_ERR_NOMEM;
    if (status == LMNGR_OK)
        *created = request;
    else if (request)
        lmcoll_request_free(request);
    return status;
}

static lmngr_status no_request(void)
{
    return LMI_FAIL(LMNGR_ERR_ARG, "the request is NULL");
}

static lmngr_status check_at_rest(lmcoll_request *request)
{
    if (!request)
        return no_request();
    if (status_of(request) == LMNGR_PENDING)
        return LMI_FAIL(LMNGR_ERR_STATE, "the %s is still in flight; test or wait until it has finished",
                        request->kind == COLL_COLLECTIVE ? bcol_collective_names[request->call.task.collective]
                                                         : "message");
    return LMNGR_OK;
}

lmngr_status lmcoll_request_start(lmcoll_request *request)
{
    BCOL_TRY(check_at_rest(request));
    /* A broadcast that brought less than its room has shortened its task. */
    if (request->kind == COLL_COLLECTIVE && request->call.task.collective == LMCOLL_BCAST)
        request->call.task.len = request->call.largest;
    coll_enqueue(request);
    return LMNGR_OK;
}

lmngr_status lmcoll_post(lmcoll_team *team, const lmcoll_args *args, lmcoll_request **request)
{
    BCOL_TRY(lmcoll_request_create(team, args, request));
    coll_enqueue(*request);
    return LMNGR_OK;
}

lmngr_status lmcoll_request_notify(lmcoll_request *request, void (*done)(void *arg, lmngr_status status), void *arg)
{
    BCOL_TRY(check_at_rest(request));
    request->done = done;
    request->done_arg = arg;
    return LMNGR_OK;
}

lmngr_status lmcoll_request_test(lmcoll_request *request)
{
    if (!request)
        return no_request();
    if (status_of(request) == LMNGR_PENDING) {
        coll_advance_team(request->team, true);
        coll_advance_teams(COLL_ALL_TEAMS, request->team);
    }
    return repeat_outcome(request, status_of(request));
}

lmngr_status lmcoll_request_wait(lmcoll_request *request)
{
    return request ? await(request, UINT64_MAX) : no_request();
}

lmngr_status lmcoll_request_wait_for(lmcoll_request *request, size_t timeout_ms)
{
    return request ? await(request, lmi_min(timeout_ms, UINT64_MAX / 2000000) * 1000000) : no_request();
}

lmngr_status lmcoll_request_free(lmcoll_request *request)
{
    BCOL_TRY(check_at_rest(request));
    if (LMI_UNLIKELY(request->error))
        free(request->error);
    /* Both pair with coll_count_requests(). */
    if (atomic_load_explicit(&request->is_in_slot, memory_order_relaxed)) {
        atomic_store_explicit(&request->is_in_slot, false, memory_order_release);
    } else {
        atomic_fetch_sub_explicit(&request->team->requests, 1, memory_order_release);
        free(request);
    }
    return LMNGR_OK;
}
