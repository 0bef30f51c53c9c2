#include "lmngr/pool/memory.h"

#include "lmngr/core/collapse.h"
#include "lmngr/core/numa.h"
#include "lmngr/core/process.h"
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23
#endif
#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25
#endif

#define HUGE_REMEDY "set more aside with `sysctl vm.nr_hugepages=N`, or prefer huge pages instead of requiring them"

/* The seals let a peer that maps the file trust its size. */
static lmngr_status size_file(int fd, size_t len)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && len > limit.rlim_cur) /* or the kernel would raise SIGXFSZ */
        return LMI_FAIL(LMNGR_ERR_LIMIT,
                        "a pool of %zu bytes exceeds the file size limit of %ju; raise it with `ulimit -f`, or use "
                        "LMNGR_POOL_PRIVATE",
                        len, (uintmax_t)limit.rlim_cur);
    if (ftruncate(fd, (off_t)len) != 0 || fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0)
        return LMI_FAIL(LMNGR_ERR_SYSTEM, "cannot make a pool's memfd %zu bytes long: %m", len);
    return LMNGR_OK;
}

static lmngr_status open_file(struct lmi_memory *memory)
{
    memory->fd = memfd_create("lmngr-pool", MFD_CLOEXEC | MFD_ALLOW_SEALING | (memory->hugetlb ? MFD_HUGETLB : 0));
    struct stat file;
    if (memory->fd < 0 || (memory->hugetlb && fstat(memory->fd, &file) != 0))
        return LMI_FAIL(LMNGR_ERR_SYSTEM, "cannot make a memfd%s for a pool: %m%s",
                        memory->hugetlb ? " of huge pages" : "", errno == EMFILE ? "; raise `ulimit -n`" : "");
    if (memory->hugetlb)
        memory->page_size = (size_t)file.st_blksize;
    return LMNGR_OK;
}

static lmngr_status map_range(struct lmi_memory *memory, size_t alignment)
{
    memory->base = lmi_reserve_aligned(memory->len, lmi_max(alignment, memory->page_size));
    int flags = (memory->fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED) | (memory->reserved ? 0 : MAP_NORESERVE);
    if (!memory->base ||
        mmap(memory->base, memory->len, PROT_READ | PROT_WRITE, flags | MAP_FIXED, memory->fd, 0) == MAP_FAILED)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "cannot map %zu bytes for a pool: %m; make it smaller, or check `ulimit -v`",
                        memory->len);
    if (madvise(memory->base, memory->len, MADV_DONTFORK) != 0)
        return LMI_FAIL(LMNGR_ERR_SYSTEM, "cannot keep a pool's memory from forked children: %m");
    return LMNGR_OK;
}

static lmngr_status try_map(struct lmi_memory *memory, const struct lmi_memory_plan *plan, size_t len, size_t alignment,
                            bool hugetlb)
{
    *memory = (struct lmi_memory){.fd = -1,
                                  .page_size = lmi_page_size(),
                                  .hugetlb = hugetlb,
                                  .reserved = hugetlb && plan->huge_pages == LMNGR_HUGE_PREFER};
    lmngr_status status = hugetlb || !plan->anonymous ? open_file(memory) : LMNGR_OK;
    memory->len = lmi_align_up(len, memory->page_size);
    if (status == LMNGR_OK && memory->fd >= 0)
        status = size_file(memory->fd, memory->len);
    if (status == LMNGR_OK)
        status = map_range(memory, alignment);
    if (status == LMNGR_OK && plan->numa_node != LMI_NO_NODE)
        status = lmi_numa_place(memory->base, memory->len, plan->numa_node);
    if (status != LMNGR_OK)
        lmi_memory_unmap(memory, false);
    return status;
}

static lmngr_status commit_hugetlb(const struct lmi_memory *memory, size_t start, size_t end)
{
    start = lmi_align_down(start, memory->page_size);
    size_t len = lmi_align_up(end, memory->page_size) - start;
    /* fallocate() is for kernels before 5.14; it may not follow the range's NUMA policy. */
    if (madvise(memory->base + start, len, MADV_POPULATE_WRITE) == 0 ||
        (errno == EINVAL && fallocate(memory->fd, 0, (off_t)start, (off_t)len) == 0))
        return LMNGR_OK;
    return LMI_FAIL(LMNGR_ERR_NOMEM,
                    "the pool requires %zu huge pages of %zu bytes, and too few are free; " HUGE_REMEDY,
                    len / memory->page_size, memory->page_size);
}

/* A region has one file, so a pool cannot change its kind of page as it grows. It therefore takes huge pages only if
 * there are enough for its cap. */
static lmngr_status map_preferring_huge(struct lmi_memory *memory, const struct lmi_memory_plan *plan, size_t len,
                                        size_t alignment)
{
    if (try_map(memory, plan, len, alignment, true) == LMNGR_OK) {
        /* A reservation can still fail under a cgroup's limit, so take the pages now. */
        if (commit_hugetlb(memory, 0, len) == LMNGR_OK)
            return LMNGR_OK;
        lmi_memory_unmap(memory, false);
    }
    lmngr_status status =
        try_map(memory, plan, lmi_align_up(len, LMI_HUGE_PAGE), lmi_max(alignment, LMI_HUGE_PAGE), false);
    if (status != LMNGR_OK)
        return status;
    madvise(memory->base, memory->len, MADV_HUGEPAGE);
    memory->transparent = lmi_collapse_allowed();
    memory->page_size = memory->transparent ? LMI_HUGE_PAGE : memory->page_size;
    return LMNGR_OK;
}

