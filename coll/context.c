#include "coll/context.h"

#include "coll/connect.h"
#include "coll/hash.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Ranks must share these options, or they would take different paths. */
static const char *const shared_names[] = {"LMNGR_REPRODUCIBLE", "LMNGR_CHECK", "LMNGR_RADIX", "LMNGR_SHM_COPY",
                                           "LMNGR_ALGORITHM"};

struct hello {
    struct coll_location location;
    struct coll_cpus cpus;
    int32_t rank;
    uint64_t block_size;
    uint32_t transports;
    uint32_t shared[LMI_COUNT(shared_names)];
};

static lmngr_status read_p2p(struct coll_context *context, const lmcoll_p2p *p2p)
{
    lmngr_status status = lmi_read_struct(&context->p2p, sizeof context->p2p, p2p, "lmcoll_p2p");
    if (status == LMNGR_OK && p2p && !(context->p2p.send && context->p2p.recv && context->p2p.test))
        return LMI_FAIL(LMNGR_ERR_ARG, "lmcoll_p2p lacks a callback; give it send, recv and test");
    return status;
}

static lmngr_status open_pool(struct coll_context *context, lmngr_pool *callers)
{
    context->pool = callers;
    /* No peer needs remote rights over it. */
    const lmngr_params params = {.struct_size = sizeof params, .access = LMNGR_ACCESS_READ | LMNGR_ACCESS_WRITE};
    lmngr_status status = callers ? LMNGR_OK : lmngr_create(&params, &context->pool);
    context->owns_pool = !callers && status == LMNGR_OK;
    if (status == LMNGR_OK)
        status = lmngr_init(context->pool);
    lmngr_pool_info info = {.struct_size = sizeof info};
    if (status == LMNGR_OK)
        status = lmngr_query(context->pool, &info);
    context->block_size = info.block_size;
    return status;
}

static void introduce(const struct coll_context *context, struct hello *hello)
{
    const struct coll_settings *settings = &context->settings;
    const uint32_t shared[LMI_COUNT(shared_names)] = {
        (uint32_t)settings->reproducible, (uint32_t)settings->check, (uint32_t)settings->radix,
        (uint32_t)settings->shm_copy, (uint32_t)coll_hash(COLL_HASH_START, settings->forced, sizeof settings->forced)};
    memcpy(hello->shared, shared, sizeof shared);
    hello->rank = context->rank;
    hello->block_size = context->block_size;
    hello->transports = (uint32_t)settings->transports;
}

/* All that a rank can do before it has heard from the others. */
static lmngr_status prepare(struct coll_context *context, const lmcoll_team_params *params, struct hello *hello)
{
    pthread_mutex_init(&context->lock, NULL);
    atomic_init(&context->teams, 1);
    context->rank = params->rank;
    context->size = params->size;
    context->flags = params->flags;
    context->progress = params->progress;
    context->progress_arg = params->progress_arg;
    context->locations = malloc((size_t)params->size * sizeof *context->locations);
    if (!context->locations)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a table of %d ranks; free some", params->size);
    lmngr_status status = coll_read_settings(&context->settings);
    if (status == LMNGR_OK)
        status = read_p2p(context, params->p2p);
    if (status == LMNGR_OK)
        status = coll_locate(params->node_id, params->cpus, &hello->location, &hello->cpus);
    if (status == LMNGR_OK)
        status = open_pool(context, params->pool);
    if (status != LMNGR_OK)
        return status;
    if (params->timeout_ms)
        context->settings.timeout_ms = params->timeout_ms;
    context->kernels = bcol_kernels((enum bcol_simd)context->settings.simd);
    introduce(context, hello);
    return LMNGR_OK;
}

static lmngr_status compare(const struct hello *hello, int rank, const struct hello *first)
{
    if (hello->rank != rank)
        return LMI_FAIL(LMNGR_ERR_MISMATCH, "the bootstrap's rank %d says that it is rank %d; number them alike", rank,
                        hello->rank);
    if (hello->block_size != first->block_size)
        return LMI_FAIL(LMNGR_ERR_MISMATCH,
                        "rank %d has blocks of %zu bytes, rank 0 of %zu; give all ranks one block size "
                        "(LMNGR_BLOCK_SIZE or lmngr_tune)",
                        rank, (size_t)hello->block_size, (size_t)first->block_size);
    for (size_t i = 0; i < LMI_COUNT(shared_names); i++)
        if (hello->shared[i] != first->shared[i])
            return LMI_FAIL(LMNGR_ERR_MISMATCH, "rank %d and rank 0 differ in %s; set it alike on all ranks", rank,
                            shared_names[i]);
    return LMNGR_OK;
}

