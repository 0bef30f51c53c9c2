/* A first team's ranks meet, and bring up the modules that all of them can use: one whose messages join a node's
 * ranks, one whose messages join the nodes, and any that offer whole operations. */
#include "coll/create/creation.h"

#include "coll/create/location.h"
#include "coll/team/hash.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { P2P_BIT = 4 };

/* Ranks must share these, or they would take different paths. */
static const char *const shared_names[] = {"LMNGR_REPRODUCIBLE", "LMNGR_CHECK",     "LMNGR_RADIX",
                                           "LMNGR_SHM_COPY",     "LMNGR_ALGORITHM", "LMCOLL_TEAM_TAGGED"};

struct hello {
    struct coll_location location;
    struct coll_cpus cpus;
    int32_t rank;
    uint32_t transports;
    uint64_t block_size;
    uint32_t shared[LMI_COUNT(shared_names)];
    uint32_t modules[BCOL_MOST_MODULES]; /* a hash of each; then zeros */
};

struct coll_introduction {
    struct hello hello;
    const lmcoll_module *modules[BCOL_MOST_MODULES + 1];
    /* The modules are tried in two passes: those that join a node's ranks, and then the rest. */
    const lmcoll_module **module;
    bool knows_nodes;
    int guessing_rank;
    struct coll_endpoint *opened;
    const struct coll_endpoint *inherited; /* the predecessor's network, or NULL */
};

static uint32_t hash_of(const lmcoll_module *module)
{
    uint64_t hash = coll_hash(COLL_HASH_START, module->name, strlen(module->name));
    /* All that decides what ranks exchange. */
    const size_t facts[] = {(size_t)module->priority, module->flags,    module->address_len,
                            module->short_len,        !module->send,    !module->group_open,
                            !module->port_join,       !module->carriers};
    for (size_t i = 0; i < sizeof facts / sizeof *facts; i++)
        hash = coll_mix(hash, facts[i]);
    return (uint32_t)(hash >> 32) | 1;
}

