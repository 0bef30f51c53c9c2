/* The block manager: an aligned, contiguous pool of equal blocks, registered with up to 32 network contexts.
 *
 * Any thread may make any call, and a block may be freed by a thread other than the one that took it. */
#ifndef LMNGR_LMNGR_H
#define LMNGR_LMNGR_H

#include <lmngr/status.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct lmngr_nc lmngr_nc;
typedef struct lmngr_pool lmngr_pool;
typedef struct lmngr_block lmngr_block;

/** The library's release, such as "0.1.0". */
LMNGR_API const char *lmngr_version(void);

/* ---- Network contexts ---- */

/** Contexts in one pool or cache. */
#define LMNGR_MAX_CONTEXTS 32

#define LMNGR_ACCESS_READ 1U
#define LMNGR_ACCESS_WRITE 2U
#define LMNGR_ACCESS_REMOTE_READ 4U
#define LMNGR_ACCESS_REMOTE_WRITE 8U
#define LMNGR_ACCESS_ALL 15U
/** Peers may run atomic operations on the memory. Not every device can, so LMNGR_ACCESS_ALL leaves it out. */
#define LMNGR_ACCESS_REMOTE_ATOMIC 16U

/** The kinds of memory. lmngr never reads, writes, watches or advises on any but the first. */
enum {
    LMNGR_MEMORY_HOST = 0,
    /** An accelerator's pointer, which a network driver resolves by itself, as with nvidia-peermem. */
    LMNGR_MEMORY_DEVICE = 1,
    /** The dma-buf `fd`, from `offset`. Nothing need be mapped at `addr`, which is just its name to devices and peers:
     *  usually the accelerator's pointer. It must lie as far into a page as `offset` does. */
    LMNGR_MEMORY_DMABUF = 2
};

typedef struct lmngr_region {
    size_t struct_size;
    void *addr;
    size_t len;
    unsigned access;
    int fd; /**< What backs the range, at `offset`; -1 if nothing does. It stays open while the range is registered. */
    size_t offset;
    size_t kind; /**< An LMNGR_MEMORY_ value. */
} lmngr_region;

/** reg and dereg may run on several threads at once, lmngr's own among them. Without this flag they run one at a
 *  time, on a thread that called lmngr. */
#define LMNGR_NC_THREAD_SAFE 1U
/** Registration pins no pages, so it is not charged to the pinned budget. */
#define LMNGR_NC_NO_PIN 2U
/** reg looks at a region's kind. Without this flag it sees only host memory, and lmngr refuses the rest for it. */
#define LMNGR_NC_DEVICE_MEMORY 4U

/** Zero means the default. The callbacks must not change the pool that calls them. */
typedef struct lmngr_nc_ops {
    size_t struct_size;
    const char *name;
    int (*reg)(void *arg, const lmngr_region *region, void **handle); /**< 0 or an errno; a handle is never NULL. */
    int (*dereg)(void *arg, void *handle);                            /**< On failure the range is never reused. */
    void (*destroy)(void *arg);                                       /**< Optional; called by lmngr_nc_destroy(). */
    size_t max_reg_bytes;                                             /**< Larger ranges are split. */
    size_t flags;
    /** Optional: the context's words for an error that reg or dereg gave, or NULL if it is a plain errno. */
    const char *(*error_text)(void *arg, int error);
} lmngr_nc_ops;

/** Makes a context from callbacks; see also verbs.h, fabric.h, uring.h and shm.h. `ops` and its name are copied. */
LMNGR_API lmngr_status lmngr_nc_create(const lmngr_nc_ops *ops, void *arg, lmngr_nc **nc);

/** @retval LMNGR_ERR_STATE A pool or cache has it, or had it when it lent something that has not come back. */
LMNGR_API lmngr_status lmngr_nc_destroy(lmngr_nc *nc);

LMNGR_API const char *lmngr_nc_name(const lmngr_nc *nc);

/* ---- Pools ---- */

typedef enum lmngr_placement {
    LMNGR_PLACE_DEFAULT = 0, /**< The process's memory policy. */
    LMNGR_PLACE_NODE,        /**< On `numa_node`. */
    LMNGR_PLACE_CALLER,      /**< On the node where the thread that calls lmngr_create() runs. */
    LMNGR_PLACE_DEVICE       /**< On the node nearest `device`, if the machine says which that is. */
} lmngr_placement;

typedef enum lmngr_huge_pages {
    LMNGR_HUGE_DEFAULT = 0, /**< As LMNGR_HUGE_PAGES says. */
    LMNGR_HUGE_OFF,
    LMNGR_HUGE_PREFER,
    LMNGR_HUGE_REQUIRE
} lmngr_huge_pages;

/** Anonymous memory instead of a memfd: it needs no descriptor, and a shared-memory context refuses it. */
#define LMNGR_POOL_PRIVATE 1U

