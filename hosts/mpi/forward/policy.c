#include "hosts/mpi/forward/policy.h"

#include "hosts/mpi/comm/nodes.h"
#include "hosts/mpi/forward/rules.h"

/* A communicator's calls go to the host until they have taken several times as long as making a team does, so that no
 * number of them is much slower than on the host alone. The unit is the host's cheapest call, a short broadcast. */
enum {
    TEAM_WORTH = 512,
    EXCHANGE_WORTH = 4,
    REQUEST_WORTH = 16,
    BYTES_IN_A_UNIT = 256,
    CREDITS = 8,
    /* Calls that do not synchronize begin the team so many calls before they need it. */
    LEAD = 3,
    /* Each of these stays with the host for good, so few may come first. */
    ROUNDING_WORTH = TEAM_WORTH / (DROPIN_HOST_REDUCTIONS - LEAD + 1) + 1,
    /* Hosts send up to so many bytes without waiting for the receiver. */
    EAGER_BYTES = 64 << 10
};

static bool may_choose(int collective)
{
    return dropin_rules.forwarding == DROPIN_FORWARD_AUTO &&
           !(dropin_settings.reproducible && dropin_is_reduction(collective));
}

static bool may_stand_still(int form)
{
    return form != DROPIN_FORM_BLOCKING && dropin_settings.progress_has_gaps;
}

/* DROPIN_HANDLED until the communicator is surveyed. */
static enum dropin_reason judge_nodes(const struct dropin_comm *comm, int collective, int form)
{
    if (comm->nodes <= 1 || !dropin_nodes_use_host() || !may_choose(collective))
        return DROPIN_HANDLED;
    return comm->nodes == comm->size ? DROPIN_RANK_PER_NODE : may_stand_still(form) ? DROPIN_NO_HOOK : DROPIN_HANDLED;
}

static bool host_has_rounded(const struct dropin_comm *comm, const struct dropin_call *call)
{
    for (int i = 0; i < comm->host_reduction_count; i++)
        if (comm->host_reductions[i].function == call->collective + call->form &&
            comm->host_reductions[i].bytes == dropin_call_bytes(call))
            return true;
    return false;
}

static int forward_by_shape(struct dropin_call *call, const struct dropin_comm *comm)
{
    enum dropin_reason reason = comm->reason ? comm->reason : judge_nodes(comm, call->collective, call->form);
    return reason == DROPIN_HANDLED ? MPI_SUCCESS : dropin_forward(call, reason);
}

static int survey(struct dropin_call *call, struct dropin_comm *comm)
{
    int result = dropin_comm_survey(comm);
    return result == MPI_SUCCESS ? forward_by_shape(call, comm) : result;
}

int dropin_policy_screen_reduction(struct dropin_call *call)
{
    if (dropin_reduction_is_undefined(call))
        return dropin_forward(call, DROPIN_UNDEFINED_REDUCTION);
    /* The helper thread would have to run it, and only the host can: through MPI_Reduce_local, which that thread may
     * not call. */
    if (may_stand_still(call->form) && !dropin_op_find(call->op)->bit)
        return dropin_forward(call, DROPIN_USER_OP);
    return MPI_SUCCESS;
}

int dropin_policy_screen(struct dropin_call *call, struct dropin_comm **record)
{
    if (LMI_UNLIKELY(dropin_report_is_on) && !dropin_calling_host)
        call->bytes = dropin_call_bytes(call);
    int result = dropin_comm_find(call, record), function = call->collective + call->form;
    if (result != MPI_SUCCESS || (result = forward_by_shape(call, *record)) != MPI_SUCCESS)
        return result;
    struct dropin_comm *comm = *record;
    if (dropin_rules_name(function)) {
        if ((result = survey(call, comm)) != MPI_SUCCESS)
            return result;
        if (dropin_rules_match(function, dropin_call_bytes(call), comm->nodes))
            return dropin_forward(call, DROPIN_BY_RULE);
    }
    if (!dropin_is_reduction(call->collective))
        return MPI_SUCCESS;
    if ((result = dropin_policy_screen_reduction(call)) != MPI_SUCCESS)
        return result;
    return host_has_rounded(comm, call) ? dropin_forward(call, DROPIN_KEEPS_BITS) : MPI_SUCCESS;
}

/* Whether no rank can finish a call that is not empty before all have made it. */
static bool synchronizes(int collective)
{
    return collective == LMCOLL_BARRIER || collective == LMCOLL_ALLREDUCE ||
           collective == LMCOLL_REDUCE_SCATTER_BLOCK || collective == LMCOLL_ALLGATHER || collective == LMCOLL_ALLTOALL;
}

/* Making a team waits for all ranks, which programs do not expect of a call that the host would let through. Sizes
 * decide only where they must be equal, since elsewhere a receiver may offer more room than is sent. */
static bool may_wait_for_all(const struct dropin_call *call)
{
    return synchronizes(call->collective) ||
           (dropin_is_reduction(call->collective) && dropin_call_bytes(call) > EAGER_BYTES);
}

/* Open MPI itself answers some calls, on just those ranks that have nothing to send or receive. */
static bool reaches_all_ranks(const struct dropin_call *call, const struct dropin_comm *comm)
{
#ifdef DROPIN_COMPONENT
    if (call->collective == DROPIN_NEIGHBOR_ALLGATHER || call->collective == DROPIN_NEIGHBOR_ALLTOALL)
        return comm->topology->swap;
    return OMPI_MAJOR_VERSION < 5 || (call->collective != LMCOLL_GATHERV && call->collective != LMCOLL_SCATTERV &&
                                      call->collective != LMCOLL_ALLTOALLV);
#else
    (void)call, (void)comm;
    return true;
#endif
}

