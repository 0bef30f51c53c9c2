/* How a region's descriptor reaches another process.
 *
 * The owner listens on an abstract unix socket, which has no file and dies with it. Anyone can list the socket's name,
 * so that is made of owner[0] alone. A client sends the region's id, which is random and so the secret that opens it.
 * The answer carries owner[1], which shows the client that no impostor has taken the name. */
#ifndef LMI_SHM_LINK_H
#define LMI_SHM_LINK_H

#include "lmngr/core/error.h"
#include <lmngr/shm.h>
#include <sys/types.h>

/* Where a region lies in its file. A `len` of 0 is a refusal. */
struct lmi_shm_grant {
    uint64_t offset, len;
};

/* ---- The owner ---- */

/* A non-blocking listener, or -1 and errno. */
int lmi_shm_listen(const uint64_t owner[2]);

/* Never waits. False if the client has not asked yet. *id is 0 for a liveness probe and for another user. */
bool lmi_shm_read_request(int connection, uint64_t *id);

/* Each of these closes the connection. */
void lmi_shm_grant(int connection, const uint64_t owner[2], struct lmi_shm_grant grant, int fd);
void lmi_shm_refuse(int connection);
/* For a client that is slow to ask, and so must connect again. */
void lmi_shm_turn_away(int connection);

/* The key of a registration of `len` bytes that a shared-memory context made. */
LMI_SHARED lmngr_shm_key lmi_shm_key_of(const void *handle, size_t len);

/* ---- The client ---- */

/* Waits for the owner's answer, and gives LMNGR_ERR_TIMEOUT after `limit_ms`; 0 means as long as lmngr_shm_attach().
 * The caller closes *fd. */
LMI_SHARED lmngr_status lmi_shm_ask(const lmngr_shm_key *key, unsigned limit_ms, struct lmi_shm_grant *grant, int *fd);

/* The owner's process id as this process knows it, or 0 if it is gone or in a PID namespace that is hidden from here.
 */
LMI_SHARED pid_t lmi_shm_owner_pid(const lmngr_shm_key *key);

/* As lmngr_shm_attach(), with a time limit of the caller's. */
LMI_SHARED lmngr_status lmi_shm_attach_within(const lmngr_shm_key *key, unsigned limit_ms, void **addr);

/* Maps only the pages that hold `len` bytes at `offset` in the region. *addr is the first of those bytes, and is what
 * lmngr_shm_detach() takes. Parts may overlap. */
LMI_SHARED lmngr_status lmi_shm_attach_part(const lmngr_shm_key *key, size_t offset, size_t len, unsigned limit_ms,
                                            void **addr);

#endif
