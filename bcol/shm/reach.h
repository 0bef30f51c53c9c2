/* Reaching a buffer in a peer's memory: by mapping it, or by system call. A failure here only costs speed. */
#ifndef BCOL_SHM_REACH_H
#define BCOL_SHM_REACH_H

#include "bcol/shm/state.h"

struct shm_place bcol_shm_place_of(const void *data, size_t len);

/* The place's address in this process until bcol_shm_unmap(*mapping), or NULL if it cannot be mapped. */
char *bcol_shm_map(struct shm_endpoint *endpoint, struct shm_peer *peer, const struct shm_place *place, size_t len,
                   struct shm_mapping **mapping);
void bcol_shm_unmap(struct shm_endpoint *endpoint, struct shm_mapping *mapping);

/* Both copy all or fail, and fail if the pid is not the peer's: one from another namespace, or a reused one. */
bool bcol_shm_read_peer(struct shm_peer *peer, void *out, uint64_t address, size_t len);
bool bcol_shm_write_peer(struct shm_peer *peer, uint64_t address, const void *in, size_t len);

#endif
