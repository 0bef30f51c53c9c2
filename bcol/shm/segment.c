#include "bcol/shm/segment.h"

#include "lmngr/core/error.h"
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define LONGEST_SEGMENT ((uint64_t)SHM_WINDOWS * SHM_WINDOW_BYTES)

/* Processors fetch lines in pairs. */
enum { GRAIN = 2 * LMI_CACHE_LINE };

/* The free extents of one length. A job has few lengths. */
struct shm_size_class {
    size_t len;
    struct shm_extent *extents;
    struct shm_size_class *next;
};

static uint64_t index_offset(int local_rank)
{
    return SHM_CHUNK_BYTES + (uint64_t)local_rank * sizeof(struct shm_index);
}

static uint64_t first_chunk_for(int ranks)
{
    return lmi_align_up(index_offset(ranks), SHM_CHUNK_BYTES);
}

lmngr_status bcol_shm_segment_file(int ranks, int *fd)
{
    *fd = memfd_create("lmngr-node", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (*fd >= 0 && ftruncate(*fd, (off_t)first_chunk_for(ranks)) == 0 &&
        fcntl(*fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_SEAL) == 0)
        return LMNGR_OK;
    lmi_set_error("cannot make a memfd for the node's ranks to share: %m");
    if (*fd >= 0)
        close(*fd);
    *fd = -1;
    return LMNGR_ERR_SYSTEM;
}

lmngr_status bcol_shm_segment_open(struct shm_segment *segment, int ranks, int fd)
{
    segment->first_chunk = first_chunk_for(ranks);
    segment->fd = fd;
    pthread_mutex_init(&segment->lock, NULL);
    if (!(segment->windows = calloc(SHM_WINDOWS, sizeof *segment->windows)))
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a table of shared memory; free some");
    segment->header = (void *)shm_segment_at(segment, SHM_HEADER_OFFSET, sizeof *segment->header);
    return segment->header ? LMNGR_OK : LMNGR_ERR_NOMEM;
}

void bcol_shm_segment_close(struct shm_segment *segment)
{
    if (segment->fd < 0)
        return;
    for (struct shm_size_class *class; (class = segment->size_classes); free(class)) {
        segment->size_classes = class->next;
        for (struct shm_extent *extent; (extent = class->extents); free(extent))
            class->extents = extent->next;
    }
    for (size_t i = 0; i < segment->window_count; i++)
        if (segment->windows[i])
            munmap(segment->windows[i], SHM_WINDOW_BYTES);
    free(segment->windows);
    pthread_mutex_destroy(&segment->lock);
    close(segment->fd);
}

static bool ends_within(uint64_t offset, uint64_t len, uint64_t end)
{
    return offset < end && len <= end - offset;
}

static bool holds_locked(struct shm_segment *segment, uint64_t offset, uint64_t len)
{
    struct stat file;
    if (!ends_within(offset, len, segment->known_len) && fstat(segment->fd, &file) == 0)
        segment->known_len = lmi_min((uint64_t)file.st_size, LONGEST_SEGMENT);
    return ends_within(offset % SHM_WINDOW_BYTES, len, SHM_WINDOW_BYTES) &&
           ends_within(offset, len, segment->known_len);
}

static char *map_locked(struct shm_segment *segment, uint64_t offset)
{
    size_t index = offset / SHM_WINDOW_BYTES;
    char *window = atomic_load_explicit(&segment->windows[index], memory_order_relaxed);
    if (window)
        return window + offset % SHM_WINDOW_BYTES;
    window = mmap(NULL, SHM_WINDOW_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, segment->fd,
                  (off_t)(index * SHM_WINDOW_BYTES));
    if (window == MAP_FAILED)
        return LMI_FAIL(NULL, "cannot map %d more bytes of the node's shared memory: %m; raise `ulimit -v`",
                        SHM_WINDOW_BYTES);
    /* Much of it is holes, which a core dump or a huge page would fill. */
    madvise(window, SHM_WINDOW_BYTES, MADV_DONTDUMP);
    madvise(window, SHM_WINDOW_BYTES, MADV_NOHUGEPAGE);
    madvise(window, SHM_WINDOW_BYTES, MADV_DONTFORK);
    segment->window_count = lmi_max(segment->window_count, index + 1);
    /* Pairs with shm_segment_at(). */
    atomic_store_explicit(&segment->windows[index], window, memory_order_release);
    return window + offset % SHM_WINDOW_BYTES;
}

char *bcol_shm_map_window(struct shm_segment *segment, uint64_t offset, uint64_t len)
{
    pthread_mutex_lock(&segment->lock);
    char *at = holds_locked(segment, offset, len)
                   ? map_locked(segment, offset)
                   : LMI_FAIL(NULL, "%ju bytes at %ju are outside the node's shared memory", (uintmax_t)len,
                              (uintmax_t)offset);
    pthread_mutex_unlock(&segment->lock);
    return at;
}

struct shm_index *bcol_shm_index_of(struct shm_segment *segment, int local_rank)
{
    return (void *)shm_segment_at(segment, index_offset(local_rank), sizeof(struct shm_index));
}

/* Unlike ftruncate(), fallocate() cannot undo the growth that another rank has asked for. */
static lmngr_status take_chunk(struct shm_segment *segment)
{
    uint64_t start = segment->first_chunk + (uint64_t)atomic_fetch_add(&segment->header->chunks, 1) * SHM_CHUNK_BYTES;
    if (start >= LONGEST_SEGMENT)
        return LMI_FAIL(LMNGR_ERR_LIMIT, "the node's teams fill its %ju GiB of shared memory; destroy some",
                        (uintmax_t)LONGEST_SEGMENT >> 30);
    while (fallocate(segment->fd, 0, (off_t)(start + SHM_CHUNK_BYTES - 1), 1) != 0)
        if (errno != EINTR)
            return LMI_FAIL(LMNGR_ERR_NOMEM, "cannot grow the node's shared memory: %m; free some");
    segment->next = start;
    segment->end = start + SHM_CHUNK_BYTES;
    return LMNGR_OK;
}

static lmngr_status carve(struct shm_segment *segment, struct shm_extent *extent)
{
    size_t alignment = lmi_is_power_of_two(extent->len) ? extent->len : GRAIN;
    if (lmi_align_up(segment->next, alignment) + extent->len > segment->end)
        BCOL_TRY(take_chunk(segment));
    extent->offset = lmi_align_up(segment->next, alignment);
    if (!(extent->at = map_locked(segment, extent->offset)))
        return LMNGR_ERR_NOMEM;
    segment->next = extent->offset + extent->len;
    return LMNGR_OK;
}

static struct shm_size_class *class_for(struct shm_segment *segment, size_t len)
{
    struct shm_size_class **place = &segment->size_classes;
    while (*place && (*place)->len != len)
        place = &(*place)->next;
    if (!*place && (*place = calloc(1, sizeof **place)))
        (*place)->len = len;
    return *place;
}

static lmngr_status take_locked(struct shm_segment *segment, size_t len, struct shm_extent **taken)
{
    struct shm_size_class *class = class_for(segment, len);
    if (class && (*taken = class->extents)) {
        class->extents = (*taken)->next;
        return LMNGR_OK;
    }
    if (!class || !(*taken = malloc(sizeof **taken)))
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory to keep track of shared memory; free some");
    (*taken)->len = len;
    lmngr_status status = carve(segment, *taken);
    if (status != LMNGR_OK)
        free(*taken);
    return status;
}

lmngr_status bcol_shm_take_extent(struct shm_segment *segment, size_t len, struct shm_extent **extent)
{
    if (len > SHM_CHUNK_BYTES)
        return LMI_FAIL(LMNGR_ERR_LIMIT,
                        "the node has too many ranks to share memory; give some another LMNGR_NODE_ID");
    pthread_mutex_lock(&segment->lock);
    lmngr_status status = take_locked(segment, lmi_align_up(len, GRAIN), extent);
    pthread_mutex_unlock(&segment->lock);
    return status;
}

void bcol_shm_return_extents(struct shm_segment *segment, struct shm_extent *extents)
{
    pthread_mutex_lock(&segment->lock);
    for (struct shm_extent *extent; (extent = extents);) {
        extents = extent->next;
        struct shm_size_class *class = segment->size_classes;
        while (class->len != extent->len)
            class = class->next;
        extent->next = class->extents;
        class->extents = extent;
    }
    pthread_mutex_unlock(&segment->lock);
}