/** Zero means the default. What it points to is copied. */
typedef struct lmngr_params {
    size_t struct_size;
    size_t block_size;    /**< LMNGR_BLOCK_SIZE. */
    size_t list_size;     /**< Blocks at first: LMNGR_LIST_SIZE, or as many as fit in `memory`. */
    size_t alignment;     /**< Of every block; a power of two. LMNGR_ALIGNMENT. */
    size_t max_list_size; /**< An empty pool grows, up to this many blocks. By default it never does. */
    size_t grow_by;       /**< Blocks in each added chunk; by default list_size. */
    unsigned access;      /**< LMNGR_ACCESS_ALL. */
    lmngr_huge_pages huge_pages;
    lmngr_placement placement;
    int numa_node;
    const char *device; /**< An RDMA device, network interface or disk, or a PCI address. */
    /** The caller's own memory, which must outlive the pool. Set its fd to -1 if it has none; its access is unused.
     *  It may be device memory. If a dma-buf's addr is NULL, the pool gives it addresses, at which nothing is mapped.
     */
    const lmngr_region *memory;
    size_t flags;
} lmngr_params;

/** Makes a pool, which has no memory until lmngr_init(). NULL params mean the defaults. */
LMNGR_API lmngr_status lmngr_create(const lmngr_params *params, lmngr_pool **pool);

/** Replaces the three sizes, none of which may be 0.
 *  @retval LMNGR_ERR_STATE The pool is initialised. */
LMNGR_API lmngr_status lmngr_tune(lmngr_pool *pool, size_t block_size, size_t list_size, size_t alignment);

/** Adds a context, and if the pool is initialised registers all of it, lent blocks too. Adding it again does nothing.
 *  @retval LMNGR_ERR_LIMIT There are 32 already, a block exceeds its max_reg_bytes, or the lock limit is too low. */
LMNGR_API lmngr_status lmngr_append_nc(lmngr_pool *pool, lmngr_nc *nc);

/** Stops lookups of the context at once. Handles already looked up stay valid: the pool deregisters when every block
 *  that is lent now has come back, and every cache entry that uses its handles has been put.
 *  @retval LMNGR_ERR_NOT_FOUND The pool lacks it.
 *  @retval LMNGR_ERR_REGISTER It is removed, but refused to deregister a range, whose blocks are never lent again. */
LMNGR_API lmngr_status lmngr_remove_nc(lmngr_pool *pool, lmngr_nc *nc);

/** Maps the pool and registers it with every context, all or nothing; after a failure it can be tuned and tried
 *  again. It does nothing to an initialised pool. lmngr itself touches no page, unless they are huge pages. */
LMNGR_API lmngr_status lmngr_init(lmngr_pool *pool);

/** Deregisters and unmaps. Threads that used the pool may live on, but none may be in a call to it.
 *  @retval LMNGR_ERR_STATE Blocks are lent, or the pool is an agent's region. Nothing has changed.
 *  @retval LMNGR_ERR_REGISTER The pool is gone, but a context refused to deregister, so its memory stays mapped. */
LMNGR_API lmngr_status lmngr_destroy(lmngr_pool *pool);

/** Deregisters and gives back each chunk that growth added and in which no block is lent. `blocks`, which may be
 *  NULL, gets the number of blocks that went. */
LMNGR_API lmngr_status lmngr_trim(lmngr_pool *pool, size_t *blocks);

typedef struct lmngr_pool_info {
    size_t struct_size;
    void *base; /**< Block i is at base + i * stride. NULL before init. */
    size_t block_size, alignment, stride;
    size_t list_size;     /**< Blocks now; before init, those that init will make. */
    size_t max_list_size; /**< The capacity: list_size if the pool cannot grow. */
    size_t page_size;     /**< The smallest that a block has; 0 before init. */
    size_t contexts;
    size_t lent;
    size_t peak; /**< Most blocks lent at once; it may count some that were idle in other threads' caches. */
    size_t pinned_bytes;
    uint64_t alloc_failures, register_failures;
    uint64_t generation; /**< Advanced by each remove, and each trim that frees something. */
    int numa_node;       /**< -1 if the pool is not placed. */
    unsigned access;
    size_t huge_bytes; /**< How much of the pool it has put on huge pages, reserved or transparent. */
    size_t kind;       /**< An LMNGR_MEMORY_ value. */
} lmngr_pool_info;

/** Takes the pool's lock and empties threads' caches, so keep it off the fast path. Set info->struct_size first. */
LMNGR_API lmngr_status lmngr_query(lmngr_pool *pool, lmngr_pool_info *info);

/** One registration of part of a pool. */
typedef struct lmngr_pool_region {
    size_t struct_size;
    size_t index; /**< As lmngr_block_region() gives it. It always names the same addresses; a trim may leave gaps. */
    void *addr;
    size_t len;
    void *handle; /**< Valid until the context is removed or the region is trimmed. */
    /** What a peer calls the region's first byte, and its remote key. Both are 0 unless the context is verbs, or
     *  libfabric without FI_MR_RAW. */
    uint64_t remote_addr, key;
    uint64_t generation; /**< The pool's. Growth adds regions without advancing it. */
} lmngr_pool_region;

