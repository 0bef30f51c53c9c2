/* The registration cache, which registers any memory on demand, and watches, which tell of released memory.
 * Any thread may call these functions, but nothing may race with the destruction of the object that it uses. */
#include <lmngr/lmngr.h> /* Outside the guard, since it includes this file in turn. */

#ifndef LMNGR_RCACHE_H
#define LMNGR_RCACHE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct lmngr_rcache lmngr_rcache;
/** A hold on one entry. Two holds on the same entry may or may not be the same pointer. */
typedef struct lmngr_reg lmngr_reg;

enum {
    /** No monitor: the caller promises to call lmngr_rcache_invalidate() for all cached memory that it releases. */
    LMNGR_RCACHE_BY_HAND = 1,
    /** Turns "leave pinned" off: an entry's last put deregisters it. */
    LMNGR_RCACHE_UNPIN = 2
};

typedef struct lmngr_rcache_params {
    size_t struct_size;
    size_t max_bytes;   /**< Registered bytes, summed over contexts; 0 follows LMNGR_RCACHE_MAX_BYTES. */
    size_t max_entries; /**< 0 follows LMNGR_RCACHE_MAX_ENTRIES. */
    size_t flags;       /**< LMNGR_RCACHE_ bits. */
} lmngr_rcache_params;

LMNGR_API lmngr_status lmngr_rcache_create(const lmngr_rcache_params *params, lmngr_rcache **cache);

/** Deregisters every entry.
 *  @retval LMNGR_ERR_STATE An entry is held. The cache stays usable.
 *  @retval LMNGR_ERR_REGISTER A context refused to deregister. The cache is empty, and a second call destroys it. */
LMNGR_API lmngr_status lmngr_rcache_destroy(lmngr_rcache *cache);

/** Entries gain the context at their next get. Appending it twice does nothing.
 *  @retval LMNGR_ERR_LIMIT The cache has 32 contexts. */
LMNGR_API lmngr_status lmngr_rcache_append_nc(lmngr_rcache *cache, lmngr_nc *nc);

/** Stops lookups of the context at once. Handles already looked up stay valid: idle entries are deregistered from it
 *  now, and held ones at their last put. */
LMNGR_API lmngr_status lmngr_rcache_remove_nc(lmngr_rcache *cache, lmngr_nc *nc);

/** Holds an entry that covers the range with at least that access in every context, until lmngr_rcache_put().
 *  The range is rounded out to pages. If it overlaps entries with the same rights, one merged range of up to 1 MiB or
 *  four times its length is registered, provided that this evicts nothing and succeeds. A get waits up to a second for
 *  room that another thread is freeing.
 *  Memory that cannot be watched is registered afresh each time. A failure leaves nothing new registered.
 *  @retval LMNGR_ERR_ARG The range is null, empty, wrapping or not mapped.
 *  @retval LMNGR_ERR_LIMIT It can never fit the cache's limits or the pinned budget. Nothing was evicted.
 *  @retval LMNGR_ERR_EXHAUSTED It does not fit beside what is held now.
 *  @retval LMNGR_ERR_REGISTER A context refused. */
LMNGR_API lmngr_status lmngr_rcache_get(lmngr_rcache *cache, const void *addr, size_t len, unsigned access,
                                        lmngr_reg **reg);

enum {
    /** Just these bytes and just these rights, so that a key exposes no neighbour. Still cached. */
    LMNGR_GET_EXACT = 1,
    /** A registration of the caller's own, which its put deregisters. */
    LMNGR_GET_UNCACHED = 2,
    /** Finds a covering entry and never registers; LMNGR_ERR_NOT_FOUND if there is none. */
    LMNGR_GET_FIND = 4,
    /** The caller keeps the range mapped and unchanged, though not its contents, until the put. Meanwhile gets inside
     *  it are trusted hits, with or without this flag, whatever the memory and with no monitor. Holds may overlap, and
     *  neighbours are not merged. After the last one's put, ordinary holds inside it stay valid, and the range is
     *  deregistered unless the monitor watches it. A get inside it still registers, once while the hold lasts, if it
     *  needs more rights, another context or LMNGR_GET_EXACT, or crosses from one segment to the next. A stable get
     *  inside it takes the cache's lock the first time, so leave the flag out unless it must outlast the outer hold. */
    LMNGR_GET_STABLE = 8
};

typedef struct lmngr_get_params {
    size_t struct_size;
    size_t flags;         /**< LMNGR_GET_ bits. */
    lmngr_nc *const *ncs; /**< The contexts needed, all of which the cache has. */
    size_t nc_count;      /**< 0 means all of the cache's. */
} lmngr_get_params;

LMNGR_API lmngr_status lmngr_rcache_get_with(lmngr_rcache *cache, const void *addr, size_t len, unsigned access,
                                             const lmngr_get_params *params, lmngr_reg **reg);

/** A get with LMNGR_GET_STABLE of a range that the caller describes: device memory, or memory with a descriptor that
 *  a context needs. The region's access is the get's. Ordinary gets inside it are then hits. While device memory
 *  is held, any other get that overlaps it gives LMNGR_ERR_STATE: one that crosses its end, or follows a flush.
 *  lmngr never touches device memory, and the latest description of an address replaces earlier ones. Keep the
 *  descriptor open until the last put.
 *  @retval LMNGR_ERR_UNSUPPORTED A context cannot take device memory. */
LMNGR_API lmngr_status lmngr_rcache_get_region(lmngr_rcache *cache, const lmngr_region *region,
                                               const lmngr_get_params *params, lmngr_reg **reg);

/** Ends one hold, on any thread. NULL is ignored. */
LMNGR_API void lmngr_rcache_put(lmngr_reg *reg);

