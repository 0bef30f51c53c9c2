/* Writes one block into another, out of one RDMA device and in through a second. One pool serves both devices. */
#include "check.h"
#include "link.h"
#include <lmngr/verbs.h>

int main(void)
{
    lmngr_nc *devices[2];
    size_t count;
    lmngr_pool *pool;
    check(lmngr_nc_open_devices(NULL, devices, 2, &count));
    check(lmngr_create(NULL, &pool));
    for (size_t i = 0; i < count; i++)
        check(lmngr_append_nc(pool, devices[i]));
    lmngr_nc *out = devices[0], *in = devices[count - 1];

    /* The receiver takes a block, and would send its descriptor to the peer. */
    lmngr_block *target, *source;
    lmngr_block_desc remote;
    check(lmngr_alloc(pool, &target));
    check(lmngr_block_describe(target, in, &remote));

    check(lmngr_alloc(pool, &source));
    char *text = lmngr_block_addr(source);
    int len = snprintf(text, lmngr_block_size(source), "hello from %s to %s", lmngr_nc_name(out), lmngr_nc_name(in));
    struct ibv_sge payload = {.addr = (uintptr_t)text, .length = (uint32_t)len + 1};
    check(lmngr_block_keys(source, out, &payload.lkey, NULL));

    struct link link = link_open(lmngr_nc_pd(out), lmngr_nc_pd(in));
    enum ibv_wc_status outcome = link_write(link, payload, remote.addr, remote.rkey);
    link_close(link);
    puts(outcome == IBV_WC_SUCCESS ? lmngr_block_addr(target) : ibv_wc_status_str(outcome));

    check(lmngr_free(source));
    check(lmngr_free(target));
    check(lmngr_destroy(pool));
    for (size_t i = 0; i < count; i++)
        check(lmngr_nc_destroy(devices[i]));
    return outcome == IBV_WC_SUCCESS ? EXIT_SUCCESS : EXIT_FAILURE;
}
