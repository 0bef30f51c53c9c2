/* Pools of device memory and of huge pages, and what is said when memory is refused. A memfd stands in for a dma-buf.
 */
#include "tests/pool/shared.h"

#include "lmngr/core/process.h"
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define REGION(...) (&(lmngr_region){.struct_size = sizeof(lmngr_region), __VA_ARGS__})

static int make_file(size_t len)
{
    int fd = memfd_create("stand-in", 0);
    CHECK(fd >= 0 && ftruncate(fd, (off_t)len) == 0);
    return fd;
}

/* Any touch of these pools faults. */
static void use_device_pool(const lmngr_region *memory, size_t skipped)
{
    struct mock device, host;
    mock_start(&device, 128 * KIB, LMNGR_NC_DEVICE_MEMORY | PINS);
    mock_start(&host, 0, 0);
    lmngr_pool *pool = MAKE_POOL(.memory = memory, .list_size = 3, .max_list_size = 6);
    OK(lmngr_append_nc(pool, device.nc));
    lmngr_block *blocks[6];
    OK(lmngr_alloc_bulk(pool, blocks, 6));
    lmngr_pool_info info = query(pool);
    CHECK(info.kind == memory->kind && info.pinned_bytes == 0 && (uintptr_t)info.base % (4 * KIB) == 0);
    CHECK(!memory->addr || info.base == (char *)memory->addr + skipped);
    for (size_t i = 0; i < 6; i++) {
        const lmngr_region *region = lmngr_block_handle(blocks[i], device.nc);
        size_t offset = memory->offset + skipped + (size_t)((char *)region->addr - (char *)info.base);
        CHECK(mock_covers(&device, blocks[i]) && region->kind == memory->kind && region->fd == memory->fd);
        CHECK(memory->fd < 0 || region->offset == offset);
    }
    FAILS(LMNGR_ERR_UNSUPPORTED, lmngr_append_nc(pool, host.nc), "\"mock\" takes only host memory");
    CHECK(host.calls == 0 && query(pool).contexts == 1);
    OK(lmngr_free_bulk(blocks, 6));
    OK(lmngr_trim(pool, NULL));
    OK(lmngr_destroy(pool));
    mock_end(&device);
    mock_end(&host);
}

Test(kinds, device_memory_is_carved_up_untouched_and_is_not_charged)
{
    setenv("LMNGR_MAX_PINNED", "4k", 1);
    int fd = make_file(MIB);
    char *unmapped = (char *)((uintptr_t)1 << 40) + 100;
    size_t skipped = 4 * KIB - 100;
    use_device_pool(REGION(.len = MIB / 2, .fd = fd, .offset = 100, .kind = LMNGR_MEMORY_DMABUF), skipped);
    use_device_pool(REGION(.addr = unmapped, .len = MIB / 2, .fd = fd, .offset = 100, .kind = LMNGR_MEMORY_DMABUF),
                    skipped);
    use_device_pool(REGION(.addr = unmapped, .len = MIB, .fd = -1, .kind = LMNGR_MEMORY_DEVICE), skipped);
    CHECK(lseek(fd, 0, SEEK_DATA) < 0 && close(fd) == 0);
}

Test(kinds, bad_device_regions_are_named)
{
    int fd = make_file(MIB);
    lmngr_pool *pool;
#define CREATE(...) lmngr_create(PARAMS(.memory = REGION(__VA_ARGS__)), &pool)
    FAILS(LMNGR_ERR_ARG, CREATE(.len = MIB, .fd = fd, .kind = 3), "kind is 3");
    FAILS(LMNGR_ERR_ARG, CREATE(.len = MIB, .fd = -1, .kind = LMNGR_MEMORY_DMABUF), "not open");
    FAILS(LMNGR_ERR_ARG, CREATE(.len = MIB, .fd = fd, .offset = 1, .kind = LMNGR_MEMORY_DMABUF), "too few");
    FAILS(LMNGR_ERR_ARG, CREATE(.addr = (void *)8, .len = MIB, .fd = fd, .kind = LMNGR_MEMORY_DMABUF), "into a page");
    FAILS(LMNGR_ERR_ARG, CREATE(.len = MIB, .fd = -1, .kind = LMNGR_MEMORY_DEVICE), "empty");
    OK(CREATE(.len = MIB, .fd = fd, .kind = LMNGR_MEMORY_DMABUF));
    CHECK(query(pool).list_size == 16);
    lmngr_nc *shm;
    OK(lmngr_nc_create_shm(&shm));
    OK(lmngr_append_nc(pool, shm));
    FAILS(LMNGR_ERR_UNSUPPORTED, lmngr_init(pool), "a dma-buf");
    OK(lmngr_destroy(pool));
    OK(lmngr_nc_destroy(shm));
}

/* ---- Huge pages ---- */

