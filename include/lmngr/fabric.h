/* Network contexts for libfabric domains. A handle is a struct fid_mr *, so fi_mr_desc() gives its local descriptor.
 *
 * liblmngr does not load libfabric: it works through the caller's objects. In a build without libfabric's headers,
 * these calls give LMNGR_ERR_UNSUPPORTED. */
#ifndef LMNGR_FABRIC_H
#define LMNGR_FABRIC_H

#include <lmngr/lmngr.h>

#ifdef __cplusplus
extern "C" {
#endif

struct fi_info;
struct fid_domain;
struct fid_ep;

/** Zero means the default. */
typedef struct lmngr_fabric_params {
    size_t struct_size;
    /** The enabled endpoint to bind regions to, if the provider has FI_MR_ENDPOINT; otherwise it is ignored. Such a
     *  provider may refuse to deregister until the endpoint is closed. */
    struct fid_ep *ep;
    size_t max_reg_bytes; /**< Larger ranges are split. */
} lmngr_fabric_params;

/** Makes a context on the caller's domain, which must outlive it and must register synchronously (no FI_REG_MR).
 *  `info` is what the domain was opened with, and is not kept. NULL params mean the defaults.
 *
 *  The context follows the mr_mode in `info`: addresses or offsets, and the provider's keys or random ones.
 *  It is charged to the pinned budget if the mode has FI_MR_ALLOCATED or FI_MR_LOCAL. Unless the domain is
 *  FI_THREAD_SAFE, a call that may register or deregister counts as a use of the domain, which the caller serialises.
 *  @retval LMNGR_ERR_UNSUPPORTED The mode has FI_MR_MMU_NOTIFY, or a bit that this build does not know. */
LMNGR_API lmngr_status lmngr_nc_from_domain(struct fid_domain *domain, const struct fi_info *info,
                                            const lmngr_fabric_params *params, lmngr_nc **nc);

/** NULL unless it is a libfabric context. */
LMNGR_API struct fid_domain *lmngr_nc_domain(const lmngr_nc *nc);

/** What a peer needs to reach a range: 40 plain bytes in this host's byte order. */
typedef struct lmngr_fabric_desc {
    uint64_t addr; /**< For fi_write() and its like: a virtual address or an offset, as the provider wants. */
    uint64_t len;
    uint64_t generation; /**< The pool's, or 0 outside a pool. A peer that sees a higher one should drop its keys. */
    uint64_t key;        /**< It opens the whole region, not this range alone. */
    uint32_t access;     /**< The remote access bits. */
    uint32_t reserved;
} lmngr_fabric_desc;

/** Describes a lent block, in constant time.
 *  @retval LMNGR_ERR_NOT_FOUND The pool lacks the context, or the block is not lent.
 *  @retval LMNGR_ERR_UNSUPPORTED The provider has FI_MR_RAW: call fi_mr_raw_attr() on the handle instead. */
LMNGR_API lmngr_status lmngr_fabric_describe_block(const lmngr_block *block, const lmngr_nc *nc,
                                                   lmngr_fabric_desc *desc);

/** Describes a range of a held cache entry. desc->len is less than `len` if the range goes on in another segment. */
LMNGR_API lmngr_status lmngr_fabric_describe_reg(const lmngr_reg *reg, const lmngr_nc *nc, const void *addr, size_t len,
                                                 lmngr_fabric_desc *desc);

#ifdef __cplusplus
}
#endif
#endif
