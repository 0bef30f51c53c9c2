/* Atomics, device memory and on-demand paging on real devices. Soft-RoCE lacks the last two, so the tests of what lmngr
 * asks for put a stand-in in front of libibverbs, which gives the device ordinary pages under the same addresses. */
#include "tests/pool/verbs.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <linux/udmabuf.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

TestSuite(verbs_kinds, .init = open_devices, .fini = close_devices, .timeout = 280);

static lmngr_pool *on_both_devices(lmngr_pool *pool)
{
    OK(lmngr_append_nc(pool, devices[0]));
    OK(lmngr_append_nc(pool, devices[1]));
    return pool;
}

static enum ibv_wc_status fetch_and_add(lmngr_block *result, lmngr_block_desc counter, uint64_t amount)
{
    struct ibv_sge old = {.addr = (uintptr_t)lmngr_block_addr(result), .length = sizeof amount};
    OK(lmngr_block_keys(result, devices[0], &old.lkey, NULL));
    struct ibv_send_wr *refused,
        add = {.sg_list = &old,
               .num_sge = 1,
               .opcode = IBV_WR_ATOMIC_FETCH_AND_ADD,
               .wr.atomic = {.remote_addr = counter.addr, .compare_add = amount, .rkey = counter.rkey}};
    struct link link = link_open(lmngr_nc_pd(devices[0]), lmngr_nc_pd(devices[1]));
    CHECK(ibv_post_send(link.from, &add, &refused) == 0);
    enum ibv_wc_status outcome = link_wait(link);
    link_close(link);
    return outcome;
}

Test(verbs_kinds, fetch_and_add_needs_the_atomic_right_in_a_pool_and_in_a_cache)
{
    lmngr_pool *plain = on_both_devices(MAKE_POOL(.list_size = 2));
    lmngr_pool *atomic = on_both_devices(MAKE_POOL(.list_size = 1, .access = LMNGR_ACCESS_REMOTE_ATOMIC));
    lmngr_block *result = take(plain), *guarded = take(plain), *open = take(atomic);
    uint64_t *old = lmngr_block_addr(result), *counter = lmngr_block_addr(open), *other = lmngr_block_addr(guarded);
    *counter = 40;
    CHECK(describe(open, devices[1]).access == LMNGR_ACCESS_REMOTE_ATOMIC);
    CHECK(fetch_and_add(result, describe(open, devices[1]), 2) == IBV_WC_SUCCESS && *old == 40 && *counter == 42);
    CHECK(fetch_and_add(result, describe(guarded, devices[1]), 2) == IBV_WC_REM_ACCESS_ERR && *other == 0);

    lmngr_rcache *cache;
    lmngr_reg *reg;
    lmngr_block_desc desc;
    uint32_t rkey;
    OK(lmngr_rcache_create(NULL, &cache));
    OK(lmngr_rcache_append_nc(cache, devices[1]));
    OK(lmngr_rcache_get(cache, other + 3, 8, LMNGR_ACCESS_REMOTE_ATOMIC, &reg));
    OK(lmngr_reg_describe(reg, devices[1], other + 3, 8, &desc));
    OK(lmngr_reg_keys(reg, devices[1], other + 3, NULL, &rkey));
    CHECK(rkey == desc.rkey && fetch_and_add(result, desc, 9) == IBV_WC_SUCCESS && other[3] == 9);
    GIVES(LMNGR_ERR_NOT_FOUND, lmngr_reg_keys(reg, devices[0], other + 3, NULL, &rkey));
    lmngr_rcache_put(reg);
    OK(lmngr_rcache_destroy(cache));
    OK(lmngr_free_bulk((lmngr_block *[]){result, guarded, open}, 3));
    OK(lmngr_destroy(plain));
    OK(lmngr_destroy(atomic));
}

/* ---- The stand-in ---- */

static bool standing_in;
static unsigned last_access;

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova, unsigned access)
{
    __typeof__(ibv_reg_mr_iova2) *real = dlsym(RTLD_NEXT, __func__);
    if (standing_in)
        last_access = access;
    return real(pd, addr, length, iova, standing_in ? access & ~(unsigned)IBV_ACCESS_ON_DEMAND : access);
}

struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length, uint64_t iova, int fd, int access)
{
    __typeof__(ibv_reg_dmabuf_mr) *real = dlsym(RTLD_NEXT, __func__);
    if (!standing_in)
        return real(pd, offset, length, iova, fd, access);
    void *pages = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_SHARED, fd, (off_t)offset);
    return ibv_reg_mr_iova2(pd, pages, length, iova, (unsigned)access);
}

static int make_file(void)
{
    int fd = memfd_create("stand-in", MFD_ALLOW_SEALING);
    CHECK(ftruncate(fd, MIB) == 0 && fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK) == 0);
    return fd;
}

static lmngr_pool *make_device_pool(int fd, size_t kind)
{
    lmngr_region memory = {sizeof memory,          kind == LMNGR_MEMORY_DEVICE ? (void *)((uintptr_t)1 << 40) : NULL,
                           .len = 8 * BLOCK_BYTES, .fd = fd,
                           .offset = 64 * KIB,     .kind = kind};
    return MAKE_POOL(.block_size = BLOCK_BYTES, .memory = &memory);
}

