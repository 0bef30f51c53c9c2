/* lmngr.Request. Any number of threads may wait for one: the first drives it, and the others sleep. */
#include "hosts/python/native/collective.h"
#include "hosts/python/native/team.h"
#include <pthread.h>
#include <stdatomic.h>

struct request {
    PyObject ob_base;
    struct team *team;
    TAILQ_ENTRY(request) link;
    struct operand send, recv; /* a message uses only the first */
    bool is_listed;            /* in team->in_flight */
    bool is_driven;            /* a thread owns `handle`, and uses it without the GIL */
    bool is_abandoned;         /* the last wait for it ended early */
    bool is_collective, is_receive;
    bool notifies; /* lmcoll calls record(), on whichever thread finishes the request */
    lmcoll_request *handle;

    pthread_mutex_t lock;
    pthread_cond_t finished;
    atomic_bool is_done; /* set under the lock; publishes the fields below */
    lmngr_status status;
    char *message;
    lmcoll_envelope envelope;
};

static void record(void *arg, lmngr_status status)
{
    struct request *request = arg;
    request->status = status;
    request->message = status == LMNGR_OK ? NULL : strdup(lmngr_last_error());
    pthread_mutex_lock(&request->lock);
    request->is_done = true;
    pthread_cond_broadcast(&request->finished);
    pthread_mutex_unlock(&request->lock);
}

static void sleep_until_done(struct request *request, size_t ms)
{
    struct timespec until;
    clock_gettime(CLOCK_MONOTONIC, &until);
    long ns = until.tv_nsec + (long)ms * 1000000;
    until = (struct timespec){.tv_sec = until.tv_sec + ns / 1000000000, .tv_nsec = ns % 1000000000};
    pthread_mutex_lock(&request->lock);
    while (!request->is_done && pthread_cond_timedwait(&request->finished, &request->lock, &until) == 0)
        continue;
    pthread_mutex_unlock(&request->lock);
}

/* Runs without the GIL, and frees the handle once the request has finished. */
static void drive(struct request *request, size_t ms)
{
    lmngr_status status = LMNGR_OK;
    if (!request->is_done)
        status = ms ? lmcoll_request_wait_for(request->handle, ms) : lmcoll_request_test(request->handle);
    if (status == LMNGR_PENDING)
        return;
    if (request->notifies) {
        do
            sleep_until_done(request, SIGNAL_CHECK_MS); /* The lock also waits for record() to leave. */
        while (!request->is_done);
    } else {
        if (request->is_receive && status == LMNGR_OK)
            status = lmcoll_request_envelope(request->handle, &request->envelope);
        record(request, status);
    }
    lmcoll_request_free(request->handle);
    request->handle = NULL;
}

static void begin_driving(struct request *request)
{
    request->is_driven = true;
    if (!request->is_listed) {
        request->is_listed = true;
        Py_INCREF(request);
        TAILQ_INSERT_TAIL(&request->team->in_flight, request, link);
    }
}

/* The caller has a reference of its own. */
static void end_driving(struct request *request)
{
    request->is_driven = false;
    if (request->handle)
        return;
    TAILQ_REMOVE(&request->team->in_flight, request, link);
    request->is_listed = false;
    operand_release(&request->send);
    operand_release(&request->recv);
    Py_DECREF(request);
}

static bool advance(void *arg, size_t ms)
{
    struct request *request = arg;
    if (request->is_driven) {
        WITHOUT_GIL(sleep_until_done(request, ms));
    } else if (request->is_listed) {
        begin_driving(request);
        WITHOUT_GIL(drive(request, ms));
        end_driving(request);
    }
    return request->is_done;
}

/* Leaves the work to the progress thread. */
static bool doze(void *arg, size_t ms)
{
    struct request *request = arg;
    WITHOUT_GIL(sleep_until_done(request, ms));
    return advance(request, 0);
}

static PyObject *raise_failure(const struct request *request)
{
    return raise_error(request->status, "%s", request->message ? request->message : "no memory for the reason");
}

