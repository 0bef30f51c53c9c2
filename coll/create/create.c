/* Makes teams: in one call, as a request, or with no exchange at all. */
#include "coll/create/creation.h"

#include "coll/team/failure.h"
#include "coll/team/hash.h"
#include <stdlib.h>

static lmngr_status no_memory(int size)
{
    return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a team of %d ranks; free some", size);
}

static lmngr_status advance(struct coll_creation *creation, bool *moved)
{
    lmngr_status status = LMNGR_PENDING;
    for (creation->pauses = false; creation->next && !creation->pauses;) {
        if ((status = coll_bootstrap_test(&creation->bootstrap)) == LMNGR_PENDING)
            break;
        coll_step_fn *step = creation->next;
        creation->next = NULL;
        status = step(creation, status);
        *moved |= !creation->pauses;
    }
    return status;
}

static void end(struct coll_creation *creation)
{
    if (creation->spare_records && !coll_bootstrap_is_busy(&creation->bootstrap))
        creation->context->spare_records = creation->spare_records;
    coll_introduction_free(creation->introduction);
    coll_bootstrap_close(&creation->bootstrap);
    if (creation->is_first && creation->context)
        coll_context_drop(creation->context, creation->context->settings.timeout_ms);
}

static struct coll_creation *creation_of(const lmcoll_team *team)
{
    return (struct coll_creation *)team->creation;
}

static void end_posted(lmcoll_team *team)
{
    struct coll_creation *creation = creation_of(team);
    team->creation = NULL;
    end(creation);
    /* Records that the host may yet write to are left to it. */
    if (creation->bootstrap.records != creation->bootstrap.small || !coll_bootstrap_is_busy(&creation->bootstrap))
        free(creation);
}

static void give_up_posted(lmcoll_team *team)
{
    team->is_given_up = !creation_of(team)->is_first && team->context->needs_ids;
    end_posted(team);
}

static lmngr_status watch(struct coll_creation *creation, bool moved, bool holds_up_a_call)
{
    /* A rank that has failed by itself may lack the settings. */
    if (!creation->context || (creation->is_first && !creation->introduction))
        return LMNGR_OK;
    if (moved)
        creation->meeting = (struct coll_meeting){.warned = creation->meeting.warned};
    return coll_watch_meeting(creation->context, &creation->meeting, creation->is_first, holds_up_a_call,
                              creation->team ? coll_timeout_ms(creation->team) : 0);
}

static lmngr_status advance_posted(lmcoll_team *team, bool watches, bool *moved)
{
    lmngr_status status = advance(creation_of(team), moved);
    if (status == LMNGR_PENDING) {
        bool holds_up_a_call = team->queued > 1 && !team->failure;
        if (!(watches || *moved) || (status = watch(creation_of(team), *moved, holds_up_a_call)) == LMNGR_OK)
            return LMNGR_PENDING;
        coll_record_failure(team, status);
        give_up_posted(team);
        return status;
    }
    if (status != LMNGR_OK)
        coll_record_failure(team, status);
    end_posted(team);
    return team->failure ? coll_repeat_failure(team) : LMNGR_OK;
}

/* `status` is what the first step gave. */
static lmngr_status finish_here(struct coll_creation *creation, lmngr_status status, lmcoll_team **team)
{
    struct coll_patience patience = {0};
    while (status == LMNGR_PENDING) {
        bool moved = false;
        status = advance(creation, &moved);
        if (status != LMNGR_PENDING)
            break;
        /* Records that the host may yet write to cannot be left on the stack. */
        lmngr_status watched = creation->bootstrap.owns_records ? watch(creation, moved, false) : LMNGR_OK;
        if (watched != LMNGR_OK) {
            status = watched;
            break;
        }
        if (moved)
            patience = (struct coll_patience){0};
        coll_rest_in_meeting(&patience);
    }
    lmcoll_team *made = creation->team;
    end(creation);
    if (status == LMNGR_OK)
        *team = made;
    else if (made)
        coll_team_free(made);
    return status;
}

/* Without memory for the team, a rank tells the others so at once, and waits for that. */
static lmngr_status finish_later(struct coll_creation *creation, lmngr_status status, lmcoll_team **team)
{
    if (!creation->team || status != LMNGR_PENDING) {
        status = finish_here(creation, status, team);
        free(creation);
        return status;
    }
    *team = creation->team;
    creation->posted = (struct coll_posted_creation){advance_posted, give_up_posted};
    coll_post_creation(*team, &creation->posted);
    return LMNGR_OK;
}

