#include "coll/request.h"

#include "coll/engine.h"
#include "coll/failure.h"
#include "coll/wait.h"
#include <stdio.h>
#include <stdlib.h>

struct lmcoll_request {
    lmcoll_team *team;
    struct coll_call call;
    struct lmcoll_request *next;
    _Atomic lmngr_status status; /* LMNGR_PENDING while in flight; its last store publishes the result and the error */
    char error[LMI_ERROR_BYTES];
};

/* Teams that have requests. The lock is taken before a team's. */
static struct {
    pthread_mutex_t lock;
    _Atomic(lmcoll_team *) first;
} listed = {PTHREAD_MUTEX_INITIALIZER, NULL};

static void list_team(lmcoll_team *team)
{
    pthread_mutex_lock(&listed.lock);
    team->next_with_requests = atomic_load(&listed.first);
    atomic_store(&listed.first, team);
    pthread_mutex_unlock(&listed.lock);
}

static void unlist_team(lmcoll_team *team)
{
    pthread_mutex_lock(&listed.lock);
    lmcoll_team *before = atomic_load(&listed.first);
    if (before == team) {
        atomic_store(&listed.first, team->next_with_requests);
    } else {
        while (before->next_with_requests != team)
            before = before->next_with_requests;
        before->next_with_requests = team->next_with_requests;
    }
    pthread_mutex_unlock(&listed.lock);
}

static void finish_first(lmcoll_team *team, lmngr_status status)
{
    lmcoll_request *request = team->first_queued;
    team->first_queued = request->next;
    if (status != LMNGR_OK)
        snprintf(request->error, sizeof request->error, "%s", lmngr_last_error());
    /* Each hands something back to the team's user; they pair with coll_run_blocking() and outcome_of(). */
    atomic_fetch_sub_explicit(&team->queued, 1, memory_order_release);
    atomic_store_explicit(&request->status, status, memory_order_release);
}

/* With the team's lock held. True if anything moved. */
static bool advance_queue(lmcoll_team *team, bool watches)
{
    bool moved = false;
    for (bool more = team->first_queued != NULL; more;) {
        lmngr_status status = coll_engine_advance(team, &team->first_queued->call, &moved);
        if (status == LMNGR_PENDING && moved)
            team->wait.polls = 0;
        if (status == LMNGR_PENDING && (moved || !watches || (status = coll_watch(team)) == LMNGR_OK))
            break;
        more = team->first_queued->next != NULL;
        finish_first(team, status);
        moved = true;
    }
    return moved;
}

bool coll_advance_others(const lmcoll_team *own)
{
    if (!atomic_load_explicit(&listed.first, memory_order_relaxed) || pthread_mutex_trylock(&listed.lock) != 0)
        return false;
    bool moved = false;
    for (lmcoll_team *team = atomic_load(&listed.first); team; team = team->next_with_requests) {
        if (team != own && atomic_load_explicit(&team->queued, memory_order_relaxed) > 0 &&
            pthread_mutex_trylock(&team->lock) == 0) {
            moved |= advance_queue(team, true);
            pthread_mutex_unlock(&team->lock);
        }
    }
    pthread_mutex_unlock(&listed.lock);
    return moved;
}

static void enqueue(lmcoll_request *request)
{
    lmcoll_team *team = request->team;
    request->next = NULL;
    atomic_store_explicit(&request->status, LMNGR_PENDING, memory_order_relaxed);
    pthread_mutex_lock(&team->lock);
    if (team->first_queued)
        team->last_queued->next = request;
    else
        team->first_queued = request;
    team->last_queued = request;
    atomic_fetch_add_explicit(&team->queued, 1, memory_order_relaxed);
    advance_queue(team, false);
    pthread_mutex_unlock(&team->lock);
}

static bool is_in_flight(lmcoll_request *request)
{
    return atomic_load_explicit(&request->status, memory_order_acquire) == LMNGR_PENDING;
}

