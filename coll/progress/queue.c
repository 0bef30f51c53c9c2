#include "coll/progress/queue.h"

#include "coll/progress/tagged.h"
#include "coll/progress/thread.h"
#include "coll/schedule/run.h"
#include "coll/team/failure.h"
#include "lmngr/core/fork.h"
#include <sched.h>

/* Teams that have had requests in flight. One that is found idle is taken off, by a thread that has its claim. */
static struct {
    pthread_mutex_t lock; /* guards the links, and is never held while a team moves */
    _Atomic(lmcoll_team *) first;
    atomic_size_t with_thread;
} listed = {.lock = PTHREAD_MUTEX_INITIALIZER};

/* A child may not use its parent's teams. */
static void forget_teams(void)
{
    pthread_mutex_init(&listed.lock, NULL);
    listed.first = NULL;
    listed.with_thread = 0;
}

LMI_ON_FORK(LMI_FORK_COLLECTIVES, NULL, NULL, forget_teams)

static bool claim(lmcoll_team *team)
{
    /* Pairs with release(). */
    return !atomic_load_explicit(&team->claimed, memory_order_relaxed) &&
           !atomic_exchange_explicit(&team->claimed, true, memory_order_acquire);
}

static void release(lmcoll_team *team)
{
    atomic_store_explicit(&team->claimed, false, memory_order_release);
}

/* With the claim. */
static bool is_busy(const lmcoll_team *team)
{
    return team->queued > 0 || team->tagged_in_inbox > 0 || team->tagged_in_flight > 0;
}

/* The caller has the claim, or has made the team busy, which unlist_if_idle() sees unless this sees that it is not
 * listed. */
static void list_team(lmcoll_team *team)
{
    if (LMI_LIKELY(team->listed))
        return;
    pthread_mutex_lock(&listed.lock);
    if (!team->listed) {
        team->listed = true;
        team->next_listed = listed.first;
        listed.first = team;
        listed.with_thread += team->context->has_thread;
    }
    pthread_mutex_unlock(&listed.lock);
    if (team->context->has_thread)
        coll_thread_wake();
}

/* With the lock and the team's claim. */
static void unlist_if_idle(lmcoll_team *team)
{
    if (is_busy(team) || !atomic_exchange(&team->listed, false))
        return;
    if (is_busy(team)) {
        team->listed = true;
        return;
    }
    lmcoll_team *before = listed.first;
    while (before != team && before->next_listed != team)
        before = before->next_listed;
    if (before == team)
        listed.first = team->next_listed;
    else
        before->next_listed = team->next_listed;
    listed.with_thread -= team->context->has_thread;
}

void coll_withdraw_team(lmcoll_team *team)
{
    while (team->aborters > 0 || !claim(team))
        sched_yield();
    if (team->creation) {
        team->creation->give_up(team);
        team->queued--;
    }
    if (!team->listed)
        return;
    pthread_mutex_lock(&listed.lock);
    unlist_if_idle(team);
    pthread_mutex_unlock(&listed.lock);
}

/* ---- With the claim ---- */

static void admit(lmcoll_team *team, lmcoll_request *request, struct coll_callbacks *due)
{
    request->next = NULL;
    if (request->kind != COLL_COLLECTIVE) {
        coll_tagged_admit(team, request, due);
        return;
    }
    *(team->first_queued ? &team->last_queued->next : &team->first_queued) = request;
    team->last_queued = request;
}

/* True if it had any. */
static bool empty_inbox(lmcoll_team *team, struct coll_callbacks *due)
{
    if (LMI_LIKELY(!atomic_load_explicit(&team->inbox, memory_order_relaxed)))
        return false;
    lmcoll_request *oldest = NULL;
    for (lmcoll_request *request = atomic_exchange(&team->inbox, NULL), *next; request; request = next) {
        next = request->next;
        request->next = oldest;
        oldest = request;
    }
    for (lmcoll_request *next; oldest; oldest = next) {
        next = oldest->next;
        if (oldest->kind != COLL_COLLECTIVE)
            team->tagged_in_inbox--;
        admit(team, oldest, due);
    }
    return true;
}

/* After the last, the thread that starts collectives may touch them without the claim; pairs with its load. */
static void count_off(lmcoll_team *team)
{
    atomic_fetch_sub_explicit(&team->queued, 1, memory_order_release);
}

static void finish_first(lmcoll_team *team, lmngr_status status, struct coll_callbacks *due)
{
    lmcoll_request *request = team->first_queued;
    team->first_queued = request->next;
    count_off(team);
    coll_finish_request(request, status, due);
}

static bool advance_collectives(lmcoll_team *team, unsigned polls, bool watches, struct coll_callbacks *due)
{
    bool moved = false;
    for (lmcoll_request *request; (request = team->first_queued); moved = true) {
        struct coll_call *call = &request->call;
        if (!request->begun) {
            team->stall = (struct coll_stall){0};
            coll_begin(team, call);
        }
        request->begun = true;
        uint32_t before = call->task.progress;
        lmngr_status status = coll_advance(team, call, polls);
        if (status == LMNGR_PENDING && call->task.progress != before) {
            team->stall.since_ns = 0;
            return true;
        }
        if (status == LMNGR_PENDING && (!watches || (status = coll_watch(team, lmi_now_ns())) == LMNGR_OK))
            break;
        finish_first(team, status, due);
    }
    return moved;
}

/* The creation of an aborted team goes on, since only through that can the other ranks hear of the abort. */
static bool fail_ahead_of_creation(lmcoll_team *team, struct coll_callbacks *due)
{
    bool has_requests = empty_inbox(team, due);
    while (team->first_queued)
        finish_first(team, coll_repeat_failure(team), due);
    return has_requests;
}