static PyObject *request_wait(struct request *request, PyObject *args, PyObject *keywords)
{
    static char *names[] = {"timeout", "passive", NULL};
    uint64_t timeout_ms = LMNGR_WAIT_FOREVER;
    int passive = false;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "|O&$p:wait", names, convert_timeout, &timeout_ms, &passive))
        return NULL;
    int outcome = 1;
    if (request->team->generation == fork_generation())
        outcome = wait_interruptibly(passive && request->notifies ? doze : advance, request, timeout_ms);
    else if (!request->is_done && !team_is_usable(request->team))
        return NULL;
    if (timeout_ms > 0)
        request->is_abandoned = outcome <= 0;
    if (outcome < 0)
        return NULL;
    return outcome > 0 && request->status != LMNGR_OK ? raise_failure(request) : PyBool_FromLong(outcome);
}

static PyObject *request_envelope(struct request *request, void *Py_UNUSED(unused))
{
    if (!request->is_receive || !request->is_done || request->status != LMNGR_OK)
        return raise_error(LMNGR_ERR_STATE, "only a receive that has succeeded has an envelope; wait for one");
    return Py_BuildValue("iik", request->envelope.peer, request->envelope.tag, request->envelope.len);
}

/* A request that holds buffers is in flight, and so is not garbage. */
static int request_traverse(struct request *request, visitproc visit, void *arg)
{
    Py_VISIT(request->team);
    return 0;
}

static void request_dealloc(struct request *request)
{
    PyObject_GC_UnTrack(request);
    operand_release(&request->send);
    operand_release(&request->recv);
    free(request->message);
    Py_DECREF(request->team);
    PyObject_GC_Del(request);
}

PyTypeObject request_type = {
    TYPE_HEAD,
    .tp_name = "lmngr.Request",
    .tp_doc = "A collective or a message. It holds its buffers until it has finished, even if it is dropped.",
    .tp_basicsize = sizeof(struct request),
    .tp_flags = Py_TPFLAGS_HAVE_GC,
    .tp_traverse = (traverseproc)request_traverse,
    .tp_dealloc = (destructor)request_dealloc,
    .tp_methods = (PyMethodDef[]){{"wait", METHOD(request_wait), METH_VARARGS | METH_KEYWORDS,
                                   "wait($self, timeout=None, *, passive=False)\n--\n\n"
                                   "Returns whether it finished within so many seconds, and raises if it failed.\n"
                                   "A passive wait sleeps, and leaves a collective to the progress thread."},
                                  {0}},
    .tp_getset = (PyGetSetDef[]){{.name = "envelope",
                                  .get = (getter)request_envelope,
                                  .doc = "The rank, the tag and the length in bytes of what a receive matched."},
                                 {0}},
};

/* Nobody waits for a request that was dropped, so each new one looks at two old ones in turn. */
static void collect_dropped(struct team *team)
{
    for (int i = 0; i < 2 && !TAILQ_EMPTY(&team->in_flight); i++) {
        struct request *request = TAILQ_FIRST(&team->in_flight);
        TAILQ_REMOVE(&team->in_flight, request, link);
        TAILQ_INSERT_TAIL(&team->in_flight, request, link);
        if (Py_REFCNT(request) == 1) {
            Py_INCREF(request);
            advance(request, 0);
            Py_DECREF(request);
        }
    }
}

static struct request *request_new(struct team *team)
{
    if (!team_is_usable(team))
        return NULL;
    collect_dropped(team);
    struct request *request = (struct request *)request_type.tp_alloc(&request_type, 0);
    if (!request)
        return NULL;
    request->team = (struct team *)Py_NewRef(team);
    request->envelope.struct_size = sizeof request->envelope;
    pthread_condattr_t clock;
    pthread_condattr_init(&clock);
    pthread_condattr_setclock(&clock, CLOCK_MONOTONIC);
    pthread_cond_init(&request->finished, &clock);
    pthread_mutex_init(&request->lock, NULL);
    return request;
}

/* The caller of a blocking call has no request with which to go on waiting, and will reuse the buffers. */
static bool finish_blocking(struct request *request)
{
    if (wait_interruptibly(advance, request, LMNGR_WAIT_FOREVER) > 0)
        return true;
    if (!request->is_done)
        team_abort(request->team, "a signal interrupted its call");
    while (!advance(request, SIGNAL_CHECK_MS))
        continue;
    return false;
}

typedef lmngr_status starter(struct request *request, const void *arg);

