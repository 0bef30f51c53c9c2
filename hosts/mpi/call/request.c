/* Non-blocking and persistent calls. Each is one native request. */
#include "hosts/mpi/call/short.h"
#include "hosts/mpi/forward/policy.h"
#include <string.h>

struct dropin_request {
    struct dropin_deferred deferred;
    struct dropin_team *team; /* a persistent request has one to itself, so that it needs no order among the others */
    lmcoll_request *native;   /* NULL if there is nothing to do */
    dropin_done_fn *done;
    void *arg;
    bool persistent, has_work;
    union {
        struct dropin_work work;
        /* The short path's, which the next such call may use again. */
        struct {
            lmcoll_args args;
            struct dropin_short_arrays arrays;
        };
    };
};

atomic_size_t dropin_in_flight;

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
    if (dropin_nodes_may_use_host())
        return 0;
    dropin_avoiding_host = true;
    int moved = dropin_progress();
    dropin_avoiding_host = false;
    return moved;
}

/* ---- Ending ---- */

static void discard(struct dropin_deferred *deferred)
{
    struct dropin_request *request = (struct dropin_request *)deferred;
    if (request->native && lmcoll_request_free(request->native) != LMNGR_OK)
        return;
    if (request->has_work)
        dropin_work_close(&request->work);
    free(request);
}

/* Any thread may call it. */
static void retire(struct dropin_request *request)
{
    struct dropin_team *team = request->team;
    struct dropin_deferred *none = NULL;
    if (request->has_work && request->work.args.user_op) {
        lmcoll_request_free(request->native);
        request->native = NULL;
        dropin_defer_free(&request->deferred);
    } else if (request->has_work || !atomic_compare_exchange_strong(&team->kept, &none, &request->deferred)) {
        discard(&request->deferred);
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
    dropin_free_deferred();
}

static void finish(void *arg, lmngr_status status)
{
    struct dropin_request *request = arg;
    if (request->has_work && request->native)
        status = dropin_work_unpack(&request->work, status);
    int error = LMI_LIKELY(status == LMNGR_OK) ? MPI_SUCCESS : dropin_request_failed(status);
    dropin_done_fn *done = request->done;
    void *done_arg = request->arg;
    if (!request->persistent)
        retire(request);
    done(done_arg, error);
    atomic_fetch_sub(&dropin_in_flight, 1);
}

/* ---- Starting ---- */

void dropin_request_start(struct dropin_request *request, dropin_done_fn *done, void *arg)
{
    request->done = done;
    request->arg = arg;
    if (atomic_fetch_add(&dropin_in_flight, 1) == 0)
        dropin_front_wake();
    if (!request->native) {
        finish(request, LMNGR_OK);
        return;
    }
    if (request->has_work)
        dropin_work_pack(&request->work);
    lmngr_status status = lmcoll_request_start(request->native);
    if (LMI_UNLIKELY(status < 0))
        finish(request, status);
}

static struct dropin_request *allocate(bool has_work)
{
    struct dropin_request *request = malloc(sizeof *request);
    if (!request)
        return LMI_FAIL(NULL, "there is no memory for a request");
    request->deferred.dispose = discard;
    request->team = NULL;
    request->native = NULL;
    request->persistent = false;
    request->has_work = has_work;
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

static lmngr_status renew_native(struct dropin_request *request, struct dropin_team *team, const lmcoll_args *args)
{
    if (request->native)
        lmcoll_request_free(request->native);
    request->native = NULL;
    request->args = *args;
    return create_native(request, team, args);
}

/* A solver posts the same call again and again, which then allocates nothing. Gives DROPIN_NOT_SHORT too. */
static int create_short(const struct dropin_call *call, const struct dropin_comm *comm, struct dropin_request **result)
{
    lmcoll_args args;
    bool needs_arrays = dropin_short_needs_arrays(call->collective);
    if (!needs_arrays && !dropin_short_describe(&args, call, comm))
        return DROPIN_NOT_SHORT;
    struct dropin_request *request = (struct dropin_request *)atomic_exchange(&comm->team->kept, NULL);
    if (!request && !(request = allocate(false)))
        return LMNGR_ERR_NOMEM;
    int status = MPI_SUCCESS;
    if (needs_arrays && !dropin_short_describe_arrays(&args, &request->arrays, call, comm))
        status = DROPIN_NOT_SHORT;
    else if (needs_arrays || !request->native || !is_same_call(&request->args, &args))
        status = renew_native(request, comm->team, &args);
    if (LMI_UNLIKELY(status != MPI_SUCCESS)) {
        discard(&request->deferred);
        return status;
    }
    request->team = dropin_team_retain(comm->team);
    *result = request;
    return MPI_SUCCESS;
}

static int give_team(struct dropin_request *request, struct dropin_comm *comm)
{
    struct dropin_team *team = NULL;
    lmngr_status status = LMNGR_OK;
    if (request->persistent)
        status = dropin_team_derive(comm->members, dropin_comm_next_number(comm), &team);
    else
        team = dropin_team_retain(comm->team);
    if (status != LMNGR_OK)
        return status;
    if ((status = create_native(request, team, &request->work.args)) != LMNGR_OK) {
        dropin_team_release(team);
        return status;
    }
    request->team = team;
    if (request->persistent)
        team->kept = &request->deferred;
    return MPI_SUCCESS;
}

static int create_in_general(const struct dropin_call *call, struct dropin_comm *comm, struct dropin_request **made)
{
    struct dropin_request *request = allocate(true);
    if (!request)
        return LMNGR_ERR_NOMEM;
    request->persistent = call->form == DROPIN_FORM_PERSISTENT;
    int result = dropin_work_open(&request->work, call, comm);
    if (result == MPI_SUCCESS && !request->work.is_void)
        result = give_team(request, comm);
    if (result == MPI_SUCCESS)
        *made = request;
    else
        discard(&request->deferred);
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
    dropin_free_deferred();
    int result = posted ? create_short(call, comm, request) : DROPIN_NOT_SHORT;
    if (LMI_LIKELY(result != DROPIN_NOT_SHORT))
        return result;
    /* A direct call has not been screened for a reduction that only the host can run. */
    if (dropin_is_reduction(call->collective) && (result = dropin_policy_screen_reduction(call)) != MPI_SUCCESS)
        return result;
    return create_in_general(call, comm, request);
}

int dropin_request_create(struct dropin_call *call, struct dropin_request **request)
{
    int result = create(call, request);
    if (LMI_LIKELY(result == MPI_SUCCESS) || result == DROPIN_FORWARD)
        return result;
    return dropin_call_failed(call->collective + call->form, call->comm, result);
}
