/* Stable holds of memory that the caller describes, or that is longer than a context takes at once. */
#include "tests/cache/rig.h"
#include <lmngr/shm.h>
#include <unistd.h>

static struct mock mock;
static lmngr_rcache *cache;

static void start(size_t max_reg_bytes, size_t flags)
{
    mock_start(&mock, max_reg_bytes, flags);
    OK(lmngr_rcache_create(NULL, &cache));
    OK(lmngr_rcache_append_nc(cache, mock.nc));
}

static void end(void)
{
    OK(lmngr_rcache_destroy(cache));
    mock_end(&mock);
}

/* What was registered to serve a get. */
static lmngr_region serving(const char *addr, size_t len, unsigned access, size_t flags)
{
    lmngr_reg *reg;
    OK(lmngr_rcache_get_with(cache, addr, len, access, WITH(.flags = flags), &reg));
    lmngr_region region = *(lmngr_region *)lmngr_reg_handle(reg, mock.nc);
    lmngr_rcache_put(reg);
    return region;
}

Test(regions, gets_inside_a_long_hold_use_the_segment_that_they_lie_in)
{
    start(4 * PAGE, 0);
    char *pages = map_file(NULL, 10);
    lmngr_reg *held;
    OK(lmngr_rcache_get_with(cache, pages, 10 * PAGE, READ, WITH(.flags = LMNGR_GET_STABLE), &held));
    for (size_t page = 0; page < 20; page++)
        CHECK(serving(pages + page / 2 * PAGE, PAGE, READ, page % 2 * LMNGR_GET_STABLE).addr ==
              pages + page / 8 * 4 * PAGE);
    CHECK(serving(pages, 10 * PAGE, READ, 0).addr == pages && mock.calls == 3);
    for (int round = 0; round < 2; round++)
        CHECK(serving(pages + 3 * PAGE, 2 * PAGE, READ, 0).addr == pages + 3 * PAGE && mock.calls == 4);
    lmngr_rcache_put(held);
    CHECK(mock.live == 0);
    end();
}

/* A memfd stands in for the dma-buf, and nothing is mapped at its address. */
static lmngr_region device_region(void)
{
    int fd = memfd_create("device", MFD_CLOEXEC);
    char *name = map_fenced(8);
    CHECK(ftruncate(fd, (off_t)(16 * PAGE)) == 0 && munmap(name, 8 * PAGE) == 0);
    return (lmngr_region){sizeof(lmngr_region), name + 256, 7 * PAGE, READ, fd, PAGE + 256, LMNGR_MEMORY_DMABUF};
}

Test(regions, a_dma_buf_is_held_without_being_touched_and_gets_inside_it_hit)
{
    start(0, LMNGR_NC_DEVICE_MEMORY);
    lmngr_region region = device_region();
    char *addr = region.addr;
    lmngr_reg *held, *reg;
    OK(lmngr_rcache_get_region(cache, &region, NULL, &held));
    lmngr_region made = serving(addr + PAGE, 100, READ, 0);
    CHECK(made.addr == addr && made.len == region.len && made.kind == LMNGR_MEMORY_DMABUF && mock.calls == 1);
    for (int round = 0; round < 2; round++) {
        made = serving(addr + PAGE + 8, 100, READ_WRITE, LMNGR_GET_EXACT);
        CHECK(made.kind == LMNGR_MEMORY_DMABUF && made.fd == region.fd && made.offset == region.offset + PAGE + 8);
    }
    CHECK(mock.calls == 2);
    lmngr_rcache_put(held);
    CHECK(mock.live == 0);
    FAILS(LMNGR_ERR_ARG, lmngr_rcache_get(cache, addr, 1, READ, &reg), "not mapped");
    end();
}