/* What the kernel says of the mapping that starts there. */
static size_t huge_bytes_at(const void *base)
{
    FILE *smaps = fopen("/proc/self/smaps", "r");
    CHECK(smaps);
    size_t kib = 0;
    bool inside = false;
    for (char line[512], *rest; fgets(line, sizeof line, smaps);) {
        uintptr_t start = strtoull(line, &rest, 16);
        if (*rest == '-')
            inside = start == (uintptr_t)base;
        else if (inside && (strstr(line, "AnonHugePages") || strstr(line, "PmdMapped") || strstr(line, "_Hugetlb")))
            kib += strtoull(strchr(line, ':') + 1, NULL, 10);
    }
    fclose(smaps);
    return kib * KIB;
}

static bool kernel_collapses_files(void)
{
    char modes[64];
    char *space = mmap(NULL, 4 * MIB, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    char *page = mmap((void *)lmi_align_up((uintptr_t)space, 2 * MIB), 2 * MIB, PROT_READ | PROT_WRITE,
                      MAP_SHARED | MAP_FIXED, make_file(2 * MIB), 0);
    *page = 1;
    return madvise(page, 2 * MIB, 25 /* MADV_COLLAPSE */) == 0 &&
           lmi_read_text("/sys/kernel/mm/transparent_hugepage/enabled", modes, sizeof modes) &&
           !strstr(modes, "[never]");
}

Test(kinds, a_shared_pool_that_prefers_huge_pages_gets_them_and_says_so)
{
    if (!kernel_collapses_files())
        cr_skip_test("this kernel does not collapse a memfd into huge pages");
    struct shared shared =
        share(PARAMS(.block_size = MIB, .list_size = 3, .max_list_size = 9, .huge_pages = LMNGR_HUGE_PREFER));
    lmngr_pool_info info = query(shared.pool);
    CHECK(info.page_size == 2 * MIB && info.huge_bytes == 3 * MIB && huge_bytes_at(info.base) >= 4 * MIB);

    /* The second chunk shares a huge page with the first. */
    lmngr_block *blocks[8];
    OK(lmngr_alloc_bulk(shared.pool, blocks, 2));
    char *kept = memset((char *)info.base + 2 * MIB, 7, MIB);
    OK(lmngr_alloc_bulk(shared.pool, blocks + 2, 6));
    CHECK(query(shared.pool).huge_bytes == 9 * MIB && huge_bytes_at(info.base) == 10 * MIB);
    OK(lmngr_free_bulk(blocks + 2, 6));
    OK(lmngr_trim(shared.pool, NULL));
    CHECK(query(shared.pool).huge_bytes == 3 * MIB && huge_bytes_at(info.base) >= 4 * MIB);
    CHECK(kept[0] == 7 && kept[MIB - 1] == 7);
    OK(lmngr_free_bulk(blocks, 2));
    increment_as_peer(&shared);
    CHECK(shared.bytes[0] == 1);
    unshare_pool(&shared);
}

Test(kinds, a_pool_too_large_to_commit_stays_untouched_and_says_so)
{
    size_t machine = (size_t)sysconf(_SC_PHYS_PAGES) * lmi_page_size();
    lmngr_pool *pool =
        MAKE_POOL(.block_size = 2 * MIB, .list_size = machine / (2 * MIB), .huge_pages = LMNGR_HUGE_PREFER);
    OK(lmngr_init(pool));
    lmngr_pool_info info = query(pool);
    CHECK(info.huge_bytes == 0 && info.page_size == lmi_page_size() && resident_pages(info.base, 64 * MIB) == 0);
    OK(lmngr_destroy(pool));
}

/* ---- A context's own words ---- */

static int refuse(void *error, const lmngr_region *region, void **handle)
{
    *handle = region->addr;
    return *(int *)error;
}

static int never_let_go(void *arg, void *handle)
{
    (void)arg, (void)handle;
    return -301;
}

static const char *own_words(void *arg, int error)
{
    (void)arg;
    return error == 300 ? "the table is full" : error == 301 ? "the key is busy" : NULL;
}

Test(kinds, errors_are_told_in_the_contexts_own_words)
{
    int error = 300;
    lmngr_nc_ops ops = {sizeof ops, "own", refuse, never_let_go, .flags = LMNGR_NC_NO_PIN, .error_text = own_words};
    lmngr_nc *nc;
    OK(lmngr_nc_create(&ops, &error, &nc));
    lmngr_pool *pool = make_pool(NULL);
    OK(lmngr_append_nc(pool, nc));
    FAILS(LMNGR_ERR_REGISTER, lmngr_init(pool), ": the table is full");
    error = 5;
    FAILS(LMNGR_ERR_REGISTER, lmngr_init(pool), strerror(5));
    error = 0;
    OK(lmngr_init(pool));
    FAILS(LMNGR_ERR_REGISTER, lmngr_remove_nc(pool, nc), ": the key is busy");
    GIVES(LMNGR_ERR_REGISTER, lmngr_destroy(pool));
    OK(lmngr_nc_destroy(nc));
}
