/* Gives a forked child memory of its own in place of the regions that it would share with its parent. */
#include "lmngr/mpool/arena.h"
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

/* Up to this much is copied, as fork() promises. Beyond it the child gets a private view of the file, which costs
 * nothing, but shows the parent's later writes in pages that the child has not written. */
enum { MOST_COPIED = 256 << 20, STAT_BLOCK = 512 };

/* What a component of the user's own maps is left to it. */
static bool is_shared(const struct arena *arena, const struct region *region)
{
    return region->memory.fd >= 0 &&
           (arena->component == &lmi_shared_component || arena->component == &lmi_huge_component);
}

static bool copy_data(int fd, char *copy, off_t len)
{
    for (off_t at = lseek(fd, 0, SEEK_DATA); at >= 0 && at < len; at = lseek(fd, at, SEEK_DATA)) {
        for (off_t end = lseek(fd, at, SEEK_HOLE); at != end;) {
            ssize_t got = end > at ? pread(fd, copy + at, (size_t)(end - at), at) : -1;
            if (got <= 0)
                return false;
            at += got;
        }
    }
    return true;
}

static void *copy_of(const lmngr_region *memory)
{
    void *copy = mmap(NULL, memory->len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (copy == MAP_FAILED)
        return NULL;
    if (copy_data(memory->fd, copy, (off_t)memory->len))
        return copy;
    munmap(copy, memory->len);
    return NULL;
}

void lmi_arena_before_fork(struct arena *arena)
{
    size_t left = MOST_COPIED;
    for (struct region *region = arena->regions; region; region = region->next) {
        struct stat file;
        if (is_shared(arena, region) && fstat(region->memory.fd, &file) == 0 &&
            (size_t)file.st_blocks * STAT_BLOCK <= left) {
            left -= (size_t)file.st_blocks * STAT_BLOCK;
            region->copy = copy_of(&region->memory);
        }
    }
}

void lmi_arena_in_parent(struct arena *arena)
{
    for (struct region *region = arena->regions; region; region = region->next) {
        if (region->copy)
            munmap(region->copy, region->memory.len);
        region->copy = NULL;
    }
}

static void make_private(struct region *region)
{
    lmngr_region *memory = &region->memory;
    bool moved = region->copy && mremap(region->copy, memory->len, memory->len, MREMAP_MAYMOVE | MREMAP_FIXED,
                                        memory->addr) != MAP_FAILED;
    if (!moved && mmap(memory->addr, memory->len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE,
                       memory->fd, 0) == MAP_FAILED)
        mprotect(memory->addr, memory->len, PROT_READ);
    close(memory->fd);
    memory->fd = region->owned.fd = -1;
    region->copy = NULL;
}

void lmi_arena_in_child(struct arena *arena)
{
    for (struct region *region = arena->regions; region; region = region->next) {
        if (is_shared(arena, region))
            make_private(region);
        region->inherited = true;
    }
    arena->sizes.root = NULL;
    arena->mapped = 0;
}