static lmngr_status introduce(struct coll_creation *creation, const lmcoll_team_params *params)
{
    struct coll_context *context = creation->context;
    if (!(creation->introduction = calloc(1, sizeof *creation->introduction)))
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a team; free some");
    struct hello *hello = &creation->introduction->hello;
    const struct coll_settings *settings = &context->settings;
    if (params->predecessor && params->predecessor->made != LMNGR_OK)
        return LMI_FAIL(LMNGR_ERR_STATE, "the predecessor has not been made; name a team that has been, or none");
    creation->introduction->inherited = params->predecessor ? params->predecessor->context->network : NULL;
    BCOL_TRY(coll_locate(params->node_id, params->cpus, &hello->location, &hello->cpus));
    BCOL_TRY(coll_context_prepare(context, params));
    BCOL_TRY(bcol_list_modules(settings->transports, creation->introduction->modules));
    for (size_t i = 0; creation->introduction->modules[i]; i++)
        hello->modules[i] = hash_of(creation->introduction->modules[i]);
    const uint32_t shared[LMI_COUNT(shared_names)] = {
        (uint32_t)settings->reproducible,
        (uint32_t)settings->check,
        (uint32_t)settings->radix,
        (uint32_t)settings->shm_copy,
        (uint32_t)coll_hash(COLL_HASH_START, settings->forced, sizeof settings->forced),
        (uint32_t)params->flags & LMCOLL_TEAM_TAGGED};
    memcpy(hello->shared, shared, sizeof shared);
    hello->rank = params->rank;
    hello->transports = (uint32_t)settings->transports;
    hello->block_size = context->block_size;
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

/* A quota binds only the ranks in its own cgroup. */
static void find_crowding(struct coll_context *context, const struct hello *hellos, const struct coll_cpus *own)
{
    size_t under_quota = 0, on_own_cpus = 0;
    for (const struct hello *hello = hellos; hello < hellos + context->setup.size; hello++) {
        if (hello->cpus.machine != own->machine)
            continue;
        under_quota += hello->cpus.cgroup == own->cgroup;
        on_own_cpus += hello->cpus.first >= own->first && hello->cpus.last <= own->last;
    }
    context->exceeds_quota = under_quota > own->quota;
    context->crowded = context->exceeds_quota || on_own_cpus > own->count;
}

static int first_rank_without(const struct hello *hellos, int size, uint32_t hash)
{
    for (int rank = 0; rank < size; rank++) {
        size_t i = 0;
        while (i < BCOL_MOST_MODULES && hellos[rank].modules[i] != hash)
            i++;
        if (i == BCOL_MOST_MODULES)
            return rank;
    }
    return -1;
}

static void keep_common_modules(struct coll_creation *creation, const struct hello *hellos)
{
    const lmcoll_module **kept = creation->introduction->modules;
    for (const lmcoll_module **module = kept; *module; module++) {
        int lacking = first_rank_without(hellos, creation->bootstrap.size, hash_of(*module));
        if (lacking < 0) {
            *kept++ = *module;
            continue;
        }
        lmi_set_error("rank %d lacks it, has another build of it, or leaves it out of LMNGR_TRANSPORTS", lacking);
        coll_note_loss(creation->context, (*module)->name);
    }
    *kept = NULL;
}

static int by_node_and_rank(const void *left, const void *right)
{
    const struct hello *a = left, *b = right;
    return a->location.node != b->location.node ? (a->location.node < b->location.node ? -1 : 1) : a->rank - b->rank;
}

/* Sorts the hellos, so it comes last. */
static void place_ranks(struct coll_context *context, struct hello *hellos)
{
    int size = context->setup.size;
    qsort(hellos, (size_t)size, sizeof *hellos, by_node_and_rank);
    for (int i = 0, first = 0; i < size; i++) {
        first = hellos[i].location.node == hellos[first].location.node ? first : i;
        lmcoll_place *place = &context->places[hellos[i].rank];
        *place = (lmcoll_place){.node = hellos[first].rank, .local_rank = i - first};
        memcpy(place->domains, hellos[i].location.domains, sizeof place->domains);
    }
    for (lmcoll_place *place = context->places; place < context->places + size; place++)
        place->node = place->local_rank == 0 ? context->setup.nodes++ : context->places[place->node].node;
}

/* ---- Modules ---- */

static coll_step_fn try_module;

static bool joins_a_node(const lmcoll_module *module)
{
    return module->send && module->flags & LMCOLL_MODULE_WITHIN_NODE;
}

static bool is_wanted(struct coll_creation *creation, const lmcoll_module *module)
{
    struct coll_context *context = creation->context;
    if (joins_a_node(module) == creation->introduction->knows_nodes || context->setup.size == 1)
        return false;
    if (joins_a_node(module))
        return !context->within_node && context->setup.nodes < context->setup.size;
    if (context->setup.nodes > 1 && !context->network && module->send)
        return true;
    /* The last place is kept for the network. */
    if (!module->group_open || context->endpoint_count < COLL_MOST_ENDPOINTS - 1)
        return module->group_open;
    lmi_set_error("a team can use only so many modules at once; load fewer, or raise its priority");
    coll_note_loss(context, module->name);
    return false;
}

static void close_opened(struct coll_introduction *introduction)
{
    if (introduction->opened && introduction->opened->endpoint)
        (*introduction->module)->close(introduction->opened->endpoint);
    free(introduction->opened);
    introduction->opened = NULL;
}

static lmngr_status settle_module(struct coll_creation *creation, lmngr_status outcome)
{
    struct coll_context *context = creation->context;
    struct coll_introduction *introduction = creation->introduction;
    const lmcoll_module *module = *introduction->module;
    /* A bad option is the user's to mend, and without the bootstrap nothing more can be agreed. */
    if (outcome == LMNGR_ERR_ARG || creation->bootstrap.broken)
        return outcome;
    if (outcome == LMNGR_OK) {
        context->endpoints[context->endpoint_count++] = introduction->opened;
        context->needs_ids |= !bcol_built_in(module);
        if (joins_a_node(module))
            context->within_node = introduction->opened;
        else if (module->send && !context->network && context->setup.nodes > 1)
            context->network = introduction->opened;
        introduction->opened = NULL;
    } else {
        coll_note_loss(context, module->name);
        close_opened(introduction);
    }
    introduction->module++;
    return try_module(creation, LMNGR_OK);
}

static lmngr_status join_module(struct coll_creation *creation, lmngr_status outcome)
{
    BCOL_TRY(outcome);
    lmcoll_endpoint *endpoint = creation->introduction->opened->endpoint;
    const lmcoll_module *module = *creation->introduction->module;
    bcol_expect_reason(module);
    lmngr_status status = module->join ? module->join(endpoint, creation->bootstrap.records) : LMNGR_OK;
    if (status != LMNGR_PENDING)
        return coll_then_agree(creation, bcol_judge(module, "join", status), settle_module);
    creation->next = join_module;
    creation->pauses = true;
    return LMNGR_PENDING;
}

/* The address follows the endpoint. */
static lmngr_status share_address(struct coll_creation *creation, lmngr_status outcome)
{
    if (outcome != LMNGR_OK)
        return settle_module(creation, outcome);
    size_t len = (*creation->introduction->module)->address_len;
    memcpy(coll_bootstrap_record(&creation->bootstrap), creation->introduction->opened + 1, len);
    return coll_then_gather(creation, len, join_module);
}

static lmngr_status open_module(struct coll_creation *creation, const lmcoll_module *module)
{
    BCOL_TRY(coll_bootstrap_reserve(&creation->bootstrap, module->address_len));
    struct coll_endpoint *opened = creation->introduction->opened = calloc(1, sizeof *opened + module->address_len);
    if (!opened)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for an endpoint; free some");
    opened->setup = creation->context->setup;
    opened->setup.arg = module->arg;
    lmcoll_endpoint *endpoint = NULL;
    const struct coll_endpoint *inherited = creation->introduction->inherited;
    const struct bcol_built_in *built_in = bcol_built_in(module);
    bcol_expect_reason(module);
    if (inherited && coll_module_of(inherited) == module && built_in && built_in->open_after)
        BCOL_TRY(built_in->open_after(inherited->endpoint, &opened->setup, opened + 1, &endpoint));
    else
        BCOL_TRY(bcol_judge(module, "open", module->open(&opened->setup, opened + 1, &endpoint)));
    opened->endpoint = endpoint;
    return endpoint && endpoint->module == module ? LMNGR_OK
                                                  : BCOL_FAULTY(module, "open gave no endpoint that names it");
}

/* Where nothing joins a node's ranks, every rank becomes a node of its own. */
static void settle_nodes(struct coll_creation *creation)
{
    struct coll_context *context = creation->context;
    struct coll_introduction *introduction = creation->introduction;
    for (int rank = 0; !context->within_node && rank < context->setup.size; rank++) {
        context->places[rank].node = rank;
        context->places[rank].local_rank = 0;
        context->setup.nodes = rank + 1;
    }
    if (context->setup.nodes > 1 && introduction->guessing_rank >= 0) {
        lmi_set_error("rank %d cannot read /proc, and may seem to be on another node; mount it",
                      introduction->guessing_rank);
        coll_note_loss(context, "certainty about nodes");
    }
    introduction->knows_nodes = true;
    introduction->module = introduction->modules;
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
                    "no transport joins all %d ranks: %.*sLMNGR_TRANSPORTS must allow one that works",
                    context->setup.size, (int)len, reasons);
}

