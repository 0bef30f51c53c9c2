/* A pool's address range and the pages behind it. Offsets are from its base. */
#ifndef LMI_MEMORY_H
#define LMI_MEMORY_H

#include "lmngr/core/error.h"
#include <lmngr/lmngr.h>

struct lmi_memory_plan {
    lmngr_region given; /* the caller's memory, if addr is set */
    lmngr_huge_pages huge_pages;
    int numa_node;
    bool anonymous;
};

struct lmi_memory {
    char *base;
    size_t len, page_size;
    int fd;
    size_t fd_offset;
    bool given, hugetlb;
    bool reserved; /* huge pages are set aside for the whole range, and must stay so */
};

/* Sets aside address space; a page is made only when it is touched. */
lmngr_status lmi_memory_map(struct lmi_memory *memory, const struct lmi_memory_plan *plan, size_t len,
                            size_t alignment);

/* Makes sure that touching the range cannot fail for lack of huge pages. */
lmngr_status lmi_memory_commit(const struct lmi_memory *memory, size_t start, size_t end);

/* Gives back the pages that lie wholly in the range. */
void lmi_memory_release(const struct lmi_memory *memory, size_t start, size_t end);

/* With `abandon` the range stays mapped, so that nothing else is ever put there. */
void lmi_memory_unmap(struct lmi_memory *memory, bool abandon);

#endif
