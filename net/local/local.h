/* Reaches a buffer in another process of this node: by mapping it, or by single copy (process_vm_readv and
 * process_vm_writev). Either may be impossible, so callers need another way to the bytes. Any thread may call these. */
#ifndef NET_LOCAL_H
#define NET_LOCAL_H

#include "lmngr/core/base.h"
#include <lmngr/shm.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/uio.h>

/* How a process is reached. Plain bytes, which only its peers may see. */
struct net_local_address {
    lmngr_shm_key key;      /* of any region that the process keeps shared for as long as it can be reached */
    uint64_t token_address; /* where the process keeps key.owner, to prove that `pid` is still that process */
    int64_t pid;
};

/* Zero it, and fill in the address. */
struct net_local_peer {
    struct net_local_address address;
    _Atomic uint64_t proved_ns;     /* when its pid was last seen to be its own */
    _Atomic uint64_t unanswered_ns; /* when it last failed to answer a request for a mapping; 0 if it never has */
    atomic_bool unreadable;         /* we may not use process_vm_readv on it */
    /* Guarded by the cache's lock. */
    struct net_local_mapping *mappings;
    struct net_local_peer *next_in_cache;
    bool is_in_cache;
};

/* A buffer as a peer can reach it: by single copy at `address`, or by mapping the region if region_len is not 0. */
struct net_local_buffer {
    uint64_t address;
    uint64_t region_id, region_len, region_offset;
};

/* Completes this process's address, whose key is set. It must then stay where it is. */
void net_local_own_address(struct net_local_address *address);

struct net_local_buffer net_local_describe(const void *data, size_t len);

/* ---- Mappings ---- */

/* Keeps about 256 MiB of peers' shared buffers mapped. */
struct net_local_cache {
    pthread_mutex_t lock; /* guards the rest; never held while a peer is asked */
    struct net_local_peer *peers;
    size_t mapped_bytes;
    uint64_t lookups;
};

void net_local_cache_open(struct net_local_cache *cache);
/* Unmaps everything. Nothing may be in use, and the peers must still exist. */
void net_local_cache_close(struct net_local_cache *cache);

/* The buffer's address in this process until net_local_unmap(*mapping), or NULL if it is not to be mapped.
 * A new mapping needs the peer's answer, as net_local_attach() says. */
char *net_local_map(struct net_local_cache *cache, struct net_local_peer *peer, const struct net_local_buffer *buffer,
                    size_t len, size_t timeout_ms, struct net_local_mapping **mapping);
void net_local_unmap(struct net_local_cache *cache, struct net_local_mapping *mapping);

/* Maps part of one of the peer's regions outside any cache, for lmngr_shm_detach(). A stopped peer cannot answer, so
 * this waits for at most half a second, or for `timeout_ms` if that is shorter and not 0.
 * @retval LMNGR_ERR_TIMEOUT The peer did not answer, now or within the last second. */
lmngr_status net_local_attach(struct net_local_peer *peer, const lmngr_shm_key *key, size_t offset, size_t len,
                              size_t timeout_ms, void **at);

/* ---- Single copy ---- */

/* Both copy all or fail, and fail if the pid is not the peer's: one from another namespace, or a reused one. */
bool net_local_read(struct net_local_peer *peer, void *out, uint64_t address, size_t len);
/* Up to 1 GiB. Only the kernel reads `target`, as the system call begins. So if `target` lies in shared memory, the
 * peer can withdraw the write by zeroing its length, even while this process is stopped. */
bool net_local_write(struct net_local_peer *peer, const struct iovec *target, const void *in, size_t len);

/* Whether a signal or a debugger has stopped one of the peer's threads, which is then inside no system call. */
bool net_local_is_stopped(struct net_local_peer *peer, int thread);

/* Valgrind cannot see what a peer writes by single copy. */
void net_local_note_written(void *data, size_t len);

#endif
