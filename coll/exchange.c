#include "coll/exchange.h"

#include "coll/request.h"
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The first thing that ranks exchange, so its form must be the same in every release. */
struct verdict {
    uint8_t layout, negated_status;
};

enum { REASON_BYTES = 384, REASON_PIECE = 64 };

lmngr_status coll_exchange_open(struct coll_exchange *exchange, const lmcoll_bootstrap *bootstrap, int rank, int size)
{
    if (size < 1 || rank < 0 || rank >= size)
        return LMI_FAIL(LMNGR_ERR_ARG, "rank %d is not in a team of %d; ranks count from 0", rank, size);
    lmngr_status status = lmi_read_struct(&exchange->host, sizeof exchange->host, bootstrap, "lmcoll_bootstrap");
    if (status != LMNGR_OK)
        return status;
    if (size > 1 && !exchange->host.allgather_start)
        return LMI_FAIL(LMNGR_ERR_ARG, "a team of %d ranks needs a bootstrap with allgather_start", size);
    exchange->rank = rank;
    exchange->size = size;
    exchange->records = exchange->small;
    exchange->room = sizeof exchange->small / (size_t)size;
    exchange->broken = false;
    return coll_exchange_reserve(exchange, sizeof(struct verdict));
}

void coll_exchange_close(struct coll_exchange *exchange)
{
    if (exchange->records != exchange->small)
        free(exchange->records);
}

lmngr_status coll_exchange_reserve(struct coll_exchange *exchange, size_t len)
{
    if (len <= exchange->room)
        return LMNGR_OK;
    char *records = malloc(len * (size_t)exchange->size);
    if (!records)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for %zu bytes from each of %d ranks; free some", len,
                        exchange->size);
    coll_exchange_close(exchange);
    exchange->records = records;
    exchange->room = len;
    return LMNGR_OK;
}

lmngr_status coll_gather(struct coll_exchange *exchange, const void *record, size_t len)
{
    if (exchange->size == 1) {
        memcpy(exchange->records, record, len);
        return LMNGR_OK;
    }
    const lmcoll_bootstrap *host = &exchange->host;
    void *request = NULL;
    lmngr_status status = host->allgather_start(host->arg, record, exchange->records, len, &request);
    for (unsigned polls = 1; status == LMNGR_PENDING && host->allgather_test; polls++) {
        status = host->allgather_test(host->arg, request);
        if (!coll_advance_others(NULL) && polls % 16 == 0)
            sched_yield();
    }
    if (status == LMNGR_OK)
        return LMNGR_OK;
    exchange->broken = true;
    if (status > 0)
        return LMI_FAIL(LMNGR_ERR_ARG, "the bootstrap's allgather is pending; give it an allgather_test");
    return LMI_FAIL(status, "the bootstrap's allgather gave %s; see the host's own messages",
                    lmngr_status_name(status));
}

/* In pieces, of a length for which every rank is sure to have room. */
static lmngr_status share_reason(struct coll_exchange *exchange, int culprit, lmngr_status status, const char *own)
{
    size_t piece =
        lmi_min(lmi_max(sizeof exchange->small / (size_t)exchange->size, sizeof(struct verdict)), REASON_PIECE);
    char reason[REASON_BYTES + REASON_PIECE] = "";
    for (size_t len = 0; len < REASON_BYTES && strlen(reason) == len; len += piece) {
        lmngr_status gathered = coll_gather(exchange, own + len, piece);
        if (gathered != LMNGR_OK)
            return gathered;
        memcpy(reason + len, exchange->records + (size_t)culprit * piece, piece);
        reason[REASON_BYTES] = '\0';
    }
    return exchange->size == 1 ? LMI_FAIL(status, "%s", reason) : LMI_FAIL(status, "rank %d: %s", culprit, reason);
}

lmngr_status coll_agree(struct coll_exchange *exchange, lmngr_status own)
{
    if (exchange->broken)
        return own;
    char reason[REASON_BYTES + REASON_PIECE] = "";
    snprintf(reason, REASON_BYTES, "%s", own == LMNGR_OK ? "" : lmngr_last_error());
    struct verdict verdict = {COLL_LAYOUT, (uint8_t)-own};
    lmngr_status status = coll_gather(exchange, &verdict, sizeof verdict);
    if (status != LMNGR_OK)
        return status;
    const struct verdict *verdicts = (const struct verdict *)exchange->records;
    for (int rank = 1; rank < exchange->size; rank++)
        if (verdicts[rank].layout != verdicts[0].layout)
            return LMI_FAIL(LMNGR_ERR_MISMATCH,
                            "rank %d has library layout %u, rank 0 has %u; run one release of lmngr on all ranks", rank,
                            verdicts[rank].layout, verdicts[0].layout);
    for (int rank = 0; rank < exchange->size; rank++)
        if (verdicts[rank].negated_status != 0)
            return share_reason(exchange, rank, (lmngr_status)-verdicts[rank].negated_status, reason);
    return own;
}
