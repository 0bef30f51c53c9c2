/* Chooses how a link's long messages move, where the team's tuner cannot: in gathers, scatters, the v forms and tagged
 * messages, whose ranks do not know each other's lengths.
 *
 * The receiver times a message from when both ends have begun until it has the last byte. For each power of two of
 * length it asks for every way in turn, and then for the fastest. Its wishes lie in its ack, and a sender that has run
 * ahead of them does no harm, since each message says how it was sent. */
#ifndef BCOL_SHM_LINK_TUNER_H
#define BCOL_SHM_LINK_TUNER_H

#include "bcol/shm/state.h"

enum shm_transfer { SHM_AS_HINTED, SHM_BY_STAGING, SHM_BY_MEMORY, SHM_BY_PULL, SHM_BY_PUSH, SHM_TRANSFERS };

/* Whether the link tunes a long message. */
static inline bool shm_is_tuned(const struct shm_link *link, const lmcoll_message *message)
{
    return bcol_hints(message)->is_untuned && link->port->endpoint->copying == BCOL_COPY_AUTO;
}

/* For a new long send on a channel that exists: starts its clock, and sets its hints as the receiver wishes. */
void bcol_shm_follow_wish(struct shm_link *link, lmcoll_message *message);

/* For a receive that is being timed, when its first line has come. `started_ns` is the sender's. It may turn down the
 * sender's help. */
void bcol_shm_note_arrival(struct shm_link *link, lmcoll_message *message, enum shm_transfer transfer,
                           uint64_t started_ns);

/* When all of that message has come. */
void bcol_shm_record_transfer(struct shm_link *link, const lmcoll_message *message);

#endif
