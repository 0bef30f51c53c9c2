#include "lmngr/core/collapse.h"

#include "lmngr/core/options.h"
#include "lmngr/core/process.h"
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25
#endif

static bool system_allows;

/* MADV_COLLAPSE ignores the administrator's "never", so we honour it ourselves. */
static void ask_system(void)
{
    char modes[64];
    system_allows =
        lmi_read_text("/sys/kernel/mm/transparent_hugepage/enabled", modes, sizeof modes) && !strstr(modes, "[never]");
}

bool lmi_collapse_allowed(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, ask_system);
    size_t wanted;
    return system_allows && lmi_option(LMI_OPT_COLLAPSE, &wanted) == LMNGR_OK && wanted;
}

/* Bits of /proc/self/pagemap. The zero page, and pages that a fork has left shared, are neither of the last two. */
#define PAGE_PRESENT (UINT64_C(1) << 63)
#define PAGE_OF_FILE (UINT64_C(1) << 61)
#define PAGE_EXCLUSIVE (UINT64_C(1) << 56)

/* mincore() will not do: it counts a page that was only read, which takes no memory. */
static bool is_all_in_use(int pagemap, uintptr_t start)
{
    uint64_t pages[64];
    for (size_t page = start / lmi_page_size(), left = LMI_HUGE_PAGE / lmi_page_size(); left > 0;) {
        size_t count = lmi_min(left, LMI_COUNT(pages)), bytes = count * sizeof *pages;
        if (pread(pagemap, pages, bytes, (off_t)(page * sizeof *pages)) != (ssize_t)bytes)
            return false;
        for (size_t i = 0; i < count; i++)
            if (!(pages[i] & PAGE_PRESENT) || !(pages[i] & (PAGE_OF_FILE | PAGE_EXCLUSIVE)))
                return false;
        page += count;
        left -= count;
    }
    return true;
}

static bool find_huge_pages(const void *addr, size_t len, uintptr_t *start, uintptr_t *end)
{
    *start = lmi_align_up((uintptr_t)addr, LMI_HUGE_PAGE);
    *end = lmi_align_down((uintptr_t)addr + len, LMI_HUGE_PAGE);
    return *start && *start < *end && lmi_collapse_allowed();
}

bool lmi_collapse(const void *addr, size_t len)
{
    int saved_errno = errno;
    uintptr_t start, end;
    int pagemap =
        find_huge_pages(addr, len, &start, &end) ? open("/proc/thread-self/pagemap", O_RDONLY | O_CLOEXEC) : -1;
    bool done = pagemap >= 0;
    if (done) {
        for (uintptr_t at = start; at < end; at += LMI_HUGE_PAGE)
            done &= is_all_in_use(pagemap, at) && madvise((void *)at, LMI_HUGE_PAGE, MADV_COLLAPSE) == 0;
        close(pagemap);
    }
    errno = saved_errno;
    return done;
}

bool lmi_commit_huge(void *addr, size_t len)
{
    int saved_errno = errno;
    uintptr_t start, end;
    bool done = find_huge_pages(addr, len, &start, &end);
    for (uintptr_t at = start; done && at < end; at += LMI_HUGE_PAGE) {
        *(volatile char *)at = 0; /* the kernel collapses only where there is a page */
        done = madvise((void *)at, LMI_HUGE_PAGE, MADV_COLLAPSE) == 0;
    }
    errno = saved_errno;
    return done;
}

char *lmi_reserve_aligned(size_t len, size_t alignment)
{
    size_t slack = alignment - lmi_page_size();
    char *start = mmap(NULL, len + slack, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED)
        return NULL;
    size_t before = lmi_align_up((uintptr_t)start, alignment) - (uintptr_t)start;
    if (before > 0)
        munmap(start, before);
    if (slack > before)
        munmap(start + before + len, slack - before);
    return start + before;
}
