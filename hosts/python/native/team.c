#include "hosts/python/native/team.h"

#include "hosts/python/native/bootstrap.h"
#include <lmngr/pmix.h>
#include <structmember.h>

bool team_is_usable(const struct team *team)
{
    if (!team->is_open)
        return raise_error(LMNGR_ERR_STATE, "the team is closed; make another");
    if (team->generation != fork_generation())
        return raise_error(LMNGR_ERR_STATE, "a forked child cannot use its parent's team; communicate in the parent");
    return true;
}

static bool is_fresh(const struct team *team)
{
    return team->size == 0 || raise_error(LMNGR_ERR_STATE, "the team has been made already; make another");
}

static PyObject *finish_creation(struct team *team, lmngr_status status)
{
    if (status != LMNGR_OK)
        return PyErr_Occurred() ? NULL : raise_last_error(status);
    lmcoll_team_info info = {.struct_size = sizeof info};
    WITHOUT_GIL(status = lmcoll_team_query(team->handle, &info));
    TAILQ_INIT(&team->in_flight);
    team->rank = info.rank;
    team->size = info.size;
    team->generation = fork_generation();
    team->is_open = true;
    return none_or_raise(status);
}

static lmcoll_team_params common_params(uint64_t timeout_ms, bool progress_thread)
{
    return (lmcoll_team_params){.struct_size = sizeof(lmcoll_team_params),
                                .timeout_ms = timeout_ms == LMNGR_WAIT_FOREVER ? 0 : timeout_ms,
                                .flags = LMCOLL_TEAM_TAGGED | (progress_thread ? LMCOLL_TEAM_PROGRESS_THREAD : 0)};
}

static PyObject *team_create(struct team *team, PyObject *args)
{
    PyObject *allgather;
    uint64_t timeout_ms;
    int rank, size, progress_thread;
    if (!is_fresh(team) ||
        !PyArg_ParseTuple(args, "iiOO&p", &rank, &size, &allgather, convert_timeout, &timeout_ms, &progress_thread))
        return NULL;
    struct bootstrap bootstrap;
    bootstrap_init(&bootstrap, allgather, size);
    lmcoll_team_params params = common_params(timeout_ms, progress_thread);
    params.rank = rank;
    params.size = size;
    params.bootstrap = &bootstrap.ops;
    lmngr_status status;
    WITHOUT_GIL(status = lmcoll_team_create(&params, &team->handle));
    return finish_creation(team, status);
}

static PyObject *team_create_pmix(struct team *team, PyObject *args)
{
    uint64_t timeout_ms;
    int progress_thread;
    if (!is_fresh(team) || !PyArg_ParseTuple(args, "O&p", convert_timeout, &timeout_ms, &progress_thread))
        return NULL;
    lmcoll_team_params params = common_params(timeout_ms, progress_thread);
    lmngr_status status;
    WITHOUT_GIL(status = lmcoll_team_create_pmix(&params, &team->handle));
    return finish_creation(team, status);
}

static int *read_ranks(PyObject *tuple)
{
    int *ranks = PyMem_Calloc((size_t)PyTuple_GET_SIZE(tuple), sizeof *ranks);
    if (!ranks)
        PyErr_NoMemory();
    for (Py_ssize_t i = 0; ranks && i < PyTuple_GET_SIZE(tuple); i++) {
        if (!PyArg_Parse(PyTuple_GET_ITEM(tuple, i), "i", &ranks[i])) {
            PyMem_Free(ranks);
            return NULL;
        }
    }
    return ranks;
}

static PyObject *team_create_subset(struct team *team, PyObject *args)
{
    struct team *parent;
    PyObject *members, *allgather;
    if (!is_fresh(team) || !PyArg_ParseTuple(args, "O!O!O", &team_type, &parent, &PyTuple_Type, &members, &allgather))
        return NULL;
    int *ranks = read_ranks(members), size = (int)PyTuple_GET_SIZE(members);
    if (!ranks || !team_is_usable(parent)) {
        PyMem_Free(ranks);
        return NULL;
    }
    struct bootstrap bootstrap;
    bootstrap_init(&bootstrap, allgather, size);
    lmngr_status status;
    parent->users++;
    WITHOUT_GIL(status = lmcoll_team_create_subset(parent->handle, ranks, size, &bootstrap.ops, &team->handle));
    parent->users--;
    PyMem_Free(ranks);
    return finish_creation(team, status);
}

