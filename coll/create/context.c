#include "coll/create/context.h"

#include "coll/create/creation.h"
#include "coll/progress/queue.h"
#include "coll/progress/tagged.h"
#include "coll/progress/thread.h"
#include "coll/schedule/run.h"
#include "coll/team/failure.h"
#include "coll/team/hash.h"
#include <lmngr/lmngr.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    KNOWN_FLAGS = LMCOLL_TEAM_PROGRESS_THREAD | LMCOLL_TEAM_NO_THREAD | LMCOLL_TEAM_TAGGED | LMCOLL_TEAM_WATCHED |
                  LMCOLL_TEAM_SLEEPS,
    DRAINING_NAP_NS = 200000
};

struct coll_context *coll_context_create(void)
{
    struct coll_context *context = calloc(1, sizeof *context);
    if (!context)
        return NULL;
    pthread_mutex_init(&context->lock, NULL);
    atomic_init(&context->teams, 1);
    /* So that teams' numbers differ between contexts too. */
    atomic_init(&context->exchanges, coll_mix(coll_mix((uintptr_t)context, (uint64_t)getpid()), lmi_now_ns()));
    context->kernels = bcol_kernels(BCOL_SIMD_NONE);
    return context;
}

static lmngr_status read_p2p(struct coll_context *context, const lmcoll_p2p *p2p)
{
    BCOL_TRY(lmi_read_struct(&context->p2p, sizeof context->p2p, p2p, "lmcoll_p2p"));
    if (p2p && !(context->p2p.send && context->p2p.recv && context->p2p.test))
        return LMI_FAIL(LMNGR_ERR_ARG, "lmcoll_p2p lacks a callback; give it send, recv and test");
    if (context->p2p.flags & ~(size_t)LMCOLL_P2P_QUEUES_SENDS)
        return LMI_FAIL(LMNGR_ERR_ARG, "lmcoll_p2p's flags %#zx are not all LMCOLL_P2P_ flags", context->p2p.flags);
    return LMNGR_OK;
}

static lmngr_status open_pool(struct coll_context *context, lmngr_pool *callers)
{
    context->setup.pool = callers;
    /* No peer needs remote rights over it. */
    const lmngr_params params = {.struct_size = sizeof params, .access = LMNGR_ACCESS_READ | LMNGR_ACCESS_WRITE};
    if (!callers)
        BCOL_TRY(lmngr_create(&params, &context->setup.pool));
    context->owns_pool = !callers;
    BCOL_TRY(lmngr_init(context->setup.pool));
    lmngr_pool_info info = {.struct_size = sizeof info};
    BCOL_TRY(lmngr_query(context->setup.pool, &info));
    context->block_size = info.block_size;
    return LMNGR_OK;
}

lmngr_status coll_context_prepare(struct coll_context *context, const lmcoll_team_params *params)
{
    context->setup = (lmcoll_setup){.rank = params->rank, .size = params->size, .team_flags = params->flags};
    context->progress = params->progress;
    context->progress_arg = params->progress_arg;
    if (params->flags & ~(size_t)KNOWN_FLAGS)
        return LMI_FAIL(LMNGR_ERR_ARG, "the team's flags %#zx are not all LMCOLL_TEAM_ flags", params->flags);
    BCOL_TRY(coll_read_settings(&context->settings));
    if (params->timeout_ms)
        context->settings.timeout_ms = params->timeout_ms;
    context->setup.timeout_ms = context->settings.timeout_ms;
    if (params->interfaces && !(context->setup.interfaces = strdup(params->interfaces)))
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for the names of the interfaces; free some");
    context->kernels = bcol_kernels((enum bcol_simd)context->settings.simd);
    BCOL_TRY(read_p2p(context, params->p2p));
    if (!(context->setup.places = context->places = calloc((size_t)params->size, sizeof *context->places)))
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a table of %d ranks; free some", params->size);
    BCOL_TRY(open_pool(context, params->pool));
    if (params->flags & LMCOLL_TEAM_NO_THREAD ||
        !(params->flags & LMCOLL_TEAM_PROGRESS_THREAD || context->settings.progress_thread))
        return LMNGR_OK;
    BCOL_TRY(coll_thread_hold());
    context->has_thread = true;
    return LMNGR_OK;
}

