/* The registry of memory pools, and the allocator. */
#include "lmngr/core/collapse.h"
#include "tests/cache/rig.h"
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <lmngr/mpool.h>
#include <lmngr/shm.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

static lmngr_mpool *source;
static lmngr_allocator *allocator;

#define MODULE(...) (&(lmngr_mpool_params){.struct_size = sizeof(lmngr_mpool_params), __VA_ARGS__})

static void start(const char *component, size_t flags)
{
    OK(lmngr_mpool_open());
    OK(lmngr_mpool_create(component, NULL, &source));
    OK(lmngr_allocator_create(source, &(lmngr_allocator_params){sizeof(lmngr_allocator_params), .flags = flags},
                              &allocator));
}

static void end(void)
{
    OK(lmngr_allocator_destroy(allocator));
    OK(lmngr_mpool_destroy(source));
    OK(lmngr_mpool_close());
}

static char *allocate(size_t size)
{
    void *addr = NULL;
    OK(lmngr_mem_alloc(allocator, size, 0, &addr));
    return addr;
}

static int own_regions;

static int map_own(void *limit, lmngr_region *region)
{
    if (region->len > *(size_t *)limit)
        return ENOSPC;
    region->addr = map_pages(region->len / PAGE);
    own_regions++;
    return 0;
}

static void unmap_own(void *limit, const lmngr_region *region)
{
    (void)limit;
    CHECK(munmap(region->addr, region->len) == 0);
    own_regions--;
}

Test(allocator, components_and_modules_are_found_by_name)
{
    size_t limit = 8 * MIB;
    lmngr_mpool_component own = {sizeof own, "own", &limit, map_own, unmap_own, NULL};
    const lmngr_mpool_component *component;
    lmngr_mpool *named, *found;
    FAILS(LMNGR_ERR_STATE, lmngr_mpool_create("heap", NULL, &named), "lmngr_mpool_open");
    OK(lmngr_mpool_open());
    OK(lmngr_mpool_add_component(&own));
    FAILS(LMNGR_ERR_ARG, lmngr_mpool_add_component(&own), "already");
    FAILS(LMNGR_ERR_NOT_FOUND, lmngr_mpool_find_component("hepa", &component), "\"hepa\"; there are own, heap, huge");
    OK(lmngr_mpool_find_component("own", &component));
    CHECK(component->map == map_own);
    OK(lmngr_mpool_create("heap", MODULE(.name = "scratch"), &named));
    FAILS(LMNGR_ERR_ARG, lmngr_mpool_create("huge", MODULE(.name = "scratch"), &found), "already");
    FAILS(LMNGR_ERR_NOT_FOUND, lmngr_mpool_find("other", &found), "\"other\"");
    OK(lmngr_mpool_find("scratch", &found));
    CHECK(found == named);

    start("own", 0);
    void *addr = allocate(3 * MIB);
    FAILS(LMNGR_ERR_NOMEM, lmngr_mem_alloc(allocator, 9 * MIB, 0, &addr), "\"own\" cannot map");
    FAILS(LMNGR_ERR_STATE, lmngr_mpool_destroy(source), "allocators");
    FAILS(LMNGR_ERR_STATE, lmngr_allocator_destroy(allocator), "in use");
    CHECK(own_regions == 1);
    OK(lmngr_mem_free(allocator, addr));
    OK(lmngr_allocator_trim(allocator, NULL));
    CHECK(own_regions == 0);
    end();

    FAILS(LMNGR_ERR_STATE, lmngr_mpool_close(), "remains");
    OK(lmngr_mpool_destroy(named));
    OK(lmngr_mpool_close());
    OK(lmngr_mpool_open());
    GIVES(LMNGR_ERR_NOT_FOUND, lmngr_mpool_find_component("own", &component));
}

Test(allocator, bad_input_changes_nothing)
{
    start("shared", 0);
    void *addr = NULL;
    FAILS(LMNGR_ERR_ARG, lmngr_mem_alloc(allocator, 1, 48, &addr), "power of two");
    FAILS(LMNGR_ERR_NOMEM, lmngr_mem_alloc(allocator, SIZE_MAX, 0, &addr), "cannot allocate");
    FAILS(LMNGR_ERR_NOMEM, lmngr_mem_alloc(allocator, 1, SIZE_MAX / 2 + 1, &addr), "cannot allocate");
    CHECK(!addr);
    for (size_t size = 100; size < MIB; size *= 1000) {
        char *block = allocate(size);
        FAILS(LMNGR_ERR_NOT_FOUND, lmngr_mem_free(allocator, &addr), "foreign");
        FAILS(LMNGR_ERR_NOT_FOUND, lmngr_mem_free(allocator, (void *)UINTPTR_MAX), "foreign");
        FAILS(LMNGR_ERR_ARG, lmngr_mem_free(allocator, block + 64), "where an allocation starts");
        OK(lmngr_mem_free(allocator, block));
        FAILS(LMNGR_ERR_ARG, lmngr_mem_free(allocator, block), "already free");
    }
    OK(lmngr_mem_free(allocator, NULL));
    end();
}

