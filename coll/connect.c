#include "coll/connect.h"

#include "coll/request.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>

/* In order of preference. */
static const struct network {
    size_t bit;
    const char *name;
    const lmcoll_module *transport; /* NULL if it is not in this build */
} networks[] = {
#ifdef BCOL_HAS_VERBS
    {COLL_VERBS, "verbs", &bcol_verbs},
#else
    {COLL_VERBS, "verbs", NULL},
#endif
    {COLL_P2P, "p2p", &bcol_p2p},
#ifdef BCOL_HAS_OFI
    {8, "ofi", &bcol_ofi},
#endif
};

/* Keeps the last error for the report. */
static void note_loss(struct coll_context *context, const char *what)
{
    size_t used = strlen(context->notes);
    snprintf(context->notes + used, sizeof context->notes - used, "no %s: %s\n", what, lmngr_last_error());
}

static void note_guessed_node(struct coll_context *context)
{
    for (int rank = 0; rank < context->size; rank++) {
        if (context->locations[rank].is_guess) {
            lmi_set_error("rank %d cannot read /proc, and may seem to be on another node; mount it", rank);
            note_loss(context, "certainty about nodes");
            return;
        }
    }
}

static int count_ranks_on(const struct coll_context *context, uint64_t node)
{
    int count = 0;
    for (int rank = 0; rank < context->size; rank++)
        count += context->locations[rank].node == node;
    return count;
}

static lmngr_status open_shm(struct coll_context *context, struct bcol_shm_address *address)
{
    uint64_t node = context->locations[context->rank].node;
    int count = count_ranks_on(context, node);
    if (count < 2)
        return LMNGR_OK;
    int *ranks = malloc((size_t)count * sizeof *ranks);
    if (!ranks)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a list of %d ranks; free some", count);
    for (int rank = 0, found = 0; found < count; rank++)
        if (context->locations[rank].node == node)
            ranks[found++] = rank;
    if (context->settings.allow_ptrace)
        prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY, 0, 0, 0);
    lmngr_status status = bcol_shm_open(context->pool, ranks, count, context->rank, address, &context->shm);
    free(ranks);
    return status;
}

static void note_shm_losses(struct coll_context *context, struct coll_exchange *exchange)
{
    if (coll_agree(exchange, context->shm ? bcol_shm_check_blocks(context->shm) : LMNGR_OK) != LMNGR_OK)
        note_loss(context, "staging through the pool");
    if (context->settings.shm_copy != COLL_COPY_STAGED &&
        coll_agree(exchange, context->shm ? bcol_shm_check_single_copy(context->shm) : LMNGR_OK) != LMNGR_OK)
        note_loss(context, "single copy");
}

static lmngr_status connect_shm(struct coll_context *context, struct coll_exchange *exchange)
{
    struct bcol_shm_address address = {0};
    lmngr_status status = coll_exchange_reserve(exchange, sizeof address);
    if (status == LMNGR_OK)
        status = open_shm(context, &address);
    status = coll_agree(exchange, status);
    if (status != LMNGR_OK)
        return status;
    status = coll_gather(exchange, &address, sizeof address);
    if (status == LMNGR_OK && context->shm)
        status = bcol_shm_join(context->shm, (const struct bcol_shm_address *)(const void *)exchange->records);
    status = coll_agree(exchange, status);
    if (status == LMNGR_OK)
        note_shm_losses(context, exchange);
    return status;
}

static lmngr_status open_network(struct coll_context *context, const lmcoll_module *transport, char **address)
{
    *address = calloc(1, transport->address_len + 1);
    if (!*address)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for an address; free some");
    lmcoll_place *places = context->places ? context->places : calloc((size_t)context->size, sizeof *places);
    if (!(context->places = places))
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for an address; free some");
    int nodes = 0;
    for (int rank = 0; rank < context->size; rank++) {
        int other = rank - 1;
        while (other >= 0 && context->locations[other].node != context->locations[rank].node)
            other--;
        places[rank].node = other < 0 ? nodes++ : places[other].node;
        places[rank].local_rank = other < 0 ? 0 : places[other].local_rank + 1;
        memcpy(places[rank].domains, context->locations[rank].domains, sizeof places->domains);
    }
    bool has_p2p = context->p2p.send && (context->settings.transports & COLL_P2P);
    const lmcoll_setup setup = {context->rank,  context->size, nodes,
                                places,         context->pool, has_p2p ? &context->p2p : NULL,
                                context->flags, transport->arg};
    return transport->open(&setup, *address, &context->network);
}

