/* Limits, and memory or contexts that refuse. */
#include "lmngr/core/budget.h"
#include "lmngr/rcache/userfaultfd.h"
#include "tests/cache/rig.h"
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

static lmngr_status try_get(const void *addr, size_t len, unsigned access)
{
    lmngr_reg *reg = NULL;
    lmngr_status status = lmngr_rcache_get(rig.cache, addr, len, access, &reg);
    CHECK((status == LMNGR_OK) == (reg != NULL));
    lmngr_rcache_put(reg);
    return status;
}

Test(limits, idle_entries_leave_in_the_order_of_their_last_use)
{
    enum { ROOM = 8, PAGES = 14 };
    START(.max_entries = ROOM);
    char *pages = map_pages(PAGES);
    size_t last_use[PAGES] = {0};
    uint64_t seed = 1;
    for (size_t now = 1; now <= scaled(4000); now++) {
        size_t page = draw(&seed, PAGES), newer = 0;
        for (size_t i = 0; i < PAGES; i++)
            newer += last_use[i] > last_use[page];
        CHECK(hits(pages + page * PAGE, PAGE) == (last_use[page] && newer < ROOM) && rig.live <= ROOM);
        last_use[page] = now;
    }
    CHECK(STATS.evictions == STATS.misses - ROOM && STATS.hits + STATS.misses == scaled(4000));
    rig_end();
}

/* Whatever limits the cache, it has room for four pages. */
static void check_room_for_four(const char *limit_name)
{
    char *pages = map_pages(16);
    lmngr_reg *held = hold(pages, 3 * PAGE);
    CHECK(!hits(pages + 4 * PAGE, PAGE));
    FAILS(LMNGR_ERR_LIMIT, try_get(pages + 8 * PAGE, 5 * PAGE, READ), limit_name);
    CHECK(hits(pages + 4 * PAGE, PAGE));
    GIVES(LMNGR_ERR_EXHAUSTED, try_get(pages + 8 * PAGE, 2 * PAGE, READ));
    lmngr_rcache_put(held);
    CHECK(!is_stale(pages + 8 * PAGE, 4 * PAGE) && STATS.bytes == 4 * PAGE && STATS.entries == 1);
    rig_end();
    CHECK(lmi_budget_used() == 0);
}

static void set_pages(const char *variable, size_t pages)
{
    char text[32];
    snprintf(text, sizeof text, "%zu", pages * PAGE);
    setenv(variable, text, 1);
}

Test(limits, never_fitting_differs_from_not_fitting_now)
{
    START(.max_bytes = 4 * PAGE);
    check_room_for_four("max_bytes");
    set_pages("LMNGR_RCACHE_MAX_BYTES", 4);
    START();
    check_room_for_four("LMNGR_RCACHE_MAX_BYTES");
    unsetenv("LMNGR_RCACHE_MAX_BYTES");
    set_pages("LMNGR_MAX_PINNED", 4);
    START();
    check_room_for_four("LMNGR_MAX_PINNED");
}

Test(limits, the_budget_is_shared_with_pools_and_other_caches)
{
    set_pages("LMNGR_MAX_PINNED", 8);
    START();
    struct mock mock;
    mock_start(&mock, 0, PINS);
    lmngr_pool *pool = MAKE_POOL(.block_size = PAGE, .list_size = 4);
    OK(lmngr_append_nc(pool, mock.nc));
    OK(lmngr_init(pool));
    char *pages = map_pages(16);
    CHECK(!hits(pages, 3 * PAGE));
    GIVES(LMNGR_ERR_EXHAUSTED, try_get(pages + 8 * PAGE, 5 * PAGE, READ));
    CHECK(hits(pages, 3 * PAGE)); /* evicting could not have helped */

    lmngr_rcache *other;
    lmngr_reg *reg;
    OK(lmngr_rcache_create(NULL, &other));
    OK(lmngr_rcache_append_nc(other, mock.nc));
    OK(lmngr_rcache_get(other, pages + 8 * PAGE, 4 * PAGE, READ, &reg));
    CHECK(rig.live == 0 && STATS.evictions == 1);
    lmngr_rcache_put(reg);
    OK(lmngr_rcache_destroy(other));
    OK(lmngr_destroy(pool));
    mock_end(&mock);
    rig_end();
}