static lmngr_status outcome_of(lmcoll_request *request)
{
    lmngr_status status = atomic_load_explicit(&request->status, memory_order_acquire);
    return status < 0 ? LMI_FAIL(status, "%s", request->error) : status;
}

static lmngr_status await(lmcoll_request *request)
{
    lmcoll_team *team = request->team;
    while (is_in_flight(request)) {
        pthread_mutex_lock(&team->lock);
        bool spins = coll_keeps_spinning(team);
        bool rests = !advance_queue(team, !spins) && !spins && is_in_flight(request);
        struct coll_wait rest = team->wait;
        pthread_mutex_unlock(&team->lock);
        if (rests)
            coll_rest(team, &rest);
    }
    return outcome_of(request);
}

static lmngr_status run_behind_queue(lmcoll_team *team, const struct coll_call *call)
{
    lmcoll_request request = {.team = team, .call = *call};
    enqueue(&request);
    return await(&request);
}

lmngr_status coll_run_blocking(lmcoll_team *team, const struct coll_call *call)
{
    if (atomic_load_explicit(&team->queued, memory_order_acquire) > 0)
        return run_behind_queue(team, call);
    struct bcol_walk *walk = coll_engine_start_walk(team, call);
    for (;;) {
        bool moved = false;
        lmngr_status status = walk ? bcol_walk_advance(walk, &moved) : coll_engine_advance(team, call, &moved);
        if (LMI_UNLIKELY(walk && status < 0))
            return coll_fail(team, status, walk->failed_peer);
        if (status != LMNGR_PENDING)
            return status;
        if (moved)
            team->wait.polls = 0;
        else if ((status = coll_idle(team)) != LMNGR_OK)
            return status;
    }
}

lmngr_status lmcoll_request_create(lmcoll_team *team, const lmcoll_args *args, lmcoll_request **created)
{
    if (!created)
        return LMI_FAIL(LMNGR_ERR_ARG, "the place for the request is NULL");
    struct coll_call call;
    lmngr_status status = coll_read_args(&call, team, args);
    if (status != LMNGR_OK)
        return status;
    lmcoll_request *request = malloc(sizeof *request);
    if (!request)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a request; free some");
    request->team = team;
    request->call = call;
    atomic_init(&request->status, LMNGR_OK);
    if (team->requests++ == 0)
        list_team(team);
    *created = request;
    return LMNGR_OK;
}

static lmngr_status no_request(void)
{
    return LMI_FAIL(LMNGR_ERR_ARG, "the request is NULL");
}

static lmngr_status check_at_rest(lmcoll_request *request)
{
    if (!request)
        return no_request();
    if (is_in_flight(request))
        return LMI_FAIL(LMNGR_ERR_STATE, "the %s is still in flight; test or wait until it has finished",
                        bcol_collective_names[request->call.collective]);
    return LMNGR_OK;
}

lmngr_status lmcoll_request_start(lmcoll_request *request)
{
    lmngr_status status = check_at_rest(request);
    if (status == LMNGR_OK)
        enqueue(request);
    return status;
}

lmngr_status lmcoll_post(lmcoll_team *team, const lmcoll_args *args, lmcoll_request **request)
{
    lmngr_status status = lmcoll_request_create(team, args, request);
    if (status == LMNGR_OK)
        enqueue(*request);
    return status;
}

lmngr_status lmcoll_request_test(lmcoll_request *request)
{
    if (!request)
        return no_request();
    if (is_in_flight(request)) {
        pthread_mutex_lock(&request->team->lock);
        advance_queue(request->team, true);
        pthread_mutex_unlock(&request->team->lock);
        coll_advance_others(request->team);
    }
    return outcome_of(request);
}

lmngr_status lmcoll_request_wait(lmcoll_request *request)
{
    return request ? await(request) : no_request();
}

lmngr_status lmcoll_request_free(lmcoll_request *request)
{
    lmngr_status status = check_at_rest(request);
    if (status != LMNGR_OK)
        return status;
    if (--request->team->requests == 0)
        unlist_team(request->team);
    free(request);
    return LMNGR_OK;
}