/* No one call pays for a team, since a communicator may be used just once. */
static int worth_of(const struct dropin_call *call, bool rounds)
{
    int collective = call->collective;
    bool is_reduction = dropin_is_reduction(collective);
    bool is_one_way = collective == LMCOLL_BCAST || collective == LMCOLL_REDUCE || collective == LMCOLL_SCAN ||
                      collective == LMCOLL_EXSCAN || (collective >= LMCOLL_GATHER && collective <= LMCOLL_SCATTERV);
    size_t worth = rounds                             ? ROUNDING_WORTH
                   : call->form == DROPIN_FORM_POSTED ? REQUEST_WORTH
                   : is_one_way                       ? 1
                                                      : EXCHANGE_WORTH;
    if (is_reduction || collective == LMCOLL_ALLGATHER || collective == LMCOLL_ALLTOALL)
        worth += dropin_call_bytes(call) / BYTES_IN_A_UNIT;
    return (int)lmi_min(worth, TEAM_WORTH / 2);
}

/* Libraries keep a duplicate of the world, so a job's first few get a team on credit when they are used again. All
 * ranks count alike, since they make these calls in one order unless they have threads. */
static bool gets_credit(const struct dropin_call *call, struct dropin_comm *comm)
{
    static int given;
    if (dropin_settings.threaded_anywhere || given == CREDITS || comm->age == 0 ||
        comm->size != dropin_settings.ranks || call->form != DROPIN_FORM_BLOCKING || !synchronizes(call->collective))
        return false;
    /* The caller meets the same failure, or the ranks of another world. */
    given += dropin_comm_survey(comm) == MPI_SUCCESS && comm->reason == DROPIN_HANDLED;
    return true;
}

/* Counts a call on a communicator whose team has not taken over, and says whether it does now. A floating-point
 * reduction stays with whoever runs it first. Neighbours are seldom called on just once. */
static bool comes_of_age(const struct dropin_call *call, struct dropin_comm *comm, bool rounds)
{
    if (!may_choose(call->collective))
        return true;
    if (!reaches_all_ranks(call, comm))
        return false;
    if (dropin_settings.checking || dropin_is_neighborhood(call->collective) || gets_credit(call, comm))
        return true;
    if (comm->age < TEAM_WORTH)
        comm->age += worth_of(call, rounds);
    else if (++comm->calls_since_paid >= LEAD)
        return true;
    if ((rounds || comm->age >= TEAM_WORTH) && may_wait_for_all(call))
        return true;
    if (rounds)
        comm->host_reductions[comm->host_reduction_count++] =
            (struct dropin_host_reduction){call->collective + call->form, dropin_call_bytes(call)};
    return false;
}

static uint32_t needing_no_decision(const struct dropin_comm *comm, int form)
{
    uint32_t collectives = 0;
    for (int collective = 0; collective < DROPIN_COLLECTIVES; collective++)
        if (!dropin_rules_name(collective + form) && judge_nodes(comm, collective, form) == DROPIN_HANDLED)
            collectives |= 1U << collective;
    for (int i = 0; i < comm->host_reduction_count; i++)
        if (comm->host_reductions[i].function - comm->host_reductions[i].function % DROPIN_COLLECTIVES == form)
            collectives &= ~(1U << comm->host_reductions[i].function % DROPIN_COLLECTIVES);
    return collectives;
}

/* All ranks learn here whether the team could be made, so from here on they can still go to the host together. */
static int confirm_team(struct dropin_call *call, struct dropin_comm *comm)
{
    if (!comm->team && dropin_team_make(comm->handle, comm->world_ranks, &comm->team) != LMNGR_OK)
        dropin_report_note(lmngr_last_error());
    if (!comm->team || dropin_team_wait(comm->team) != LMNGR_OK) {
        comm->posts_direct = 0;
        return dropin_forward(call, comm->reason = DROPIN_NO_TEAM);
    }
    comm->native = comm->team->native;
    comm->direct = needing_no_decision(comm, DROPIN_FORM_BLOCKING);
    return MPI_SUCCESS;
}

static int post_team(struct dropin_comm *comm)
{
    return comm->team ? MPI_SUCCESS : (int)dropin_team_post(comm->handle, comm->world_ranks, &comm->team);
}

static int leave_to_host_for_now(struct dropin_call *call, struct dropin_comm *comm)
{
    int result = MPI_SUCCESS;
    if (comm->age >= TEAM_WORTH && (result = survey(call, comm)) == MPI_SUCCESS)
        result = post_team(comm);
    return result == MPI_SUCCESS ? dropin_forward(call, DROPIN_YOUNG) : result;
}

int dropin_policy_admit(struct dropin_call *call, struct dropin_comm *comm, bool rounds)
{
    if (call->form == DROPIN_FORM_PERSISTENT)
        return survey(call, comm);
    if (LMI_LIKELY(comm->native))
        return MPI_SUCCESS;
    if (!comm->grown && !comes_of_age(call, comm, rounds))
        return leave_to_host_for_now(call, comm);
    int result = survey(call, comm);
    if (result == MPI_SUCCESS)
        result = call->form == DROPIN_FORM_BLOCKING ? confirm_team(call, comm) : post_team(comm);
    if (result != MPI_SUCCESS)
        return result;
    comm->grown = true;
    if (!comm->posts_direct)
        comm->posts_direct = needing_no_decision(comm, DROPIN_FORM_POSTED);
    return MPI_SUCCESS;
}
