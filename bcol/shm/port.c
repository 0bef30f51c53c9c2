/* A team's port and links. Making and closing them never waits for a peer, and seldom takes a system call.
 *
 * What a rank has sent lies in its own area's channels, so a closed port is kept until its peers have no use for it. */
#include "bcol/shm/areas.h"
#include "bcol/shm/staging.h"
#include "bcol/shm/swapping.h"
#include "bcol/shm/tuner.h"

#include <stdlib.h>

/* Closing a port looks at so many that were closed earlier, so the cost does not grow with their number. */
enum { REAPED_PER_CLOSE = 2 };

lmngr_status bcol_shm_port_extent(struct shm_port *port, size_t len, struct shm_extent **extent)
{
    struct shm_extent *taken;
    BCOL_TRY(bcol_shm_take_extent(&port->endpoint->segment, len, &taken));
    taken->next = port->extents;
    *extent = port->extents = taken;
    return LMNGR_OK;
}

/* Counts the team's ranks on this node, and lists them if there is a port. */
static int list_members(struct shm_endpoint *endpoint, const struct bcol_port_setup *setup, struct shm_port *port)
{
    const lmcoll_place *places = endpoint->setup.places;
    int count = 0, node = places[endpoint->setup.rank].node;
    for (int rank = 0; rank < setup->size; rank++) {
        const lmcoll_place *place = &places[setup->ranks[rank]];
        if (place->node != node)
            continue;
        if (port && rank == setup->me)
            port->me = count;
        if (port)
            port->members[count] = (struct shm_member){.peer = &endpoint->peers[place->local_rank], .rank = rank};
        count++;
    }
    return count;
}

lmngr_status bcol_shm_port_open(lmcoll_endpoint *base, const struct bcol_port_setup *setup, lmcoll_port **opened)
{
    struct shm_endpoint *endpoint = (struct shm_endpoint *)base;
    int count = list_members(endpoint, setup, NULL);
    struct shm_port *port = bcol_zeroed(sizeof *port + (size_t)count * sizeof port->members[0]);
    if (!port)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a table of %d ranks of this node; free some", count);
    port->base.endpoint = base;
    port->endpoint = endpoint;
    port->setup = *setup;
    port->count = list_members(endpoint, setup, port);
    port->spare =
        (struct shm_staging){.piece_bytes = BCOL_SHORT_BYTES, .used = BCOL_SHORT_BYTES, .kind = SHM_IN_SEGMENT};
    pthread_mutex_lock(&endpoint->lock);
    lmngr_status status = bcol_shm_take_area(port);
    pthread_mutex_unlock(&endpoint->lock);
    if (status == LMNGR_OK)
        *opened = &port->base;
    else
        free(port);
    return status;
}

lmngr_status bcol_shm_port_start(lmcoll_port *base, uint64_t number)
{
    struct shm_port *port = (struct shm_port *)base;
    port->number = number;
    pthread_mutex_lock(&port->endpoint->lock);
    port->is_started = bcol_shm_publish_area(port);
    pthread_mutex_unlock(&port->endpoint->lock);
    if (!port->is_started)
        return LMI_FAIL(LMNGR_ERR_ARG, "another team has this number; give each a number of its own");
    bcol_shm_inherit_failure(port);
    return LMNGR_OK;
}

/* ---- Closing, with the endpoint's lock held ---- */

static void free_port(struct shm_port *port)
{
    bcol_shm_return_area(port);
    if (port->extents)
        bcol_shm_return_extents(&port->endpoint->segment, port->extents);
    if (port->group)
        bcol_shm_group_free(port->group);
    for (struct shm_member *member = port->members; member < port->members + port->count; member++) {
        if (!member->link)
            continue;
        bcol_shm_forget_swap_buffers(member->link);
        bcol_shm_free_tuner(member->link->tuner);
        free(member->link);
    }
    free(port);
}

/* Readers must hear of the failure before the blocks can change under them. */
static void withdraw_blocks(struct shm_port *port)
{
    bcol_shm_fail(&port->base, (lmcoll_failure){port->endpoint->setup.rank, LMNGR_ERR_TIMEOUT});
    bcol_shm_return_blocks(port);
}

