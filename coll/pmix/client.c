#include "coll/pmix/client.h"

#include "lmngr/core/error.h"
#include <dlfcn.h>
#include <pmix.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define FUNCTIONS(X) X(Init) X(Finalize) X(Put) X(Commit) X(Fence_nb) X(Get) X(Error_string)
#define DECLARE(name) __typeof__(PMIx_##name) *(name);

static struct {
    FUNCTIONS(DECLARE)
} pmix;

static struct {
    pid_t pid; /* 0 until it is connected */
    pmix_proc_t self, job;
    uint32_t size;
    char failure[LMI_ERROR_BYTES];
} client;

/* It is static because PMIx may finish a fence that a team has given up on. */
static struct {
    unsigned number;
    pmix_key_t key;
    pmix_info_t collect;
    char *recv;
    size_t len;
    bool is_pending;
    sem_t fenced; /* posted after `result` is written */
    pmix_status_t result;
} allgather;

/* ---- Allgathers ---- */

static lmngr_status fail(const char *call, pmix_status_t code)
{
    snprintf(client.failure, sizeof client.failure, "%s gave %s; see the launcher's messages", call,
             pmix.Error_string(code));
    return LMNGR_ERR_SYSTEM;
}

static void end_fence(pmix_status_t result, void *arg)
{
    (void)arg;
    allgather.result = result;
    sem_post(&allgather.fenced);
}

static lmngr_status start_allgather(void *arg, const void *send, void *recv, size_t len, void **request)
{
    (void)arg;
    *request = &allgather;
    /* Servers cache values, so no key is used twice. */
    snprintf(allgather.key, sizeof allgather.key, "lmngr.%u", allgather.number++);
    allgather.recv = recv;
    allgather.len = len;
    pmix_value_t value = {.type = PMIX_BYTE_OBJECT, .data.bo = {(char *)send, len}};
    pmix_status_t code = pmix.Put(PMIX_GLOBAL, allgather.key, &value);
    if (code != PMIX_SUCCESS)
        return fail("PMIx_Put", code);
    if ((code = pmix.Commit()) != PMIX_SUCCESS)
        return fail("PMIx_Commit", code);
    code = pmix.Fence_nb(&client.job, 1, &allgather.collect, 1, end_fence, NULL);
    if (code == PMIX_OPERATION_SUCCEEDED)
        end_fence(PMIX_SUCCESS, NULL);
    else if (code != PMIX_SUCCESS)
        return fail("PMIx_Fence_nb", code);
    allgather.is_pending = true;
    return LMNGR_PENDING;
}

static lmngr_status get_record(pmix_rank_t rank)
{
    pmix_proc_t peer = client.job;
    peer.rank = rank;
    pmix_value_t *value = NULL;
    pmix_status_t code = pmix.Get(&peer, allgather.key, NULL, 0, &value);
    if (code != PMIX_SUCCESS)
        return fail("PMIx_Get", code);
    bool is_bytes = value->type == PMIX_BYTE_OBJECT, fits = is_bytes && value->data.bo.size == allgather.len;
    if (fits)
        memcpy(allgather.recv + rank * allgather.len, value->data.bo.bytes, allgather.len);
    if (is_bytes)
        free(value->data.bo.bytes);
    free(value);
    return fits ? LMNGR_OK : fail("PMIx_Get", PMIX_ERR_TYPE_MISMATCH);
}

/* It naps, since the launcher's own processes need a core to finish the fence. */
static lmngr_status test_allgather(void *arg, void *request)
{
    enum { NAP_US = 100 };
    (void)arg;
    (void)request;
    if (sem_trywait(&allgather.fenced) != 0) {
        usleep(NAP_US);
        return LMNGR_PENDING;
    }
    allgather.is_pending = false;
    lmngr_status status = allgather.result == PMIX_SUCCESS ? LMNGR_OK : fail("PMIx_Fence_nb", allgather.result);
    for (pmix_rank_t rank = 0; rank < client.size && status == LMNGR_OK; rank++)
        status = get_record(rank);
    return status;
}

const char *coll_pmix_failure(void)
{
    return *client.failure ? client.failure : NULL;
}

