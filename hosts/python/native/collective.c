#include "hosts/python/native/collective.h"

#include "hosts/python/native/element.h"

static const struct named collectives[] = {
    {"allreduce", LMCOLL_ALLREDUCE}, {"barrier", LMCOLL_BARRIER},   {"bcast", LMCOLL_BCAST},
    {"allgather", LMCOLL_ALLGATHER}, {"alltoall", LMCOLL_ALLTOALL}, {"reduce_scatter", LMCOLL_REDUCE_SCATTER_BLOCK},
    {"reduce", LMCOLL_REDUCE},       {"gather", LMCOLL_GATHERV},    {"scatter", LMCOLL_SCATTERV},
    {"scan", LMCOLL_SCAN},           {"exscan", LMCOLL_EXSCAN},
};

struct draft {
    const struct collective_call *call;
    struct operand *send, *recv;
    lmcoll_args *args;
    bool is_root;
};

static bool is_given(const struct draft *draft, const struct operand *operand)
{
    if (operand->count == 0)
        return raise_error(LMNGR_ERR_ARG, "%s: rank %zu needs an %s buffer, not None", draft->call->name,
                           draft->call->rank, operand == draft->send ? "input" : "output");
    return true;
}

static bool has_length(const struct draft *draft, const struct operand *operand, size_t len, size_t needed)
{
    if (len != needed)
        return raise_error(LMNGR_ERR_ARG, "%s: the %s has %zu bytes where %zu are needed; make the sizes agree",
                           draft->call->name, operand == draft->send ? "input" : "output", len, needed);
    return true;
}

/* `whole` has a share for each rank, and this rank's is `own` bytes long. */
static bool has_shares(const struct draft *draft, const struct operand *whole, size_t own)
{
    if (!is_given(draft, whole))
        return false;
    if (whole->is_list)
        return has_length(draft, whole, whole->pieces[draft->call->rank].len, own);
    return has_length(draft, whole, whole->only.len, own * draft->call->ranks);
}

/* Points the arguments at the operands. An input that is already where its output goes is not copied. */
static bool place(const struct draft *draft, const char *own_output)
{
    draft->args->recv = draft->recv->only.addr;
    if (own_output && own_output == draft->send->only.addr) {
        draft->args->send = LMCOLL_IN_PLACE;
        return true;
    }
    if (!operand_separate(draft->send, draft->recv))
        return false;
    draft->args->send = draft->send->only.addr;
    return true;
}

static bool lay_out_send(const struct draft *draft)
{
    char *base;
    if (!operand_lay_out(draft->send, draft->call->ranks, &base))
        return false;
    draft->args->send = base;
    draft->args->send_counts = draft->send->counts;
    draft->args->send_displs = draft->send->displs;
    return true;
}

static bool lay_out_recv(const struct draft *draft)
{
    char *base;
    if (!operand_lay_out(draft->recv, draft->call->ranks, &base))
        return false;
    draft->args->recv = base;
    draft->args->recv_counts = draft->recv->counts;
    draft->args->recv_displs = draft->recv->displs;
    return true;
}

static bool prepare_bcast(const struct draft *draft)
{
    draft->args->recv = draft->recv->only.addr;
    draft->args->count = draft->recv->only.len;
    return is_given(draft, draft->recv);
}

/* Without an output, the result replaces the input. */
static bool prepare_reduction(const struct draft *draft, bool receives)
{
    const struct piece *input = &draft->send->only, *output = draft->recv->count ? &draft->recv->only : input;
    size_t size;
    if (!is_given(draft, draft->send) || !has_length(draft, draft->recv, output->len, input->len) ||
        !element_resolve(draft->call->dtype, draft->call->op, input, output, draft->args, &size) ||
        !place(draft, receives ? output->addr : NULL))
        return false;
    draft->args->recv = receives ? output->addr : NULL;
    draft->args->count = input->len / size;
    return true;
}

static bool read_counts(const struct draft *draft, size_t size)
{
    const struct collective_call *call = draft->call;
    if (!PyList_Check(call->counts) || (size_t)PyList_GET_SIZE(call->counts) != call->ranks)
        return raise_error(LMNGR_ERR_ARG, "reduce_scatter: give a count for each of the %zu ranks", call->ranks);
    size_t *counts = draft->recv->counts = PyMem_Calloc(call->ranks, sizeof *counts), total = 0;
    if (!counts)
        return PyErr_NoMemory();
    for (size_t rank = 0; rank < call->ranks; rank++) {
        PyObject *count = PyList_GetItem(call->counts, (Py_ssize_t)rank);
        if (!count || !convert_size(count, &counts[rank]))
            return false;
        if (counts[rank] > draft->send->only.len / size - total)
            return raise_error(LMNGR_ERR_ARG, "reduce_scatter: the counts add up to more than the input; lower them");
        total += counts[rank];
    }
    draft->args->collective = LMCOLL_REDUCE_SCATTER;
    draft->args->recv_counts = counts;
    return has_length(draft, draft->send, draft->send->only.len, total * size) &&
           has_length(draft, draft->recv, draft->recv->only.len, counts[call->rank] * size);
}

