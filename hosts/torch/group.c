/* Making and closing groups. */
#include "hosts/torch/rendezvous.h"
#include "lmngr/core/fork.h"
#include "lmngr/core/options.h"
#include <stdio.h>
#include <stdlib.h>

/* The open groups, oldest first. */
static struct {
    pthread_mutex_t lock; /* taken before a group's */
    TAILQ_HEAD(lmtorch_groups, lmtorch_group) list;
} groups = {PTHREAD_MUTEX_INITIALIZER, TAILQ_HEAD_INITIALIZER(groups.list)};

static void lock_groups(void)
{
    pthread_mutex_lock(&groups.lock);
}

static void unlock_groups(void)
{
    pthread_mutex_unlock(&groups.lock);
}

static void disown_groups(void)
{
    for (lmtorch_group *group = TAILQ_FIRST(&groups.list); group; group = TAILQ_NEXT(group, link)) {
        group->is_inherited = true;
        group->is_open = false;
    }
    TAILQ_INIT(&groups.list);
    unlock_groups();
}

LMI_ON_FORK(LMI_FORK_HOSTS, lock_groups, unlock_groups, disown_groups)

lmngr_status lmtorch_check_open(const lmtorch_group *group)
{
    if (LMI_LIKELY(group->is_open))
        return LMNGR_OK;
    return LMI_FAIL(LMNGR_ERR_STATE, "%s",
                    group->is_inherited ? "a forked child cannot use its parent's group; communicate in the parent"
                                        : "the group has been destroyed; make another");
}

lmngr_status lmtorch_hold_team(lmtorch_group *group)
{
    if (group->is_inherited)
        return lmtorch_check_open(group);
    pthread_mutex_lock(&group->lock);
    lmngr_status status = lmtorch_check_open(group);
    group->users += status == LMNGR_OK;
    pthread_mutex_unlock(&group->lock);
    return status;
}

void lmtorch_drop_team(lmtorch_group *group)
{
    pthread_mutex_lock(&group->lock);
    group->users--;
    pthread_cond_broadcast(&group->changed);
    pthread_mutex_unlock(&group->lock);
}

/* ---- Making ---- */

static size_t hold_parents(lmtorch_group *parents[LMTORCH_MOST_PARENTS], struct lmtorch_greeting *greeting)
{
    size_t count = 0;
    lock_groups();
    lmtorch_group *group = TAILQ_FIRST(&groups.list);
    for (; group && count < LMTORCH_MOST_PARENTS; group = TAILQ_NEXT(group, link)) {
        if (!group->is_offered || lmtorch_hold_team(group) != LMNGR_OK)
            continue;
        group->references++;
        greeting->parents[count].id = group->id;
        greeting->parents[count].rank = group->rank;
        parents[count++] = group;
    }
    unlock_groups();
    return count;
}

/* Whether every greeting offers the group `id`, each from another rank of it. If so, `ranks` are those ranks. */
static bool find_ranks(const struct lmtorch_greeting *greetings, int size, uint64_t id, int *ranks)
{
    for (int rank = 0; rank < size; rank++) {
        size_t i = 0;
        while (i < LMTORCH_MOST_PARENTS && greetings[rank].parents[i].id != id)
            i++;
        if (i == LMTORCH_MOST_PARENTS)
            return false;
        ranks[rank] = (int)greetings[rank].parents[i].rank;
        /* Ranks that are threads of one process all offer the same rank. */
        for (int earlier = 0; earlier < rank; earlier++)
            if (ranks[earlier] == ranks[rank])
                return false;
    }
    return true;
}

static lmngr_status make_first_team(lmtorch_group *group, const struct lmtorch_rendezvous *meeting)
{
    const char *interfaces = *lmi_option_text(LMI_OPT_TCP_INTERFACES) ? NULL : getenv("GLOO_SOCKET_IFNAME");
    const lmcoll_team_params params = {.struct_size = sizeof params,
                                       .rank = group->rank,
                                       .size = group->size,
                                       .bootstrap = &meeting->bootstrap,
                                       .progress = lmtorch_watch_run,
                                       .interfaces = interfaces && *interfaces ? interfaces : NULL,
                                       .flags = LMCOLL_TEAM_TAGGED | LMCOLL_TEAM_PROGRESS_THREAD | LMCOLL_TEAM_SLEEPS};
    group->is_offered = true;
    return lmcoll_team_create(&params, &group->team);
}