/** Lists a context's regions in order of address, initialising the pool if need be. Fills at most `capacity`, and sets
 *  *count to the number that exist. Set regions[0].struct_size first, unless capacity is 0.
 *  @retval LMNGR_ERR_NOT_FOUND The pool lacks the context. */
LMNGR_API lmngr_status lmngr_list_regions(lmngr_pool *pool, const lmngr_nc *nc, lmngr_pool_region *regions,
                                          size_t capacity, size_t *count);

/* ---- Blocks ---- */

/** Lends a block until lmngr_free(), initialising or growing the pool if need be. lmngr never writes to a block.
 *  @retval LMNGR_ERR_EXHAUSTED Every block is lent, and the cap or the pinned budget allows no more. */
LMNGR_API lmngr_status lmngr_alloc(lmngr_pool *pool, lmngr_block **block);

#define LMNGR_WAIT_FOREVER UINT64_MAX

/** As lmngr_alloc(), but waits for a block to come back. The timeout covers all waiting for the pool's other users:
 *  for their blocks, and for their init, growth or change of contexts. It does not cover an init or growth that this
 *  call does itself, since a registration cannot be interrupted; to rule that out, call lmngr_init() and set no cap.
 *  @retval LMNGR_ERR_TIMEOUT None did in time. */
LMNGR_API lmngr_status lmngr_alloc_wait(lmngr_pool *pool, uint64_t timeout_ms, lmngr_block **block);

/** Lends `count` blocks or none. After a failure the array's contents are unspecified.
 *  @retval LMNGR_ERR_LIMIT The pool can never have so many. */
LMNGR_API lmngr_status lmngr_alloc_bulk(lmngr_pool *pool, lmngr_block **blocks, size_t count);

/** Gives a lent block `count` more owners, as when it is sent to several peers. Only an owner may call it.
 *  @retval LMNGR_ERR_STATE The block is not lent.
 *  @retval LMNGR_ERR_LIMIT It would have more than 16,777,215. */
LMNGR_API lmngr_status lmngr_block_retain(lmngr_block *block, size_t count);

/** 1 after an alloc, and 0 if the block is not lent. */
LMNGR_API size_t lmngr_block_owners(const lmngr_block *block);

/** Ends one owner's use of the block, which goes back to the pool with the last.
 *  @retval LMNGR_ERR_STATE The block is not lent. Nothing has changed. */
LMNGR_API lmngr_status lmngr_free(lmngr_block *block);

/** Frees blocks, of any pools: all of them, or none if one is NULL, not lent or named more often than it has owners. */
LMNGR_API lmngr_status lmngr_free_bulk(lmngr_block *const *blocks, size_t count);

LMNGR_API void *lmngr_block_addr(const lmngr_block *block);
LMNGR_API size_t lmngr_block_size(const lmngr_block *block);

/** The block's place in its pool, below max_list_size. SIZE_MAX for NULL. */
LMNGR_API size_t lmngr_block_index(const lmngr_block *block);

/** A word for the caller, kept outside the block. It starts as 0, and stays as it was set through frees and allocs. */
LMNGR_API uint64_t lmngr_block_user(const lmngr_block *block);
LMNGR_API void lmngr_block_set_user(lmngr_block *block, uint64_t word);

/** The context's handle for the region that holds a lent block, in constant time. It stays valid until the block is
 *  freed. NULL if the pool lacks the context or the block is not lent. */
LMNGR_API void *lmngr_block_handle(const lmngr_block *block, const lmngr_nc *nc);

/** The index of the context's region that holds a lent block, and the block's offset in it, in constant time. Either
 *  output may be NULL.
 *  @retval LMNGR_ERR_NOT_FOUND The pool lacks the context, or the block is not lent. */
LMNGR_API lmngr_status lmngr_block_region(const lmngr_block *block, const lmngr_nc *nc, size_t *region, size_t *offset);

/** The lent block that holds the address, or has the index, or NULL. They take no lock, and leave lmngr_last_error()
 * alone. */
LMNGR_API lmngr_block *lmngr_block_at(const lmngr_pool *pool, const void *addr);
LMNGR_API lmngr_block *lmngr_block_by_index(const lmngr_pool *pool, size_t index);

/* ---- Devices ---- */

typedef struct lmngr_device {
    size_t struct_size;
    char name[64];
    int numa_node; /**< -1 if the machine does not say. */
    int distance;  /**< As firmware gives it, where 10 is local; -1 if the node is unknown. */
} lmngr_device;

#define LMNGR_CALLERS_NODE (-1)

/** Lists RDMA devices, nearest to a NUMA node first and then by name. Fills at most `capacity`, and sets *count to the
 *  number that exist. Set devices[0].struct_size first, unless capacity is 0. */
LMNGR_API lmngr_status lmngr_list_devices(int numa_node, lmngr_device *devices, size_t capacity, size_t *count);

#ifdef __cplusplus
}
#endif

#include <lmngr/rcache.h>

#endif