size_t lmi_memory_skipped(const lmngr_region *given, size_t alignment)
{
    size_t start = given->addr ? (uintptr_t)given->addr : given->offset;
    return lmi_align_up(start, alignment) - start;
}

/* Caches find memory by its address, so it needs one that nothing else can have. A stray access faults. */
static lmngr_status name_dmabuf(struct lmi_memory *memory, size_t alignment)
{
    size_t page = lmi_page_size(), within = memory->fd_offset % page;
    if (!(memory->name_space = lmi_reserve_aligned(lmi_align_up(within + memory->len, page), lmi_max(alignment, page))))
        return LMI_FAIL(LMNGR_ERR_NOMEM, "cannot set aside %zu bytes of addresses for a dma-buf: %m; check `ulimit -v`",
                        memory->len);
    memory->base = memory->name_space + within;
    return LMNGR_OK;
}

static lmngr_status adopt(struct lmi_memory *memory, const lmngr_region *given, size_t len, size_t alignment)
{
    size_t skipped = lmi_memory_skipped(given, alignment);
    if (skipped > given->len || len > given->len - skipped)
        return LMI_FAIL(LMNGR_ERR_ARG,
                        "the pool needs %zu bytes aligned to %zu, but its memory is %zu bytes at %p; give it more, or "
                        "fewer blocks",
                        len, alignment, given->len, given->addr);
    *memory = (struct lmi_memory){.base = given->addr ? (char *)given->addr + skipped : NULL,
                                  .len = len,
                                  .page_size = lmi_page_size(),
                                  .fd = given->fd,
                                  .fd_offset = given->offset + skipped,
                                  .kind = given->kind,
                                  .given = true};
    return given->addr ? LMNGR_OK : name_dmabuf(memory, alignment);
}

lmngr_status lmi_memory_map(struct lmi_memory *memory, const struct lmi_memory_plan *plan, size_t len, size_t alignment)
{
    if (plan->given.len > 0)
        return adopt(memory, &plan->given, len, alignment);
    if (plan->huge_pages == LMNGR_HUGE_PREFER)
        return map_preferring_huge(memory, plan, len, alignment);
    return try_map(memory, plan, len, alignment, plan->huge_pages == LMNGR_HUGE_REQUIRE);
}

/* Preferring huge pages must not turn a vast pool that is little used into one that exhausts the machine. */
static bool is_affordable(size_t len)
{
    static const char label[] = "MemAvailable:";
    char text[256];
    const char *kib = lmi_read_text("/proc/meminfo", text, sizeof text) ? strstr(text, label) : NULL;
    return kib && len / 1024 <= strtoull(kib + strlen(label), NULL, 10) / 4;
}

/* By default the kernel gives a memfd none when it is touched, but it does collapse one when asked. */
static size_t commit_transparent(const struct lmi_memory *memory, size_t start, size_t end)
{
    if (!is_affordable(end - start))
        return 0;
    size_t done = start;
    while (done < end) {
        size_t page = lmi_align_down(done, LMI_HUGE_PAGE);
        /* The kernel collapses only where there is a page. This keeps the bytes, which other chunks may be using. */
        if (madvise(memory->base + done - done % lmi_page_size(), 1, MADV_POPULATE_WRITE) != 0 ||
            madvise(memory->base + page, LMI_HUGE_PAGE, MADV_COLLAPSE) != 0)
            break;
        done = lmi_min(page + LMI_HUGE_PAGE, end);
    }
    return done - start;
}

lmngr_status lmi_memory_commit(const struct lmi_memory *memory, size_t start, size_t end, size_t *huge_bytes)
{
    *huge_bytes = memory->hugetlb ? end - start : memory->transparent ? commit_transparent(memory, start, end) : 0;
    return memory->hugetlb ? commit_hugetlb(memory, start, end) : LMNGR_OK;
}

bool lmi_memory_release(const struct lmi_memory *memory, size_t start, size_t end)
{
    start = lmi_align_up(start, memory->page_size);
    end = lmi_align_down(end, memory->page_size);
    if (start >= end || memory->given || memory->reserved)
        return false;
    madvise(memory->base + start, end - start, memory->fd < 0 ? MADV_DONTNEED : MADV_REMOVE);
    return true;
}

void lmi_memory_unmap(struct lmi_memory *memory, bool abandon)
{
    if (memory->name_space && !abandon)
        munmap(memory->name_space, (size_t)(memory->base - memory->name_space) + memory->len);
    if (!memory->given && memory->base && !abandon)
        munmap(memory->base, memory->len);
    if (!memory->given && memory->fd >= 0)
        close(memory->fd);
    *memory = (struct lmi_memory){.fd = -1};
}