static bool is_crowded(const struct hello *hellos, int size, const struct coll_cpus *own)
{
    size_t on_machine = 0, on_own_cpus = 0;
    for (const struct hello *hello = hellos; hello < hellos + size; hello++) {
        if (hello->cpus.machine != own->machine)
            continue;
        on_machine++;
        on_own_cpus += hello->cpus.first >= own->first && hello->cpus.last <= own->last;
    }
    return on_own_cpus > own->count || on_machine > coll_cpu_quota();
}

static lmngr_status meet(struct coll_context *context, struct coll_exchange *exchange, const struct hello *own)
{
    lmngr_status status = coll_gather(exchange, own, sizeof *own);
    const struct hello *hellos = (const struct hello *)(const void *)exchange->records;
    for (int rank = 0; rank < context->size && status == LMNGR_OK; rank++) {
        status = compare(&hellos[rank], rank, &hellos[0]);
        context->locations[rank] = hellos[rank].location;
        context->settings.transports &= hellos[rank].transports;
    }
    if (status == LMNGR_OK)
        context->crowded = is_crowded(hellos, context->size, &own->cpus);
    return status;
}

lmngr_status coll_context_create(const lmcoll_team_params *params, struct coll_exchange *exchange,
                                 struct coll_context **created)
{
    struct coll_context *context = calloc(1, sizeof *context);
    if (!context)
        return coll_agree(exchange, LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a team; free some"));
    struct hello hello;
    memset(&hello, 0, sizeof hello);
    lmngr_status status = prepare(context, params, &hello);
    if (status == LMNGR_OK)
        status = coll_exchange_reserve(exchange, sizeof hello);
    status = coll_agree(exchange, status);
    if (status == LMNGR_OK)
        status = meet(context, exchange, &hello);
    if (status == LMNGR_OK)
        status = coll_connect(context, exchange);
    if (status == LMNGR_OK)
        *created = context;
    else
        coll_context_drop(context);
    return status;
}

void coll_context_hold(struct coll_context *context)
{
    atomic_fetch_add_explicit(&context->teams, 1, memory_order_relaxed);
}

void coll_context_drop(struct coll_context *context)
{
    if (atomic_fetch_sub_explicit(&context->teams, 1, memory_order_acq_rel) != 1)
        return;
    /* It may be the end of a failed creation, whose reason must outlast the cleaning up. */
    char reason[LMI_ERROR_BYTES];
    snprintf(reason, sizeof reason, "%s", lmngr_last_error());
    coll_disconnect(context);
    if (context->owns_pool)
        lmngr_destroy(context->pool);
    free(atomic_load(&context->idle_scratch));
    free(context->places);
    free(context->locations);
    pthread_mutex_destroy(&context->lock);
    free(context);
    lmi_set_error("%s", reason);
}

lmngr_status coll_take_port_id(struct coll_context *context, uint32_t *id)
{
    pthread_mutex_lock(&context->lock);
    size_t word = 0;
    while (word < LMI_COUNT(context->taken_indices) && context->taken_indices[word] == UINT64_MAX)
        word++;
    bool found = word < LMI_COUNT(context->taken_indices);
    if (found) {
        unsigned bit = (unsigned)__builtin_ctzll(~context->taken_indices[word]);
        context->taken_indices[word] |= UINT64_C(1) << bit;
        *id = ++context->generation << LMCOLL_PORT_INDEX_BITS | (uint32_t)(word * 64 + bit);
    }
    pthread_mutex_unlock(&context->lock);
    return found ? LMNGR_OK
                 : LMI_FAIL(LMNGR_ERR_LIMIT, "a rank can use the network in %d teams at once; destroy some",
                            COLL_PORT_INDICES);
}

void coll_return_port_id(struct coll_context *context, uint32_t id)
{
    uint32_t index = id % COLL_PORT_INDICES;
    pthread_mutex_lock(&context->lock);
    context->taken_indices[index / 64] &= ~(UINT64_C(1) << index % 64);
    pthread_mutex_unlock(&context->lock);
}
