/* How a region's descriptor reaches another process.
 *
 * The owner listens on an abstract unix socket, which has no file and dies with it. A client names the region in its
 * own socket's address, so the owner answers as it accepts and never reads or waits for anyone. */
#ifndef LMI_SHM_LINK_H
#define LMI_SHM_LINK_H

#include "lmngr/core/error.h"
#include <lmngr/shm.h>

/* What the owner answers. A `len` of 0 is a refusal. */
struct lmi_shm_grant {
    uint64_t offset, len;
};

/* A non-blocking listener, or -1 and errno. */
int lmi_shm_listen(const uint64_t owner[2]);

/* A connection, or -1 and errno. *id is 0 for a liveness probe and for another user. */
int lmi_shm_accept(int listener, uint64_t *id);

/* `fd` is -1 with a refusal. */
void lmi_shm_answer(int connection, struct lmi_shm_grant grant, int fd);

/* Waits for the owner's answer, for ever if `limit_ms` is 0. The caller closes *fd. */
LMI_SHARED lmngr_status lmi_shm_ask(const lmngr_shm_key *key, unsigned limit_ms, struct lmi_shm_grant *grant, int *fd);

/* As lmngr_shm_attach(), but it gives up on an owner that does not answer, such as a stopped one. */
LMI_SHARED lmngr_status lmi_shm_attach_within(const lmngr_shm_key *key, unsigned limit_ms, void **addr);

/* Maps only the pages that hold `len` bytes at `offset` in the region. *addr is the first of those bytes, and is what
 * lmngr_shm_detach() takes. Parts may overlap. */
LMI_SHARED lmngr_status lmi_shm_attach_part(const lmngr_shm_key *key, size_t offset, size_t len, unsigned limit_ms,
                                            void **addr);

#endif