static bool advance(lmcoll_team *team, unsigned polls, bool watches, struct coll_callbacks *due)
{
    bool moved = false;
    if (LMI_UNLIKELY(team->creation)) {
        lmngr_status status = team->creation->advance(team, watches, &moved);
        if (status == LMNGR_PENDING)
            return (team->failure && fail_ahead_of_creation(team, due)) || moved;
        /* First, so that no blocking call ends on a team that is still being made. */
        team->made = status;
        count_off(team);
        moved = true;
    }
    moved |= empty_inbox(team, due);
    moved |= advance_collectives(team, polls, watches, due);
    if (team->tagged_in_flight > 0)
        moved |= coll_tagged_advance(team, moved || team->first_queued ? 0 : polls, watches, due);
    return moved;
}

/* ---- Without it ---- */

static void release_and_notify(lmcoll_team *team, struct coll_callbacks *due)
{
    release(team);
    if (due->first)
        coll_run_callbacks(due);
}

static bool advance_and_release(lmcoll_team *team, unsigned polls, bool watches)
{
    struct coll_callbacks due = {0};
    bool moved = advance(team, polls, watches, &due);
    release_and_notify(team, &due);
    return moved;
}

static bool try_advancing(lmcoll_team *team, unsigned polls, bool watches)
{
    return claim(team) && advance_and_release(team, polls, watches);
}

/* While it counts among the aborters the team is not freed, though a thread that sees the abort may try. After that the
 * claim keeps the team, which a callback may then destroy. */
lmngr_status lmcoll_team_abort(lmcoll_team *team, const char *reason)
{
    if (!team)
        return LMI_FAIL(LMNGR_ERR_ARG, "the team to abort is NULL");
    team->aborters++;
    coll_record_abort(team, reason);
    bool has_claim = claim(team);
    team->aborters--;
    if (has_claim)
        advance_and_release(team, 0, true);
    return LMNGR_OK;
}

bool coll_advance_team(lmcoll_team *team, bool watches)
{
    return try_advancing(team, 0, watches);
}

bool coll_spin_on_team(lmcoll_team *team)
{
    return try_advancing(team, team->made == LMNGR_OK ? team->spin_polls : 0, false);
}

static bool claim_if_made(lmcoll_team *team)
{
    return team->made != LMNGR_PENDING && claim(team);
}

BCOL_INLINE void enqueue(lmcoll_request *request, bool has_claim)
{
    lmcoll_team *team = request->team;
    request->begun = false;
    request->patience = (struct coll_patience){0};
    atomic_store_explicit(&request->status, LMNGR_PENDING, memory_order_relaxed);
    bool is_collective = request->kind == COLL_COLLECTIVE;
    /* All that needs the team comes first: once another thread has the request, its callback may destroy both. */
    if (is_collective || !has_claim)
        (*(is_collective ? &team->queued : &team->tagged_in_inbox))++;
    list_team(team);
    if (!has_claim) {
        request->next = team->inbox;
        while (!atomic_compare_exchange_weak(&team->inbox, &request->next, request))
            continue;
        return;
    }
    struct coll_callbacks due = {0};
    empty_inbox(team, &due);
    admit(team, request, &due);
    if (is_collective || team->failure)
        advance(team, 0, false, &due);
    release_and_notify(team, &due);
}

void coll_enqueue(lmcoll_request *request)
{
    enqueue(request, claim_if_made(request->team));
}

lmngr_status coll_post_message(lmcoll_team *team, enum coll_request_kind kind, struct bcol_span buffer, int peer,
                               int tag, lmcoll_request **posted)
{
    bool has_claim = claim_if_made(team);
    lmcoll_request *request = coll_allocate_request(team, kind, has_claim);
    if (!request) {
        if (has_claim)
            release(team);
        return LMNGR_ERR_NOMEM;
    }
    request->message.data = buffer.at;
    request->message.len = buffer.len;
    request->message.peer = peer;
    request->message.tag = tag;
    *posted = request;
    enqueue(request, has_claim);
    return LMNGR_OK;
}

void coll_post_creation(lmcoll_team *team, struct coll_posted_creation *creation)
{
    team->creation = creation;
    team->made = LMNGR_PENDING;
    team->queued++;
    list_team(team);
}

/* A waiter is better placed than the thread, which would only take turns with it. */
static bool is_for(enum coll_teams which, const lmcoll_team *team)
{
    return which == COLL_ALL_TEAMS || (team->context->has_thread && team->waiters == 0);
}

int coll_advance_teams(enum coll_teams which, const lmcoll_team *skipped)
{
    lmcoll_team *first = atomic_load_explicit(&listed.first, memory_order_relaxed);
    if (LMI_LIKELY(!first) || pthread_mutex_trylock(&listed.lock) != 0)
        return 0;
    struct coll_callbacks due = {0};
    int moved = 0;
    for (lmcoll_team *team = listed.first, *next; team; team = next) {
        next = team->next_listed;
        if (team == skipped || !is_for(which, team) || !claim(team))
            continue;
        /* The claim keeps it on the list meanwhile. */
        if (is_busy(team)) {
            pthread_mutex_unlock(&listed.lock);
            moved += advance(team, 0, true, &due);
            pthread_mutex_lock(&listed.lock);
            next = team->next_listed;
        }
        unlist_if_idle(team);
        release(team);
    }
    pthread_mutex_unlock(&listed.lock);
    if (due.first)
        coll_run_callbacks(&due);
    return moved;
}

bool coll_thread_has_teams(void)
{
    return listed.with_thread > 0;
}

int lmcoll_progress(void)
{
    return coll_advance_teams(COLL_ALL_TEAMS, NULL);
}
