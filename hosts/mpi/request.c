/* Non-blocking and persistent calls. Each is one native request. */
#include "hosts/mpi/nodes.h"
#include "hosts/mpi/policy.h"
#include "hosts/mpi/short.h"
#include <string.h>

struct dropin_request {
    struct dropin_litter litter;
    struct dropin_team *team; /* a persistent request has one to itself, so that it needs no order among the others */
    lmcoll_request *native;   /* NULL if there is nothing to do */
    dropin_done_fn *done;
    void *arg;
    bool persistent, has_work;
    lmcoll_args args; /* of a request without work, which the next such call may use again */
    struct dropin_work work[];
};

atomic_size_t dropin_in_flight;

void dropin_flight_begin(void)
{
    if (atomic_fetch_add(&dropin_in_flight, 1) == 0)
        dropin_front_wake();
}

void dropin_flight_end(void)
{
    atomic_fetch_sub(&dropin_in_flight, 1);
}

int dropin_progress(void)
{
    /* The host's progress calls this one, which tests the host's requests. */
    static _Thread_local bool inside;
    if (inside)
        return 0;
    inside = true;
    int moved = lmcoll_progress();
    inside = false;
    return moved;
}

int dropin_progress_without_host(void)
{
    if (dropin_nodes_use_host())
        return 0;
    dropin_avoiding_host = true;
    int moved = dropin_progress();
    dropin_avoiding_host = false;
    return moved;
}

/* ---- Ending ---- */

static void dispose(struct dropin_litter *litter)
{
    struct dropin_request *request = (struct dropin_request *)litter;
    if (request->has_work)
        dropin_work_close(request->work);
    free(request);
}

void dropin_request_discard(struct dropin_request *request)
{
    if (!request->native || lmcoll_request_free(request->native) == LMNGR_OK)
        dispose(&request->litter);
}

/* Any thread may call it. */
static void retire(struct dropin_request *request)
{
    struct dropin_team *team = request->team;
    struct dropin_request *none = NULL;
    if (request->has_work && request->work->args.user_op) {
        lmcoll_request_free(request->native);
        dropin_litter_drop(&request->litter);
    } else if (request->has_work || !atomic_compare_exchange_strong(&team->kept, &none, request)) {
        dropin_request_discard(request);
    }
    if (team)
        dropin_team_release(team);
}

void dropin_request_free(struct dropin_request *request)
{
    /* MPI_Finalize has freed those that have a team. */
    if (!dropin_comms_are_running())
        return;
    if (request->persistent && request->team)
        dropin_team_release(request->team);
    else
        retire(request);
    dropin_litter_collect();
}

static void finish(void *arg, lmngr_status status)
{
    struct dropin_request *request = arg;
    if (request->has_work && request->native)
        status = dropin_work_unpack(request->work, status);
    int error = LMI_LIKELY(status == LMNGR_OK) ? MPI_SUCCESS : dropin_request_failed(status);
    dropin_done_fn *done = request->done;
    void *done_arg = request->arg;
    if (!request->persistent)
        retire(request);
    done(done_arg, error);
    dropin_flight_end();
}

/* ---- Starting ---- */

void dropin_request_start(struct dropin_request *request, dropin_done_fn *done, void *arg)
{
    request->done = done;
    request->arg = arg;
    dropin_flight_begin();
    if (!request->native) {
        finish(request, LMNGR_OK);
        return;
    }
    if (request->has_work)
        dropin_work_pack(request->work);
    lmngr_status status = lmcoll_request_start(request->native);
    if (LMI_UNLIKELY(status < 0))
        finish(request, status);
}

static struct dropin_request *allocate(bool has_work)
{
    struct dropin_request *request = malloc(sizeof *request + (has_work ? sizeof *request->work : 0));
    if (!request)
        return LMI_FAIL(NULL, "there is no memory for a request");
    *request = (struct dropin_request){.litter.dispose = dispose, .has_work = has_work};
    return request;
}

