/* A pool's parts.
 *
 * A block is on the free list, in a thread cache (tcache.h), or lent. A starved thread can steal from any such cache,
 * and a thread that exits leaves nothing to clean up.
 *
 * A lent block's state is the epoch in which it was lent, plus LMI_OWNER for each owner after the first. Removing a
 * context starts a new epoch, and the context is deregistered once no block of an earlier one is left.
 *
 * Locks nest as: `admin` or the registry's, then `lock`. */
#ifndef LMI_POOL_H
#define LMI_POOL_H

#include "lmngr/pool/memory.h"
#include "lmngr/rcache/owned.h"
#include "lmngr/rcache/share.h"

enum { LMI_IDLE, LMI_CACHED, LMI_RETURNING, LMI_FIRST_EPOCH };
#define LMI_NO_EPOCH UINT64_MAX
#define LMI_OWNER (UINT64_C(1) << 40)

enum { LMI_TCACHE_SLOTS = 512, LMI_DESCRIPTOR_GROUP = 128, LMI_MOST_BLOCKS = INT32_MAX };

/* All zero until it is first taken. */
struct lmngr_block {
    _Atomic uint64_t state;
    lmngr_pool *pool;
    char *addr;
    uint32_t index;
    uint32_t next; /* in the free list, the next block's index plus one */
};

struct lmi_tcache_slot {
    _Atomic uintptr_t thread;
    struct lmi_tcache *tcache;
};

/* One context's registrations. A chunk is cut into regions of `region_blocks`, and its last may be shorter. */
struct lmi_binding {
    lmngr_nc *nc;
    struct lmi_share **regions; /* for each region; NULL where it is not registered */
    size_t region_count;
    uint32_t region_blocks, first_regions, chunk_regions;
    /* Once removed, it waits for the blocks in [cursor, end) that were lent before `epoch`. */
    uint64_t epoch;
    size_t cursor, end;
    struct lmi_binding *next;
};

/* Chunk 0 has `first` blocks, and each later one `grow_by`, up to `most` in all. */
struct lmi_shape {
    size_t block_size, alignment, stride;
    size_t first, grow_by, most;
};

enum lmi_chunk_state { LMI_ABSENT, LMI_PRESENT, LMI_LEAVING, LMI_ABANDONED };

struct lmngr_pool {
    /* Read by every alloc and free. */
    struct lmi_tcache_slot tcache_slots[LMI_TCACHE_SLOTS]; /* written under `lock` */
    _Atomic uint64_t epoch;
    _Atomic uint64_t
        quick_epoch; /* a block of this epoch may go to a thread cache; LMI_NO_EPOCH sends all to the list */
    bool careful;    /* every alloc needs more than the short path does */
    bool poison;
    bool inherited; /* this is a forked child, which has none of the memory */
    atomic_bool ready;

    /* Fixed once ready. */
    lmngr_params params;
    struct lmi_memory_plan plan;
    struct lmi_shape shape;
    struct lmi_memory memory;
    struct lmi_owned
        owned;          /* tells caches of the memory, for contexts that the pool lacks; empty if they must watch it */
    lmngr_watch *watch; /* on the caller's memory, where that can be watched */
    lmngr_block *descriptors;
    _Atomic uint64_t *user_words;
    uint8_t *spoiled; /* a bit for each block that a context failed to deregister; written under both locks */

    struct lmi_binding *_Atomic bindings[LMNGR_MAX_CONTEXTS]; /* written under `admin` */
    _Atomic uint64_t generation;

    /* Held across registration, by whatever changes the contexts or the chunks. */
    _Alignas(2 * LMI_CACHE_LINE) pthread_mutex_t admin;
    uint8_t *chunks;
    size_t *chunk_huge_bytes;
    size_t poisoned_bytes;                /* how far chunks were poisoned when they came */
    atomic_size_t exposures, exposed_len; /* see expose.h */
    atomic_size_t pinned_bytes, huge_bytes;
    _Atomic uint64_t alloc_failures, register_failures;

    /* Guards what follows; never held across a context's callbacks. */
    pthread_mutex_t lock;
    pthread_cond_t changed;
    uint32_t head;           /* the free list's first index plus one */
    size_t fresh, fresh_end; /* idle blocks that have not been put on the list */
    size_t blocks, out;      /* blocks == listed + fresh + out, where out is lent or in thread caches */
    size_t peak;
    size_t reach;         /* no block from here on was ever taken */
    size_t absent_chunks; /* those that growth may use, now or once a trim has ended */
    size_t growths;
    size_t waiters, visitors;
    bool any_spoiled;
    struct lmi_tcache *tcaches;
    struct lmi_binding *removed;

    lmngr_pool *next, **link; /* in the registry */
};

/* Neighbours often go to different threads, so their descriptors are put in different cache lines. */
static inline lmngr_block *lmi_descriptor(const lmngr_pool *pool, size_t index)
{
    size_t half = LMI_DESCRIPTOR_GROUP / 2, place = index % LMI_DESCRIPTOR_GROUP;
    return &pool->descriptors[index - place + place % half * 2 + place / half];
}

static inline size_t lmi_chunk_of(const struct lmi_shape *shape, size_t index)
{
    return index < shape->first ? 0 : 1 + (index - shape->first) / shape->grow_by;
}

