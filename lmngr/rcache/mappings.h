/* What the kernel says is mapped where. Nothing here allocates. */
#ifndef LMI_MAPPINGS_H
#define LMI_MAPPINGS_H

#include "lmngr/core/error.h"
#include "lmngr/core/process.h"

static inline uintptr_t lmi_page_down(uintptr_t address)
{
    return lmi_align_down(address, lmi_page_size());
}

static inline uintptr_t lmi_page_up(uintptr_t address)
{
    return lmi_align_up(address, lmi_page_size());
}

/* LMNGR_ERR_ARG for a null, empty or wrapping range. After success it can be rounded out to pages. */
LMI_SHARED lmngr_status lmi_check_range(const void *addr, size_t len);

/* LMNGR_ERR_ARG if the range has a hole. */
LMI_SHARED lmngr_status lmi_check_mapped(uintptr_t start, uintptr_t end);

/* If all of the range is private anonymous memory, widens it to whole mappings. *known is false if /proc cannot say.
 * PROT_NONE does not count: that is how accelerators' drivers reserve addresses, whose memory goes with no event. */
bool lmi_widen_to_private_mappings(uintptr_t *start, uintptr_t *end, bool *known);

/* Where the mapping that holds `address` ends, or 0. */
uintptr_t lmi_mapping_end(uintptr_t address);

/* Visits each private anonymous mapping that lies wholly in the range. */
void lmi_each_private_mapping_within(uintptr_t start, uintptr_t end, void (*visit)(uintptr_t start, uintptr_t end));

/* Visits each mapping that any userfaultfd watches in write-protect mode. Slow. */
void lmi_each_watched_mapping(void (*visit)(int fd, uintptr_t start, uintptr_t end), int fd);

size_t lmi_max_map_count(void);

#endif
