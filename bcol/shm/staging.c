#include "bcol/shm/staging.h"

/* So much stays in a core's second-level cache, and lets the sender run well ahead. */
enum { BORROWED_BYTES = 256 * 1024, BLOCK_PIECE_BYTES = 64 * 1024 };

static void drop_first_user(struct shm_port *port, unsigned piece)
{
    struct shm_sender *user = port->piece_users[piece];
    port->piece_users[piece] = user->next_in_piece[piece];
    user->last_in_piece[piece] = 0;
}

static bool is_free(struct shm_port *port, unsigned piece)
{
    for (struct shm_sender *user; (user = port->piece_users[piece]); drop_first_user(port, piece))
        if (!shm_is_taken(user, user->last_in_piece[piece]))
            return false;
    return true;
}

static lmngr_status make_spare(struct shm_port *port)
{
    struct shm_extent *extent;
    BCOL_TRY(bcol_shm_port_extent(port, SHM_SPARE_BYTES, &extent));
    for (size_t i = 0; i < SHM_SPARE_PIECES; i++)
        port->pieces[i] = extent->at + i * BCOL_SHORT_BYTES;
    port->spare.count = SHM_SPARE_PIECES;
    port->spare.origin = (uintptr_t)extent->at - extent->offset;
    port->spare.used = 0;
    return LMNGR_OK;
}

lmngr_status bcol_shm_next_piece(struct shm_port *port, struct shm_staging *staging)
{
    if (LMI_UNLIKELY(staging->count == 0))
        return make_spare(port);
    unsigned next = staging->current + 1 == staging->first + staging->count ? staging->first : staging->current + 1;
    if (!is_free(port, next))
        return LMNGR_PENDING;
    staging->current = next;
    staging->used = 0;
    return LMNGR_OK;
}

lmngr_status bcol_shm_reserve(struct shm_port *port, struct shm_sender *sender, struct shm_room *room)
{
    if (!shm_is_taken(sender, sender->sent))
        return LMNGR_PENDING;
    if (!sender->reserve)
        BCOL_TRY(bcol_shm_port_extent(port, BCOL_SHORT_BYTES, &sender->reserve));
    *room = (struct shm_room){sender->reserve->at, NULL};
    return LMNGR_OK;
}

void bcol_shm_return_blocks(struct shm_port *port)
{
    if (port->block_count == 0)
        return;
    struct shm_port **entry = &port->endpoint->borrowers;
    while (*entry != port)
        entry = &(*entry)->next_borrower;
    *entry = port->next_borrower;
    for (unsigned piece = SHM_SPARE_PIECES; piece < SHM_PIECES; piece++)
        while (port->piece_users[piece])
            drop_first_user(port, piece);
    lmngr_free_bulk(port->blocks, port->block_count);
    port->endpoint->blocks_borrowed -= port->block_count;
    port->block_count = port->borrowed.count = 0;
}

/* The thread may not own the port, so it reads the acks and none of the senders' own counts. Only channels to one
 * peer use blocks. */
bool bcol_shm_blocks_are_idle(const struct shm_port *port, bool spares_the_dead)
{
    for (unsigned piece = SHM_SPARE_PIECES; piece < SHM_PIECES; piece++) {
        for (const struct shm_sender *user = port->piece_users[piece]; user; user = user->next_in_piece[piece]) {
            /* Pairs with shm_take(). */
            uint32_t taken = atomic_load_explicit(&user->readers->ack->taken, memory_order_acquire);
            const struct shm_peer *peer = port->members[user->readers->member].peer;
            if ((uint32_t)user->last_in_piece[piece] - taken - 1 <= user->ring_mask &&
                (!spares_the_dead || (!atomic_load(&peer->index->is_closing) && shm_is_alive(peer))))
                return false;
        }
    }
    return true;
}

/* Teams keep their blocks between collectives, until a team that has none finds them idle. */
static bool take_back_idle_blocks(struct shm_endpoint *endpoint)
{
    for (struct shm_port *port = endpoint->borrowers; port; port = port->next_borrower) {
        if (atomic_flag_test_and_set_explicit(&port->borrowed_in_use, memory_order_acquire))
            continue;
        bool idle = bcol_shm_blocks_are_idle(port, false);
        if (idle)
            bcol_shm_return_blocks(port);
        atomic_flag_clear_explicit(&port->borrowed_in_use, memory_order_release);
        if (idle)
            return true;
    }
    return false;
}

static lmngr_block *borrow_block(struct shm_endpoint *endpoint)
{
    lmngr_block *block;
    while (endpoint->blocks_borrowed >= endpoint->block_allowance ||
           lmngr_alloc(endpoint->setup.pool, &block) != LMNGR_OK)
        if (!take_back_idle_blocks(endpoint))
            return NULL;
    /* Peers have not mapped what a pool has grown by. */
    if ((size_t)((char *)lmngr_block_addr(block) - endpoint->pool_base) >= endpoint->address.blocks.len) {
        lmngr_free(block);
        return NULL;
    }
    endpoint->blocks_borrowed++;
    return block;
}

static void borrow_blocks(struct shm_port *port)
{
    struct shm_endpoint *endpoint = port->endpoint;
    size_t piece_bytes = lmi_min(lmi_align_down(endpoint->block_size, LMI_CACHE_LINE), BLOCK_PIECE_BYTES);
    size_t pieces = lmi_min(BORROWED_BYTES / piece_bytes, SHM_BLOCK_PIECES);
    struct shm_staging *staging = &port->borrowed;
    *staging = (struct shm_staging){.first = SHM_SPARE_PIECES,
                                    .current = SHM_SPARE_PIECES,
                                    .piece_bytes = piece_bytes,
                                    .used = piece_bytes,
                                    .origin = (uintptr_t)endpoint->pool_base,
                                    .kind = SHM_IN_BLOCK};
    pthread_mutex_lock(&endpoint->lock);
    lmngr_block *block;
    while (staging->count < pieces && (block = borrow_block(endpoint))) {
        port->blocks[port->block_count++] = block;
        for (size_t end = piece_bytes; end <= endpoint->block_size && staging->count < pieces; end += piece_bytes)
            port->pieces[staging->first + staging->count++] = (char *)lmngr_block_addr(block) + end - piece_bytes;
    }
    if (port->block_count > 0) {
        port->next_borrower = endpoint->borrowers;
        endpoint->borrowers = port;
    }
    pthread_mutex_unlock(&endpoint->lock);
}

struct shm_staging *bcol_shm_claim_staging(struct shm_port *port, bool is_new_message)
{
    if (atomic_flag_test_and_set_explicit(&port->borrowed_in_use, memory_order_acquire))
        return &port->spare;
    if (port->block_count == 0 && is_new_message && port->endpoint->block_allowance > 0)
        borrow_blocks(port);
    struct shm_staging *staging = &port->borrowed;
    if (port->block_count == 0) {
        bcol_shm_unclaim_staging(port, staging);
        return &port->spare;
    }
    /* The first pieces are the likeliest to be in cache and in the TLB. */
    if (is_new_message && is_free(port, staging->current) && is_free(port, staging->first)) {
        staging->current = staging->first;
        staging->used = 0;
    }
    return staging;
}

void bcol_shm_unclaim_staging(struct shm_port *port, const struct shm_staging *staging)
{
    if (staging == &port->borrowed)
        atomic_flag_clear_explicit(&port->borrowed_in_use, memory_order_release);
}
