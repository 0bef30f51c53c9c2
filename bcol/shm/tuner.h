/* Chooses how a link's long messages move, by timing the program's own calls. Every way gives the same bytes, and each
 * message says how it was sent. So ranks need not agree, and the tuner makes no rank wait.
 *
 * For each collective and class of length, the receiver asks for every way in turn, and then for the cheapest. A
 * message costs the time that both ends spend in its round once both have begun, plus the time that the sender spent
 * staging it before that. Links that carry the same calls try the same way at the same time. */
#ifndef BCOL_SHM_TUNER_H
#define BCOL_SHM_TUNER_H

#include "bcol/shm/state.h"

enum shm_transfer {
    SHM_UNTUNED,
    SHM_BY_STAGING,
    SHM_BY_HALVES, /* staged in two chunks where one would do, so that the receiver starts sooner */
    SHM_BY_MEMORY, /* staged with stores that bypass the caches */
    SHM_BY_PULL,   /* the receiver copies from the sender's buffer */
    SHM_BY_PUSH,   /* the sender copies all or a share into the receiver's */
    SHM_TRANSFERS
};

/* For a new long send on a channel that exists. Sets its `is_timed`, and never gives SHM_UNTUNED. */
enum shm_transfer bcol_shm_choose_transfer(const struct shm_link *link, lmcoll_message *message);

/* For a line of a send on which the sender begins now. */
static inline struct shm_stamp shm_stamp_now(const struct shm_link *link, const lmcoll_message *message)
{
    return (struct shm_stamp){bcol_hints(message)->is_timed ? lmi_now_ns() : 0, link->trial_ended_ns};
}

/* For each line of a long message, when it has come. It may change how much of the message the sender is to copy. */
void bcol_shm_note_line(struct shm_link *link, lmcoll_message *message, bool is_rendezvous);

/* See struct bcol_built_in. */
void bcol_shm_begin_round(lmcoll_message *receive);
void bcol_shm_end_round(lmcoll_message *message);

void bcol_shm_free_tuner(struct shm_tuner *tuner);

#endif
