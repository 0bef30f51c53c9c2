#include "coll/progress/wait.h"

#include "coll/progress/queue.h"
#include "coll/schedule/mismatch.h"
#include "coll/schedule/run.h"
#include "coll/team/failure.h"
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    MICROSECOND = 1000,
    MILLISECOND = 1000000,
    SPIN_POLLS = 100,
    /* In case a peer shares our core after all. Under a host it comes late, as the host's traffic would suffer. */
    YIELD_AFTER_NS = 50 * MICROSECOND,
    HOSTED_YIELD_AFTER_NS = 10 * MILLISECOND,
    SLEEP_AFTER_NS = 2 * MILLISECOND,
    /* Only one module can wake a sleeper, so a sleep is a small part of the time already waited. */
    SLEEP_FRACTION = 32,
    LONGEST_SLEEP_NS = MILLISECOND,
    POLLS_PER_YIELD = 64,
    YIELDS_PER_PROGRESS = 4,
    /* A crowded host's progress yields too. A short wait therefore mostly yields, and a longer one, in which the host
     * may have traffic to serve, mostly calls the host. */
    FAVOUR_HOST_AFTER_NS = 50 * MICROSECOND,
    PROGRESSES_PER_YIELD = 8,
    MOST_LISTED = 16,
    MOST_CHECKED = 64,
    MOST_WARNINGS = 8,
    LONGEST_COUNTED_GAP_NS = 100 * MILLISECOND,
    /* Ranks that start together still take this long to meet on a busy machine. */
    SHORTEST_MEETING_TIMEOUT_MS = 5000
};

static bool yields_at_once(const struct coll_context *context)
{
    return context->settings.wait == COLL_WAIT_YIELD || (context->crowded && context->settings.wait != COLL_WAIT_SPIN);
}

static bool has_host_traffic(const struct coll_context *context)
{
    return context->progress && !(context->setup.team_flags & LMCOLL_TEAM_SLEEPS);
}

/* Sleeping would slow the host's other traffic, so under a host it must be asked for, or save a quota. */
static bool may_sleep(const struct coll_context *context, bool is_made)
{
    return context->settings.wait == COLL_WAIT_SLEEP ||
           (context->settings.wait == COLL_WAIT_AUTO &&
            (!has_host_traffic(context) || (is_made && context->exceeds_quota)));
}

static uint64_t yield_after_ns(const struct coll_context *context)
{
    if (context->settings.wait == COLL_WAIT_SPIN)
        return UINT64_MAX;
    return has_host_traffic(context) ? HOSTED_YIELD_AFTER_NS : YIELD_AFTER_NS;
}

unsigned coll_spin_polls(const struct coll_context *context)
{
    return yields_at_once(context) ? 0 : SPIN_POLLS;
}

lmngr_status coll_loss_of(lmcoll_link *link)
{
    lmcoll_failure failure;
    if (!link->module->broken || !link->module->broken(link, &failure))
        return LMNGR_OK;
    return failure.status < 0 ? failure.status : LMNGR_ERR_PEER;
}

/* A call as stuck ranks compare it: its signature, the class of its length where ranks must agree on that, and enough
 * of its place in the order that an old one cannot be mistaken for it. */
enum { CLASS_SHIFT = 32, CLASS_BITS = 7, ERA_SHIFT = CLASS_SHIFT + CLASS_BITS };

static uint64_t describe_call(const lmcoll_team *team)
{
    const struct coll_call *call = coll_running_call(team);
    if (coll_is_one_of(call->task.collective, COLL_PAIRWISE))
        return 0;
    uint64_t class =
        coll_is_one_of(call->task.collective, COLL_TOLERANT & ~COLL_ALLTOALLS) ? 0 : coll_class_of(call->largest);
    if (call->task.collective == LMCOLL_ALLTOALL && team->size <= BCOL_DIRECT_RANKS &&
        call->largest <= BCOL_SHORT_BYTES)
        class = 0;
    uint64_t era = (team->sequence - 1) / (BCOL_SEQUENCE_MASK + 1);
    return UINT64_C(1) << 63 | era << ERA_SHIFT | class << CLASS_SHIFT |
           (call->task.signature & ~(uint32_t)BCOL_ANNOUNCES);
}