static PyObject *team_create_shrunk(struct team *team, PyObject *args)
{
    struct team *parent;
    if (!is_fresh(team) || !PyArg_ParseTuple(args, "O!", &team_type, &parent) || !team_is_usable(parent))
        return NULL;
    lmngr_status status;
    parent->users++;
    WITHOUT_GIL(status = lmcoll_team_shrink(parent->handle, &team->handle));
    parent->users--;
    return finish_creation(team, status);
}

lmngr_status team_abort(struct team *team, const char *reason)
{
    lmngr_status status;
    team->users++;
    WITHOUT_GIL(status = lmcoll_team_abort(team->handle, reason));
    team->users--;
    return status;
}

static PyObject *team_abort_method(struct team *team, PyObject *args, PyObject *keywords)
{
    static char *names[] = {"reason", NULL};
    const char *reason = NULL;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "|z:abort", names, &reason))
        return NULL;
    if (!team->handle || team->generation != fork_generation())
        Py_RETURN_NONE;
    return none_or_raise(team_abort(team, reason));
}

static lmngr_status destroy_team(struct team *team)
{
    while (team->users > 0)
        WITHOUT_GIL(usleep(1000));
    lmcoll_team *handle = team->handle;
    lmngr_status status;
    team->handle = NULL;
    WITHOUT_GIL(status = lmcoll_team_destroy(handle));
    return status;
}

/* A forked child leaves the team to its parent. */
static bool begin_closing(struct team *team)
{
    bool is_ours = team->is_open && team->generation == fork_generation();
    team->is_open = false;
    return is_ours;
}

static PyObject *team_close(struct team *team, PyObject *args, PyObject *keywords)
{
    static char *names[] = {"drain", NULL};
    int drain = true;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "|$p:close", names, &drain))
        return NULL;
    if (!begin_closing(team))
        Py_RETURN_NONE;
    bool is_interrupted = !request_end_all(team, drain);
    lmngr_status status = destroy_team(team);
    return is_interrupted ? NULL : none_or_raise(status);
}

/* No request is in flight, since each holds its team. */
static void team_dealloc(struct team *team)
{
    if (begin_closing(team))
        destroy_team(team);
    Py_TYPE(team)->tp_free(team);
}

static PyObject *team_info(struct team *team, PyObject *Py_UNUSED(unused))
{
    if (!team_is_usable(team))
        return NULL;
    lmcoll_team_info info = {.struct_size = sizeof info};
    lmngr_status status = lmcoll_team_query(team->handle, &info); /* The GIL keeps its strings from the next query. */
    if (status != LMNGR_OK)
        return raise_last_error(status);
    PyObject *gone = PyList_New(info.gone_count);
    for (int i = 0; gone && i < info.gone_count; i++) {
        PyObject *rank = PyLong_FromLong(info.gone[i]);
        PyList_SET_ITEM(gone, i, rank);
        if (!rank)
            Py_CLEAR(gone);
    }
    return Py_BuildValue("{si si ss ss sN}", "nodes", info.nodes, "levels", info.levels, "transports", info.transports,
                         "notes", info.notes, "gone", gone);
}

PyTypeObject team_type = {
    TYPE_HEAD,
    .tp_name = "lmngr._native.Team",
    .tp_basicsize = sizeof(struct team),
    .tp_flags = Py_TPFLAGS_BASETYPE,
    .tp_new = PyType_GenericNew,
    .tp_dealloc = (destructor)team_dealloc,
    .tp_methods =
        (PyMethodDef[]){
            {"_create", METHOD(team_create), METH_VARARGS, NULL},
            {"_create_pmix", METHOD(team_create_pmix), METH_VARARGS, NULL},
            {"_create_subset", METHOD(team_create_subset), METH_VARARGS, NULL},
            {"_create_shrunk", METHOD(team_create_shrunk), METH_VARARGS, NULL},
            {"_collective", METHOD(request_collective), METH_VARARGS, NULL},
            {"_message", METHOD(request_message), METH_VARARGS, NULL},
            {"info", METHOD(team_info), METH_NOARGS,
             "The nodes, the transports in use, notes on lost speed, and the ranks that are gone."},
            {"abort", METHOD(team_abort_method), METH_VARARGS | METH_KEYWORDS,
             "abort($self, reason=None)\n--\n\nFails the team's calls, here and on the other ranks."},
            {"close", METHOD(team_close), METH_VARARGS | METH_KEYWORDS,
             "close($self, *, drain=True)\n--\n\nLets collectives in flight finish, aborts what is left, and frees "
             "this rank's part."},
            {0}},
    .tp_members = (PyMemberDef[]){{"rank", T_INT, offsetof(struct team, rank), READONLY, NULL},
                                  {"size", T_INT, offsetof(struct team, size), READONLY, NULL},
                                  {0}},
};
