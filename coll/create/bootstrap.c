#include "coll/create/bootstrap.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The first thing that ranks exchange, so its form must be the same in every release. */
struct verdict {
    uint8_t layout, negated_status;
};

static size_t small_room(const struct coll_bootstrap *bootstrap)
{
    return sizeof bootstrap->small / ((size_t)bootstrap->size + 1);
}

lmngr_status coll_bootstrap_open(struct coll_bootstrap *bootstrap, const lmcoll_bootstrap *host, int size)
{
    *bootstrap = (struct coll_bootstrap){.size = size, .records = bootstrap->small};
    bootstrap->room = small_room(bootstrap);
    lmngr_status status = lmi_read_struct(&bootstrap->host, sizeof bootstrap->host, host, "lmcoll_bootstrap");
    if (status == LMNGR_OK && size > 1 && !bootstrap->host.allgather_start)
        return LMI_FAIL(LMNGR_ERR_ARG, "a team of %d ranks needs a bootstrap with allgather_start", size);
    return status;
}

void coll_bootstrap_close(struct coll_bootstrap *bootstrap)
{
    if (bootstrap->owns_records && !coll_bootstrap_is_busy(bootstrap))
        free(bootstrap->records);
}

lmngr_status coll_bootstrap_reserve(struct coll_bootstrap *bootstrap, size_t len)
{
    len = lmi_align_up(lmi_max(len, COLL_REASON_PIECE), _Alignof(max_align_t));
    if (bootstrap->owns_records && len <= bootstrap->room)
        return LMNGR_OK;
    char *records = calloc((size_t)bootstrap->size + 1, len);
    if (!records)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for %zu bytes from each of %d ranks; free some", len,
                        bootstrap->size);
    coll_bootstrap_close(bootstrap);
    bootstrap->records = records;
    bootstrap->room = len;
    bootstrap->owns_records = true;
    return LMNGR_OK;
}

bool coll_bootstrap_can_agree(const struct coll_bootstrap *bootstrap)
{
    return bootstrap->room >= sizeof(struct verdict);
}

void *coll_bootstrap_record(struct coll_bootstrap *bootstrap)
{
    return bootstrap->records + (size_t)bootstrap->size * bootstrap->room;
}

static void start_gather(struct coll_bootstrap *bootstrap, size_t len)
{
    const lmcoll_bootstrap *host = &bootstrap->host;
    const void *record = coll_bootstrap_record(bootstrap);
    bootstrap->request = NULL;
    bootstrap->status = LMNGR_OK;
    if (bootstrap->size == 1)
        memcpy(bootstrap->records, record, len);
    else if (len > 0)
        bootstrap->status = host->allgather_start(host->arg, record, bootstrap->records, len, &bootstrap->request);
}

void coll_bootstrap_gather(struct coll_bootstrap *bootstrap, size_t len)
{
    bootstrap->phase = COLL_GATHERING;
    start_gather(bootstrap, len);
}

void coll_bootstrap_agree(struct coll_bootstrap *bootstrap, lmngr_status own)
{
    memset(bootstrap->reason, 0, sizeof bootstrap->reason);
    snprintf(bootstrap->reason, COLL_REASON_BYTES, "%s", own == LMNGR_OK ? "" : lmngr_last_error());
    memcpy(coll_bootstrap_record(bootstrap), &(struct verdict){COLL_LAYOUT, (uint8_t)-own}, sizeof(struct verdict));
    bootstrap->phase = COLL_AGREEING;
    start_gather(bootstrap, sizeof(struct verdict));
}

/* A reason goes in pieces, of a length for which every rank is sure to have room. */
static size_t piece_len(const struct coll_bootstrap *bootstrap)
{
    return small_room(bootstrap) < sizeof(struct verdict) ? COLL_REASON_PIECE
                                                          : lmi_min(small_room(bootstrap), COLL_REASON_PIECE);
}

static lmngr_status share_piece(struct coll_bootstrap *bootstrap)
{
    bootstrap->phase = COLL_SHARING_REASON;
    memcpy(coll_bootstrap_record(bootstrap), bootstrap->reason + bootstrap->shared, piece_len(bootstrap));
    start_gather(bootstrap, piece_len(bootstrap));
    return LMNGR_PENDING;
}

static lmngr_status take_piece(struct coll_bootstrap *bootstrap)
{
    size_t len = piece_len(bootstrap);
    char *piece =
        memcpy(bootstrap->reason + bootstrap->shared, bootstrap->records + (size_t)bootstrap->culprit * len, len);
    bootstrap->shared += len;
    if (bootstrap->shared < COLL_REASON_BYTES && !memchr(piece, '\0', len))
        return share_piece(bootstrap);
    bootstrap->reason[COLL_REASON_BYTES] = '\0';
    return bootstrap->size == 1 ? LMI_FAIL(bootstrap->verdict, "%s", bootstrap->reason)
                                : LMI_FAIL(bootstrap->verdict, "rank %d: %s", bootstrap->culprit, bootstrap->reason);
}

static lmngr_status read_verdicts(struct coll_bootstrap *bootstrap)
{
    const struct verdict *verdicts = (const struct verdict *)bootstrap->records;
    for (int rank = 1; rank < bootstrap->size; rank++)
        if (verdicts[rank].layout != verdicts[0].layout)
            return LMI_FAIL(LMNGR_ERR_MISMATCH,
                            "rank %d has library layout %u, rank 0 has %u; run one release of lmngr on all ranks", rank,
                            verdicts[rank].layout, verdicts[0].layout);
    for (bootstrap->culprit = 0; bootstrap->culprit < bootstrap->size; bootstrap->culprit++) {
        bootstrap->verdict = (lmngr_status)-verdicts[bootstrap->culprit].negated_status;
        bootstrap->shared = 0;
        if (bootstrap->verdict != LMNGR_OK)
            return share_piece(bootstrap);
    }
    return LMNGR_OK;
}

static lmngr_status host_failed(struct coll_bootstrap *bootstrap)
{
    bootstrap->broken = true;
    if (bootstrap->status > 0)
        return LMI_FAIL(LMNGR_ERR_ARG, "the bootstrap's allgather is pending; give it an allgather_test");
    return LMI_FAIL(bootstrap->status, "the bootstrap's allgather gave %s; see the host's own messages",
                    lmngr_status_name(bootstrap->status));
}

lmngr_status coll_bootstrap_test(struct coll_bootstrap *bootstrap)
{
    const lmcoll_bootstrap *host = &bootstrap->host;
    lmngr_status outcome = LMNGR_PENDING;
    while (outcome == LMNGR_PENDING) {
        if (bootstrap->status == LMNGR_PENDING && host->allgather_test &&
            (bootstrap->status = host->allgather_test(host->arg, bootstrap->request)) == LMNGR_PENDING)
            return LMNGR_PENDING;
        if (bootstrap->status != LMNGR_OK) {
            outcome = host_failed(bootstrap);
            bootstrap->status = outcome;
        } else {
            outcome = bootstrap->phase == COLL_GATHERING  ? LMNGR_OK
                      : bootstrap->phase == COLL_AGREEING ? read_verdicts(bootstrap)
                                                          : take_piece(bootstrap);
        }
    }
    bootstrap->phase = COLL_GATHERING;
    return outcome;
}
