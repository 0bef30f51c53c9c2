/* Mapping other processes' regions. */
#include "lmngr/core/collapse.h"
#include "lmngr/core/fork.h"
#include "lmngr/core/process.h"
#include "lmngr/nc/shm_link.h"
#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

/* A region need not start on a page, and its pages may be huge, so the address alone does not say what to unmap. */
struct attachment {
    lmngr_shm_key key;
    char *addr, *mapping;
    size_t mapping_len;
    unsigned forks;
    struct attachment *next;
};

enum { BUCKETS = 251, WRITE_SEALS = F_SEAL_WRITE | 0x10 /* F_SEAL_FUTURE_WRITE */ };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct attachment *buckets[BUCKETS];

static void take_lock(void)
{
    pthread_mutex_lock(&lock);
}

static void drop_lock(void)
{
    pthread_mutex_unlock(&lock);
}

LMI_ON_FORK(LMI_FORK_LEAVES, take_lock, drop_lock, drop_lock)

static struct attachment **bucket_of(const void *addr)
{
    return &buckets[(uintptr_t)addr % BUCKETS];
}

/* The owner's huge pages can be mapped as such only where addresses and offsets in the file are aligned alike. */
static char *map_file(int fd, size_t start, size_t len, size_t page)
{
    char *place = NULL;
    size_t lead = start % LMI_HUGE_PAGE;
    if (page < LMI_HUGE_PAGE && len >= LMI_HUGE_PAGE && (place = lmi_reserve_aligned(lead + len, LMI_HUGE_PAGE))) {
        if (lead > 0)
            munmap(place, lead);
        place += lead;
    }
    int flags = MAP_SHARED | MAP_NORESERVE | (place ? MAP_FIXED : 0);
    int seals = fcntl(fd, F_GET_SEALS);
    bool read_only = (fcntl(fd, F_GETFL) & O_ACCMODE) == O_RDONLY || (seals > 0 && (seals & WRITE_SEALS));
    char *mapping = mmap(place, len, read_only ? PROT_READ : PROT_READ | PROT_WRITE, flags, fd, (off_t)start);
    if (mapping == MAP_FAILED && place) {
        int error = errno;
        munmap(place, len);
        errno = error;
    }
    return mapping;
}

static lmngr_status map_grant(int fd, struct lmi_shm_grant grant, size_t offset, size_t part_len,
                              struct attachment *attachment)
{
    struct stat file;
    struct statfs system;
    if (fstat(fd, &file) != 0 || fstatfs(fd, &system) != 0)
        return LMI_FAIL(LMNGR_ERR_SYSTEM, "cannot examine a peer's shared memory: %m");
    uint64_t size = (uint64_t)file.st_size;
    if (grant.len != attachment->key.len || grant.len == 0 || grant.offset > size ||
        grant.len > lmi_align_up(size, lmi_page_size()) - grant.offset)
        return LMI_FAIL(LMNGR_ERR_PEER,
                        "the key says %ju bytes, but its owner offers %ju at offset %ju of a file of %ju",
                        (uintmax_t)attachment->key.len, (uintmax_t)grant.len, (uintmax_t)grant.offset, (uintmax_t)size);
    size_t page = system.f_type == HUGETLBFS_MAGIC ? (size_t)system.f_bsize : lmi_page_size();
    size_t first = grant.offset + offset;
    size_t start = lmi_align_down(first, page), len = lmi_align_up(first + part_len, page) - start;
    char *mapping = map_file(fd, start, len, page);
    if (mapping == MAP_FAILED)
        return LMI_FAIL(errno == ENOMEM ? LMNGR_ERR_NOMEM : LMNGR_ERR_SYSTEM,
                        "cannot map %zu bytes of a peer's shared memory: %m", len);
    /* A core dump would fill in every hole of every peer's sparse regions. */
    madvise(mapping, len, MADV_DONTDUMP);
    if (madvise(mapping, len, MADV_DONTFORK) != 0) {
        lmi_set_error("cannot keep a peer's shared memory from forked children: %m");
        munmap(mapping, len);
        return LMNGR_ERR_SYSTEM;
    }
    attachment->mapping = mapping;
    attachment->mapping_len = len;
    attachment->addr = mapping + (first - start);
    return LMNGR_OK;
}

lmngr_status lmi_shm_attach_part(const lmngr_shm_key *key, size_t offset, size_t len, unsigned limit_ms, void **addr)
{
    if (!key || !addr)
        return LMI_FAIL(LMNGR_ERR_ARG, "lmngr_shm_attach: the key or the output is NULL");
    if (offset > key->len || len > key->len - offset || (len == 0 && key->len != 0))
        return LMI_FAIL(LMNGR_ERR_ARG, "%zu bytes at offset %zu are not a part of a shared region of %ju", len, offset,
                        (uintmax_t)key->len);
    struct attachment *attachment = malloc(sizeof *attachment);
    if (!attachment)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory to attach shared memory");
    *attachment = (struct attachment){.key = *key, .forks = lmi_fork_count()};
    struct lmi_shm_grant grant;
    int fd;
    lmngr_status status = lmi_shm_ask(key, limit_ms, &grant, &fd);
    if (status == LMNGR_OK) {
        status = map_grant(fd, grant, offset, len, attachment);
        close(fd);
    }
    if (status != LMNGR_OK) {
        free(attachment);
        return status;
    }
    *addr = attachment->addr;
    take_lock();
    attachment->next = *bucket_of(*addr);
    *bucket_of(*addr) = attachment;
    drop_lock();
    return LMNGR_OK;
}

lmngr_status lmi_shm_attach_within(const lmngr_shm_key *key, unsigned limit_ms, void **addr)
{
    return lmi_shm_attach_part(key, 0, key ? key->len : 0, limit_ms, addr);
}

lmngr_status lmngr_shm_attach(const lmngr_shm_key *key, void **addr)
{
    return lmi_shm_attach_within(key, 0, addr);
}

lmngr_status lmngr_shm_detach(const lmngr_shm_key *key, void *addr)
{
    if (!key)
        return LMI_FAIL(LMNGR_ERR_ARG, "lmngr_shm_detach: the key is NULL");
    take_lock();
    struct attachment **link = bucket_of(addr);
    while (*link && ((*link)->addr != addr || memcmp(&(*link)->key, key, sizeof *key) != 0))
        link = &(*link)->next;
    struct attachment *attachment = *link;
    if (attachment)
        *link = attachment->next;
    drop_lock();
    if (!attachment)
        return LMI_FAIL(LMNGR_ERR_ARG, "%p is not an address that lmngr_shm_attach() gave for this key", addr);
    /* A forked child never had the mapping, and may have put something else there. */
    if (attachment->forks == lmi_fork_count())
        munmap(attachment->mapping, attachment->mapping_len);
    free(attachment);
    return LMNGR_OK;
}