/* `own` is a failure that the other ranks must hear of. */
static lmngr_status begin_first(struct coll_creation *creation, const lmcoll_team_params *given, lmcoll_team **team,
                                lmngr_status own)
{
    if (!given || !team)
        return LMI_FAIL(LMNGR_ERR_ARG, "a new team needs its params and a place for the team");
    lmcoll_team_params params;
    BCOL_TRY(lmi_read_struct(&params, sizeof params, given, "lmcoll_team_params"));
    if (params.rank < 0 || params.rank >= params.size)
        return LMI_FAIL(LMNGR_ERR_ARG, "rank %d is not in a team of %d; ranks count from 0", params.rank, params.size);
    BCOL_TRY(coll_bootstrap_open(&creation->bootstrap, params.bootstrap, params.size));
    creation->is_first = true;
    if (own == LMNGR_OK && (creation->context = coll_context_create()))
        creation->team = coll_team_allocate(creation->context, params.size, params.rank);
    for (int rank = 0; creation->team && rank < params.size; rank++)
        creation->team->ranks[rank] = rank;
    lmngr_status status = coll_connect(creation, &params, creation->team ? LMNGR_OK : no_memory(params.size));
    if (creation->team) {
        creation->team->kernels = creation->context->kernels;
        creation->team->timeout_ms = creation->context->settings.timeout_ms;
    }
    return status;
}

/* `seen` has a zero for each of the parent's ranks, or is NULL. */
static lmngr_status check_list(const lmcoll_team *parent, const int *ranks, int size, bool *seen, int *me)
{
    for (int i = 0; i < size; i++) {
        if (ranks[i] < 0 || ranks[i] >= parent->size)
            return LMI_FAIL(LMNGR_ERR_ARG, "ranks[%d] is %d; the parent's ranks are 0 to %d", i, ranks[i],
                            parent->size - 1);
        if (seen && seen[ranks[i]])
            return LMI_FAIL(LMNGR_ERR_ARG, "`ranks` names rank %d twice; name each once", ranks[i]);
        if (seen)
            seen[ranks[i]] = true;
        if (ranks[i] == parent->rank)
            *me = i;
    }
    return LMNGR_OK;
}

/* Without `needs_proof`, ranks that have no memory to look for repeats still find them when they compare their lists.
 */
static lmngr_status check_ranks(const lmcoll_team *parent, const int *ranks, int size, bool needs_proof, int *me)
{
    int ascending = 1;
    while (ascending < size && ranks[ascending - 1] < ranks[ascending])
        ascending++;
    bool *seen = ascending < size ? calloc((size_t)parent->size, sizeof *seen) : NULL;
    if (ascending < size && !seen && needs_proof)
        return no_memory(size);
    lmngr_status status = check_list(parent, ranks, size, seen, me);
    free(seen);
    return status;
}

static lmngr_status check_parent(const lmcoll_team *parent, const int *ranks, lmcoll_team **team)
{
    if (!parent || !ranks || !team)
        return LMI_FAIL(LMNGR_ERR_ARG, "a subteam needs a parent, its ranks and a place for the team");
    lmngr_status made = parent->made;
    if (made != LMNGR_OK)
        return made < 0
                   ? coll_repeat_failure(parent)
                   : LMI_FAIL(LMNGR_ERR_STATE, "the parent has not been made; call lmcoll_team_test() until it is");
    return LMNGR_OK;
}

static lmngr_status not_a_member(const lmcoll_team *parent)
{
    return LMI_FAIL(LMNGR_ERR_ARG, "`ranks` lacks rank %d; only a subteam's members create it", parent->rank);
}

/* `ranks` is NULL if the list is unsound. */
static lmcoll_team *allocate_subteam(lmcoll_team *parent, const int *ranks, int size, int me)
{
    lmcoll_team *team = coll_team_allocate(parent->context, size, me);
    if (!team)
        return NULL;
    atomic_init(&team->timeout_ms, coll_timeout_ms(parent));
    for (int rank = 0; ranks && rank < size; rank++)
        team->ranks[rank] = parent->ranks[ranks[rank]];
    return team;
}

static lmngr_status make_room_for_port_info(struct coll_creation *creation)
{
    struct coll_bootstrap *bootstrap = &creation->bootstrap;
    size_t len = lmi_max(coll_port_info_len(creation->context), COLL_REASON_PIECE);
    lmngr_status status = coll_bootstrap_reserve(bootstrap, len);
    if (status == LMNGR_OK || bootstrap->size > creation->context->setup.size ||
        !(creation->spare_records = atomic_exchange(&creation->context->spare_records, NULL)))
        return status;
    bootstrap->records = creation->spare_records;
    bootstrap->room = len;
    return LMNGR_OK;
}