static bool prepare_reduce_scatter(const struct draft *draft)
{
    const struct piece *output = &draft->recv->only;
    size_t size;
    if (!is_given(draft, draft->send) || !is_given(draft, draft->recv) ||
        !element_resolve(draft->call->dtype, draft->call->op, &draft->send->only, output, draft->args, &size))
        return false;
    draft->args->count = output->len / size;
    return (draft->call->counts == Py_None ? has_shares(draft, draft->send, output->len) : read_counts(draft, size)) &&
           place(draft, NULL);
}

static bool prepare_gather(const struct draft *draft, bool receives)
{
    draft->args->count = draft->send->only.len;
    draft->args->send = draft->send->only.addr;
    if (!is_given(draft, draft->send))
        return false;
    if (!receives)
        return true;
    if (!has_shares(draft, draft->recv, draft->args->count) ||
        !place(draft, operand_share(draft->recv, draft->call->rank, draft->call->ranks).addr))
        return false;
    if (draft->args->collective == LMCOLL_ALLGATHER && draft->recv->is_list)
        draft->args->collective = LMCOLL_ALLGATHERV;
    return draft->args->collective == LMCOLL_ALLGATHER || lay_out_recv(draft);
}

static bool prepare_scatter(const struct draft *draft)
{
    if (!prepare_bcast(draft))
        return false;
    return !draft->is_root ||
           (has_shares(draft, draft->send, draft->args->count) && place(draft, NULL) && lay_out_send(draft));
}

static bool prepare_alltoall(const struct draft *draft)
{
    size_t own = operand_share(draft->send, draft->call->rank, draft->call->ranks).len;
    if (!has_shares(draft, draft->send, own) || !has_shares(draft, draft->recv, own) || !place(draft, NULL))
        return false;
    draft->args->count = own;
    if (!draft->send->is_list && !draft->recv->is_list)
        return true;
    draft->args->collective = LMCOLL_ALLTOALLV;
    return lay_out_send(draft) && lay_out_recv(draft);
}

static bool acquire_operands(const struct draft *draft)
{
    const struct collective_call *call = draft->call;
    lmcoll_collective kind = draft->args->collective;
    bool sends_shares = kind == LMCOLL_SCATTERV || kind == LMCOLL_ALLTOALL;
    bool receives_shares = kind == LMCOLL_GATHERV || kind == LMCOLL_ALLGATHER || kind == LMCOLL_ALLTOALL;
    bool writes_input = call->recv == Py_None && kind != LMCOLL_GATHERV && (kind != LMCOLL_REDUCE || draft->is_root);
    bool writes_output = kind != LMCOLL_BCAST || !draft->is_root;
    return operand_acquire(draft->send, call->send, writes_input, sends_shares ? call->ranks : 0) &&
           operand_acquire(draft->recv, call->recv, writes_output, receives_shares ? call->ranks : 0);
}

bool collective_prepare(const struct collective_call *call, struct operand *send, struct operand *recv,
                        lmcoll_args *args)
{
    int kind = 0;
    if (!find_named(collectives, COUNT_OF(collectives), "the collective", call->name, &kind))
        return false;
    *args = (lmcoll_args){.struct_size = sizeof *args, .collective = (lmcoll_collective)kind, .root = call->root};
    struct draft draft = {call, send, recv, args, .is_root = (size_t)call->root == call->rank};
    if (!acquire_operands(&draft))
        return false;
    switch (args->collective) {
    case LMCOLL_BARRIER:
        return true;
    case LMCOLL_BCAST:
        return prepare_bcast(&draft);
    case LMCOLL_REDUCE_SCATTER_BLOCK:
        return prepare_reduce_scatter(&draft);
    case LMCOLL_GATHERV:
    case LMCOLL_ALLGATHER:
        return prepare_gather(&draft, kind == LMCOLL_ALLGATHER || draft.is_root);
    case LMCOLL_SCATTERV:
        return prepare_scatter(&draft);
    case LMCOLL_ALLTOALL:
        return prepare_alltoall(&draft);
    default:
        return prepare_reduction(&draft, kind != LMCOLL_REDUCE || draft.is_root);
    }
}
