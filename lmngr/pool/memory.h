/* A pool's address range and the pages behind it. Offsets are from its base. */
#ifndef LMI_MEMORY_H
#define LMI_MEMORY_H

#include "lmngr/core/error.h"
#include <lmngr/lmngr.h>

struct lmi_memory_plan {
    lmngr_region given; /* the caller's memory, if len is set */
    lmngr_huge_pages huge_pages;
    int numa_node;
    bool anonymous;
};

struct lmi_memory {
    char *base;
    size_t len, page_size;
    int fd;
    size_t fd_offset;
    size_t kind;
    bool given, hugetlb;
    bool transparent; /* page_size is that of the transparent huge pages that a commit asks for */
    char *name_space; /* addresses set aside for a dma-buf that came with none, up to base + len */
    bool reserved;    /* huge pages are set aside for the whole range, and must stay so */
};

/* Sets aside address space; a page is made only when it is touched. */
lmngr_status lmi_memory_map(struct lmi_memory *memory, const struct lmi_memory_plan *plan, size_t len,
                            size_t alignment);

/* The bytes of the caller's memory before its first aligned one. */
size_t lmi_memory_skipped(const lmngr_region *given, size_t alignment);

/* Takes the range's huge pages now, if it is to have any, and says how many of its bytes they hold.
 * Afterwards touching it cannot fail for lack of huge pages. */
lmngr_status lmi_memory_commit(const struct lmi_memory *memory, size_t start, size_t end, size_t *huge_bytes);

/* Gives back the pages that lie wholly in the range. False if it gave back none. */
bool lmi_memory_release(const struct lmi_memory *memory, size_t start, size_t end);

/* With `abandon` the range stays mapped, so that nothing else is ever put there. */
void lmi_memory_unmap(struct lmi_memory *memory, bool abandon);

#endif
