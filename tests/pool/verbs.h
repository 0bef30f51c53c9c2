/* Two active RDMA devices that can reach each other, and writes between them. */
#ifndef POOL_VERBS_H
#define POOL_VERBS_H

#include "examples/pool/link.h"
#include "tests/pool/support.h"
#include <lmngr/verbs.h>

enum { BLOCK_BYTES = 8 * KIB };

static lmngr_nc *devices[2];

static inline void open_devices(void)
{
    size_t count;
    OK(lmngr_nc_open_devices(NULL, devices, 2, &count));
    CHECK(count == 2 && lmngr_nc_pd(devices[0])->context != lmngr_nc_pd(devices[1])->context);
}

static inline void close_devices(void)
{
    OK(lmngr_nc_destroy(devices[0]));
    OK(lmngr_nc_destroy(devices[1]));
}

static inline lmngr_nc *new_domain(size_t index, const lmngr_verbs_params *params)
{
    struct ibv_pd *pd = ibv_alloc_pd(lmngr_nc_pd(devices[index % 2])->context);
    lmngr_nc *nc;
    OK(params ? lmngr_nc_from_pd_with(pd, params, &nc) : lmngr_nc_from_pd(pd, &nc));
    return nc;
}

/* A domain that still has a registration cannot be freed. */
static inline void free_domain(lmngr_nc *nc)
{
    struct ibv_pd *pd = lmngr_nc_pd(nc);
    OK(lmngr_nc_destroy(nc));
    CHECK(ibv_dealloc_pd(pd) == 0);
}

static inline lmngr_block_desc describe(const lmngr_block *block, const lmngr_nc *nc)
{
    lmngr_block_desc desc;
    OK(lmngr_block_describe(block, nc, &desc));
    return desc;
}

static inline enum ibv_wc_status write_block(lmngr_block *source, lmngr_nc *out, lmngr_nc *in, lmngr_block_desc target)
{
    struct ibv_sge payload = {.addr = (uintptr_t)lmngr_block_addr(source), .length = (uint32_t)target.len};
    OK(lmngr_block_keys(source, out, &payload.lkey, NULL));
    struct link link = link_open(lmngr_nc_pd(out), lmngr_nc_pd(in));
    enum ibv_wc_status outcome = link_write(link, payload, target.addr, target.rkey);
    link_close(link);
    return outcome;
}

#endif
