/* Chooses how a link's long messages move, where the team's tuner cannot: in gathers, scatters, the v forms and the
 * shorter tagged messages, whose ranks do not know each other's lengths.
 *
 * The receiver times a message from when both ends have begun until it has the last byte, and adds the time that the
 * sender spent staging it before that. For each class of length it asks for every way in turn, and then for the
 * fastest. Gathers have classes of their own. Its wishes lie in its ack, and a sender that has run ahead of them does
 * no harm, since each message says how it was sent. */
#ifndef BCOL_SHM_LINK_TUNER_H
#define BCOL_SHM_LINK_TUNER_H

#include "bcol/shm/state.h"

enum shm_transfer { SHM_AS_HINTED, SHM_BY_STAGING, SHM_BY_MEMORY, SHM_BY_PULL, SHM_BY_PUSH, SHM_TRANSFERS };

/* Whether the link tunes a message, which is long or has room for a long one. */
static inline bool shm_is_tuned(const struct shm_link *link, const lmcoll_message *message)
{
    return message->len > BCOL_SHORT_BYTES && bcol_hints(message)->is_untuned &&
           link->port->endpoint->copying == BCOL_COPY_AUTO;
}

/* For a new long send on a channel that exists: sets its hints as the receiver wishes. True if it is a trial. */
bool bcol_shm_follow_wish(struct shm_link *link, lmcoll_message *message);

/* The rest are for a receive with room for a long message: before each poll, for each of a long message's lines when it
 * has come, and at the end. The second may turn down the sender's help. */
void bcol_shm_start_timing(struct shm_link *link);
void bcol_shm_note_line(struct shm_link *link, lmcoll_message *message, bool is_rendezvous);
void bcol_shm_end_timing(struct shm_link *link, const lmcoll_message *message);

#endif
