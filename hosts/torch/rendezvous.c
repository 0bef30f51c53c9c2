/* It polls the store, whose own wait is deaf to Ctrl-C and cannot say who is missing. */
#include "hosts/torch/rendezvous.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

enum { FIRST_PAUSE_US = 200, MOST_NAMED = 16, PREFIX_BYTES = 64 };

static const char greetings[] = "lmngr/greeting";

/* `room` holds one value. */
static lmngr_status name_missing(const lmtorch_group_params *params, const char *prefix, void *room, size_t len,
                                 int64_t waited_ms)
{
    char names[16 * MOST_NAMED] = "";
    int missing = 0;
    for (int rank = 0; rank < params->size && missing <= MOST_NAMED; rank++) {
        lmngr_status status = params->store->get(params->store->arg, prefix, rank, 1, room, len);
        size_t used = strlen(names);
        if (status < 0)
            return status;
        if (status == LMNGR_PENDING && missing++ == MOST_NAMED)
            snprintf(names + used, sizeof names - used, " and more");
        else if (status == LMNGR_PENDING)
            snprintf(names + used, sizeof names - used, "%s%d", used ? ", " : "", rank);
    }
    if (missing == 0)
        return LMNGR_PENDING;
    return LMI_FAIL(LMNGR_ERR_TIMEOUT,
                    "rank %d of %d has waited %.1f s for rank%s %s to make the same group; raise the timeout if that "
                    "is normal",
                    params->rank, params->size, (double)waited_ms / 1e3, missing > 1 ? "s" : "", names);
}

/* One look for all ranks' values, and a pause if some are missing. */
static lmngr_status look(const lmtorch_group_params *params, const char *prefix, void *values, size_t len,
                         int64_t start_ms)
{
    lmngr_status status = params->store->get(params->store->arg, prefix, 0, params->size, values, len);
    if (status != LMNGR_PENDING)
        return status;
    int64_t waited_ms = lmtorch_now_ms() - start_ms;
    if (waited_ms > params->timeout_ms)
        return name_missing(params, prefix, values, len, waited_ms);
    if (params->is_interrupted())
        return LMTORCH_INTERRUPTED();
    usleep((useconds_t)lmi_min(FIRST_PAUSE_US + (size_t)waited_ms * 1000 / 8, (size_t)LMTORCH_INTERRUPT_MS * 1000));
    return LMNGR_PENDING;
}

static const char *prefix_of(char prefix[PREFIX_BYTES], uint64_t session, unsigned round)
{
    snprintf(prefix, PREFIX_BYTES, "lmngr/%016" PRIx64 "/%u", session, round);
    return prefix;
}

static lmngr_status allgather(struct lmtorch_rendezvous *meeting)
{
    const lmtorch_group_params *params = meeting->params;
    const lmtorch_store *store = params->store;
    char prefix[PREFIX_BYTES];
    prefix_of(prefix, meeting->session, ++meeting->rounds);
    lmngr_status status = store->set(store->arg, prefix, params->rank, meeting->send, meeting->len);
    int64_t start_ms = lmtorch_now_ms();
    if (status != LMNGR_OK)
        return status;
    while ((status = look(params, prefix, meeting->recv, meeting->len, start_ms)) == LMNGR_PENDING)
        continue;
    if (status != LMNGR_OK)
        return status;
    /* Every rank has read the round before this one. */
    return store->remove(store->arg, prefix_of(prefix, meeting->session, meeting->rounds - 1), params->rank);
}

/* The progress thread may call it too, but must not wait, and only the caller hears Ctrl-C. */
static lmngr_status allgather_test(void *arg, void *request)
{
    (void)request;
    struct lmtorch_rendezvous *meeting = arg;
    if (!pthread_equal(pthread_self(), meeting->caller))
        return LMNGR_PENDING;
    if (meeting->failure == LMNGR_OK && (meeting->failure = allgather(meeting)) != LMNGR_OK)
        snprintf(meeting->error, sizeof meeting->error, "%s", lmngr_last_error());
    return meeting->failure;
}

static lmngr_status allgather_start(void *arg, const void *send, void *recv, size_t len, void **request)
{
    struct lmtorch_rendezvous *meeting = *request = arg;
    meeting->send = send;
    meeting->recv = recv;
    meeting->len = len;
    return allgather_test(meeting, *request);
}

/* FNV-1a. */
uint64_t lmtorch_hash(const void *bytes, size_t len)
{
    uint64_t hash = UINT64_C(0xcbf29ce484222325);
    for (size_t i = 0; i < len; i++)
        hash = (hash ^ ((const unsigned char *)bytes)[i]) * UINT64_C(0x100000001b3);
    return hash | 1;
}

/* A store that outlives a restart still has the keys of the earlier attempt. So the session is a hash of all greetings,
 * and each rank sets a key under it. A rank finds all those keys only once all ranks have read the same greetings, and
 * one of the greetings is its own, which is new. */
static lmngr_status agree_on_session(struct lmtorch_rendezvous *meeting, struct lmtorch_greeting *all)
{
    const lmtorch_group_params *params = meeting->params;
    int64_t start_ms = lmtorch_now_ms();
    lmngr_status status;
    do {
        if ((status = look(params, greetings, all, sizeof *all, start_ms)) != LMNGR_OK)
            continue;
        uint64_t session = lmtorch_hash(all, (size_t)params->size * sizeof *all);
        char prefix[PREFIX_BYTES], nothing;
        prefix_of(prefix, session, 0);
        if (session != meeting->session)
            status = params->store->set(params->store->arg, prefix, params->rank, "", 0);
        meeting->session = session;
        if (status == LMNGR_OK)
            status = look(params, prefix, &nothing, 0, start_ms);
    } while (status == LMNGR_PENDING);
    return status;
}

lmngr_status lmtorch_meet(struct lmtorch_rendezvous *meeting, const lmtorch_group_params *params,
                          struct lmtorch_greeting *own, struct lmtorch_greeting *all)
{
    *meeting = (struct lmtorch_rendezvous){.params = params,
                                           .caller = pthread_self(),
                                           .bootstrap = {.struct_size = sizeof meeting->bootstrap,
                                                         .arg = meeting,
                                                         .allgather_start = allgather_start,
                                                         .allgather_test = allgather_test}};
    if (getentropy(&own->random, sizeof own->random) != 0)
        return LMI_FAIL(LMNGR_ERR_SYSTEM, "getrandom failed: %m; allow that system call");
    lmngr_status status = params->store->set(params->store->arg, greetings, params->rank, own, sizeof *own);
    return status == LMNGR_OK ? agree_on_session(meeting, all) : status;
}