/* As an accelerator's driver reserves addresses. */
static char *reserve_addresses(size_t pages)
{
    char *addresses = mmap(NULL, pages * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(addresses != MAP_FAILED);
    return addresses;
}

static lmngr_reg *hold_dma_buf(char *addr, int fd)
{
    lmngr_reg *held;
    lmngr_region region = {sizeof region, addr, 2 * PAGE, READ, fd, 0, LMNGR_MEMORY_DMABUF};
    OK(lmngr_rcache_get_region(cache, &region, NULL, &held));
    CHECK(((lmngr_region *)lmngr_reg_handle(held, mock.nc))->fd == fd);
    return held;
}

Test(regions, held_device_memory_is_never_taken_for_host_memory)
{
    start(0, LMNGR_NC_DEVICE_MEMORY);
    char *addr = reserve_addresses(4);
    int first_fd = memfd_create("first", 0), second_fd = memfd_create("second", 0);
    lmngr_reg *first = hold_dma_buf(addr, first_fd), *second = hold_dma_buf(addr + 2 * PAGE, second_fd), *reg;
    FAILS(LMNGR_ERR_STATE, lmngr_rcache_get(cache, addr + PAGE, 2 * PAGE, READ, &reg), "device memory");
    OK(lmngr_rcache_flush(cache));
    FAILS(LMNGR_ERR_STATE, lmngr_rcache_get(cache, addr, PAGE, READ, &reg), "lmngr_rcache_get_region");
    lmngr_reg *again = hold_dma_buf(addr, first_fd);
    lmngr_rcache_put(first);
    CHECK(serving(addr, PAGE, READ, 0).fd == first_fd);
    lmngr_rcache_put(again);
    lmngr_rcache_put(second);
    CHECK(serving(addr, PAGE, READ, 0).kind == LMNGR_MEMORY_HOST && stats_of(cache).entries == 0);
    end();
}

Test(regions, the_latest_description_of_an_address_serves_its_gets)
{
    start(0, LMNGR_NC_DEVICE_MEMORY);
    char *addr = map_pages(2);
    int first_fd = memfd_create("first", 0), second_fd = memfd_create("second", 0);
    CHECK(serving(addr, PAGE, READ, 0).kind == LMNGR_MEMORY_HOST);
    lmngr_reg *first = hold_dma_buf(addr, first_fd);
    CHECK(serving(addr, PAGE, READ, 0).fd == first_fd);
    lmngr_reg *second = hold_dma_buf(addr, second_fd);
    CHECK(serving(addr, PAGE, READ, 0).fd == second_fd);
    lmngr_rcache_put(first);
    CHECK(serving(addr, PAGE, READ, 0).fd == second_fd);
    lmngr_rcache_put(second);
    end();
}

enum { HOLDS = 6000 };
enum layout { DISJOINT, SLIDING, GROWING, SHRINKING };

/* This thread's own time, so that a busy machine does not count. */
static double seconds_to_hold_and_put(char *pages, enum layout layout, size_t flags)
{
    static lmngr_reg *holds[HOLDS];
    struct timespec from, to;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &from);
    for (size_t i = 0; i < HOLDS; i++) {
        const size_t first[] = {i, i, 0, 0}, count[] = {1, HOLDS, i + 1, HOLDS - i};
        OK(lmngr_rcache_get_with(cache, pages + first[layout] * PAGE, count[layout] * PAGE, READ,
                                 WITH(.flags = LMNGR_GET_STABLE | flags), &holds[i]));
    }
    for (size_t i = 0; i < HOLDS; i++)
        lmngr_rcache_put(holds[i]);
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &to);
    OK(lmngr_rcache_flush(cache));
    return (double)(to.tv_sec - from.tv_sec) + (double)(to.tv_nsec - from.tv_nsec) / 1e9;
}

/* A cost that grew with the number of holds would be some hundred times that of disjoint ones. */
Test(regions, thousands_of_holds_that_overlap_cost_about_what_disjoint_ones_do)
{
    start(0, 0);
    char *kinds[] = {map_file(NULL, 2 * HOLDS), map_pages(2 * HOLDS)};
    for (size_t variant = 0; variant < 4; variant++) {
        size_t flags = variant / 2 * LMNGR_GET_EXACT;
        double disjoint = seconds_to_hold_and_put(kinds[variant % 2], DISJOINT, flags);
        for (enum layout layout = SLIDING; layout <= SHRINKING; layout++)
            CHECK(seconds_to_hold_and_put(kinds[variant % 2], layout, flags) < 10 * disjoint + 0.05);
    }
    end();
}

Test(regions, a_bad_region_or_a_context_that_cannot_take_it_says_so)
{
    start(0, 0);
    lmngr_region region = device_region();
    lmngr_reg *reg = NULL;
    FAILS(LMNGR_ERR_UNSUPPORTED, lmngr_rcache_get_region(cache, &region, NULL, &reg), "only host memory");
    FAILS(LMNGR_ERR_ARG, lmngr_rcache_get_region(cache, NULL, NULL, &reg), "NULL");
    region.fd = -1;
    FAILS(LMNGR_ERR_ARG, lmngr_rcache_get_region(cache, &region, NULL, &reg), "not open");
    region.kind = LMNGR_MEMORY_HOST;
    FAILS(LMNGR_ERR_ARG, lmngr_rcache_get_region(cache, &region, NULL, &reg), "not mapped");
    CHECK(!reg && mock.calls == 0 && stats_of(cache).entries == 0);
    end();
}

Test(regions, a_segment_with_a_descriptor_can_be_shared_through_the_cache)
{
    int fd = memfd_create("segment", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    CHECK(ftruncate(fd, (off_t)(2 * PAGE)) == 0);
    char *page = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, (off_t)PAGE);
    lmngr_region region = {sizeof region, page, PAGE, READ, fd, .offset = PAGE};
    lmngr_nc *shm;
    lmngr_reg *held;
    lmngr_shm_key key;
    size_t offset;
    start(0, 0);
    OK(lmngr_nc_create_shm(&shm));
    OK(lmngr_rcache_append_nc(cache, shm));
    OK(lmngr_rcache_get_region(cache, &region, NULL, &held));
    OK(lmngr_shm_find(page, PAGE, &key, &offset));
    CHECK(serving(page, 1, READ, 0).offset == PAGE);
    lmngr_rcache_put(held);
    GIVES(LMNGR_ERR_NOT_FOUND, lmngr_shm_find(page, PAGE, &key, &offset));
    end();
    OK(lmngr_nc_destroy(shm));
}
