#include "net/transfer/table.h"

#include <stdlib.h>

static bool grow(struct table *table)
{
    uint32_t capacity = 2 * table->capacity + 16;
    struct table_slot *slots = capacity > table->capacity ? realloc(table->slots, capacity * sizeof *slots) : NULL;
    if (slots) {
        table->slots = slots;
        table->capacity = capacity;
    }
    return slots;
}

lmngr_status lmi_table_add(struct table *table, void *object, uint64_t *id)
{
    uint32_t index = table->first_free - 1;
    if (table->first_free) {
        table->first_free = table->slots[index].next_free;
    } else if (table->count < table->capacity || grow(table)) {
        index = table->count++;
        table->slots[index].generation = 1;
    } else {
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for more than %u regions", table->count);
    }
    table->slots[index].object = object;
    *id = (uint64_t)table->slots[index].generation << 32 | index;
    return LMNGR_OK;
}

void *lmi_table_find(const struct table *table, uint64_t id)
{
    uint32_t index = (uint32_t)id;
    return index < table->count && table->slots[index].generation == id >> 32 ? table->slots[index].object : NULL;
}

void lmi_table_remove(struct table *table, uint64_t id)
{
    struct table_slot *slot = &table->slots[(uint32_t)id];
    slot->object = NULL;
    if (++slot->generation != 0) {
        slot->next_free = table->first_free;
        table->first_free = (uint32_t)id + 1;
    }
}
