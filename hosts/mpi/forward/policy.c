#include "hosts/mpi/forward/policy.h"

#include "hosts/mpi/forward/rules.h"

static bool may_stand_still(int form)
{
    return form != DROPIN_FORM_BLOCKING && dropin_settings.progress_has_gaps;
}

/* What LMNGR_FORWARD=auto adds. The helper thread moves all teams or none, so a team within one node stands still too.
 */
static enum dropin_reason judge_shape(const struct dropin_comm *comm, int collective, int form)
{
    if (!dropin_nodes_may_use_host() || comm->size == 1 || dropin_rules.forwarding != DROPIN_FORWARD_AUTO ||
        (dropin_settings.reproducible && dropin_is_reduction(collective)))
        return DROPIN_HANDLED;
    if (comm->members->nodes == comm->size && dropin_nodes_use_host())
        return DROPIN_RANK_PER_NODE;
    return may_stand_still(form) ? DROPIN_NO_HOOK : DROPIN_HANDLED;
}

static uint32_t needing_no_decision(const struct dropin_comm *comm, int form)
{
    uint32_t collectives = (1U << DROPIN_COLLECTIVES) - 1;
    if (dropin_rules.count == 0 && !dropin_nodes_may_use_host())
        return collectives;
    for (int collective = 0; collective < DROPIN_COLLECTIVES; collective++)
        if (dropin_rules_name(collective + form) || judge_shape(comm, collective, form) != DROPIN_HANDLED)
            collectives &= ~(1U << collective);
    return collectives;
}

/* Whether the host too would keep every rank in the call until all have made it. */
static bool waits_for_all(const struct dropin_call *call)
{
    return call->form == DROPIN_FORM_BLOCKING &&
           (call->collective == LMCOLL_BARRIER ||
            (call->collective == LMCOLL_ALLREDUCE && dropin_call_bytes(call) > 0));
}

static int make_team(struct dropin_call *call, struct dropin_comm *comm)
{
    dropin_free_deferred();
    if (dropin_comm_can_derive(comm))
        return dropin_team_derive(comm->members, comm->number, &comm->team);
    if (comm->size > 1 && !waits_for_all(call))
        return dropin_forward(call, DROPIN_NEEDS_EXCHANGE);
    int result = dropin_comm_exchange_team(comm);
    return result == MPI_SUCCESS && !comm->team ? dropin_forward(call, comm->reason) : result;
}

static int begin_serving(struct dropin_call *call, struct dropin_comm *comm)
{
    int result = comm->team ? MPI_SUCCESS : make_team(call, comm);
    if (result != MPI_SUCCESS)
        return result;
    comm->native = comm->team->native;
    comm->direct = needing_no_decision(comm, DROPIN_FORM_BLOCKING);
    comm->posts_direct = needing_no_decision(comm, DROPIN_FORM_POSTED);
    return MPI_SUCCESS;
}

int dropin_policy_screen_reduction(struct dropin_call *call)
{
    if (dropin_reduction_is_undefined(call))
        return dropin_forward(call, DROPIN_UNDEFINED_REDUCTION);
    /* The helper thread might have to run a user's operation, and it may not call MPI_Reduce_local. */
    if (may_stand_still(call->form) && !dropin_op_find(call->op)->bit)
        return dropin_forward(call, DROPIN_USER_OP);
    return MPI_SUCCESS;
}

int dropin_policy_screen(struct dropin_call *call, struct dropin_comm **record)
{
    if (LMI_UNLIKELY(dropin_report_is_on) && !dropin_calling_host)
        call->bytes = dropin_call_bytes(call);
    int result = dropin_comm_find(call, record), function = call->collective + call->form;
    if (result != MPI_SUCCESS || (result = dropin_comm_survey(*record)) != MPI_SUCCESS)
        return result;
    struct dropin_comm *comm = *record;
    enum dropin_reason reason = comm->reason ? comm->reason : judge_shape(comm, call->collective, call->form);
    if (reason != DROPIN_HANDLED)
        return dropin_forward(call, reason);
    if (dropin_rules_name(function) && dropin_rules_match(function, dropin_call_bytes(call), comm->members->nodes))
        return dropin_forward(call, DROPIN_BY_RULE);
    if (dropin_is_reduction(call->collective) && (result = dropin_policy_screen_reduction(call)) != MPI_SUCCESS)
        return result;
    if (call->form == DROPIN_FORM_PERSISTENT)
        return dropin_comm_can_derive(comm) ? MPI_SUCCESS : dropin_forward(call, DROPIN_PERSISTENT);
    return LMI_LIKELY(comm->native) ? MPI_SUCCESS : begin_serving(call, comm);
}