static void allocate_at_random(void *arg, size_t thread)
{
    (void)arg;
    struct {
        uint64_t *addr, mark;
        size_t words;
    } blocks[40] = {0};
    uint64_t seed = thread + 1;
    size_t rounds = scaled(2000);
    for (size_t round = 0; round < rounds + LMI_COUNT(blocks); round++) {
        size_t i = round < rounds ? draw(&seed, LMI_COUNT(blocks)) : round - rounds;
        for (size_t at = 0; at < blocks[i].words; at += 1 + at / 4)
            CHECK(blocks[i].addr[at] == blocks[i].mark);
        OK(lmngr_mem_free(allocator, blocks[i].addr));
        if (round >= rounds)
            continue;
        size_t size = draw(&seed, (size_t)1 << draw(&seed, 23)), alignment = (size_t)1 << draw(&seed, 18);
        OK(lmngr_mem_alloc(allocator, size, alignment, (void **)&blocks[i].addr));
        CHECK((uintptr_t)blocks[i].addr % lmi_max(alignment, size >= 2 * MIB ? 2 * MIB : 64) == 0);
        blocks[i].words = size / 8;
        blocks[i].mark = thread << 32 | round;
        for (size_t at = 0; at < blocks[i].words; at += 1 + at / 4)
            blocks[i].addr[at] = blocks[i].mark;
    }
}

Test(allocator, blocks_of_any_size_are_aligned_and_never_overlap)
{
    static const char *const components[] = {"heap", "huge", "shared"};
    for (size_t i = 0; i < LMI_COUNT(components); i++) {
        start(components[i], LMNGR_ALLOCATOR_LAZY);
        run_threads(4, allocate_at_random, NULL);
        end();
    }
}

Test(allocator, thousands_of_shared_blocks_take_few_descriptors)
{
    enum { BLOCKS = 5000, SIZE = 200 * KIB };
    static char *blocks[BLOCKS];
    size_t descriptors = count_entries("/proc/self/fd"), offset;
    lmngr_shm_key key;
    start("shared", LMNGR_ALLOCATOR_LAZY);
    for (size_t i = 0; i < BLOCKS; i++) {
        blocks[i] = allocate(i % 2 ? SIZE : 8);
        OK(lmngr_shm_find(blocks[i], i % 2 ? SIZE : 8, &key, &offset));
    }
    CHECK(count_entries("/proc/self/fd") <= descriptors + 12);
    for (size_t i = 0; i < BLOCKS; i++)
        OK(lmngr_mem_free(allocator, blocks[i]));
    end();
    CHECK(count_entries("/proc/self/fd") == descriptors);
}

Test(allocator, a_peer_sees_a_shared_block_until_its_pages_are_given_back)
{
    enum { SIZE = 4 * MIB, VAST = 256 * MIB };
    start("shared", LMNGR_ALLOCATOR_LAZY);
    char *small = allocate(1), *block = allocate(SIZE), *vast = allocate(VAST);
    CHECK(resident_pages(vast, VAST) == 0 && resident_pages(block, SIZE) == 0);
    memset(block, 7, SIZE);
    lmngr_shm_key key;
    size_t offset = 1;
    void *view;
    OK(lmngr_shm_find(block, SIZE, &key, &offset));
    OK(lmngr_shm_attach(&key, &view));
    CHECK(offset % LMI_HUGE_PAGE == 0 && ((char *)view)[offset + SIZE - 1] == 7);
    OK(lmngr_mem_free(allocator, block));
    OK(lmngr_allocator_trim(allocator, NULL));
    CHECK(resident_pages((char *)view + offset, SIZE) == 0);
    OK(lmngr_shm_detach(&key, view));
    OK(lmngr_mem_free(allocator, vast));
    OK(lmngr_mem_free(allocator, small));
    end();
}

