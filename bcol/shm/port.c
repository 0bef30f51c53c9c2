/* A team's area and links. Making and closing them never waits for a peer, and seldom takes a system call. */
#include "bcol/shm/staging.h"
#include "bcol/tree.h"

#include <stdlib.h>

static size_t area_len(const struct shm_port *port)
{
    return sizeof *port->area + (size_t)(port->count + BCOL_TREE_LEVELS) * sizeof port->area->channels[0];
}

struct shm_area *bcol_shm_area_of(struct shm_port *port, int member)
{
    return (void *)shm_segment_at(&port->endpoint->segment, (uint64_t)port->members[member].area * LMI_CACHE_LINE,
                                  area_len(port));
}

/* What lies in the segment outlasts its sender, so a closed port need only wait for readers of its blocks. */
static void leave_if_drained(struct shm_port *port, bool spares_the_dead)
{
    if (atomic_load(&port->area->failure) == 0 && !bcol_shm_blocks_are_idle(port, spares_the_dead))
        return;
    bcol_shm_return_blocks(port);
    for (int member = 0; member < port->count; member++) {
        struct shm_area *area = member == port->me ? NULL : bcol_shm_area_of(port, member);
        if (area) /* Pairs with reap(). */
            atomic_fetch_sub_explicit(&area->readers, 1, memory_order_release);
    }
    port->left = true;
}

void bcol_shm_port_free(struct shm_port *port)
{
    bcol_shm_return_blocks(port);
    if (port->extents)
        bcol_shm_return_extents(&port->endpoint->segment, port->extents);
    for (int member = 0; member < port->count; member++)
        free(port->members[member].link);
    free(port);
}

/* With the endpoint's lock held. Returns whether every closed port has left. */
static bool reap(struct shm_endpoint *endpoint, bool spares_the_dead)
{
    bool all_left = true;
    for (struct shm_port **entry = &endpoint->closed, *port; (port = *entry);) {
        if (!port->left)
            leave_if_drained(port, spares_the_dead);
        all_left &= port->left;
        if (port->left && atomic_load_explicit(&port->area->readers, memory_order_acquire) == 0) {
            *entry = port->next_closed;
            bcol_shm_port_free(port);
        } else {
            entry = &port->next_closed;
        }
    }
    return all_left;
}

bool bcol_shm_drained(lmcoll_endpoint *base)
{
    struct shm_endpoint *endpoint = (struct shm_endpoint *)base;
    pthread_mutex_lock(&endpoint->lock);
    bool all_left = reap(endpoint, true);
    pthread_mutex_unlock(&endpoint->lock);
    return all_left;
}

lmngr_status bcol_shm_port_extent(struct shm_port *port, size_t len, struct shm_extent **extent)
{
    struct shm_extent *taken;
    BCOL_TRY(bcol_shm_take_extent(&port->endpoint->segment, len, &taken));
    taken->next = port->extents;
    *extent = port->extents = taken;
    return LMNGR_OK;
}

/* Counts the team's ranks on this node, and lists them if there is a port. */
static int list_members(const lmcoll_setup *setup, int size, const int *ranks, struct shm_port *port)
{
    int count = 0;
    for (int rank = 0; rank < size; rank++) {
        if (setup->places[ranks[rank]].node != setup->places[setup->rank].node)
            continue;
        if (port && ranks[rank] == setup->rank)
            port->me = count;
        if (port)
            port->members[count].rank = rank;
        count++;
    }
    return count;
}

