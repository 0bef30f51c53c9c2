/* Long messages with no staging: the sender names its buffer, and waits while the receiver reads it in place or by
 * single copy. The receiver may ask it to push a share meanwhile, and may refuse at any byte; the rest is then staged.
 */
#ifndef BCOL_SHM_RENDEZVOUS_H
#define BCOL_SHM_RENDEZVOUS_H

#include "bcol/shm/state.h"

/* Starts one for a new message if that is worth while; the channel has room. */
bool bcol_shm_start_rendezvous(struct shm_link *link, lmcoll_message *message, bool by_single_copy);

/* For a send in SHM_IN_RENDEZVOUS, which a refusal turns into SHM_STAGING. */
lmngr_status bcol_shm_serve_rendezvous(struct shm_link *link, lmcoll_message *message);

/* For a receive whose next line is a rendezvous. After a refusal it is SHM_NEW again. */
lmngr_status bcol_shm_peek_rendezvous(struct shm_link *link, lmcoll_message *message, const char **bytes, size_t *len);
void bcol_shm_finish_rendezvous(struct shm_link *link, lmcoll_message *message);
void bcol_shm_abandon_rendezvous(struct shm_link *link, lmcoll_message *message);

#endif