/* The parent is the first of rank 0's that all ranks offer. */
static lmngr_status make_team(lmtorch_group *group, const struct lmtorch_rendezvous *meeting,
                              const struct lmtorch_greeting *greetings, lmtorch_group *const *parents, int *ranks)
{
    group->id = meeting->session;
    for (size_t i = 0; i < LMTORCH_MOST_PARENTS && greetings[0].parents[i].id != 0; i++) {
        if (!find_ranks(greetings, group->size, greetings[0].parents[i].id, ranks))
            continue;
        for (size_t own = 0; own < LMTORCH_MOST_PARENTS; own++)
            if (parents[own] && parents[own]->id == greetings[0].parents[i].id)
                return lmcoll_team_create_subset(parents[own]->team, ranks, group->size, &meeting->bootstrap,
                                                 &group->team);
    }
    return make_first_team(group, meeting);
}

static lmngr_status join(lmtorch_group *group, const lmtorch_group_params *params)
{
    struct lmtorch_greeting own = {0}, *greetings = calloc((size_t)group->size, sizeof *greetings);
    int *ranks = calloc((size_t)group->size, sizeof *ranks);
    lmtorch_group *parents[LMTORCH_MOST_PARENTS] = {0};
    size_t parent_count = hold_parents(parents, &own);
    struct lmtorch_rendezvous meeting;
    lmngr_status status = greetings && ranks ? lmtorch_meet(&meeting, params, &own, greetings)
                                             : LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a group; free some");
    if (status == LMNGR_OK && (status = make_team(group, &meeting, greetings, parents, ranks)) != LMNGR_OK &&
        meeting.failure != LMNGR_OK)
        status = LMI_FAIL(meeting.failure, "%s", meeting.error);
    for (size_t i = 0; i < parent_count; i++) {
        lmtorch_drop_team(parents[i]);
        lmtorch_group_release(parents[i]);
    }
    free(greetings);
    free(ranks);
    /* The rank that hosts the store must not leave while others still read it. */
    const lmcoll_args barrier = {.struct_size = sizeof barrier, .collective = LMCOLL_BARRIER};
    return status == LMNGR_OK ? lmtorch_run(group, &barrier, LMTORCH_NO_TIMEOUT) : status;
}

static lmtorch_group *allocate_group(const lmtorch_group_params *params)
{
    lmtorch_group *group = malloc(sizeof *group);
    if (!group)
        return NULL;
    *group = (lmtorch_group){.rank = params->rank,
                             .size = params->size,
                             .is_interrupted = params->is_interrupted,
                             .timeout_ms = params->timeout_ms,
                             .references = 1,
                             .starting = PTHREAD_MUTEX_INITIALIZER,
                             .lock = PTHREAD_MUTEX_INITIALIZER};
    pthread_condattr_t clock;
    pthread_condattr_init(&clock);
    pthread_condattr_setclock(&clock, CLOCK_MONOTONIC);
    pthread_cond_init(&group->changed, &clock);
    pthread_cond_init(&group->thread_needed, &clock);
    TAILQ_INIT(&group->collectives);
    TAILQ_INIT(&group->messages);
    TAILQ_INIT(&group->due);
    return group;
}

static void open_group(lmtorch_group *group, bool reports)
{
    lock_groups();
    if (TAILQ_EMPTY(&groups.list))
        lmtorch_begin_report(reports && group->rank == 0 ? group->team : NULL);
    group->is_open = true;
    TAILQ_INSERT_TAIL(&groups.list, group, link);
    unlock_groups();
}

lmngr_status lmtorch_group_create(const lmtorch_group_params *params, lmtorch_group **created)
{
    if (params->rank < 0 || params->rank >= params->size)
        return LMI_FAIL(LMNGR_ERR_ARG, "the rank is %d in a group of %d; give one from 0 to the size less 1",
                        params->rank, params->size);
    size_t reports;
    lmngr_status status = lmi_option(LMI_OPT_REPORT, &reports);
    if (status != LMNGR_OK)
        return status;
    lmtorch_group *group = allocate_group(params);
    if (!group)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a group; free some");
    if ((status = join(group, params)) != LMNGR_OK) {
        char error[LMI_ERROR_BYTES];
        snprintf(error, sizeof error, "%s", lmngr_last_error());
        if (group->team)
            lmcoll_team_destroy(group->team);
        lmtorch_group_release(group);
        return LMI_FAIL(status, "%s", error);
    }
    open_group(group, reports);
    *created = group;
    return LMNGR_OK;
}

/* ---- Going on without a rank ---- */

/* Lists the other ranks in `ranks`, which has room for all, and gives the new group's rank and size. */
static lmngr_status list_survivors(const lmtorch_group *parent, const int64_t *excluded, size_t count, int *ranks,
                                   lmtorch_group_params *params)
{
    for (size_t i = 0; i < count; i++) {
        if (excluded[i] < 0 || excluded[i] >= parent->size || excluded[i] == parent->rank)
            return LMI_FAIL(LMNGR_ERR_ARG, "rank %d cannot exclude rank %lld; name other ranks, from 0 to %d",
                            parent->rank, (long long)excluded[i], parent->size - 1);
        ranks[excluded[i]] = -1;
    }
    for (int rank = 0; rank < parent->size; rank++) {
        params->rank = rank == parent->rank ? params->size : params->rank;
        if (ranks[rank] >= 0)
            ranks[params->size++] = rank;
    }
    return LMNGR_OK;
}

