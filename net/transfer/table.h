/* Gives objects the ids by which peers name them. An id is never 0, and is never given twice. */
#ifndef NET_TRANSFER_TABLE_H
#define NET_TRANSFER_TABLE_H

#include "lmngr/core/error.h"

/* All zero is empty. The caller provides the lock. */
struct table {
    struct table_slot {
        void *object;
        uint32_t generation, next_free;
    } * slots;
    uint32_t count, capacity;
    uint32_t first_free; /* a slot's index plus one, as next_free is */
};

lmngr_status lmi_table_add(struct table *table, void *object, uint64_t *id);
void *lmi_table_find(const struct table *table, uint64_t id);
void lmi_table_remove(struct table *table, uint64_t id);

#endif
