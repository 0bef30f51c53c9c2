/* A team's area and links. Making and closing them takes no system call and never waits for a peer. */
#include "bcol/shm/mailbox.h"
#include "bcol/shm/staging.h"

#include <stdlib.h>
#include <string.h>

static bool has_failed(const struct shm_port *port)
{
    return atomic_load(&port->header->failure) != 0;
}

/* A closed port first waits for its messages to be taken, and then stops reading its peers' areas. */
static void leave_if_drained(struct shm_port *port, bool ask_if_alive)
{
    for (struct shm_link *link = port->links; link < port->links + port->peer_count; link++)
        if (link->peer_header && !shm_is_taken(link, link->sent) && !has_failed(port) &&
            !(ask_if_alive && !lmngr_shm_owner_alive(&link->peer->address.areas)))
            return;
    bcol_shm_return_blocks(port);
    for (struct shm_link *link = port->links; link < port->links + port->peer_count; link++)
        if (link->peer_header) /* Pairs with reap(). */
            atomic_fetch_sub_explicit(&link->peer_header->readers, 1, memory_order_release);
    port->left = true;
}

void bcol_shm_port_free(struct shm_port *port)
{
    bcol_shm_return_blocks(port);
    lmngr_free(port->area);
    free(port);
}

/* With the endpoint's lock held. Returns whether every closed port has left. */
static bool reap(struct shm_endpoint *endpoint, bool ask_if_alive)
{
    bool all_left = true;
    for (struct shm_port **entry = &endpoint->closed, *port; (port = *entry);) {
        if (!port->left)
            leave_if_drained(port, ask_if_alive);
        all_left &= port->left;
        if (port->left && atomic_load_explicit(&port->header->readers, memory_order_acquire) == 0) {
            *entry = port->next_closed;
            bcol_shm_port_free(port);
        } else {
            entry = &port->next_closed;
        }
    }
    return all_left;
}

static bool lock_and_reap(struct shm_endpoint *endpoint, bool ask_if_alive)
{
    pthread_mutex_lock(&endpoint->lock);
    bool all_left = reap(endpoint, ask_if_alive);
    pthread_mutex_unlock(&endpoint->lock);
    return all_left;
}

bool bcol_shm_drained(struct shm_endpoint *endpoint)
{
    return lock_and_reap(endpoint, true);
}

static lmngr_status take_area(struct shm_endpoint *endpoint, lmngr_block **area)
{
    if (lmngr_alloc(endpoint->areas, area) == LMNGR_OK)
        return LMNGR_OK;
    lock_and_reap(endpoint, false);
    if (lmngr_alloc(endpoint->areas, area) == LMNGR_OK)
        return LMNGR_OK;
    return LMI_FAIL(LMNGR_ERR_LIMIT, "a rank can share memory in %d teams at once; destroy some", SHM_AREAS);
}

static void clear_area(struct shm_port *port)
{
    char *area = lmngr_block_addr(port->area);
    memset(area, 0, shm_control_bytes(port->peer_count));
    port->header = (struct shm_header *)(void *)area;
    atomic_init(&port->header->readers, (uint32_t)port->peer_count);
    for (int i = 0; i < port->peer_count; i++)
        atomic_init(&shm_receipt_in(area, i)->taken, (uint32_t)SHM_FIRST_COUNT);
    for (size_t i = 0; i < SHM_SPARE_PIECES; i++)
        port->pieces[i] = area + port->endpoint->area_bytes - SHM_SPARE_BYTES + i * SHM_SPARE_PIECE_BYTES;
    port->spare = (struct shm_staging){.count = SHM_SPARE_PIECES,
                                       .piece_bytes = SHM_SPARE_PIECE_BYTES,
                                       .region = port->endpoint->areas_base,
                                       .kind = SHM_IN_AREA};
}

lmngr_status bcol_shm_port_open(struct shm_endpoint *endpoint, int count, int me, uint32_t *area,
                                struct shm_port **opened)
{
    struct shm_port *port = calloc(1, sizeof *port + (size_t)(count - 1) * sizeof port->links[0]);
    if (!port)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for links to %d ranks of this node; free some", count - 1);
    lmngr_status status = take_area(endpoint, &port->area);
    if (status != LMNGR_OK) {
        free(port);
        return status;
    }
    port->endpoint = endpoint;
    port->me = me;
    port->peer_count = count - 1;
    port->way.single_copy_from = SIZE_MAX;
    atomic_flag_clear(&port->borrowed_in_use);
    clear_area(port);
    *area = (uint32_t)((size_t)((char *)port->header - endpoint->areas_base) / endpoint->area_bytes);
    *opened = port;
    return LMNGR_OK;
}

static int by_rank(const void *rank, const void *peer)
{
    return *(const int *)rank - ((const struct shm_peer *)peer)->rank;
}

lmngr_status bcol_shm_port_link(struct shm_port *port, int index, int rank, uint32_t area, lmcoll_link **linked)
{
    struct shm_endpoint *endpoint = port->endpoint;
    struct shm_peer *peer = bsearch(&rank, endpoint->peers, (size_t)endpoint->count, sizeof *peer, by_rank);
    if (!peer || area >= peer->address.areas.len / endpoint->area_bytes)
        return LMI_FAIL(LMNGR_ERR_PEER, "rank %d named area %u, which is outside its shared memory", rank, area);
    /* An area has no place for its own rank. */
    int theirs_here = index - (index > port->me), mine_there = port->me - (port->me > index);
    char *here = (char *)port->header, *there = peer->areas + area * endpoint->area_bytes;
    struct shm_link *link = &port->links[theirs_here];
    *link = (struct shm_link){.base = {&bcol_shm},
                              .out = shm_ring_in(here, port->peer_count, theirs_here),
                              .in = shm_ring_in(there, port->peer_count, mine_there),
                              .ring_mask = shm_ring_depth(port->peer_count) - 1,
                              .sent = SHM_FIRST_COUNT,
                              .acknowledged = SHM_FIRST_COUNT,
                              .taken = SHM_FIRST_COUNT,
                              .receipt = shm_receipt_in(here, theirs_here),
                              .peer_receipt = shm_receipt_in(there, mine_there),
                              .peer_header = (struct shm_header *)(void *)there,
                              .peer_spare = there + endpoint->area_bytes - SHM_SPARE_BYTES,
                              .port = port,
                              .peer = peer};
    *linked = &link->base;
    return LMNGR_OK;
}

void bcol_shm_port_close(struct shm_port *port, bool announced)
{
    if (!announced) {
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

void bcol_shm_set_way(struct shm_port *port, struct bcol_shm_way way)
{
    port->way = way;
}