static lmngr_status create_native(struct dropin_request *request, struct dropin_team *team, const lmcoll_args *args)
{
    lmngr_status status = lmcoll_request_create(team->native, args, &request->native);
    return status == LMNGR_OK ? lmcoll_request_notify(request->native, finish, request) : status;
}

static bool is_same_call(const lmcoll_args *left, const lmcoll_args *right)
{
    return left->collective == right->collective && left->root == right->root && left->send == right->send &&
           left->recv == right->recv && left->count == right->count && left->type == right->type &&
           left->op == right->op;
}

/* A solver posts the same call again and again, which then allocates nothing. */
static int create_short(struct dropin_team *team, const lmcoll_args *args, struct dropin_request **result)
{
    struct dropin_request *request = atomic_exchange(&team->kept, NULL);
    if (!request && !(request = allocate(false)))
        return LMNGR_ERR_NOMEM;
    if (!request->native || !is_same_call(&request->args, args)) {
        if (request->native)
            lmcoll_request_free(request->native);
        request->native = NULL;
        request->args = *args;
        lmngr_status status = create_native(request, team, args);
        if (status != LMNGR_OK) {
            dropin_request_discard(request);
            return status;
        }
    }
    request->team = dropin_team_retain(team);
    *result = request;
    return MPI_SUCCESS;
}

static int give_team(struct dropin_request *request, const struct dropin_comm *comm)
{
    struct dropin_team *team = NULL;
    lmngr_status status = LMNGR_OK;
    if (request->persistent)
        status = dropin_team_post(comm->handle, comm->world_ranks, &team);
    else
        team = dropin_team_retain(comm->team);
    if (status != LMNGR_OK)
        return status;
    if ((status = create_native(request, team, &request->work->args)) != LMNGR_OK) {
        dropin_team_release(team);
        return status;
    }
    request->team = team;
    if (request->persistent)
        team->kept = request;
    return MPI_SUCCESS;
}

static int create_in_general(struct dropin_call *call, struct dropin_comm *comm, struct dropin_request **made)
{
    struct dropin_request *request = allocate(true);
    if (!request)
        return LMNGR_ERR_NOMEM;
    request->persistent = call->form == DROPIN_FORM_PERSISTENT;
    int result = dropin_work_open(request->work, call, comm);
    if (result == MPI_SUCCESS && !request->work->is_void &&
        (result = dropin_policy_admit(call, comm, request->work)) == MPI_SUCCESS)
        result = give_team(request, comm);
    if (result == MPI_SUCCESS)
        *made = request;
    else
        dropin_request_discard(request);
    return result;
}

static int create(struct dropin_call *call, struct dropin_request **request)
{
    struct dropin_comm *comm = dropin_comm_cached(call->comm);
    bool posted = call->form == DROPIN_FORM_POSTED;
    if (LMI_UNLIKELY(!posted || !comm || !(comm->posts_direct & 1U << call->collective) || dropin_report_is_on ||
                     dropin_calling_host)) {
        int result = dropin_policy_screen(call, &comm);
        if (result != MPI_SUCCESS)
            return result;
    }
    dropin_litter_collect();
    lmcoll_args args;
    if (posted && comm->posts_direct && dropin_short_describe(&args, call, comm))
        return create_short(comm->team, &args, request);
    /* A direct call has not been screened for a reduction that only the host knows. */
    if (dropin_is_reduction(call->collective) && dropin_reduction_is_undefined(call))
        return dropin_forward(call, DROPIN_UNDEFINED_REDUCTION);
    return create_in_general(call, comm, request);
}

int dropin_request_create(struct dropin_call *call, struct dropin_request **request)
{
    int result = create(call, request);
    if (LMI_LIKELY(result == MPI_SUCCESS) || result == DROPIN_FORWARD)
        return result;
    return dropin_call_failed(call->collective + call->form, call->comm, result);
}
