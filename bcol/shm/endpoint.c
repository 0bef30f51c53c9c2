/* The shared-memory module: it joins a rank to its node's segment, and shares its pool. */
#include "bcol/shm/state.h"
#include "bcol/shm/tuner.h"

#include "lmngr/core/options.h"
#include "lmngr/core/process.h"
#include "lmngr/nc/nc.h"
#include "lmngr/nc/shm_link.h"
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>

enum { ASKING_MS = 100 };

static const char *const loss_names[SHM_LOSSES] = {"staging through the pool", "single copy"};

static lmngr_status share_pool(struct shm_endpoint *endpoint, lmngr_pool *pool, lmngr_pool_info *info,
                               lmngr_shm_key *key)
{
    *info = (lmngr_pool_info){.struct_size = sizeof *info};
    BCOL_TRY(lmngr_append_nc(pool, endpoint->nc));
    endpoint->appended |= pool == endpoint->setup.pool;
    BCOL_TRY(lmngr_init(pool));
    BCOL_TRY(lmngr_query(pool, info));
    size_t offset = 0;
    if (lmngr_shm_find(info->base, info->block_size, key, &offset) == LMNGR_OK && offset == 0)
        return LMNGR_OK;
    key->len = 0;
    return LMI_FAIL(LMNGR_ERR_UNSUPPORTED, "the pool lies inside other shared memory");
}

/* The beacon is a pool of one page. The first rank's is the segment's start, so peers can ask for its descriptor. */
static lmngr_status open_beacon(struct shm_endpoint *endpoint)
{
    size_t page = lmi_page_size();
    lmngr_region start = {.struct_size = sizeof start, .len = page};
    lmngr_params params = {.struct_size = sizeof params,
                           .block_size = page,
                           .list_size = 1,
                           .alignment = page,
                           .huge_pages = LMNGR_HUGE_OFF};
    if (endpoint->me == 0) {
        BCOL_TRY(bcol_shm_segment_file(endpoint->count, &start.fd));
        BCOL_TRY(bcol_shm_segment_open(&endpoint->segment, endpoint->count, start.fd));
        start.addr = (char *)endpoint->segment.header - SHM_HEADER_OFFSET;
        params.memory = &start;
    }
    lmngr_pool_info info;
    BCOL_TRY(lmngr_create(&params, &endpoint->beacon));
    return share_pool(endpoint, endpoint->beacon, &info, &endpoint->address.process.key);
}

/* Staging takes at most half of the blocks; networks and the caller need the rest. */
static void open_blocks(struct shm_endpoint *endpoint)
{
    lmngr_pool_info info;
    if (share_pool(endpoint, endpoint->setup.pool, &info, &endpoint->address.blocks) != LMNGR_OK)
        return;
    endpoint->pool_base = info.base;
    endpoint->block_size = info.block_size;
    if (info.block_size >= BCOL_SHORT_BYTES)
        endpoint->block_allowance = (info.list_size + 1) / 2;
}

static void shm_close(lmcoll_endpoint *base)
{
    struct shm_endpoint *endpoint = (struct shm_endpoint *)base;
    bcol_shm_free_closed_ports(endpoint);
    net_local_cache_close(&endpoint->mappings);
    for (struct shm_peer *peer = endpoint->peers; peer < endpoint->peers + endpoint->count; peer++)
        if (peer->blocks)
            lmngr_shm_detach(&peer->blocks_key, peer->blocks);
    if (endpoint->beacon)
        lmngr_destroy(endpoint->beacon);
    if (endpoint->nc) {
        if (endpoint->appended)
            lmngr_remove_nc(endpoint->setup.pool, endpoint->nc);
        lmi_nc_abandon(endpoint->nc);
    }
    bcol_shm_segment_close(&endpoint->segment);
    pthread_mutex_destroy(&endpoint->lock);
    free(endpoint);
}

static lmngr_status share(struct shm_endpoint *endpoint)
{
    size_t allows_ptrace;
    BCOL_TRY(lmi_option(LMI_OPT_ALLOW_PTRACE, &allows_ptrace));
    if (allows_ptrace)
        prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY, 0, 0, 0);
    BCOL_TRY(lmi_option(LMI_OPT_SHM_COPY, &endpoint->copying));
    BCOL_TRY(lmngr_nc_create_shm(&endpoint->nc));
    BCOL_TRY(open_beacon(endpoint));
    open_blocks(endpoint);
    net_local_own_address(&endpoint->address.process);
    return LMNGR_OK;
}

static lmngr_status shm_open_endpoint(const lmcoll_setup *setup, void *address, lmcoll_endpoint **opened)
{
    const lmcoll_place *own = &setup->places[setup->rank];
    int count = 0;
    for (int rank = 0; rank < setup->size; rank++)
        count += setup->places[rank].node == own->node;
    struct shm_endpoint *endpoint = calloc(1, sizeof *endpoint + (size_t)count * sizeof endpoint->peers[0]);
    if (!endpoint)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for the %d ranks of this node; free some", count);
    endpoint->base.module = &bcol_shm.module;
    endpoint->segment.fd = -1;
    endpoint->setup = *setup;
    endpoint->count = count;
    endpoint->me = own->local_rank;
    pthread_mutex_init(&endpoint->lock, NULL);
    net_local_cache_open(&endpoint->mappings);
    for (int rank = 0; rank < setup->size; rank++)
        if (setup->places[rank].node == own->node)
            endpoint->peers[setup->places[rank].local_rank].rank = rank;
    lmngr_status status = count > 1 ? share(endpoint) : LMNGR_OK;
    if (status != LMNGR_OK) {
        char reason[LMI_ERROR_BYTES];
        snprintf(reason, sizeof reason, "%s", lmngr_last_error());
        shm_close(&endpoint->base);
        return LMI_FAIL(status, "%s", reason);
    }
    memcpy(address, &endpoint->address, sizeof endpoint->address);
    *opened = &endpoint->base;
    return LMNGR_OK;
}

