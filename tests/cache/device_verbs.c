/* Reads a memory region by an RDMA write from it to a second device. */
#include "examples/pool/link.h"
#include "tests/cache/rig.h"
#include <lmngr/verbs.h>

const bool device_pins_read_only = true, device_hides_pages_from_children = true;

static lmngr_nc *ncs[2];
static struct link wire;
static struct ibv_mr *target;

lmngr_nc *device_open(void)
{
    size_t count = 0;
    OK(lmngr_nc_open_devices(NULL, ncs, 2, &count));
    CHECK(count == 2);
    wire = link_open(lmngr_nc_pd(ncs[0]), lmngr_nc_pd(ncs[1]));
    target = ibv_reg_mr(lmngr_nc_pd(ncs[1]), map_pages(1), PAGE, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
    CHECK(target);
    return ncs[0];
}

void device_close(lmngr_nc *nc)
{
    link_close(wire);
    CHECK(ibv_dereg_mr(target) == 0);
    OK(lmngr_nc_destroy(nc));
    OK(lmngr_nc_destroy(ncs[1]));
}

uint64_t device_read(void *handle, const void *addr)
{
    struct ibv_sge source = {(uintptr_t)addr, sizeof(uint64_t), ((struct ibv_mr *)handle)->lkey};
    CHECK(link_write(wire, source, (uintptr_t)target->addr, target->rkey) == IBV_WC_SUCCESS);
    return *(volatile uint64_t *)target->addr;
}