Test(limits, a_context_that_is_full_costs_idle_entries_and_never_held_ones)
{
    enum { CAPACITY = 64, PAGES = 100 };
    rig.capacity = CAPACITY;
    START();
    char *pages = map_pages(PAGES);
    lmngr_reg *held[CAPACITY];
    for (size_t i = 0; i < PAGES; i++)
        CHECK(!is_stale(pages + i * PAGE, PAGE));
    CHECK(STATS.evictions == PAGES - CAPACITY);
    for (size_t i = 0; i < CAPACITY; i++)
        held[i] = hold(pages + i * PAGE, PAGE);
    FAILS(LMNGR_ERR_REGISTER, try_get(pages + CAPACITY * PAGE, PAGE, READ), "refused");
    for (size_t i = 0; i < CAPACITY; i++) {
        CHECK(read_through(held[i], pages + i * PAGE) == *(uint64_t *)(pages + i * PAGE));
        lmngr_rcache_put(held[i]);
    }
    CHECK(!is_stale(pages + CAPACITY * PAGE, PAGE));
    rig_end();
}

/* For writing, since some kernels will pin an inaccessible page for reading. */
Test(limits, overlapping_entries_merge_unless_a_neighbour_is_inaccessible)
{
    START();
    char *pages = map_pages(8);
    OK(try_get(pages, 2 * PAGE, READ_WRITE));
    OK(try_get(pages + PAGE, 2 * PAGE, READ_WRITE));
    CHECK(hits(pages, 3 * PAGE) && rig.live == 1);
    CHECK(mprotect(pages, PAGE, PROT_NONE) == 0);
    lmngr_reg *reg = NULL;
    OK(lmngr_rcache_get(rig.cache, pages + 2 * PAGE, 2 * PAGE, READ_WRITE, &reg));
    CHECK(lmngr_reg_addr(reg) == pages + 2 * PAGE && lmngr_reg_len(reg) == 2 * PAGE);
    CHECK(!is_stale(pages + 2 * PAGE, 2 * PAGE) && rig.made == 3);
    lmngr_rcache_put(reg);
    rig_end();
}

Test(limits, an_entry_for_reading_never_serves_a_request_to_write)
{
    START();
    uint64_t *word = (uint64_t *)map_pages(1);
    *word = 7;
    if (!device_pins_read_only)
        CHECK(!hits(word, PAGE));
    CHECK(mprotect(word, PAGE, PROT_READ) == 0);
    lmngr_reg *reg = hold(word, PAGE);
    CHECK(read_through(reg, word) == 7);
    lmngr_rcache_put(reg);
    GIVES(LMNGR_ERR_REGISTER, try_get(word, PAGE, READ_WRITE));
    CHECK(hits(word, PAGE));
    CHECK(mprotect(word, PAGE, PROT_READ | PROT_WRITE) == 0);
    OK(try_get(word, PAGE, READ_WRITE));
    CHECK(rig.made == 2 && !is_stale(word, PAGE));
    rig_end();
}

static void check_right_and_uncached(char *page)
{
    START();
    CHECK(!is_stale(page, PAGE) && !is_stale(page, PAGE));
    CHECK(madvise(page, PAGE, MADV_DONTNEED) == 0);
    CHECK(!is_stale(page, PAGE));
    CHECK(STATS.uncached == 3 && rig.live == 0);
}

Test(limits, without_userfaultfd_results_are_right_and_uncached)
{
    struct sock_filter rules[] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
                                  BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_userfaultfd, 0, 1),
                                  BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
                                  BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)};
    setenv("LMNGR_MONITOR", "0", 1);
    for (int denied = 0; denied <= 1; denied++) {
        char *page = map_pages(1);
        lmngr_watch *watch;
        check_right_and_uncached(page);
        CHECK(STATS.uncached_no_monitor == 3 && !lmngr_monitor_available());
        FAILS(LMNGR_ERR_UNSUPPORTED, lmngr_watch_create(page, PAGE, NULL, NULL, &watch), "no monitor");
        rig_end();
        unsetenv("LMNGR_MONITOR");
        CHECK(lmngr_monitor_available() == !denied);
        CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
        CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){LMI_COUNT(rules), rules}) == 0);
    }
}