static lmngr_status compare_calls(lmcoll_team *team, int peer, uint64_t own)
{
    lmcoll_link *link = team->routes.to[peer].link;
    uint64_t theirs = own && link->module->compare_calls ? link->module->compare_calls(link, own) : 0;
    uint64_t place = ~UINT64_C(0) << ERA_SHIFT | BCOL_SEQUENCE_MASK << BCOL_SEQUENCE_SHIFT;
    if (theirs == own || ((theirs ^ own) & place) != 0)
        return LMNGR_OK;
    if ((uint32_t)theirs != (uint32_t)own)
        coll_describe_difference(team, peer, (uint32_t)theirs, (uint32_t)own);
    else
        lmi_set_error("rank %d passed another length than rank %d; LMNGR_CHECK=1 shows how they differ", peer,
                      team->rank);
    return coll_fail(team, LMNGR_ERR_PEER, -1);
}

/* A module's operation need not say whom it waits for. A rank that has gone may then have done its part, so only the
 * notice that one has given up counts. */
static void check_for_failure_notice(lmcoll_team *team, const struct bcol_group *group)
{
    int peer = coll_member(group, (group->me + 1) % group->size);
    if (group->size == 1 || bcol_route_ready(&team->routes, peer) != LMNGR_OK)
        return;
    lmcoll_link *link = team->routes.to[peer].link;
    lmcoll_failure failure;
    if (link->module->broken && link->module->broken(link, &failure) && failure.status != LMNGR_ERR_PEER)
        team->stall.lost_rank = peer;
}

static __attribute__((noinline)) lmngr_status check_peers(lmcoll_team *team)
{
    int ranks[MOST_CHECKED];
    size_t count = coll_list_awaited(team, ranks, MOST_CHECKED);
    if (count == 0) {
        check_for_failure_notice(team, &team->hierarchy.node);
        if (team->hierarchy.node.me == 0)
            check_for_failure_notice(team, &team->hierarchy.leaders);
    }
    uint64_t own = describe_call(team);
    for (size_t i = 0; i < count && team->stall.lost_rank < 0; i++) {
        if (bcol_route_ready(&team->routes, ranks[i]) != LMNGR_OK)
            continue;
        BCOL_TRY(compare_calls(team, ranks[i], own));
        if (coll_loss_of(team->routes.to[ranks[i]].link) != LMNGR_OK)
            team->stall.lost_rank = ranks[i];
    }
    return LMNGR_OK;
}

static int by_value(const void *left, const void *right)
{
    return *(const int *)left - *(const int *)right;
}

/* Sets the last error. */
static __attribute__((noinline)) void describe_stall(const lmcoll_team *team, uint64_t waited_ns)
{
    int ranks[MOST_CHECKED];
    size_t count = coll_list_awaited(team, ranks, MOST_CHECKED), distinct = 0;
    qsort(ranks, count, sizeof *ranks, by_value);
    for (size_t i = 0; i < count; i++)
        if (i == 0 || ranks[i] != ranks[distinct - 1])
            ranks[distinct++] = ranks[i];
    lmi_set_error("rank %d of %d has waited %.1f s for %s", team->rank, team->size, (double)waited_ns / 1e9,
                  distinct == 0   ? "a module's operation"
                  : distinct == 1 ? "rank"
                                  : "ranks");
    for (size_t i = 0; i < lmi_min(distinct, MOST_LISTED); i++)
        lmi_set_error("%s%s %d", lmngr_last_error(), i ? "," : "", ranks[i]);
    if (distinct > MOST_LISTED)
        lmi_set_error("%s and more", lmngr_last_error());
}