/* ---- Connecting ---- */

static lmngr_status require_launcher(void)
{
    if (getenv("PMIX_NAMESPACE") && getenv("PMIX_RANK"))
        return LMNGR_OK;
    const char *cause = getenv("SLURM_STEP_ID") ? "srun was not asked for PMIx"
                        : getenv("PMI_RANK")    ? "this launcher, such as MPICH's mpirun, speaks only the older PMI"
                                                : "no launcher started this process";
    return LMI_FAIL(LMNGR_ERR_UNSUPPORTED,
                    "there is no PMIx server (PMIX_NAMESPACE or PMIX_RANK is unset): %s; start it with Open MPI's "
                    "mpirun, prterun or srun --mpi=pmix",
                    cause);
}

static bool find(void *library, const char *name, void *function)
{
    void *address = dlsym(library, name);
    memcpy(function, &address, sizeof address);
    return address != NULL;
}

#define FIND(name) &&find(library, "PMIx_" #name, &pmix.name)

static lmngr_status load(void)
{
    void *library = dlopen("libpmix.so.2", RTLD_NOW | RTLD_LOCAL);
    if (!library)
        library = dlopen(COLL_PMIX_LIBDIR "/libpmix.so.2", RTLD_NOW | RTLD_LOCAL);
    if (library FUNCTIONS(FIND))
        return LMNGR_OK;
    return LMI_FAIL(LMNGR_ERR_UNSUPPORTED, "%s; install PMIx (Debian's libpmix2), or put it in LD_LIBRARY_PATH",
                    dlerror());
}

/* Launchers take a process that ends without this for one that crashed. */
static void finalize_at_exit(void)
{
    if (client.pid == getpid())
        pmix.Finalize(NULL, 0);
}

static lmngr_status read_job_size(void)
{
    client.job = client.self;
    client.job.rank = PMIX_RANK_WILDCARD;
    pmix_value_t *value = NULL;
    pmix_status_t code = pmix.Get(&client.job, PMIX_JOB_SIZE, NULL, 0, &value);
    if (code != PMIX_SUCCESS)
        return LMI_FAIL(LMNGR_ERR_SYSTEM, "the launcher does not give the job's size (%s); use another",
                        pmix.Error_string(code));
    client.size = value->data.uint32;
    free(value);
    return LMNGR_OK;
}

static lmngr_status initialise(void)
{
    lmngr_status status = require_launcher();
    if (status == LMNGR_OK)
        status = load();
    if (status != LMNGR_OK)
        return status;
    pmix_status_t code = pmix.Init(&client.self, NULL, 0);
    if (code != PMIX_SUCCESS)
        return LMI_FAIL(LMNGR_ERR_SYSTEM,
                        "PMIx_Init gave %s; check that the launcher still runs, and that its PMIx suits this libpmix",
                        pmix.Error_string(code));
    if ((status = read_job_size()) != LMNGR_OK) {
        pmix.Finalize(NULL, 0);
        return status;
    }
    allgather.collect = (pmix_info_t){.key = PMIX_COLLECT_DATA, .value = {.type = PMIX_BOOL, .data.flag = true}};
    sem_init(&allgather.fenced, 0, 0);
    client.pid = getpid();
    atexit(finalize_at_exit);
    return LMNGR_OK;
}

lmngr_status coll_pmix_connect(int *rank, int *size, lmcoll_bootstrap *bootstrap)
{
    lmngr_status status = client.pid ? LMNGR_OK : initialise();
    if (status != LMNGR_OK)
        return status;
    if (client.pid != getpid())
        return LMI_FAIL(LMNGR_ERR_STATE, "a forked child is no rank of the job; make teams in its parent");
    if (allgather.is_pending || *client.failure)
        return LMI_FAIL(LMNGR_ERR_STATE, "an earlier team left the job's ranks out of step in PMIx; restart the job");
    *rank = (int)client.self.rank;
    *size = (int)client.size;
    *bootstrap = (lmcoll_bootstrap){sizeof *bootstrap, NULL, start_allgather, test_allgather};
    return LMNGR_OK;
}