void coll_note_loss(struct coll_context *context, const char *what)
{
    size_t used = strlen(context->notes);
    snprintf(context->notes + used, sizeof context->notes - used, "no %s: %s\n", what, lmngr_last_error());
}

/* Scratch is freed last, since a module that cannot cancel a message may write to it until the port is closed. */
static void dispose(lmcoll_team *team)
{
    coll_tagged_close(team);
    coll_close_ports(team);
    coll_tagged_free(team);
    coll_engine_free(team);
    coll_hierarchy_free(&team->hierarchy);
    coll_failure_free(team);
    free(team->survivors);
    free(team->slots);
    free(team->description);
    free(team);
}

static bool is_drained(const struct coll_context *context)
{
    bool drained = true;
    for (int i = 0; i < context->endpoint_count; i++) {
        const lmcoll_module *module = coll_module_of(context->endpoints[i]);
        drained &= !module->drained || module->drained(context->endpoints[i]->endpoint);
    }
    return drained;
}

static void close_endpoints(struct coll_context *context, size_t timeout_ms)
{
    uint64_t start_ns = lmi_now_ns();
    while (!is_drained(context) && (timeout_ms == 0 || (lmi_now_ns() - start_ns) / 1000000 < timeout_ms)) {
        if (context->progress)
            context->progress(context->progress_arg);
        if (!coll_advance_teams(COLL_ALL_TEAMS, NULL))
            nanosleep(&(struct timespec){.tv_nsec = DRAINING_NAP_NS}, NULL);
    }
    while (context->endpoint_count > 0) {
        struct coll_endpoint *last = context->endpoints[--context->endpoint_count];
        coll_module_of(last)->close(last->endpoint);
        free(last);
    }
}

/* Out of line, so that only the last team's end needs its stack. It may be the end of a failed creation, whose reason
 * must outlast the cleaning up. */
static __attribute__((noinline)) void destroy(struct coll_context *context, size_t timeout_ms)
{
    char reason[LMI_ERROR_BYTES];
    snprintf(reason, sizeof reason, "%s", lmngr_last_error());
    for (lmcoll_team *team = context->given_up, *next; team; team = next) {
        next = team->next_listed;
        dispose(team);
    }
    close_endpoints(context, timeout_ms);
    if (context->has_thread)
        coll_thread_drop();
    if (context->owns_pool)
        lmngr_destroy(context->setup.pool);
    for (size_t i = 0; i < COLL_IDLE_SCRATCHES; i++)
        free(atomic_load(&context->idle_scratch[i]));
    free(atomic_load(&context->spare_records));
    free(context->places);
    free((char *)context->setup.interfaces);
    pthread_mutex_destroy(&context->lock);
    free(context);
    lmi_set_error("%s", reason);
}

void coll_context_drop(struct coll_context *context, size_t timeout_ms)
{
    if (atomic_fetch_sub_explicit(&context->teams, 1, memory_order_acq_rel) == 1)
        destroy(context, timeout_ms);
}

void coll_team_free(lmcoll_team *team)
{
    struct coll_context *context = team->context;
    size_t timeout_ms = coll_timeout_ms(team);
    if (team->is_given_up)
        team->next_listed = atomic_exchange(&context->given_up, team);
    else
        dispose(team);
    coll_context_drop(context, timeout_ms);
}

lmngr_status lmcoll_team_destroy(lmcoll_team *team)
{
    if (!team)
        return LMI_FAIL(LMNGR_ERR_ARG, "the team to destroy is NULL");
    size_t requests = coll_count_requests(team);
    if (requests > 0)
        return LMI_FAIL(LMNGR_ERR_STATE, "the team still has %zu requests; wait for them and free them first",
                        requests);
    if (team->made == LMNGR_PENDING && !team->failure)
        BCOL_TRY(coll_check_made(team));
    coll_withdraw_team(team);
    coll_team_free(team);
    return LMNGR_OK;
}