static inline size_t lmi_chunk_count(const struct lmi_shape *shape)
{
    return lmi_chunk_of(shape, shape->most - 1) + 1;
}

/* A chunk's first block, and so the end of the chunk before it. */
static inline size_t lmi_chunk_start(const struct lmi_shape *shape, size_t chunk)
{
    return chunk == 0 ? 0 : lmi_min(shape->first + (chunk - 1) * shape->grow_by, shape->most);
}

static inline bool lmi_is_spoiled(const lmngr_pool *pool, size_t index)
{
    return pool->any_spoiled && (pool->spoiled[index / 8] >> index % 8 & 1);
}

/* pool.c. Fails for NULL, and in a forked child. */
lmngr_status lmi_pool_check(const lmngr_pool *pool, const char *call);

/* Without `patient`, gives LMNGR_PENDING instead of waiting for another thread that has `admin`. */
lmngr_status lmi_pool_take_admin(lmngr_pool *pool, bool patient);
lmngr_status lmi_pool_init(lmngr_pool *pool, bool patient);

/* Fails once the caller has released the memory of a pool that is ready. */
lmngr_status lmi_pool_check_memory(const lmngr_pool *pool);

/* settings.c */
lmngr_status lmi_pool_configure(lmngr_pool *pool, const lmngr_params *theirs);
lmngr_status lmi_pool_shape(const lmngr_params *params, size_t block_size, size_t list_size, size_t alignment,
                            struct lmi_shape *shape);

/* registry.c: the process's pools. */
void lmi_registry_add(lmngr_pool *pool);
void lmi_registry_remove(lmngr_pool *pool);
void lmi_registry_settle(void);

/* list.c: the free list. All need `lock`. */
void lmi_list_put(lmngr_pool *pool, lmngr_block *block);
/* Lends `count` blocks or none, looking in every tcache before it gives up. */
bool lmi_list_lend(lmngr_pool *pool, lmngr_block **blocks, size_t count);
/* Takes a block that the list is known to have. */
lmngr_block *lmi_list_take(lmngr_pool *pool, uint64_t state);
void lmi_list_add_chunk(lmngr_pool *pool, size_t chunk);
/* Takes out the idle blocks that are spoiled or in a leaving chunk. Needs `admin` too. */
void lmi_list_purge(lmngr_pool *pool);
void lmi_list_update_quick_epoch(lmngr_pool *pool);

/* chunks.c */
/* Commits and registers a chunk, and offers its blocks. Needs `admin`. */
lmngr_status lmi_chunk_add(lmngr_pool *pool, size_t chunk);
/* Adds a chunk, unless one has been added since `growths` was read. */
lmngr_status lmi_pool_grow(lmngr_pool *pool, size_t growths, bool patient);

/* regions.c. All need `admin`, and work on the chunks in [from, to) that are present or leaving. */
lmngr_status lmi_binding_lay_out(const lmngr_pool *pool, struct lmi_binding *binding);
lmngr_status lmi_regions_register(lmngr_pool *pool, struct lmi_binding *const *bindings, size_t count, size_t from,
                                  size_t to);
/* Stops caches from using them, and has caches let go of those that nobody holds. */
void lmi_regions_withdraw(lmngr_pool *pool, struct lmi_binding *binding, size_t from, size_t to);
/* Goes on after a failure, whose blocks it marks as spoiled. */
lmngr_status lmi_regions_deregister(lmngr_pool *pool, struct lmi_binding *binding, size_t from, size_t to);

static inline size_t lmi_region_index(const lmngr_pool *pool, const struct lmi_binding *binding, size_t index)
{
    size_t chunk = lmi_chunk_of(&pool->shape, index);
    size_t before = chunk == 0 ? 0 : binding->first_regions + (chunk - 1) * binding->chunk_regions;
    uint32_t place = (uint32_t)(index - lmi_chunk_start(&pool->shape, chunk));
    return before + (place < binding->region_blocks ? 0 : place / binding->region_blocks);
}

/* Contexts made one after another start their search at different slots, so the first probe usually finds it. */
static inline size_t lmi_nth_slot(const lmngr_nc *nc, size_t probe)
{
    return (nc->serial + probe) % LMNGR_MAX_CONTEXTS;
}

/* Needs `admin` or a lent block, either of which keeps every binding that it sees from being freed. */
static inline struct lmi_binding *lmi_find_binding(const lmngr_pool *pool, const lmngr_nc *nc, size_t *slot)
{
    for (size_t probe = 0; probe < LMNGR_MAX_CONTEXTS; probe++) {
        *slot = lmi_nth_slot(nc, probe);
        struct lmi_binding *binding = pool->bindings[*slot];
        if (binding && binding->nc == nc)
            return binding;
    }
    return NULL;
}

/* contexts.c */
size_t lmi_pool_bindings(const lmngr_pool *pool, struct lmi_binding *bindings[LMNGR_MAX_CONTEXTS]);
/* Deregisters and frees it. Needs `admin`. */
lmngr_status lmi_binding_end(lmngr_pool *pool, struct lmi_binding *binding);
/* The link to a removed context that waits for no block any more, or NULL. Needs `lock`. */
struct lmi_binding **lmi_pool_find_due(lmngr_pool *pool);
/* Ends every such context, and warns if one refuses. Needs neither lock. */
void lmi_pool_settle(lmngr_pool *pool);

#endif