Test(allocator, shared_memory_is_registered_with_the_other_modules_contexts)
{
    START();
    lmngr_mpool *network;
    lmngr_reg *reg;
    OK(lmngr_mpool_open());
    OK(lmngr_mpool_create("heap", MODULE(.nc = rig.nc), &network));
    for (int lazy = 0; lazy <= 1; lazy++) {
        start("shared", lazy ? LMNGR_ALLOCATOR_LAZY : 0);
        uint64_t *word = (uint64_t *)allocate(100 * KIB);
        CHECK(rig.live == !lazy);
        *word = 7;
        OK(lmngr_rcache_get(lmngr_allocator_cache(allocator), word, 8, LMNGR_ACCESS_ALL, &reg));
        CHECK(rig.live == 1 && read_through(reg, word) == 7);
        lmngr_rcache_put(reg);
        void *more = NULL;
        setenv("LMNGR_MAX_PINNED", "1M", 1);
        GIVES(lazy ? LMNGR_OK : LMNGR_ERR_LIMIT, lmngr_mem_alloc(allocator, 2 * MIB, 0, &more));
        OK(lmngr_mem_free(allocator, more));
        OK(lmngr_mem_free(allocator, word));
        OK(lmngr_allocator_trim(allocator, NULL));
        CHECK(rig.live == 0);
        end();
    }
    OK(lmngr_mpool_destroy(network));
    rig_end();
}

Test(allocator, any_cache_trusts_its_memory_until_it_is_given_back)
{
    setenv("LMNGR_MONITOR", "0", 1);
    START();
    start("shared", LMNGR_ALLOCATOR_LAZY);
    char *block = allocate(100 * KIB);
    CHECK(!is_stale(block, 100 * KIB) && hits(block + 8, 50 * KIB));
    OK(lmngr_mem_free(allocator, block));
    CHECK(allocate(100 * KIB) == block && !is_stale(block, 100 * KIB) && rig.made == 1);
    char *anchor = allocate(4 * MIB); /* keeps the region mapped */
    OK(lmngr_mem_free(allocator, block));
    OK(lmngr_allocator_trim(allocator, NULL));
    CHECK(allocate(100 * KIB) == block && !is_stale(block, 100 * KIB));
    OK(lmngr_mem_free(allocator, anchor));
    CHECK(rig.made == 2 && STATS.uncached == 0);
    OK(lmngr_mem_free(allocator, block));
    end();
    rig_end();
}

struct family {
    char *small, *large;
    int go[2];
};

static void overwrite_and_free(void *arg)
{
    struct family *family = arg;
    char byte;
    CHECK(read(family->go[0], &byte, 1) == 1);
    CHECK(family->small[0] == 1 && family->large[MIB - 1] == 2);
    family->small[0] = family->large[0] = 9;
    OK(lmngr_mem_free(allocator, family->small));
    OK(lmngr_mem_free(allocator, family->large));
    GIVES(LMNGR_ERR_ARG, lmngr_mem_free(allocator, family->large));
    if (!SANITIZED) { /* a new region needs a thread, which a sanitizer forbids here */
        memset(allocate(8), 9, 8);
        memset(allocate(MIB), 9, MIB);
    }
}

Test(allocator, a_forked_child_has_a_copy_of_its_own)
{
    start("shared", LMNGR_ALLOCATOR_LAZY);
    struct family family = {.small = allocate(8), .large = allocate(MIB)};
    family.small[0] = 1;
    memset(family.large, 2, MIB);
    CHECK(pipe(family.go) == 0);
    pid_t child = start_child(overwrite_and_free, &family);
    family.large[MIB - 1] = 3;
    CHECK(write(family.go[1], "", 1) == 1);
    finish_child(child);
    CHECK(family.small[0] == 1 && family.large[0] == 2 && family.large[MIB - 1] == 3);
    OK(lmngr_mem_free(allocator, family.small));
    OK(lmngr_mem_free(allocator, family.large));
    end();
}

struct vast {
    char *block, *sparse;
    int go[2];
};

enum { BEYOND_256_MIB = 258 * MIB };

static void check_vast(void *arg)
{
    struct vast *vast = arg;
    char byte;
    CHECK(read(vast->go[0], &byte, 1) == 1);
    CHECK(resident_pages(vast->sparse + 4 * MIB, 4 * MIB) == 0 && vast->sparse[0] == 1);
    for (size_t at = 0; at < BEYOND_256_MIB; at += PAGE)
        CHECK(vast->block[at] == 1);
    vast->block[0] = 9;
}

