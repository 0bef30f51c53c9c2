#include "coll/wait.h"

#include "coll/engine.h"
#include "coll/failure.h"
#include "coll/request.h"
#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    MICROSECOND = 1000,
    MILLISECOND = 1000000,
    SPIN_POLLS = 100,
    CHECK_EVERY_NS = 100 * MILLISECOND,
    /* In case a peer shares our core after all. Under a host it comes late, as the host's traffic would suffer. */
    YIELD_AFTER_NS = 50 * MICROSECOND,
    HOSTED_YIELD_AFTER_NS = 10 * MILLISECOND,
    SLEEP_AFTER_NS = 2 * MILLISECOND,
    /* Nothing but shared memory can wake a sleeper, so a sleep is a small part of the time already waited. */
    SLEEP_FRACTION = 32,
    LONGEST_SLEEP_NS = MILLISECOND,
    POLLS_PER_YIELD = 64,
    YIELDS_PER_PROGRESS = 4,
    MOST_LISTED = 16
};

static bool yields_at_once(const struct coll_context *context)
{
    return context->settings.wait == COLL_WAIT_YIELD || (context->crowded && context->settings.wait != COLL_WAIT_SPIN);
}

/* Sleeping would slow the host's other traffic, so under a host it must be asked for or needed. */
static bool may_sleep(const struct coll_context *context)
{
    return context->settings.wait == COLL_WAIT_SLEEP ||
           (context->settings.wait == COLL_WAIT_AUTO && (!context->progress || context->crowded));
}

static uint64_t yield_after_ns(const struct coll_context *context)
{
    if (context->settings.wait == COLL_WAIT_SPIN)
        return UINT64_MAX;
    return context->progress ? HOSTED_YIELD_AFTER_NS : YIELD_AFTER_NS;
}

unsigned coll_spin_polls(const struct coll_context *context)
{
    return yields_at_once(context) ? 0 : SPIN_POLLS;
}

typedef void peer_visitor(lmcoll_team *team, int peer, void *arg);

/* A step that is not yet due counts only where we can see that its message is missing. */
static bool is_awaited(const struct bcol_step *step)
{
    lmcoll_link *link = step->message.link;
    if (step->finished || !link)
        return false;
    return link->module == &bcol_shm && step->kind == BCOL_FOLD ? !bcol_shm_has_arrival(link) : step->begun;
}

static void visit_awaited(lmcoll_team *team, peer_visitor *visit, void *arg)
{
    uint32_t peers = team->wait.short_peers;
    for (int peer = 0; peer < COLL_DIRECT_RANKS && peers; peer++)
        if ((peers >> peer & 1) && (team->wait.short_sends || !bcol_shm_has_arrival(team->routes.links[peer])))
            visit(team, peer, arg);
    for (enum coll_lane lane = 0; lane < COLL_LANES && !peers; lane++) {
        const struct bcol_round *round = &team->engine->pipeline.lanes[lane].walk.round;
        for (size_t i = 0; i < round->count; i++)
            if (is_awaited(&round->steps[i]))
                visit(team, round->steps[i].peer, arg);
    }
}

static void check_peer(lmcoll_team *team, int peer, void *arg)
{
    (void)arg;
    lmcoll_link *link = team->routes.links[peer];
    if (team->wait.doomed || !link->module->broken)
        return;
    team->wait.doomed = link->module->broken(link, &team->wait.doom);
    if (team->wait.doomed) {
        free(team->failure_text);
        team->failure_text = link->module == &bcol_shm ? NULL : strdup(lmngr_last_error());
    }
}

struct peer_list {
    int peers[MOST_LISTED], count;
    bool has_more;
};

static void list_peer(lmcoll_team *team, int peer, void *arg)
{
    (void)team;
    struct peer_list *list = arg;
    int at = 0;
    while (at < list->count && list->peers[at] < peer)
        at++;
    if (at < list->count && list->peers[at] == peer)
        return;
    if (list->count == MOST_LISTED) {
        list->has_more = true;
        return;
    }
    memmove(list->peers + at + 1, list->peers + at, (size_t)(list->count++ - at) * sizeof peer);
    list->peers[at] = peer;
}

static void describe_stall(lmcoll_team *team, char *text, size_t room)
{
    struct peer_list list = {.count = 0};
    visit_awaited(team, list_peer, &list);
    size_t used = (size_t)snprintf(text, room, "rank %d of %d has waited %.1f s for rank%s", team->rank, team->size,
                                   (double)(team->wait.now_ns - team->wait.since_ns) / 1e9, list.count > 1 ? "s" : "");
    for (int i = 0; i < list.count; i++)
        used += (size_t)snprintf(text + used, room - used, "%s %d", i ? "," : "", list.peers[i]);
    snprintf(text + used, room - used, "%s", list.has_more ? " and more" : "");
}

static lmngr_status check_clock(lmcoll_team *team)
{
    const struct coll_settings *settings = &team->context->settings;
    size_t waited_ms = (team->wait.now_ns - team->wait.since_ns) / MILLISECOND;
    bool timed_out = settings->timeout_ms > 0 && waited_ms >= settings->timeout_ms;
    bool stalled = settings->stall_warning_ms > 0 && waited_ms >= settings->stall_warning_ms && !team->wait.warned;
    if (!timed_out && !stalled)
        return LMNGR_OK;
    char stall[LMI_ERROR_BYTES];
    describe_stall(team, stall, sizeof stall);
    if (timed_out)
        return coll_fail(
            team, LMI_FAIL(LMNGR_ERR_TIMEOUT, "%s; raise the team's timeout (LMNGR_TIMEOUT) if that is normal", stall),
            -1);
    lmi_warn("%s: %s, and goes on waiting", bcol_collective_names[team->wait.collective], stall);
    team->wait.warned = true;
    return LMNGR_OK;
}

lmngr_status coll_watch(lmcoll_team *team)
{
    struct coll_wait *wait = &team->wait;
    wait->now_ns = lmi_now_ns();
    if (wait->polls <= wait->spin_polls) {
        wait->polls = wait->spin_polls;
        wait->since_ns = wait->checked_ns = wait->now_ns;
        wait->doomed = false;
    }
    wait->polls = wait->polls < UINT_MAX ? wait->polls + 1 : wait->spin_polls + 1;
    if (wait->doomed)
        return coll_fail_with(team, wait->doom, team->failure_text ? team->failure_text : "");
    if (wait->now_ns - wait->checked_ns >= CHECK_EVERY_NS) {
        wait->checked_ns = wait->now_ns;
        visit_awaited(team, check_peer, NULL);
    }
    return check_clock(team);
}

static void sleep_for(lmcoll_team *team, uint64_t ns)
{
    if (team->shm)
        bcol_shm_sleep(team->shm, ns);
    else
        nanosleep(&(struct timespec){.tv_nsec = (long)ns}, NULL);
}

void coll_rest(lmcoll_team *team, const struct coll_wait *rest)
{
    const struct coll_context *context = team->context;
    uint64_t waited_ns = rest->now_ns - rest->since_ns;
    bool yields = yields_at_once(context), sleeps = waited_ns >= SLEEP_AFTER_NS && may_sleep(context);
    if (context->progress && (!yields || sleeps || rest->polls % YIELDS_PER_PROGRESS == 0))
        context->progress(context->progress_arg);
    if (coll_advance_others(team))
        return;
    if (sleeps)
        sleep_for(team, lmi_min(waited_ns / SLEEP_FRACTION, LONGEST_SLEEP_NS));
    else if (yields || (rest->polls % POLLS_PER_YIELD == 0 && waited_ns >= yield_after_ns(context)))
        sched_yield();
}