/* A late rank stalls all the others, and a healthy job must not print a line for each. So one rank speaks for a node,
 * later nodes wait longer, and each warning takes a stall four times as long as the last. */
static bool should_warn(struct coll_context *context, size_t waited_ms)
{
    unsigned number = context->stall_warnings;
    size_t node = (size_t)context->places[context->setup.rank].node;
    if (context->settings.stall_warning_ms == 0 || number == MOST_WARNINGS ||
        (waited_ms >> 2 * number) / lmi_max(node, 1) < context->settings.stall_warning_ms ||
        !atomic_compare_exchange_strong(&context->stall_warnings, &number, number + 1))
        return false;
    const struct bcol_built_in *module =
        context->within_node ? bcol_built_in(coll_module_of(context->within_node)) : NULL;
    return !module || !module->is_first_to_warn || module->is_first_to_warn(context->within_node->endpoint, number);
}

static lmngr_status check_clock(lmcoll_team *team, uint64_t waited_ns)
{
    size_t waited_ms = waited_ns / MILLISECOND, timeout_ms = coll_timeout_ms(team);
    if (timeout_ms > 0 && waited_ms >= timeout_ms) {
        describe_stall(team, waited_ns);
        lmi_set_error("%s; raise the team's timeout (LMNGR_TIMEOUT) if that is normal", lmngr_last_error());
        return coll_fail(team, LMNGR_ERR_TIMEOUT, -1);
    }
    if (waited_ms > 0 && !team->stall.warned && should_warn(team->context, waited_ms)) {
        describe_stall(team, waited_ns);
        lmi_warn("%s: %s, and goes on waiting", bcol_collective_names[team->call->task.collective], lmngr_last_error());
        team->stall.warned = true;
    }
    return LMNGR_OK;
}

lmngr_status coll_watch(lmcoll_team *team, uint64_t now_ns)
{
    struct coll_stall *stall = &team->stall;
    if (LMI_UNLIKELY(team->failure))
        return coll_fail(team, LMNGR_ERR_STATE, -1);
    if (stall->since_ns == 0 || now_ns < stall->checked_ns) {
        stall->since_ns = stall->checked_ns = now_ns;
        stall->lost_rank = -1;
    }
    if (stall->lost_rank >= 0)
        return coll_fail(team, LMI_FAIL(LMNGR_ERR_PEER, "%s", ""), stall->lost_rank);
    if (now_ns - stall->checked_ns >= COLL_CHECK_EVERY_NS) {
        stall->checked_ns = now_ns;
        BCOL_TRY(check_peers(team));
    }
    return check_clock(team, now_ns - stall->since_ns);
}

static void sleep_for(lmcoll_port *port, uint64_t ns)
{
    if (port && port->endpoint->module->sleep)
        port->endpoint->module->sleep(port, ns);
    else
        nanosleep(&(struct timespec){.tv_nsec = (long)ns}, NULL);
}

static uint64_t time_waited(struct coll_patience *patience, uint64_t now_ns)
{
    if (patience->since_ns == 0)
        patience->since_ns = now_ns;
    patience->polls = patience->polls == UINT32_MAX ? SPIN_POLLS : patience->polls + 1;
    return now_ns - patience->since_ns;
}

void coll_rest(lmcoll_team *team, struct coll_patience *patience, uint64_t now_ns, lmcoll_port *port)
{
    const struct coll_context *context = team->context;
    uint64_t waited_ns = time_waited(patience, now_ns);
    /* Another thread may be making a first team, and with it the context. */
    bool is_made = team->made == LMNGR_OK;
    bool yields = !is_made || yields_at_once(context),
         sleeps = waited_ns >= SLEEP_AFTER_NS && may_sleep(context, is_made);
    bool favours_host = has_host_traffic(context) && waited_ns >= FAVOUR_HOST_AFTER_NS;
    if (context->progress && (!yields || sleeps || favours_host || patience->polls % YIELDS_PER_PROGRESS == 0))
        context->progress(context->progress_arg);
    if (coll_advance_teams(COLL_ALL_TEAMS, NULL))
        return;
    if (sleeps)
        sleep_for(port, lmi_min(waited_ns / SLEEP_FRACTION, LONGEST_SLEEP_NS));
    else if (yields ? !favours_host || patience->polls % PROGRESSES_PER_YIELD == 0
                    : patience->polls % POLLS_PER_YIELD == 0 && waited_ns >= yield_after_ns(context))
        sched_yield();
}

