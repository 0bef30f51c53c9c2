/* Reaching a buffer in a peer's memory: by mapping it, or by system call. A failure here only costs speed. */
#ifndef BCOL_SHM_SINGLE_COPY_H
#define BCOL_SHM_SINGLE_COPY_H

#include "bcol/shm/state.h"

struct shm_buffer bcol_shm_describe_buffer(const void *data, size_t len);

/* The buffer's address in this process until bcol_shm_unmap(*mapping), or NULL if it is not to be mapped. */
char *bcol_shm_map(struct shm_endpoint *endpoint, struct shm_peer *peer, const struct shm_buffer *buffer, size_t len,
                   struct shm_mapping **mapping);
void bcol_shm_unmap(struct shm_endpoint *endpoint, struct shm_mapping *mapping);

/* Whether peer->blocks is mapped, now or already. */
bool bcol_shm_map_blocks(struct shm_peer *peer);
void bcol_shm_unmap_peer(struct shm_peer *peer);

/* Both copy all or fail, and fail if the pid is not the peer's: one from another namespace, or a reused one. */
bool bcol_shm_read_peer(struct shm_peer *peer, void *out, uint64_t address, size_t len);
bool bcol_shm_write_peer(struct shm_peer *peer, uint64_t address, const void *in, size_t len);

/* Valgrind cannot see what a peer writes by system call. */
void bcol_shm_note_written(void *data, size_t len);

#endif