static lmngr_status connect_network(struct coll_context *context, struct coll_exchange *exchange,
                                    const lmcoll_module *transport)
{
    char *address = NULL;
    lmngr_status status = transport ? coll_exchange_reserve(exchange, transport->address_len)
                                    : LMI_FAIL(LMNGR_ERR_UNSUPPORTED, "lmngr was built without it");
    if (status == LMNGR_OK)
        status = open_network(context, transport, &address);
    status = coll_agree(exchange, status);
    if (transport && status == LMNGR_OK) {
        if (transport->address_len > 0)
            status = coll_gather(exchange, address, transport->address_len);
        while (status == LMNGR_OK && transport->join &&
               (status = transport->join(context->network, exchange->records)) == LMNGR_PENDING)
            status = LMNGR_OK;
        status = coll_agree(exchange, status);
    }
    free(address);
    return status;
}

static void close_shm(struct coll_context *context)
{
    if (context->shm)
        bcol_shm_close(context->shm);
    context->shm = NULL;
}

static void close_network(struct coll_context *context)
{
    if (context->network)
        context->network->module->close(context->network);
    context->network = NULL;
}

/* A bad option is the user's to mend, and without the bootstrap nothing more can be agreed. */
static bool is_fatal(const struct coll_exchange *exchange, lmngr_status status)
{
    return exchange->broken || status == LMNGR_ERR_ARG;
}

static lmngr_status no_transport(const struct coll_context *context)
{
    char reasons[LMI_ERROR_BYTES];
    size_t len = 0;
    for (const char *letter = context->notes; *letter && len + 3 < sizeof reasons; letter++) {
        if (*letter == '\n')
            len += (size_t)sprintf(reasons + len, "; ");
        else
            reasons[len++] = *letter;
    }
    return LMI_FAIL(LMNGR_ERR_UNSUPPORTED,
                    "no transport joins all %d ranks: %.*sLMNGR_TRANSPORTS must allow one that works", context->size,
                    (int)len, reasons);
}

lmngr_status coll_connect(struct coll_context *context, struct coll_exchange *exchange)
{
    if (context->size == 1)
        return LMNGR_OK;
    bool has_shm = context->settings.transports & COLL_SHM;
    lmngr_status status = has_shm ? connect_shm(context, exchange) : LMNGR_OK;
    if (is_fatal(exchange, status))
        return status == LMNGR_OK ? LMNGR_ERR_SYSTEM : status;
    if (status != LMNGR_OK)
        note_loss(context, "shm");
    if (status != LMNGR_OK || !has_shm) {
        close_shm(context);
        for (int rank = 0; rank < context->size; rank++)
            context->locations[rank].node = (uint64_t)rank;
    }
    if (count_ranks_on(context, context->locations[0].node) == context->size)
        return LMNGR_OK;

    note_guessed_node(context);
    for (const struct network *network = networks; network < networks + LMI_COUNT(networks); network++) {
        if (!(context->settings.transports & network->bit))
            continue;
        status = connect_network(context, exchange, network->transport);
        if (status == LMNGR_OK || is_fatal(exchange, status))
            return status;
        note_loss(context, network->name);
        close_network(context);
    }
    return no_transport(context);
}

void coll_disconnect(struct coll_context *context)
{
    while (context->shm && !bcol_shm_drained(context->shm)) {
        if (context->progress)
            context->progress(context->progress_arg);
        if (!coll_advance_others(NULL))
            nanosleep(&(struct timespec){.tv_nsec = 500000}, NULL);
    }
    while (context->network && context->network->module->drained &&
           !context->network->module->drained(context->network))
        continue;
    close_network(context);
    close_shm(context);
}