/** The context's handle, valid until the put; NULL if the entry lacks the context. One handle covers the range that
 *  was asked for, unless that is longer than the context's max_reg_bytes: then this is the first segment's. */
LMNGR_API void *lmngr_reg_handle(const lmngr_reg *reg, const lmngr_nc *nc);

/** Finds the segment that holds `addr`: its handle, and in *len the bytes from `addr` to its end. */
LMNGR_API lmngr_status lmngr_reg_segment(const lmngr_reg *reg, const lmngr_nc *nc, const void *addr, void **handle,
                                         size_t *len);

/** The entry's whole range and rights, which may be more than was asked for. */
LMNGR_API void *lmngr_reg_addr(const lmngr_reg *reg);
LMNGR_API size_t lmngr_reg_len(const lmngr_reg *reg);
LMNGR_API unsigned lmngr_reg_access(const lmngr_reg *reg);

/** Sets *count to the number of entries that overlap the range, and holds the first `capacity` of them, in order of
 *  address, in `regs`. Put each. */
LMNGR_API lmngr_status lmngr_rcache_find_all(lmngr_rcache *cache, const void *addr, size_t len, lmngr_reg **regs,
                                             size_t capacity, size_t *count);

/** Holds a new entry for a registration that was just made elsewhere, with one of the cache's contexts. It counts
 *  against the cache's limits but not the pinned budget. When the entry goes, the cache calls `release`, if given,
 *  instead of deregistering. After a failure the handle is still the caller's. */
LMNGR_API lmngr_status lmngr_rcache_insert(lmngr_rcache *cache, const lmngr_region *region, lmngr_nc *nc, void *handle,
                                           void (*release)(void *arg, void *handle), void *arg, lmngr_reg **reg);

/** The same, and the hold is as one with LMNGR_GET_STABLE: gets inside the region are hits until its put. */
LMNGR_API lmngr_status lmngr_rcache_insert_stable(lmngr_rcache *cache, const lmngr_region *region, lmngr_nc *nc,
                                                  void *handle, void (*release)(void *arg, void *handle), void *arg,
                                                  lmngr_reg **reg);

/** Takes a held entry out of the cache. It stays valid, and its last put deregisters it. */
LMNGR_API void lmngr_rcache_delete(lmngr_reg *reg);

/** Marks the entries that overlap the range, so that no get returns them. It neither allocates, frees nor
 *  deregisters, so an allocator's hook may call it. */
LMNGR_API lmngr_status lmngr_rcache_invalidate(lmngr_rcache *cache, const void *addr, size_t len);

/** Deregisters the idle entries whose memory was released, as the next get would.
 *  @retval LMNGR_ERR_REGISTER A context has refused to deregister since the last cleanup or flush. */
LMNGR_API lmngr_status lmngr_rcache_cleanup(lmngr_rcache *cache);

/** Empties the cache and cleans up. Held entries stay valid, and go at their last put. */
LMNGR_API lmngr_status lmngr_rcache_flush(lmngr_rcache *cache);

typedef struct lmngr_rcache_stats {
    size_t struct_size;
    size_t entries, bytes;          /**< Registered now, as the limits count them. */
    uint64_t hits, misses;          /**< Of the gets that succeeded. */
    uint64_t evictions;             /**< Idle entries dropped to make room. */
    uint64_t invalidations;         /**< Entries whose memory was released or invalidated. */
    uint64_t invalidated_held;      /**< Those of them that were held at the time. */
    uint64_t overflows;             /**< Times that it fell about 8,000 releases behind, and every entry went. */
    uint64_t uncached;              /**< Misses that left no entry: the sum of the reasons below. */
    uint64_t uncached_asked;        /**< LMNGR_GET_UNCACHED. */
    uint64_t uncached_no_monitor;   /**< lmngr_monitor_available() is false. */
    uint64_t uncached_not_private;  /**< A shared, file or PROT_NONE mapping. */
    uint64_t uncached_other_owner;  /**< Another userfaultfd has the range. */
    uint64_t uncached_watch_failed; /**< The kernel refused to watch it, as at vm.max_map_count. */
    uint64_t uncached_busy;         /**< Other threads released watched memory for 0.5 ms without a pause. */
} lmngr_rcache_stats;

/** Set stats->struct_size first. */
LMNGR_API lmngr_status lmngr_rcache_get_stats(lmngr_rcache *cache, lmngr_rcache_stats *stats);

/** Whether ordinary memory can be watched here, and so cached. If not, each get of it registers, unless it lies in a
 *  stable hold, and staging through a pool is likely to be quicker. It makes a few system calls, so ask once. */
LMNGR_API bool lmngr_monitor_available(void);

typedef struct lmngr_watch lmngr_watch;

/** Told which part of a watched range lost its pages. It runs soon afterwards on a thread of lmngr's, one call at a
 *  time, and may allocate, free and use caches. A part may be told twice, and a hook that falls 32 releases
 *  behind is told the whole range. */
typedef void (*lmngr_release_hook)(void *arg, void *addr, size_t len);

/** Watches the memory that is mapped in the range now. `hook` may be NULL.
 *  @retval LMNGR_ERR_UNSUPPORTED This memory cannot be watched, or there is no monitor. */
LMNGR_API lmngr_status lmngr_watch_create(const void *addr, size_t len, lmngr_release_hook hook, void *arg,
                                          lmngr_watch **watch);

/** True once a call that released any of the range has returned. Costs a few loads while nothing is released. */
LMNGR_API bool lmngr_watch_released(lmngr_watch *watch);

/** First waits until the hook has been told of every earlier release. It is never called afterwards.
 *  @retval LMNGR_ERR_STATE The call came from a hook. */
LMNGR_API lmngr_status lmngr_watch_destroy(lmngr_watch *watch);

#ifdef __cplusplus
}
#endif
#endif