Test(allocator, the_childs_copy_is_whole_at_any_size_and_leaves_out_untouched_pages)
{
    start("shared", LMNGR_ALLOCATOR_LAZY);
    struct vast vast = {.block = allocate(BEYOND_256_MIB), .sparse = allocate(8 * MIB)};
    for (size_t at = 0; at < BEYOND_256_MIB; at += PAGE)
        vast.block[at] = 1;
    vast.sparse[0] = 1;
    CHECK(pipe(vast.go) == 0);
    pid_t child = start_child(check_vast, &vast);
    vast.block[BEYOND_256_MIB - PAGE] = vast.block[0] = 2;
    OK(lmngr_mem_free(allocator, vast.sparse));
    OK(lmngr_allocator_trim(allocator, NULL));
    CHECK(write(vast.go[1], "", 1) == 1);
    finish_child(child);
    CHECK(vast.block[0] == 2);
    OK(lmngr_mem_free(allocator, vast.block));
    end();
}

/* ---- One registered arena ---- */

static lmngr_mpool *network;

static void start_registered(lmngr_nc *nc)
{
    OK(lmngr_mpool_open());
    OK(lmngr_mpool_create("heap", MODULE(.nc = nc), &network));
    start("heap", 0);
}

static void end_registered(void)
{
    end();
    OK(lmngr_mpool_destroy(network));
    OK(lmngr_mpool_close());
}

Test(allocator, a_thousand_allocations_are_one_registration_which_every_cache_uses)
{
    setenv("LMNGR_MONITOR", "0", 1);
    START();
    start_registered(rig.nc);
    for (int round = 0; round < 1000; round++) {
        char *block = allocate(20000);
        CHECK(round % 50 ? hits(block, 20000) : !is_stale(block, 20000));
        OK(lmngr_mem_free(allocator, block));
    }
    CHECK(rig.made == 1 && STATS.misses == 0);
    OK(lmngr_allocator_trim(allocator, NULL));
    CHECK(rig.live == 0);
    char *block = allocate(20000);
    CHECK(!is_stale(block, 20000) && rig.made == 2);
    OK(lmngr_mem_free(allocator, block));
    end_registered();
    rig_end();
}

static void churn(size_t rounds)
{
    void *blocks[8] = {0};
    uint64_t seed = 1;
    for (size_t round = 0; round < rounds; round++) {
        void **block = &blocks[draw(&seed, LMI_COUNT(blocks))];
        OK(lmngr_mem_free(allocator, *block));
        *block = allocate(draw(&seed, (size_t)1 << draw(&seed, 22)));
    }
    for (size_t i = 0; i < LMI_COUNT(blocks); i++)
        OK(lmngr_mem_free(allocator, blocks[i]));
}

static void forbid_system_calls(void)
{
    struct sock_filter rules[] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
                                  BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_exit_group, 0, 1),
                                  BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
                                  BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS)};
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){LMI_COUNT(rules), rules}) == 0);
}

static void churn_without_system_calls(void *unused)
{
    (void)unused;
    struct mock mock;
    mock_start(&mock, 0, 0);
    start_registered(mock.nc);
    for (int round = 0; round < 3; round++)
        churn(20000);
    CHECK(mock.calls < 16);
    if (SANITIZED) /* its malloc makes calls */
        return;
    forbid_system_calls();
    churn(20000);
    syscall(SYS_exit_group, 0);
}

Test(allocator, the_steady_state_makes_no_system_call)
{
    finish_child(start_child(churn_without_system_calls, NULL));
}

Test(allocator, idle_pieces_beyond_the_limit_go_back_oldest_first)
{
    struct mock mock;
    mock_start(&mock, 4 * MIB, 0);
    setenv("LMNGR_ALLOCATOR_KEEP", "8M", 1);
    start_registered(mock.nc);
    char *blocks[4], *vast = allocate(16 * MIB);
    for (size_t i = 0; i < 4; i++)
        memset(blocks[i] = allocate(4 * MIB), 1, 4 * MIB);
    for (size_t i = 0; i < 4; i++)
        OK(lmngr_mem_free(allocator, blocks[i]));
    OK(lmngr_mem_free(allocator, vast));
    for (size_t i = 0; i < 4; i++)
        CHECK(resident_pages(blocks[i], 4 * MIB) == (i < 2 ? 0 : 4 * MIB / PAGE));
    size_t bytes = 0;
    CHECK(mock.live == 2);
    OK(lmngr_allocator_trim(allocator, &bytes));
    CHECK(mock.live == 0 && bytes == 8 * MIB);
    end_registered();
    mock_end(&mock);
    setenv("LMNGR_ALLOCATOR_KEEP", "lots", 1);
    OK(lmngr_mpool_open());
    OK(lmngr_mpool_create("heap", NULL, &source));
    FAILS(LMNGR_ERR_ARG, lmngr_allocator_create(source, NULL, &allocator), "LMNGR_ALLOCATOR_KEEP");
}