lmngr_status bcol_shm_port_open(lmcoll_endpoint *base, uint32_t *id, int size, const int *ranks, const uint32_t *ids,
                                lmcoll_port **opened)
{
    struct shm_endpoint *endpoint = (struct shm_endpoint *)base;
    int count = list_members(&endpoint->setup, size, ranks, NULL);
    struct shm_port *port = calloc(1, sizeof *port + (size_t)count * sizeof port->members[0]);
    if (!port)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a table of %d ranks of this node; free some", count);
    port->base.endpoint = base;
    port->endpoint = endpoint;
    port->ranks = ranks;
    port->ids = ids;
    port->count = list_members(&endpoint->setup, size, ranks, port);
    port->spare =
        (struct shm_staging){.piece_bytes = BCOL_SHORT_BYTES, .used = BCOL_SHORT_BYTES, .kind = SHM_IN_SEGMENT};
    atomic_flag_clear(&port->borrowed_in_use);
    struct shm_extent *extent;
    lmngr_status status = bcol_shm_port_extent(port, area_len(port), &extent);
    if (status != LMNGR_OK) {
        free(port);
        return status;
    }
    port->area = memset(extent->at, 0, extent->len);
    atomic_init(&port->area->readers, (uint32_t)count - 1);
    *id = (uint32_t)(extent->offset / LMI_CACHE_LINE);
    *opened = &port->base;
    return LMNGR_OK;
}

/* It maps nothing, so that it cannot fail on one rank alone. */
lmngr_status bcol_shm_port_join(lmcoll_port *base)
{
    struct shm_port *port = (struct shm_port *)base;
    uint64_t end = ((uint64_t)port->endpoint->segment.header->chunks + 1) * SHM_CHUNK_BYTES;
    lmngr_status status = LMNGR_OK;
    port->joined = true;
    for (struct shm_member *member = port->members; member < port->members + port->count; member++) {
        member->area = port->ids[member->rank];
        if ((uint64_t)member->area * LMI_CACHE_LINE >= end)
            status = LMI_FAIL(LMNGR_ERR_PEER, "rank %d named an area outside the node's shared memory", member->rank);
    }
    return status;
}

void bcol_shm_port_close(lmcoll_port *base)
{
    struct shm_port *port = (struct shm_port *)base;
    if (!port->joined) {
        bcol_shm_port_free(port);
        return;
    }
    struct shm_endpoint *endpoint = port->endpoint;
    pthread_mutex_lock(&endpoint->lock);
    port->next_closed = endpoint->closed;
    endpoint->closed = port;
    reap(endpoint, false);
    pthread_mutex_unlock(&endpoint->lock);
}

lmngr_status bcol_shm_make_link(struct shm_port *port, int member)
{
    struct shm_area *area = bcol_shm_area_of(port, member);
    if (!area)
        return LMNGR_ERR_NOMEM;
    struct shm_link *link = calloc(1, sizeof *link);
    if (!link)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a link to a rank of this node; free some");
    struct shm_endpoint *endpoint = port->endpoint;
    link->base.module = &bcol_shm.module;
    link->port = port;
    link->peer = &endpoint->peers[endpoint->setup.places[port->ranks[port->members[member].rank]].local_rank];
    link->reader = (struct shm_reader){.area = area, .member = member};
    unsigned depth = shm_pair_depth(port->count);
    bcol_shm_sender_init(&link->out, (struct shm_channel){member, 1, depth}, &link->reader, 1);
    bcol_shm_receiver_init(&link->in, (struct shm_channel){port->me, 1, depth}, 0);
    port->members[member].link = link;
    return LMNGR_OK;
}

static int by_rank(const void *rank, const void *member)
{
    return *(const int *)rank - ((const struct shm_member *)member)->rank;
}

lmngr_status bcol_shm_link_open(lmcoll_port *base, int rank, lmcoll_link **link)
{
    struct shm_port *port = (struct shm_port *)base;
    const struct shm_member *member = bsearch(&rank, port->members, (size_t)port->count, sizeof *member, by_rank);
    BCOL_TRY(shm_link_ready(port, (int)(member - port->members)));
    *link = &member->link->base;
    return LMNGR_OK;
}

/* Links last as long as their port, whose staging refers to them. */
void bcol_shm_link_close(lmcoll_link *link)
{
    (void)link;
}