static lmngr_status derive(lmtorch_group *parent, const int *ranks, lmtorch_group *group)
{
    lmngr_status status = lmtorch_hold_team(parent);
    if (status != LMNGR_OK)
        return status;
    const uint64_t origin[] = {parent->id, parent->shrinks++, lmtorch_hash(ranks, (size_t)group->size * sizeof *ranks)};
    group->id = lmtorch_hash(origin, sizeof origin);
    group->is_offered = parent->is_offered;
    status = lmcoll_team_derive(parent->team, ranks, group->size, group->id, &group->team);
    lmtorch_drop_team(parent);
    return status;
}

lmngr_status lmtorch_group_shrink(lmtorch_group *parent, const int64_t *excluded, size_t count, lmtorch_group **shrunk,
                                  int *rank, int *size)
{
    lmtorch_group_params params = {.timeout_ms = parent->timeout_ms, .is_interrupted = parent->is_interrupted};
    lmtorch_group *group = NULL;
    int *ranks = calloc((size_t)parent->size, sizeof *ranks);
    lmngr_status status = ranks ? list_survivors(parent, excluded, count, ranks, &params) : LMNGR_OK;
    if (status == LMNGR_OK)
        status = ranks && (group = allocate_group(&params))
                     ? derive(parent, ranks, group)
                     : LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a group; free some");
    free(ranks);
    if (status != LMNGR_OK) {
        free(group);
        return status;
    }
    open_group(group, false);
    *shrunk = group;
    *rank = params.rank;
    *size = params.size;
    return LMNGR_OK;
}

lmngr_status lmtorch_group_find_lost(lmtorch_group *group)
{
    lmngr_status status = lmtorch_hold_team(group);
    if (status != LMNGR_OK)
        return status;
    /* First, since another thread may be in a blocking collective. */
    lmcoll_team_abort(group->team, "it looks for the ranks that are lost");
    pthread_mutex_lock(&group->starting);
    lmcoll_team_set_timeout(group->team, (size_t)lmtorch_timeout_of(group, LMTORCH_NO_TIMEOUT));
    status = group->survivors ? LMNGR_OK : lmcoll_team_shrink(group->team, &group->survivors);
    pthread_mutex_unlock(&group->starting);
    lmtorch_drop_team(group);
    return status;
}

/* ---- Closing ---- */

void lmtorch_group_close(lmtorch_group *group, bool drains)
{
    if (group->is_inherited)
        return;
    lock_groups();
    bool was_open = atomic_exchange(&group->is_open, false);
    if (was_open)
        TAILQ_REMOVE(&groups.list, group, link);
    if (was_open && TAILQ_EMPTY(&groups.list))
        lmtorch_print_report();
    unlock_groups();
    if (!was_open)
        return;
    lmtorch_end_calls(group, drains);
    if (group->survivors)
        lmcoll_team_destroy(group->survivors);
    lmcoll_team_destroy(group->team);
    group->team = NULL;
    lmtorch_end_thread(group);
}

/* Every rank closes its groups in one order, so none waits in one group for a rank that waits in another. */
void lmtorch_close_all(bool drains)
{
    for (;;) {
        lock_groups();
        lmtorch_group *group = TAILQ_LAST(&groups.list, lmtorch_groups);
        if (group)
            group->references++;
        unlock_groups();
        if (!group)
            return;
        lmtorch_group_close(group, drains);
        lmtorch_group_release(group);
    }
}

void lmtorch_group_release(lmtorch_group *group)
{
    if (atomic_fetch_sub(&group->references, 1) == 1)
        free(group);
}

/* ---- The rest ---- */

void lmtorch_group_abort(lmtorch_group *group, const char *reason)
{
    if (lmtorch_hold_team(group) != LMNGR_OK)
        return;
    lmcoll_team_abort(group->team, reason);
    lmtorch_drop_team(group);
}

lmngr_status lmtorch_group_query(lmtorch_group *group, lmcoll_team_info *info)
{
    lmngr_status status = lmtorch_hold_team(group);
    if (status != LMNGR_OK)
        return status;
    status = lmcoll_team_query(group->team, info);
    lmtorch_drop_team(group);
    return status;
}

void lmtorch_group_set_timeout(lmtorch_group *group, int64_t timeout_ms)
{
    group->timeout_ms = timeout_ms;
}

int64_t lmtorch_group_timeout(const lmtorch_group *group)
{
    return group->timeout_ms;
}