static lmngr_status begin_subset(struct coll_creation *creation, lmcoll_team *parent, const int *ranks, int size,
                                 const lmcoll_bootstrap *bootstrap, lmcoll_team **team, lmngr_status own)
{
    BCOL_TRY(check_parent(parent, ranks, team));
    int me = -1;
    lmngr_status listed = check_ranks(parent, ranks, size, false, &me);
    /* The bootstrap does not span a rank that a sound list leaves out. The others must hear of any other fault. */
    if (listed == LMNGR_OK && me < 0)
        return not_a_member(parent);
    if (listed != LMNGR_OK) {
        size = size < parent->size ? size : parent->size;
        me = 0;
    }
    BCOL_TRY(coll_bootstrap_open(&creation->bootstrap, bootstrap, size));
    creation->context = parent->context;
    BCOL_TRY(make_room_for_port_info(creation));
    if (own == LMNGR_OK)
        creation->team = allocate_subteam(parent, listed == LMNGR_OK ? ranks : NULL, size, me);
    return coll_open_ports(creation, creation->team ? listed : no_memory(size));
}

static lmngr_status create_first(const lmcoll_team_params *params, lmcoll_team **team, lmngr_status own)
{
    struct coll_creation creation = {0};
    return finish_here(&creation, begin_first(&creation, params, team, own), team);
}

static lmngr_status create_subset(lmcoll_team *parent, const int *ranks, int size, const lmcoll_bootstrap *bootstrap,
                                  lmcoll_team **team, lmngr_status own)
{
    struct coll_creation creation = {0};
    return finish_here(&creation, begin_subset(&creation, parent, ranks, size, bootstrap, team, own), team);
}

lmngr_status lmcoll_team_create(const lmcoll_team_params *params, lmcoll_team **team)
{
    return create_first(params, team, LMNGR_OK);
}

lmngr_status lmcoll_team_create_subset(lmcoll_team *parent, const int *ranks, int size,
                                       const lmcoll_bootstrap *bootstrap, lmcoll_team **team)
{
    return create_subset(parent, ranks, size, bootstrap, team, LMNGR_OK);
}

lmngr_status lmcoll_team_derive(lmcoll_team *parent, const int *ranks, int size, uint64_t number, lmcoll_team **derived)
{
    BCOL_TRY(check_parent(parent, ranks, derived));
    if (parent->context->needs_ids)
        return LMI_FAIL(LMNGR_ERR_UNSUPPORTED,
                        "the team uses a module whose ranks must exchange ids; make its subteams "
                        "with lmcoll_team_create_subset()");
    int me = -1;
    BCOL_TRY(check_ranks(parent, ranks, size, true, &me));
    if (me < 0)
        return not_a_member(parent);
    lmcoll_team *team = allocate_subteam(parent, ranks, size, me);
    if (!team)
        return no_memory(size);
    uint64_t hash = coll_mix(parent->number, (uint64_t)size);
    for (int rank = 0; rank < size; rank++)
        hash = coll_mix(hash, (uint64_t)ranks[rank]);
    team->number = coll_finish_hash(coll_mix(hash, number));
    lmngr_status status = coll_open_numbered_ports(team);
    if (status == LMNGR_OK)
        *derived = team;
    else
        coll_team_free(team);
    return status;
}

lmngr_status lmcoll_team_post(const lmcoll_team_params *params, lmcoll_team **team)
{
    struct coll_creation *creation = calloc(1, sizeof *creation);
    return creation ? finish_later(creation, begin_first(creation, params, team, LMNGR_OK), team)
                    : create_first(params, team, LMNGR_ERR_NOMEM);
}

lmngr_status lmcoll_team_post_subset(lmcoll_team *parent, const int *ranks, int size, const lmcoll_bootstrap *bootstrap,
                                     lmcoll_team **team)
{
    struct coll_creation *creation = calloc(1, sizeof *creation);
    return creation
               ? finish_later(creation, begin_subset(creation, parent, ranks, size, bootstrap, team, LMNGR_OK), team)
               : create_subset(parent, ranks, size, bootstrap, team, LMNGR_ERR_NOMEM);
}

lmngr_status lmcoll_team_test(lmcoll_team *team)
{
    if (!team)
        return LMI_FAIL(LMNGR_ERR_ARG, "the team to test is NULL");
    if (team->made == LMNGR_PENDING)
        coll_advance_teams(COLL_ALL_TEAMS, NULL);
    lmngr_status status = team->made;
    return status < 0 ? coll_repeat_failure(team) : status;
}
