/* Network contexts for RDMA devices. A handle is a struct ibv_mr *.
 *
 * In a build without libibverbs, these calls give LMNGR_ERR_UNSUPPORTED. */
#ifndef LMNGR_VERBS_H
#define LMNGR_VERBS_H

#include <lmngr/lmngr.h>

#ifdef __cplusplus
extern "C" {
#endif

struct ibv_pd;

/** Lets the device reorder its writes to memory, where it can. Completions keep their order; polling on data breaks. */
#define LMNGR_VERBS_RELAXED_ORDERING 1U
/** On-demand paging, where the device has it for every reliable-connection operation that it can do: registration
 *  then pins nothing, and the device faults pages in as it needs them. Elsewhere the flag does nothing. */
#define LMNGR_VERBS_ON_DEMAND 2U

/** Zero means the default. */
typedef struct lmngr_verbs_params {
    size_t struct_size;
    size_t flags;
    size_t max_reg_bytes; /**< Lowers the device's own limit on one registration. */
} lmngr_verbs_params;

/** Makes a context on the caller's protection domain, which must outlive it. */
LMNGR_API lmngr_status lmngr_nc_from_pd(struct ibv_pd *pd, lmngr_nc **nc);
LMNGR_API lmngr_status lmngr_nc_from_pd_with(struct ibv_pd *pd, const lmngr_verbs_params *params, lmngr_nc **nc);

/** Opens every device that has an active port, nearest first and at most `capacity`, all or nothing. Each context has
 *  a protection domain of its own, which lmngr_nc_destroy() frees: destroy what you made on it first.
 *  @retval LMNGR_ERR_NOT_FOUND No device is active. */
LMNGR_API lmngr_status lmngr_nc_open_devices(const lmngr_verbs_params *params, lmngr_nc **ncs, size_t capacity,
                                             size_t *count);

/** NULL unless it is a verbs context. */
LMNGR_API struct ibv_pd *lmngr_nc_pd(const lmngr_nc *nc);

/** The LMNGR_VERBS_ flags in force, which lack LMNGR_VERBS_ON_DEMAND if the device does. 0 for other contexts. */
LMNGR_API size_t lmngr_verbs_flags(const lmngr_nc *nc);

/** A lent block's keys, in constant time. Either output may be NULL.
 *  @retval LMNGR_ERR_NOT_FOUND The pool lacks the context, or the block is not lent. */
LMNGR_API lmngr_status lmngr_block_keys(const lmngr_block *block, const lmngr_nc *nc, uint32_t *lkey, uint32_t *rkey);

/** What a peer needs to reach a block: 32 plain bytes in this host's byte order. */
typedef struct lmngr_block_desc {
    uint64_t addr, len;
    uint64_t generation; /**< The pool's. A peer that sees a higher one should drop the keys that it has kept. */
    uint32_t rkey;       /**< It opens the block's whole region, not the block alone. */
    uint32_t access;     /**< The remote access bits. */
} lmngr_block_desc;

LMNGR_API lmngr_status lmngr_block_describe(const lmngr_block *block, const lmngr_nc *nc, lmngr_block_desc *desc);

/** The keys of a held cache entry, for the segment that holds `addr`. Either output may be NULL. */
LMNGR_API lmngr_status lmngr_reg_keys(const lmngr_reg *reg, const lmngr_nc *nc, const void *addr, uint32_t *lkey,
                                      uint32_t *rkey);

/** Describes a range of a held cache entry. desc->len is less than `len` if the range goes on in another segment.
 *  The generation is 0 unless the key is a pool's. */
LMNGR_API lmngr_status lmngr_reg_describe(const lmngr_reg *reg, const lmngr_nc *nc, const void *addr, size_t len,
                                          lmngr_block_desc *desc);

#ifdef __cplusplus
}
#endif
#endif
