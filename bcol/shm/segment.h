/* The node's segment. Every rank keeps its descriptor, so it maps a part when it first needs it, without asking the
 * part's owner, who may be stopped or dead. Any thread may call these. */
#ifndef BCOL_SHM_SEGMENT_H
#define BCOL_SHM_SEGMENT_H

#include "bcol/shm/layout.h"
#include <pthread.h>

enum { SHM_WINDOW_BYTES = 4 << 20, SHM_WINDOWS = 1 << 14, SHM_CHUNK_BYTES = 128 << 10 };

/* The first page, of any size, is the beacon: a pool's idle block, which sanitizers let nobody touch. */
enum { SHM_HEADER_OFFSET = 64 << 10 };

/* A part of the segment that this rank owns. */
struct shm_extent {
    char *at;
    uint64_t offset;
    size_t len;
    struct shm_extent *next;
};

struct shm_segment {
    int fd;
    struct shm_segment_header *header;
    uint64_t first_chunk;       /* the offset behind the header and the ranks' indexes */
    _Atomic uint64_t known_len; /* of the file, which never shrinks */
    _Atomic(char *) *windows;

    pthread_mutex_t lock; /* guards the rest, and the mapping of windows */
    size_t window_count;
    uint64_t next, end; /* what is left of the last chunk */
    struct shm_size_class *size_classes;
};

/* For the node's first rank: a file that holds only the header and the indexes. */
lmngr_status bcol_shm_segment_file(int ranks, int *fd);

/* Takes over the descriptor. Close the segment even after a failure. */
lmngr_status bcol_shm_segment_open(struct shm_segment *segment, int ranks, int fd);
void bcol_shm_segment_close(struct shm_segment *segment);

/* NULL, with the last error set, if it cannot be mapped. */
struct shm_index *bcol_shm_index_of(struct shm_segment *segment, int local_rank);

/* At most a chunk. It is aligned to its length if that is a power of two, and holds anything. */
lmngr_status bcol_shm_take_extent(struct shm_segment *segment, size_t len, struct shm_extent **extent);
/* Gives back a list of them. */
void bcol_shm_return_extents(struct shm_segment *segment, struct shm_extent *extents);

char *bcol_shm_map_window(struct shm_segment *segment, uint64_t offset, uint64_t len);

/* NULL, with the last error set, if the range is not in the segment or cannot be mapped. */
BCOL_INLINE char *shm_segment_at(struct shm_segment *segment, uint64_t offset, uint64_t len)
{
    uint64_t known_len = atomic_load_explicit(&segment->known_len, memory_order_relaxed);
    uint64_t within = offset % SHM_WINDOW_BYTES;
    if (LMI_LIKELY(offset < known_len && len <= SHM_WINDOW_BYTES - within && len <= known_len - offset)) {
        /* Pairs with bcol_shm_map_window(). */
        char *window = atomic_load_explicit(&segment->windows[offset / SHM_WINDOW_BYTES], memory_order_acquire);
        if (LMI_LIKELY(window))
            return window + within;
    }
    return bcol_shm_map_window(segment, offset, len);
}

#endif