Test(verbs_kinds, a_device_that_cannot_take_device_memory_says_so)
{
    struct udmabuf_create wanted = {.memfd = (uint32_t)make_file(), .size = MIB};
    int dmabuf = ioctl(open("/dev/udmabuf", O_RDWR), UDMABUF_CREATE, &wanted);
    lmngr_pool *pool = on_both_devices(make_device_pool(dmabuf < 0 ? (int)wanted.memfd : dmabuf, LMNGR_MEMORY_DMABUF));
    if (getenv("GUEST"))
        FAILS(LMNGR_ERR_REGISTER, lmngr_init(pool), "driver cannot register a dma-buf");
    OK(lmngr_destroy(pool));
    pool = on_both_devices(make_device_pool(-1, LMNGR_MEMORY_DEVICE));
    FAILS(LMNGR_ERR_REGISTER, lmngr_init(pool), "nvidia-peermem");
    OK(lmngr_destroy(pool));
}

Test(verbs_kinds, a_write_reaches_the_right_part_of_an_unmapped_stand_in_for_a_dmabuf)
{
    standing_in = true;
    int fd = make_file();
    lmngr_nc *in = new_domain(1, &(lmngr_verbs_params){sizeof(lmngr_verbs_params), 0, 3 * BLOCK_BYTES});
    lmngr_pool *host = on_both_devices(MAKE_POOL(.block_size = BLOCK_BYTES)),
               *pool = make_device_pool(fd, LMNGR_MEMORY_DMABUF);
    OK(lmngr_append_nc(pool, in));
    lmngr_block *source = take(host), *blocks[8];
    OK(lmngr_alloc_bulk(pool, blocks, 8));
    for (size_t i = 0; i < 8; i++) {
        char arrived[BLOCK_BYTES];
        memset(lmngr_block_addr(source), (int)i + 1, BLOCK_BYTES);
        CHECK(write_block(source, devices[0], in, describe(blocks[i], in)) == IBV_WC_SUCCESS);
        CHECK(pread(fd, arrived, BLOCK_BYTES, (off_t)(64 * KIB + lmngr_block_index(blocks[i]) * BLOCK_BYTES)) > 0);
        CHECK(memcmp(arrived, lmngr_block_addr(source), BLOCK_BYTES) == 0);
    }
    OK(lmngr_free_bulk(blocks, 8));
    OK(lmngr_free(source));
    OK(lmngr_destroy(pool));
    OK(lmngr_destroy(host));
    free_domain(in);
}

static __typeof__(((struct verbs_context *)NULL)->query_device_ex) real_query;
static uint32_t claimed_paging;

static int claim_paging(struct ibv_context *device, const struct ibv_query_device_ex_input *input,
                        struct ibv_device_attr_ex *attr, size_t size)
{
    int error = real_query(device, input, attr, size);
    if (size == sizeof *attr)
        attr->odp_caps = (struct ibv_odp_caps){IBV_ODP_SUPPORT, {.rc_odp_caps = claimed_paging}};
    return error;
}

/* Whether it is in force, which the budget and a real write must agree with. */
static bool pages_on_demand(void)
{
    lmngr_nc *nc = new_domain(1, &(lmngr_verbs_params){sizeof(lmngr_verbs_params), LMNGR_VERBS_ON_DEMAND, 0});
    bool in_force = lmngr_verbs_flags(nc) & LMNGR_VERBS_ON_DEMAND;
    lmngr_pool *pool = MAKE_POOL(.block_size = BLOCK_BYTES, .list_size = 2);
    OK(lmngr_append_nc(pool, devices[0]));
    lmngr_block *source = take(pool), *target = take(pool);
    OK(lmngr_append_nc(pool, nc));
    CHECK(query(pool).pinned_bytes == (in_force ? 2 : 4) * BLOCK_BYTES);
    CHECK(!standing_in || (bool)(last_access & IBV_ACCESS_ON_DEMAND) == in_force);
    *(char *)lmngr_block_addr(source) = 5;
    CHECK(write_block(source, devices[0], nc, describe(target, nc)) == IBV_WC_SUCCESS);
    CHECK(*(char *)lmngr_block_addr(target) == 5);
    OK(lmngr_free_bulk((lmngr_block *[]){source, target}, 2));
    OK(lmngr_destroy(pool));
    free_domain(nc);
    return in_force;
}

Test(verbs_kinds, paging_on_demand_is_used_only_where_every_operation_has_it)
{
    pages_on_demand();
    struct verbs_context *device = verbs_get_ctx(lmngr_nc_pd(devices[1])->context);
    real_query = device->query_device_ex;
    device->query_device_ex = claim_paging;
    standing_in = true;
    claimed_paging = IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_RECV | IBV_ODP_SUPPORT_READ | IBV_ODP_SUPPORT_ATOMIC;
    CHECK(!pages_on_demand());
    claimed_paging |= IBV_ODP_SUPPORT_WRITE;
    CHECK(pages_on_demand());
}

Test(verbs_kinds, a_mapping_that_cannot_be_pinned_comes_with_a_remedy_that_works)
{
    int fd = make_file();
    lmngr_region memory = {sizeof memory, mmap(NULL, MIB, PROT_READ, MAP_SHARED, fd, 0), MIB, .fd = -1};
    lmngr_pool *writing = on_both_devices(MAKE_POOL(.memory = &memory));
    FAILS(LMNGR_ERR_REGISTER, lmngr_init(writing), "ask only for LMNGR_ACCESS_READ");
    lmngr_pool *reading = on_both_devices(MAKE_POOL(.memory = &memory, .access = LMNGR_ACCESS_REMOTE_READ));
    CHECK(lmngr_init(reading) == LMNGR_OK || strstr(lmngr_last_error(), "map it MAP_PRIVATE")); /* before Linux 6.2 */
    OK(lmngr_destroy(reading));
    CHECK(mmap(memory.addr, MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED, fd, 0) == memory.addr);
    OK(lmngr_init(writing));
    OK(lmngr_destroy(writing));
}
