/* The shared-memory network context: it lets this user's other processes on the node map registered memory.
 *
 * While a process has shared regions, a thread of lmngr's hands out their descriptors over an abstract unix socket, to
 * processes of the same user that show a region's key. That works across PID, mount and IPC namespaces, but not across
 * network namespaces, nor inside a user namespace for uid 65534, which every unmapped user has there. */
#ifndef LMNGR_SHM_H
#define LMNGR_SHM_H

#include <lmngr/lmngr.h>
#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/** Names one registered region to other processes. Plain bytes, and a secret: this user's processes can map the region
 *  only if they were given its key. */
typedef struct lmngr_shm_key {
    uint64_t owner[2]; /**< The same for every region of one process. */
    uint64_t id;       /**< Random, so one region's key opens no other. */
    uint64_t len;
} lmngr_shm_key;

/** Makes a context that accepts regions backed by a descriptor, as a pool's are by default. It pins nothing, has no
 *  size limit and touches no page. */
LMNGR_API lmngr_status lmngr_nc_create_shm(lmngr_nc **nc);

/** Finds the region, registered with any shared-memory context of this process, that holds the whole range.
 *  @retval LMNGR_ERR_NOT_FOUND There is none. This is quick, and leaves lmngr_last_error() alone. */
LMNGR_API lmngr_status lmngr_shm_find(const void *addr, size_t len, lmngr_shm_key *key, size_t *offset);

/** Maps the key's whole region. Its owner need not be in a call to lmngr, and may be this process. The mapping
 *  has the owner's huge pages, and is read-only if the region's descriptor is.
 *  @retval LMNGR_ERR_TIMEOUT The owner, which may be stopped, did not answer within LMNGR_TIMEOUT, or else 30 s.
 *  @retval LMNGR_ERR_PEER The owner is gone, out of reach or another user, or no longer has the region. */
LMNGR_API lmngr_status lmngr_shm_attach(const lmngr_shm_key *key, void **addr);
LMNGR_API lmngr_status lmngr_shm_detach(const lmngr_shm_key *key, void *addr);

/** False once the key's owner has exited or deregistered its last region. A stopped owner is alive. Never waits. */
LMNGR_API bool lmngr_shm_owner_alive(const lmngr_shm_key *key);

#ifdef __cplusplus
}
#endif
#endif