/* ---- Bootstraps ---- */

/* Sets the last error. */
static void describe_meeting(const struct coll_context *context, bool is_first, uint64_t waited_ns)
{
    lmi_set_error("rank %d of %d has waited %.1f s for the others to join %s; %s", context->setup.rank,
                  context->setup.size, (double)waited_ns / 1e9, is_first ? "its team" : "a subteam",
                  is_first && context->setup.team_flags & LMCOLL_TEAM_WATCHED
                      ? "one was probably started without lmngr-run"
                      : "one may not have called yet");
}

/* Without a launcher, ranks may start minutes apart, so the timeout then applies only to a collective that waits. */
static bool is_overdue(const struct coll_context *context, const struct coll_meeting *meeting, bool is_first,
                       size_t timeout_ms)
{
    bool starts_together = is_first && context->setup.team_flags & LMCOLL_TEAM_WATCHED;
    return timeout_ms > 0 &&
           (meeting->call_waited_ns / MILLISECOND >= timeout_ms ||
            (starts_together && meeting->waited_ns / MILLISECOND >= lmi_max(timeout_ms, SHORTEST_MEETING_TIMEOUT_MS)));
}

/* A first team's ranks do not know their nodes yet, so later ranks wait longer. */
static bool should_warn_of_meeting(struct coll_context *context, bool is_first, size_t waited_ms)
{
    size_t warning_ms = context->settings.stall_warning_ms;
    return is_first ? warning_ms > 0 && waited_ms / lmi_max((size_t)context->setup.rank, 1) >= warning_ms
                    : should_warn(context, waited_ms);
}

lmngr_status coll_watch_meeting(struct coll_context *context, struct coll_meeting *meeting, bool is_first,
                                bool holds_up_a_call, size_t timeout_ms)
{
    /* A host's allgather shows no progress before its end, and may make none while the program computes. */
    uint64_t now_ns = lmi_now_ns();
    uint64_t polled_ns = meeting->watched_ns ? lmi_min(now_ns - meeting->watched_ns, LONGEST_COUNTED_GAP_NS) : 0;
    meeting->watched_ns = now_ns;
    meeting->waited_ns += polled_ns;
    meeting->call_waited_ns = meeting->holds_up_a_call ? meeting->call_waited_ns + polled_ns : 0;
    meeting->holds_up_a_call = holds_up_a_call;
    if (is_overdue(context, meeting, is_first, timeout_ms)) {
        describe_meeting(context, is_first, meeting->waited_ns);
        return LMNGR_ERR_TIMEOUT;
    }
    if (!meeting->warned && should_warn_of_meeting(context, is_first, meeting->waited_ns / MILLISECOND)) {
        describe_meeting(context, is_first, meeting->waited_ns);
        lmi_warn("%s", lmngr_last_error());
        meeting->warned = true;
    }
    return LMNGR_OK;
}

void coll_rest_in_meeting(struct coll_patience *patience)
{
    uint64_t waited_ns = time_waited(patience, lmi_now_ns());
    if (coll_advance_teams(COLL_ALL_TEAMS, NULL))
        return;
    if (waited_ns >= HOSTED_YIELD_AFTER_NS)
        sleep_for(NULL, lmi_min(waited_ns / SLEEP_FRACTION / SLEEP_FRACTION, LONGEST_SLEEP_NS));
    else if (patience->polls % YIELDS_PER_PROGRESS == 0)
        sched_yield();
}