/* Keeps the last error for the report of every rank of the node. */
static void note_loss(struct shm_endpoint *endpoint, enum shm_loss loss)
{
    struct shm_segment_header *header = endpoint->segment.header;
    if (!(atomic_fetch_or(&header->losses, 1U << loss) & 1U << loss))
        snprintf(header->reasons[loss], sizeof header->reasons[loss], "rank %d: %.280s", endpoint->setup.rank,
                 lmngr_last_error());
}

/* Each rank tries single copy from the next, which finds a rank that is shut out as well as one that is shut in. */
static void note_losses(struct shm_endpoint *endpoint)
{
    if (!endpoint->pool_base)
        lmi_set_error("the pool cannot be shared; give it a descriptor and room for a context");
    else if (endpoint->block_allowance == 0)
        lmi_set_error("blocks of %zu bytes are too small; make them %d or more", endpoint->block_size,
                      BCOL_SHORT_BYTES);
    if (endpoint->block_allowance == 0)
        note_loss(endpoint, SHM_NO_BLOCKS);
    struct shm_peer *next = &endpoint->peers[(endpoint->me + 1) % endpoint->count];
    char nothing;
    if (endpoint->copying == BCOL_COPY_STAGED || net_local_read(&next->process, &nothing, 0, 0))
        return;
    lmi_set_error("process_vm_readv from rank %d failed (%m); allow it in seccomp, share one PID namespace, or under "
                  "Yama set LMNGR_ALLOW_PTRACE=1",
                  next->rank);
    note_loss(endpoint, SHM_NO_SINGLE_COPY);
}

static lmngr_status shm_join(lmcoll_endpoint *base, const void *addresses)
{
    struct shm_endpoint *endpoint = (struct shm_endpoint *)base;
    if (endpoint->count == 1)
        return LMNGR_OK;
    for (struct shm_peer *peer = endpoint->peers; peer < endpoint->peers + endpoint->count; peer++) {
        struct shm_address address;
        memcpy(&address, (const char *)addresses + (size_t)peer->rank * sizeof address, sizeof address);
        peer->process.address = address.process;
        peer->blocks_key = address.blocks;
    }
    if (endpoint->me > 0) {
        struct lmi_shm_grant grant;
        int fd;
        lmngr_status status = lmi_shm_ask(&endpoint->peers[0].process.address.key, ASKING_MS, &grant, &fd);
        if (status == LMNGR_ERR_TIMEOUT)
            return LMNGR_PENDING;
        if (status == LMNGR_OK)
            status = bcol_shm_segment_open(&endpoint->segment, endpoint->count, fd);
        if (status != LMNGR_OK)
            return LMI_FAIL(status, "cannot map rank %d's memory: %s", endpoint->peers[0].rank, lmngr_last_error());
    }
    for (int i = 0; i < endpoint->count; i++)
        if (!(endpoint->peers[i].index = bcol_shm_index_of(&endpoint->segment, i)))
            return LMNGR_ERR_NOMEM;
    note_losses(endpoint);
    return LMNGR_OK;
}

static bool has_lost(const lmcoll_endpoint *base, enum shm_loss loss)
{
    const struct shm_segment_header *header = ((const struct shm_endpoint *)base)->segment.header;
    return header && header->losses & 1U << loss;
}

static void shm_describe(lmcoll_endpoint *base, char *text, size_t room)
{
    const struct shm_segment_header *header = ((struct shm_endpoint *)base)->segment.header;
    size_t used = 0;
    for (enum shm_loss loss = 0; loss < SHM_LOSSES && used < room; loss++)
        if (has_lost(base, loss))
            used += (size_t)snprintf(text + used, room - used, "no %s: %.*s\n", loss_names[loss],
                                     (int)sizeof header->reasons[loss], header->reasons[loss]);
}

static bool shm_is_first_to_warn(lmcoll_endpoint *base, unsigned number)
{
    struct shm_segment_header *header = ((struct shm_endpoint *)base)->segment.header;
    return !header || !(atomic_fetch_or(&header->warnings, 1U << number) & 1U << number);
}

const struct bcol_built_in bcol_shm = {
    .module = {.struct_size = sizeof bcol_shm.module,
               .version = LMCOLL_MODULE_VERSION,
               .priority = 100,
               .name = "shm",
               .flags = LMCOLL_MODULE_WITHIN_NODE | LMCOLL_MODULE_ENVELOPES | BCOL_MODULE_BUILT_IN,
               .address_len = sizeof(struct shm_address),
               .open = shm_open_endpoint,
               .join = shm_join,
               .describe = shm_describe,
               .drained = bcol_shm_drained,
               .close = shm_close,
               .port_close = bcol_shm_port_close,
               .fail = bcol_shm_fail,
               .sleep = bcol_shm_sleep,
               .link_open = bcol_shm_link_open,
               .link_close = bcol_shm_link_close,
               .send = bcol_shm_send,
               .peek = bcol_shm_peek,
               .release = bcol_shm_release,
               .cancel = bcol_shm_cancel,
               .broken = bcol_shm_broken,
               .compare_calls = bcol_shm_compare_calls,
               .group_open = bcol_shm_group_open,
               .group_close = bcol_shm_group_close,
               .awaited = bcol_shm_awaited,
               .has_arrival = bcol_shm_has_arrival},
    .port_open = bcol_shm_port_open,
    .port_start = bcol_shm_port_start,
    .begin_round = bcol_shm_begin_round,
    .end_round = bcol_shm_end_round,
    .is_first_to_warn = shm_is_first_to_warn};
