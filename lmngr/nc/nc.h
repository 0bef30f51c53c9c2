/* Network contexts, as pools, caches and allocators use them. Any thread may call these. */
#ifndef LMI_NC_H
#define LMI_NC_H

#include "lmngr/core/error.h"
#include <lmngr/verbs.h>
#include <pthread.h>
#include <stdatomic.h>

#define LMI_KNOWN_ACCESS (LMNGR_ACCESS_ALL | LMNGR_ACCESS_REMOTE_ATOMIC)
#define LMI_REMOTE_ACCESS (LMNGR_ACCESS_REMOTE_READ | LMNGR_ACCESS_REMOTE_WRITE | LMNGR_ACCESS_REMOTE_ATOMIC)

/* How a peer names the first byte of a registration. */
struct lmi_remote {
    uint64_t addr, key;
};

struct lmngr_nc {
    lmngr_nc_ops ops; /* max_reg_bytes is SIZE_MAX where there is no limit */
    void *arg;
    unsigned serial;        /* counts up as contexts are made */
    atomic_size_t users;    /* holds plus registrations, and a top bit once it is abandoned */
    pthread_mutex_t turn;   /* held across the callbacks of a context that is not thread-safe */
    atomic_uint turn_forks; /* lmi_fork_count() when `turn` was initialised */
    unsigned forks;         /* lmi_fork_count() when the context was made */
    bool kernel_owned;      /* its registrations live in a kernel object that a forked child shares with its parent */
    /* Set by the contexts that have keys. False if a key does not fit. */
    bool (*remote)(const void *arg, void *handle, uintptr_t start, struct lmi_remote *remote);
    /* Set by a holder that lets go lazily, for lmngr_nc_destroy() to call before it refuses. */
    void (*_Atomic settle)(void);
    char name[];
};

/* While a context is held or has registrations, lmngr_nc_destroy() gives LMNGR_ERR_STATE. */
void lmi_nc_hold(lmngr_nc *nc);
void lmi_nc_drop(lmngr_nc *nc);

/* Destroys the context now, or else when its last user lets go, on that user's thread. */
LMI_SHARED void lmi_nc_abandon(lmngr_nc *nc);

/* Ends a hold that may be the last, first settling the holders that let go lazily. */
void lmi_nc_let_go(lmngr_nc *nc);

/* What registering `len` bytes takes from the pinned budget: 0 for a context that pins nothing. */
size_t lmi_nc_pinned_cost(const lmngr_nc *nc, size_t len);

/* The same for any kind: device memory is not charged, since the kernel's lock limit does not count it. */
size_t lmi_region_cost(const lmngr_nc *nc, const lmngr_region *region);

/* Checks a caller's region: its kind and, for device memory, its descriptor and range. Touches no memory. */
LMI_SHARED lmngr_status lmi_region_check_kind(const lmngr_region *region);

/* Makes one registration of at most max_reg_bytes and charges the budget, one call at a time unless the context is
 * thread-safe. Gives the budget's error, LMNGR_ERR_UNSUPPORTED for device memory that the context cannot take, or
 * LMNGR_ERR_REGISTER with the context's own error in errno. */
LMI_SHARED lmngr_status lmi_nc_register(lmngr_nc *nc, const lmngr_region *region, void **handle);

/* After LMNGR_ERR_REGISTER the bytes stay charged, and the caller must never reuse the range. */
LMI_SHARED lmngr_status lmi_nc_deregister_region(lmngr_nc *nc, void *handle, const lmngr_region *region);

/* The same, for host memory only. */
static inline lmngr_status lmi_nc_deregister(lmngr_nc *nc, void *handle, size_t len)
{
    return lmi_nc_deregister_region(nc, handle, &(lmngr_region){.len = len});
}

#endif
