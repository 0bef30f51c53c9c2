/* Where a sender copies what does not fit in a line: the port's spare pieces, blocks that it borrows from the pool, or
 * a channel's reserve.
 *
 * The first two are shared by a port's channels, so readers that are not ready could hold all of them while another
 * waits. A channel whose readers have taken everything therefore goes on through its reserve, and never starves. */
#ifndef BCOL_SHM_STAGING_H
#define BCOL_SHM_STAGING_H

#include "bcol/shm/ring.h"

enum { SHM_SHORTEST_TIMED = 1024 };

/* Room for a chunk. */
struct shm_room {
    char *at;
    struct shm_staging *staging; /* NULL in a reserve */
};

/* Goes on to the next piece, or gives LMNGR_PENDING while peers are still reading it. */
lmngr_status bcol_shm_next_piece(struct shm_port *port, struct shm_staging *staging);

/* Room for a short chunk, or LMNGR_PENDING while the channel's own readers have lines to take. */
lmngr_status bcol_shm_reserve(struct shm_port *port, struct shm_sender *sender, struct shm_room *room);

/* The port's borrowed staging if it has any or, for a new message, can get some at once; else its spare staging. */
struct shm_staging *bcol_shm_claim_staging(struct shm_port *port, bool is_new_message);
void bcol_shm_unclaim_staging(struct shm_port *port, const struct shm_staging *staging);

/* Both with the endpoint's lock held. The second needs the first to be true, or the team to have failed. */
bool bcol_shm_blocks_are_idle(const struct shm_port *port, bool spares_the_dead);
void bcol_shm_return_blocks(struct shm_port *port);

/* steps.c: sends up to BCOL_SHORT_BYTES in one line, or gives LMNGR_PENDING and has changed nothing. */
lmngr_status bcol_shm_post_short(struct shm_port *port, struct shm_sender *sender, const char *data, size_t len,
                                 uint32_t signature);

/* writing.c: copies into staging, in the way that has lately been faster. */
void bcol_shm_write_staging(struct shm_writing *writing, bool may_stream, char *out, const char *in, size_t len);
/* Whether the next write gains from having its lines asked for beforehand. */
bool bcol_shm_prefetches_next(const struct shm_writing *writing);

static inline bool shm_may_stream(const struct shm_port *port)
{
    return BCOL_HAS_STREAMING && port->endpoint->copying == BCOL_COPY_AUTO;
}

/* Takes `len` bytes, at most a piece. */
BCOL_INLINE lmngr_status shm_staging_room(struct shm_port *port, struct shm_staging *staging, size_t len,
                                          struct shm_room *room)
{
    if (staging->used + len > staging->piece_bytes)
        BCOL_TRY(bcol_shm_next_piece(port, staging));
    *room = (struct shm_room){port->pieces[staging->current] + staging->used, staging};
    staging->used += lmi_align_up(len, LMI_CACHE_LINE);
    return LMNGR_OK;
}

/* The chunk has been written, and the channel has room. */
BCOL_INLINE void shm_post_staged(struct shm_port *port, struct shm_sender *sender, struct shm_room room, size_t len,
                                 size_t message_len, uint32_t signature)
{
    const struct shm_staging *staging = room.staging;
    uint64_t offset = staging ? (uintptr_t)room.at - staging->origin : sender->reserve->offset;
    shm_post_chunk(sender, staging ? staging->kind : SHM_IN_SEGMENT, offset, len, message_len, signature);
    if (!staging)
        return;
    if (sender->last_in_piece[staging->current] == 0) {
        sender->next_in_piece[staging->current] = port->piece_users[staging->current];
        port->piece_users[staging->current] = sender;
    }
    sender->last_in_piece[staging->current] = sender->sent;
}

/* Where in spare staging `len` bytes go once `used` are taken. */
BCOL_INLINE size_t shm_spare_offset(size_t used, size_t len)
{
    bool fits = used % BCOL_SHORT_BYTES + len <= BCOL_SHORT_BYTES;
    return (fits ? used : lmi_align_up(used, BCOL_SHORT_BYTES)) % SHM_SPARE_BYTES;
}

#endif