/* Whether the port has no blocks any more. */
static bool try_returning_blocks(struct shm_port *port, bool spares_the_dead)
{
    if (port->block_count == 0)
        return true;
    if (bcol_shm_all_have_left(port) || bcol_shm_blocks_are_idle(port, spares_the_dead))
        bcol_shm_return_blocks(port);
    else if (atomic_load(&port->area->failure) != 0)
        withdraw_blocks(port);
    return port->block_count == 0;
}

/* A member that has not come yet needs the area only for a line that it has not taken, or to learn of a failure. */
static bool is_needed(struct shm_port *port)
{
    if (bcol_shm_all_have_left(port))
        return false;
    for (struct shm_sender *sender = port->senders; sender; sender = sender->next_made)
        if (!shm_is_taken(sender, sender->sent))
            return true;
    return port->failed_first;
}

static void free_or_keep(struct shm_port *port)
{
    struct shm_endpoint *endpoint = port->endpoint;
    if (try_returning_blocks(port, false) && !is_needed(port) && bcol_shm_withdraw_area(port)) {
        free_port(port);
        return;
    }
    port->next_closed = NULL;
    *(endpoint->first_closed ? &endpoint->last_closed->next_closed : &endpoint->first_closed) = port;
    endpoint->last_closed = port;
}

static struct shm_port *take_closed(struct shm_endpoint *endpoint)
{
    struct shm_port *port = endpoint->first_closed;
    endpoint->first_closed = port->next_closed;
    return port;
}

static void leave_peers(struct shm_port *port)
{
    for (int member = 0; member < port->count; member++) {
        struct shm_area *area = port->members[member].link ? port->members[member].link->area : NULL;
        if (area || (member != port->me && bcol_shm_hold_area(port, member, &area) == LMNGR_OK))
            bcol_shm_drop_area(area, true);
    }
}

void bcol_shm_port_close(lmcoll_port *base)
{
    struct shm_port *port = (struct shm_port *)base;
    struct shm_endpoint *endpoint = port->endpoint;
    SHM_NOTE_ORDER(release, endpoint);
    if (port->is_started)
        leave_peers(port);
    pthread_mutex_lock(&endpoint->lock);
    for (int i = 0; i < REAPED_PER_CLOSE && endpoint->first_closed; i++)
        free_or_keep(take_closed(endpoint));
    if (port->is_started)
        free_or_keep(port);
    else
        free_port(port);
    pthread_mutex_unlock(&endpoint->lock);
}

/* What lies in the segment outlasts its sender, so the endpoint need only wait for readers of its blocks. */
bool bcol_shm_drained(lmcoll_endpoint *base)
{
    struct shm_endpoint *endpoint = (struct shm_endpoint *)base;
    if (endpoint->count > 1)
        atomic_store(&endpoint->peers[endpoint->me].index->is_closing, true);
    pthread_mutex_lock(&endpoint->lock);
    for (struct shm_port *port = endpoint->borrowers, *next; port; port = next) {
        next = port->next_borrower;
        try_returning_blocks(port, true);
    }
    bool is_drained = !endpoint->borrowers;
    pthread_mutex_unlock(&endpoint->lock);
    return is_drained;
}

void bcol_shm_free_closed_ports(struct shm_endpoint *endpoint)
{
    while (endpoint->borrowers)
        withdraw_blocks(endpoint->borrowers);
    while (endpoint->first_closed)
        free_port(take_closed(endpoint));
    bcol_shm_forget_areas(endpoint);
}

/* ---- Links ---- */

lmngr_status bcol_shm_make_link(struct shm_port *port, int member)
{
    struct shm_link *link = bcol_zeroed(sizeof *link);
    if (!link)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a link to a rank of this node; free some");
    link->base.module = &bcol_shm.module;
    link->port = port;
    link->peer = port->members[member].peer;
    link->reader = (struct shm_reader){.asleep = shm_futex_of(port, member), .member = member};
    enum { PAIR_ACKS = 2 }; /* the ack and the wishes */
    unsigned depth = shm_pair_depth(port->count);
    bcol_shm_sender_init(&link->out, (struct shm_channel){member, PAIR_ACKS, depth}, &link->reader, 1);
    bcol_shm_receiver_init(&link->in, (struct shm_channel){port->me, PAIR_ACKS, depth}, 0);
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
