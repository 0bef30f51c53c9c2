/* The monitored barrier. Every rank reports to rank 0, which then answers each.
 *
 * The errors start with Gloo's words, since programs and PyTorch's own tests look for those. */
#include "hosts/torch/group.h"
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* "lmng" in ASCII, which a program is unlikely to use for its own messages. */
enum { TAG = 0x6c6d6e67, LONGEST_LIST = 200 };

struct barrier {
    lmtorch_group *group;
    int64_t start_ms, timeout_ms;
    bool is_interrupted;
    lmcoll_request **requests; /* a receive and a send for each rank; NULL where none was started */
};

static lmngr_status await(struct barrier *barrier, lmcoll_request *request)
{
    lmngr_status status = lmcoll_request_test(request);
    while (status == LMNGR_PENDING) {
        int64_t left_ms = barrier->timeout_ms - (lmtorch_now_ms() - barrier->start_ms);
        if (left_ms <= 0)
            return LMI_FAIL(LMNGR_ERR_TIMEOUT, "raise the timeout if that is normal");
        status = lmcoll_request_wait_for(request, lmi_min((size_t)left_ms, LMTORCH_INTERRUPT_MS));
        if (status == LMNGR_PENDING && (barrier->is_interrupted = barrier->group->is_interrupted()))
            return LMTORCH_INTERRUPTED();
    }
    return status;
}

static lmngr_status start(struct barrier *barrier, int peer, bool sends, lmcoll_request **started)
{
    lmcoll_team *team = barrier->group->team;
    lmcoll_request **request = &barrier->requests[2 * (size_t)peer + sends];
    lmngr_status status = sends ? lmcoll_post_send(team, NULL, 0, peer, TAG, request)
                                : lmcoll_post_recv(team, NULL, 0, peer, TAG, request);
    *started = *request;
    return status;
}

static lmngr_status exchange(struct barrier *barrier, int peer, bool sends)
{
    lmcoll_request *request;
    lmngr_status status = start(barrier, peer, sends, &request);
    return status == LMNGR_OK ? await(barrier, request) : status;
}

/* A rank may come long before rank 0, whose timeout has not begun then. */
static void allow_for_the_others(struct barrier *barrier)
{
    barrier->start_ms = lmtorch_now_ms();
    if (barrier->timeout_ms < barrier->group->timeout_ms)
        barrier->timeout_ms = barrier->group->timeout_ms;
}

static lmngr_status follow(struct barrier *barrier)
{
    allow_for_the_others(barrier);
    lmngr_status status = exchange(barrier, 0, true);
    if (status == LMNGR_OK && (status = exchange(barrier, 0, false)) == LMNGR_OK)
        return LMNGR_OK;
    return LMI_FAIL(status,
                    "Rank %d successfully reached monitoredBarrier, but received errors while waiting for send/recv "
                    "from rank 0: %s",
                    barrier->group->rank, lmngr_last_error());
}

static lmngr_status hear_from_all(struct barrier *barrier, bool names_all)
{
    int size = barrier->group->size;
    lmngr_status failure = LMNGR_OK;
    lmcoll_request *request;
    for (int rank = 1; rank < size; rank++)
        if ((failure = start(barrier, rank, false, &request)) != LMNGR_OK)
            return failure;
    char missing[LONGEST_LIST + 32] = "";
    for (int rank = 1; rank < size && !barrier->is_interrupted && (names_all || !*missing); rank++) {
        lmngr_status status = await(barrier, barrier->requests[2 * (size_t)rank]);
        size_t used = strlen(missing);
        if (status == LMNGR_OK)
            continue;
        failure = status;
        if (used > LONGEST_LIST) {
            snprintf(missing + used, sizeof missing - used, " and more");
            break;
        }
        snprintf(missing + used, sizeof missing - used, "%s%d", used ? ", " : "", rank);
    }
    if (failure == LMNGR_OK)
        return LMNGR_OK;
    return LMI_FAIL(failure, "Rank%s %s failed to pass monitoredBarrier in %" PRId64 " ms; %s", names_all ? "s" : "",
                    missing, barrier->timeout_ms, lmngr_last_error());
}

static lmngr_status lead(struct barrier *barrier, bool names_all)
{
    if (barrier->timeout_ms == 0 && barrier->group->size > 1)
        return LMI_FAIL(LMNGR_ERR_TIMEOUT, "Rank 0 timed out in monitoredBarrier after 0 ms; give it longer");
    lmngr_status status = hear_from_all(barrier, names_all);
    allow_for_the_others(barrier);
    for (int rank = 1; rank < barrier->group->size && status == LMNGR_OK; rank++)
        status = exchange(barrier, rank, true);
    return status;
}

lmngr_status lmtorch_monitored_barrier(lmtorch_group *group, int64_t timeout_ms, bool names_all)
{
    lmngr_status status = lmtorch_hold_team(group);
    if (status != LMNGR_OK)
        return status;
    size_t count = 2 * (size_t)(group->rank == 0 ? group->size : 1);
    struct barrier barrier = {.group = group,
                              .start_ms = lmtorch_now_ms(),
                              .timeout_ms = timeout_ms < 0 ? group->timeout_ms : timeout_ms,
                              .requests = calloc(count, sizeof(void *))};
    if (!barrier.requests) {
        lmtorch_drop_team(group);
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a barrier; free some");
    }
    status = group->rank == 0 ? lead(&barrier, names_all) : follow(&barrier);
    char error[LMI_ERROR_BYTES];
    snprintf(error, sizeof error, "%s", lmngr_last_error());
    if (status == LMNGR_OK)
        lmtorch_count(LMCOLL_BARRIER);
    else
        lmcoll_team_abort(group->team, error);
    for (size_t i = 0; i < count; i++) {
        if (barrier.requests[i]) {
            lmcoll_request_wait(barrier.requests[i]);
            lmcoll_request_free(barrier.requests[i]);
        }
    }
    free(barrier.requests);
    lmtorch_drop_team(group);
    return status == LMNGR_OK ? LMNGR_OK : LMI_FAIL(status, "%s", error);
}