static void watch_as_another_owner(char *page)
{
    int fd = (int)syscall(SYS_userfaultfd, O_CLOEXEC | UFFD_USER_MODE_ONLY);
    CHECK(ioctl(fd, UFFDIO_API, &(struct uffdio_api){.api = UFFD_API}) == 0);
    CHECK(ioctl(fd, UFFDIO_REGISTER,
                &(struct uffdio_register){.range = {(uintptr_t)page, PAGE}, .mode = UFFDIO_REGISTER_MODE_WP}) == 0);
}

Test(limits, another_owners_range_is_right_uncached_and_left_to_it)
{
    char *theirs = map_pages(1), *reused = map_pages(1);
    watch_as_another_owner(theirs);
    check_right_and_uncached(theirs);
    CHECK(STATS.uncached_other_owner == 3);
    CHECK(!hits(reused, PAGE));
    map_over(reused, PAGE);
    watch_as_another_owner(reused);
    rig_end();
    CHECK(is_watched(theirs) && is_watched(reused));
}

Test(limits, a_mapping_is_watched_whole_until_its_last_entry_goes)
{
    START(.max_entries = 2);
    char *pages = map_fenced(8), *other = map_fenced(1);
    CHECK(!is_watched(pages));
    CHECK(!hits(pages, 2 * PAGE) && !hits(pages + 5 * PAGE, PAGE));
    CHECK(is_watched(pages) && is_watched(pages + 7 * PAGE) && !is_watched(other));
    CHECK(!hits(other, PAGE) && is_watched(pages));
    OK(try_get(other, PAGE, LMNGR_ACCESS_WRITE));
    CHECK(!is_watched(pages) && !is_watched(pages + 5 * PAGE) && is_watched(other));
    OK(lmngr_rcache_flush(rig.cache));
    CHECK(!is_watched(other));
    rig_end();
}

Test(limits, a_mapping_of_which_a_part_is_cached_can_be_resized_and_moved)
{
    START();
    size_t pages = 16;
    char *mapping = map_pages(pages);
    for (int round = 0; round < 6; round++, pages *= 2) {
        CHECK(!is_stale(mapping + 3 * PAGE, 2 * PAGE) && !is_stale(mapping + (pages - 2) * PAGE, PAGE));
        CHECK(hits(mapping + 3 * PAGE, PAGE));
        mapping = mremap(mapping, pages * PAGE, 2 * pages * PAGE, MREMAP_MAYMOVE);
        CHECK(mapping != MAP_FAILED);
    }
    rig_end();
}

static void use_heap(void *block)
{
    CHECK(*(char *)block == 1);
    free(block);
    free(memset(malloc(64 * KIB), 2, 64 * KIB));
}

/* io_uring hides nothing from a child, so there the test does what libibverbs would. */
Test(limits, a_child_has_the_heap_that_idle_entries_cover_under_rdmav_fork_safe)
{
    setenv("RDMAV_FORK_SAFE", "1", 1);
    START();
    char *freed = malloc(64 * KIB), *kept = malloc(64 * KIB);
    CHECK(freed && kept && !hits(freed, 64 * KIB) && !hits(kept, 64 * KIB));
    for (size_t i = 0; !device_hides_pages_from_children && i < 2; i++)
        CHECK(madvise((void *)lmi_align_down((uintptr_t)(i ? kept : freed), PAGE), 64 * KIB, MADV_DONTFORK) == 0);
    *kept = 1;
    free(freed);
    finish_child(start_child(use_heap, kept));
    CHECK(!is_stale(kept, 64 * KIB));
    free(kept);
    rig_end();
}