static void start_and_drive(struct request *request, starter *start, const void *arg, bool blocking)
{
    lmngr_status status = start(request, arg);
    if (status < 0) {
        if (!request->is_done)
            record(request, status);
        if (request->handle)
            lmcoll_request_free(request->handle);
        request->handle = NULL;
    } else if (blocking) {
        drive(request, SIGNAL_CHECK_MS);
    }
}

static bool run(struct request *request, starter *start, const void *arg, bool blocking)
{
    if (!team_is_usable(request->team)) /* Another thread may have closed it while the operands were acquired. */
        return false;
    begin_driving(request);
    WITHOUT_GIL(start_and_drive(request, start, arg, blocking));
    end_driving(request);
    if (request->is_listed && !blocking)
        return true;
    if (request->is_listed && !finish_blocking(request))
        return false;
    return request->status == LMNGR_OK || raise_failure(request);
}

static lmngr_status start_collective(struct request *request, const void *args)
{
    if (!request->notifies)
        return lmcoll_post(request->team->handle, args, &request->handle);
    lmngr_status status = lmcoll_request_create(request->team->handle, args, &request->handle);
    if (status == LMNGR_OK)
        status = lmcoll_request_notify(request->handle, record, request);
    return status == LMNGR_OK ? lmcoll_request_start(request->handle) : status;
}

PyObject *request_collective(struct team *team, PyObject *args)
{
    struct collective_call call = {.op = "sum", .counts = Py_None, (size_t)team->rank, (size_t)team->size};
    int blocking;
    if (!PyArg_ParseTuple(args, "spOO|iszO", &call.name, &blocking, &call.send, &call.recv, &call.root, &call.op,
                          &call.dtype, &call.counts))
        return NULL;
    struct request *request = request_new(team);
    if (!request)
        return NULL;
    request->is_collective = true;
    request->notifies = !blocking;
    lmcoll_args collective;
    if (!collective_prepare(&call, &request->send, &request->recv, &collective) ||
        !run(request, start_collective, &collective, blocking))
        Py_CLEAR(request);
    return (PyObject *)request;
}

static lmngr_status start_message(struct request *request, const void *arg)
{
    const lmcoll_envelope *to = arg;
    const struct piece *data = &request->send.only;
    if (request->is_receive)
        return lmcoll_post_recv(request->team->handle, data->addr, data->len, to->peer, to->tag, &request->handle);
    return lmcoll_post_send(request->team->handle, data->addr, data->len, to->peer, to->tag, &request->handle);
}

PyObject *request_message(struct team *team, PyObject *args)
{
    lmcoll_envelope to;
    PyObject *data;
    int is_receive, blocking;
    if (!PyArg_ParseTuple(args, "ppOii", &is_receive, &blocking, &data, &to.peer, &to.tag))
        return NULL;
    struct request *request = request_new(team);
    if (!request)
        return NULL;
    request->is_receive = is_receive;
    if (!operand_acquire(&request->send, data, is_receive, 0) || !run(request, start_message, &to, blocking))
        Py_CLEAR(request);
    return (PyObject *)request;
}

/* Collectives finish in order, so none is worth waiting for once one has been given up. */
static struct request *next_to_drain(const struct team *team)
{
    struct request *found = NULL;
    for (struct request *request = TAILQ_FIRST(&team->in_flight); request; request = TAILQ_NEXT(request, link)) {
        if (!request->is_collective || request->is_done)
            continue;
        if (request->is_abandoned)
            return NULL;
        found = request;
    }
    return found;
}

static bool drain_collectives(const struct team *team)
{
    int outcome = 1;
    for (struct request *request; outcome > 0 && (request = next_to_drain(team));) {
        Py_INCREF(request);
        outcome = wait_interruptibly(advance, request, LMNGR_WAIT_FOREVER);
        Py_DECREF(request);
    }
    return outcome > 0;
}

bool request_end_all(struct team *team, bool drain)
{
    bool is_interrupted = drain && !drain_collectives(team), is_aborted = false;
    while (!TAILQ_EMPTY(&team->in_flight)) {
        struct request *request = (struct request *)Py_NewRef(TAILQ_FIRST(&team->in_flight));
        if (!advance(request, is_aborted ? SIGNAL_CHECK_MS : 0) && !is_aborted) {
            team_abort(team, "it closed the team with requests in flight");
            is_aborted = true;
        }
        Py_DECREF(request);
    }
    return !is_interrupted;
}