static lmngr_status try_module(struct coll_creation *creation, lmngr_status outcome)
{
    struct coll_context *context = creation->context;
    struct coll_introduction *introduction = creation->introduction;
    while (*introduction->module ? !is_wanted(creation, *introduction->module) : !introduction->knows_nodes) {
        if (*introduction->module)
            introduction->module++;
        else
            settle_nodes(creation);
    }
    if (*introduction->module)
        return coll_then_agree(creation, open_module(creation, *introduction->module), share_address);
    if (context->setup.nodes > 1 && !context->network)
        return no_transport(context);
    context->spare_records =
        calloc((size_t)context->setup.size + 1, lmi_max(coll_port_info_len(context), COLL_REASON_PIECE));
    if (context->spare_records == NULL)
        outcome = LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a table of %d ranks; free some", context->setup.size);
    return coll_open_ports(creation, outcome);
}

/* ---- Meeting ---- */

static lmngr_status meet(struct coll_creation *creation, lmngr_status outcome)
{
    BCOL_TRY(outcome);
    struct coll_context *context = creation->context;
    struct coll_introduction *introduction = creation->introduction;
    struct hello *hellos = (struct hello *)(void *)creation->bootstrap.records;
    introduction->guessing_rank = -1;
    for (int rank = 0; rank < context->setup.size; rank++) {
        BCOL_TRY(compare(&hellos[rank], rank, &hellos[0]));
        context->settings.transports &= hellos[rank].transports;
        if (hellos[rank].location.is_guess && introduction->guessing_rank < 0)
            introduction->guessing_rank = rank;
    }
    find_crowding(context, hellos, &introduction->hello.cpus);
    context->setup.p2p = context->p2p.send && context->settings.transports & P2P_BIT ? &context->p2p : NULL;
    keep_common_modules(creation, hellos);
    place_ranks(context, hellos);
    introduction->module = introduction->modules;
    return try_module(creation, LMNGR_OK);
}

static lmngr_status say_hello(struct coll_creation *creation, lmngr_status outcome)
{
    BCOL_TRY(outcome);
    memcpy(coll_bootstrap_record(&creation->bootstrap), &creation->introduction->hello, sizeof(struct hello));
    return coll_then_gather(creation, sizeof(struct hello), meet);
}

lmngr_status coll_connect(struct coll_creation *creation, const lmcoll_team_params *params, lmngr_status own)
{
    lmngr_status status = coll_bootstrap_reserve(&creation->bootstrap, sizeof(struct hello));
    if (!coll_bootstrap_can_agree(&creation->bootstrap))
        return status;
    if (own == LMNGR_OK)
        own = status == LMNGR_OK ? introduce(creation, params) : status;
    return coll_then_agree(creation, own, say_hello);
}

void coll_introduction_free(struct coll_introduction *introduction)
{
    if (!introduction)
        return;
    char reason[LMI_ERROR_BYTES];
    snprintf(reason, sizeof reason, "%s", lmngr_last_error());
    close_opened(introduction);
    free(introduction);
    lmi_set_error("%s", reason);
}
