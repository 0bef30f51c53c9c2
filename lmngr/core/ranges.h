/* An ordered set of ranges that may overlap. It never allocates, and the caller provides the lock. */
#ifndef LMI_RANGES_H
#define LMI_RANGES_H

#include "lmngr/core/base.h"

#define LMI_CONTAINER(pointer, type, member) ((type *)(void *)((char *)(pointer)-offsetof(type, member)))

struct lmi_range {
    uintptr_t start, end; /* fixed while the range is in a set */
    uintptr_t reach;      /* the greatest end in this subtree */
    struct lmi_range *left, *right;
};

struct lmi_ranges {
    struct lmi_range *root;
};

LMI_SHARED void lmi_ranges_insert(struct lmi_ranges *set, struct lmi_range *range);
LMI_SHARED void lmi_ranges_remove(struct lmi_ranges *set, struct lmi_range *range);

/* The first range, by start and then by end, that overlaps [start, end) and follows `after`, which may be NULL or just
 * removed. */
LMI_SHARED struct lmi_range *lmi_ranges_next(const struct lmi_ranges *set, uintptr_t start, uintptr_t end,
                                             const struct lmi_range *after);

#define LMI_EACH_OVERLAP(range, set, start, end)                                                                       \
    for (struct lmi_range * (range) = NULL; ((range) = lmi_ranges_next(set, start, end, range)) != NULL;)

/* The same for those that contain all of [start, end). Ranges that merely overlap it cost nothing. */
static inline struct lmi_range *lmi_ranges_next_containing(const struct lmi_ranges *set, uintptr_t start, uintptr_t end,
                                                           const struct lmi_range *after)
{
    return lmi_ranges_next(set, end - 1, start + 1, after);
}

#define LMI_EACH_CONTAINING(range, set, start, end)                                                                    \
    for (struct lmi_range * (range) = NULL; ((range) = lmi_ranges_next_containing(set, start, end, range)) != NULL;)

static inline struct lmi_range *lmi_ranges_at(const struct lmi_ranges *set, uintptr_t address)
{
    return lmi_ranges_next(set, address, address + 1, NULL);
}

/* A set also serves to sort things by a number: each is the range [key, key + 1). */
static inline void lmi_ranges_insert_key(struct lmi_ranges *set, struct lmi_range *range, uintptr_t key)
{
    range->start = key;
    range->end = key + 1;
    lmi_ranges_insert(set, range);
}

#endif