Test(allocator, pieces_fit_the_budget_and_idle_ones_give_way_to_pools_and_caches)
{
    setenv("LMNGR_MAX_PINNED", "1M", 1);
    START();
    start_registered(rig.nc);
    char *blocks[16], *pages = map_pages(MIB / PAGE);
    for (size_t i = 0; i < LMI_COUNT(blocks); i++)
        blocks[i] = allocate(64 * KIB);
    void *more = NULL;
    GIVES(LMNGR_ERR_EXHAUSTED, lmngr_mem_alloc(allocator, 64 * KIB, 0, &more));
    for (size_t i = 0; i < LMI_COUNT(blocks); i++)
        OK(lmngr_mem_free(allocator, blocks[i]));
    OK(lmngr_mem_free(allocator, allocate(MIB)));
    CHECK(!is_stale(pages, MIB));
    OK(lmngr_mem_free(allocator, allocate(MIB)));
    lmngr_pool *pool = MAKE_POOL(.block_size = MIB, .list_size = 1);
    OK(lmngr_append_nc(pool, rig.nc));
    OK(lmngr_init(pool));
    OK(lmngr_destroy(pool));
    end_registered();
    rig_end();
}

static void allocate_and_get(void *nc, size_t thread)
{
    uint64_t seed = thread + 1;
    for (size_t round = 0; round < scaled(2000); round++) {
        size_t size = 8 + draw(&seed, (size_t)1 << draw(&seed, 22));
        char *block = allocate(size);
        lmngr_reg *reg;
        OK(lmngr_rcache_get(rig.cache, block, size, LMNGR_ACCESS_ALL, &reg));
        const lmngr_region *region = lmngr_reg_handle(reg, nc);
        CHECK((char *)region->addr <= block && block + size <= (char *)region->addr + region->len);
        lmngr_rcache_put(reg);
        OK(lmngr_mem_free(allocator, block));
    }
}

Test(allocator, each_block_lies_in_one_registration_while_pieces_come_and_go)
{
    struct mock mock;
    mock_start(&mock, 3 * MIB, LMNGR_NC_THREAD_SAFE);
    setenv("LMNGR_ALLOCATOR_KEEP", "2M", 1);
    OK(lmngr_rcache_create(NULL, &rig.cache));
    OK(lmngr_rcache_append_nc(rig.cache, mock.nc));
    start_registered(mock.nc);
    run_threads(4, allocate_and_get, mock.nc);
    CHECK(STATS.misses == 0);
    end_registered();
    OK(lmngr_rcache_destroy(rig.cache));
    mock_end(&mock);
}

Test(collapse, only_pages_that_are_all_in_use_become_a_huge_page)
{
    enum { COLLAPSE = 25 }; /* MADV_COLLAPSE, which older headers lack */
    char *start = (char *)lmi_align_up((uintptr_t)map_pages(6 * MIB / PAGE), LMI_HUGE_PAGE);
    for (size_t at = 0; at < 2 * MIB; at += PAGE)
        CHECK(((volatile char *)start)[at] == 0); /* maps the zero page */
    start[0] = start[2 * MIB] = 1;
    size_t before = resident_pages(start + 2 * MIB, 2 * MIB);
    if (before == 1) /* otherwise the system gives huge pages by itself */
        CHECK(!lmi_collapse(start, 2 * MIB) && !lmi_collapse(start + 2 * MIB, 2 * MIB));
    CHECK(resident_pages(start + 2 * MIB, 2 * MIB) == before);
    memset(start, 1, 2 * MIB);
    bool kernel_can = lmi_collapse_allowed() && madvise(start + 2 * MIB, 2 * MIB, COLLAPSE) == 0;
    CHECK(lmi_collapse(start, 2 * MIB) || !kernel_can);
    char *shared = map_file(start + 2 * MIB, 2 * MIB / PAGE);
    shared[0] = 1;
    before = resident_pages(shared, 2 * MIB);
    lmi_collapse(shared, 2 * MIB);
    CHECK(resident_pages(shared, 2 * MIB) == before);
    memset(shared, 1, 2 * MIB);
    CHECK(lmi_collapse(shared, 2 * MIB) || !kernel_can || madvise(shared, 2 * MIB, COLLAPSE) != 0);
    setenv("LMNGR_COLLAPSE", "0", 1);
    CHECK(!lmi_collapse(start, 2 * MIB));
}
