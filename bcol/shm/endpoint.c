/* Shares this rank's areas and pool with the node's other ranks, and maps theirs. */
#include "bcol/shm/reach.h"

#include "lmngr/nc/nc.h"
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { AREA_ALIGNMENT = 4096 };

static lmngr_status share_pool(struct shm_endpoint *endpoint, lmngr_pool *pool, lmngr_pool_info *info,
                               lmngr_shm_key *key)
{
    *info = (lmngr_pool_info){.struct_size = sizeof *info};
    lmngr_status status = lmngr_append_nc(pool, endpoint->nc);
    endpoint->appended |= status == LMNGR_OK && pool == endpoint->pool;
    if (status == LMNGR_OK)
        status = lmngr_init(pool);
    if (status == LMNGR_OK)
        status = lmngr_query(pool, info);
    size_t offset = 0;
    if (status == LMNGR_OK && (lmngr_shm_find(info->base, info->block_size, key, &offset) != LMNGR_OK || offset != 0)) {
        key->len = 0;
        return LMI_FAIL(LMNGR_ERR_UNSUPPORTED, "the pool lies inside other shared memory");
    }
    return status;
}

static lmngr_status open_areas(struct shm_endpoint *endpoint)
{
    /* Deep rings make a small team's control larger than that of a slightly larger one, but it fits in a page. */
    endpoint->area_bytes = lmi_align_up(shm_control_bytes(endpoint->count - 1), AREA_ALIGNMENT) + SHM_SPARE_BYTES;
    lmngr_params params = {.struct_size = sizeof params,
                           .block_size = endpoint->area_bytes,
                           .list_size = SHM_AREAS,
                           .alignment = AREA_ALIGNMENT,
                           .huge_pages = LMNGR_HUGE_OFF};
    lmngr_pool_info info;
    lmngr_status status = lmngr_create(&params, &endpoint->areas);
    if (status == LMNGR_OK)
        status = share_pool(endpoint, endpoint->areas, &info, &endpoint->address.areas);
    if (status != LMNGR_OK)
        return status;
    endpoint->areas_base = info.base;
    /* Nearly all of it is holes, which a core dump would fill. */
    madvise(info.base, endpoint->address.areas.len, MADV_DONTDUMP);
    return LMNGR_OK;
}

/* Staging takes at most half of the blocks; networks and the caller need the rest. */
static void open_blocks(struct shm_endpoint *endpoint)
{
    lmngr_pool_info info;
    if (share_pool(endpoint, endpoint->pool, &info, &endpoint->address.blocks) != LMNGR_OK)
        return;
    endpoint->pool_base = info.base;
    endpoint->block_size = info.block_size;
    if (info.block_size >= SHM_SPARE_PIECE_BYTES)
        endpoint->block_allowance = (info.list_size + 1) / 2;
}

lmngr_status bcol_shm_open(struct lmngr_pool *pool, const int *ranks, int count, int rank,
                           struct bcol_shm_address *address, struct shm_endpoint **opened)
{
    struct shm_endpoint *endpoint = calloc(1, sizeof *endpoint + (size_t)count * sizeof endpoint->peers[0]);
    if (!endpoint)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for the %d ranks of this node; free some", count);
    pthread_mutex_init(&endpoint->lock, NULL);
    endpoint->pool = pool;
    endpoint->count = count;
    for (int i = 0; i < count; i++) {
        endpoint->peers[i].rank = ranks[i];
        if (ranks[i] == rank)
            endpoint->me = i;
    }
    lmngr_status status = lmngr_nc_create_shm(&endpoint->nc);
    if (status == LMNGR_OK)
        status = open_areas(endpoint);
    if (status != LMNGR_OK) {
        bcol_shm_close(endpoint);
        return status;
    }
    open_blocks(endpoint);
    endpoint->address.token_address = (uintptr_t)endpoint->address.areas.owner;
    endpoint->address.pid = getpid();
    *address = endpoint->address;
    *opened = endpoint;
    return LMNGR_OK;
}

static lmngr_status attach(const lmngr_shm_key *key, char **base)
{
    void *mapped = NULL;
    lmngr_status status = key->len > 0 ? lmngr_shm_attach(key, &mapped) : LMNGR_OK;
    *base = mapped;
    return status;
}

lmngr_status bcol_shm_join(struct shm_endpoint *endpoint, const struct bcol_shm_address *addresses)
{
    /* Each starts at its neighbour, so that no rank has all the others asking at once. */
    for (int distance = 1; distance < endpoint->count; distance++) {
        struct shm_peer *peer = &endpoint->peers[(endpoint->me + distance) % endpoint->count];
        peer->address = addresses[peer->rank];
        lmngr_status status = attach(&peer->address.areas, &peer->areas);
        if (status == LMNGR_OK)
            status = attach(&peer->address.blocks, &peer->blocks);
        if (status != LMNGR_OK)
            return LMI_FAIL(status, "cannot map rank %d's memory: %s", peer->rank, lmngr_last_error());
    }
    return LMNGR_OK;
}

lmngr_status bcol_shm_check_blocks(const struct shm_endpoint *endpoint)
{
    if (!endpoint->pool_base)
        return LMI_FAIL(LMNGR_ERR_UNSUPPORTED,
                        "the pool cannot be shared; give it a descriptor and room for a context");
    if (endpoint->block_allowance == 0)
        return LMI_FAIL(LMNGR_ERR_UNSUPPORTED, "blocks of %zu bytes are too small; make them %d or more",
                        endpoint->block_size, SHM_SPARE_PIECE_BYTES);
    return LMNGR_OK;
}

lmngr_status bcol_shm_check_single_copy(struct shm_endpoint *endpoint)
{
    lmngr_status status = LMNGR_OK;
    char nothing;
    for (int i = 0; i < endpoint->count; i++)
        if (i != endpoint->me && !bcol_shm_read_peer(&endpoint->peers[i], &nothing, 0, 0))
            status = LMI_FAIL(LMNGR_ERR_UNSUPPORTED,
                              "process_vm_readv from rank %d failed (%m); allow it in seccomp, share one PID "
                              "namespace, or under Yama set LMNGR_ALLOW_PTRACE=1",
                              endpoint->peers[i].rank);
    return status;
}

static void detach_peer(struct shm_peer *peer)
{
    if (peer->areas)
        lmngr_shm_detach(&peer->address.areas, peer->areas);
    if (peer->blocks)
        lmngr_shm_detach(&peer->address.blocks, peer->blocks);
    for (size_t i = 0; i < SHM_MAPPINGS; i++)
        if (peer->mappings[i].base)
            lmngr_shm_detach(&peer->mappings[i].key, peer->mappings[i].base);
}

void bcol_shm_close(struct shm_endpoint *endpoint)
{
    for (struct shm_port *port = endpoint->closed, *next; port; port = next) {
        next = port->next_closed;
        bcol_shm_port_free(port);
    }
    for (int i = 0; i < endpoint->count; i++)
        detach_peer(&endpoint->peers[i]);
    if (endpoint->areas)
        lmngr_destroy(endpoint->areas);
    if (endpoint->nc) {
        if (endpoint->appended)
            lmngr_remove_nc(endpoint->pool, endpoint->nc);
        lmi_nc_abandon(endpoint->nc);
    }
    pthread_mutex_destroy(&endpoint->lock);
    free(endpoint);
}
