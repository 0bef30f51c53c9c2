#include "lmngr/nc/nc.h"
#include <errno.h>
#include <liburing.h>
#include <lmngr/uring.h>
#include <stdlib.h>

enum { DEFAULT_SLOTS = 1024, MOST_SLOTS = 16384, LARGEST_BUFFER = 1 << 30 };

/* A handle is its slot's index plus one. */
struct table {
    struct io_uring *ring;
    unsigned free_count;
    unsigned free_slots[];
};

static int set_slot(struct table *table, unsigned slot, void *addr, size_t len)
{
    struct iovec buffer = {addr, len};
    int result = io_uring_register_buffers_update_tag(table->ring, slot, &buffer, NULL, 1);
    return result < 0 ? -result : 0;
}

static int uring_reg(void *arg, const lmngr_region *region, void **handle)
{
    struct table *table = arg;
    if (table->free_count == 0)
        return ENOSPC;
    unsigned slot = table->free_slots[table->free_count - 1];
    int error = set_slot(table, slot, region->addr, region->len);
    if (error == 0) {
        table->free_count--;
        *handle = (void *)((uintptr_t)slot + 1);
    }
    return error;
}

static int uring_dereg(void *arg, void *handle)
{
    struct table *table = arg;
    unsigned slot = (unsigned)lmngr_uring_index(handle);
    int error = set_slot(table, slot, NULL, 0);
    if (error == 0)
        table->free_slots[table->free_count++] = slot;
    return error;
}

static void uring_destroy(void *arg)
{
    struct table *table = arg;
    io_uring_unregister_buffers(table->ring);
    free(table);
}

/* Empty iovecs work from Linux 5.13, while the flag for a sparse table needs 5.19. */
static lmngr_status install_table(struct io_uring *ring, unsigned slots)
{
    struct iovec *empty = calloc(slots, sizeof *empty);
    if (!empty)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a table of %u io_uring buffers", slots);
    int result = io_uring_register_buffers_tags(ring, empty, NULL, slots);
    free(empty);
    if (result >= 0)
        return LMNGR_OK;
    if (result == -EBUSY)
        return LMI_FAIL(LMNGR_ERR_STATE, "the ring already has fixed buffers; unregister them or use another ring");
    errno = -result;
    return LMI_FAIL(LMNGR_ERR_SYSTEM, "io_uring refused a table of %u buffers: %m; it needs Linux 5.13 or later",
                    slots);
}

lmngr_status lmngr_nc_from_ring(struct io_uring *ring, unsigned slots, lmngr_nc **nc)
{
    if (!ring || !nc)
        return LMI_FAIL(LMNGR_ERR_ARG, "lmngr_nc_from_ring: the ring or the output is NULL");
    if (slots > MOST_SLOTS)
        return LMI_FAIL(LMNGR_ERR_ARG, "%u slots were asked for, but a ring has at most %d", slots, MOST_SLOTS);
    slots = slots ? slots : DEFAULT_SLOTS;
    struct table *table = malloc(sizeof *table + slots * sizeof table->free_slots[0]);
    if (!table)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for an io_uring context of %u slots", slots);
    table->ring = ring;
    table->free_count = slots;
    for (unsigned i = 0; i < slots; i++)
        table->free_slots[i] = slots - 1 - i;
    lmngr_status status = install_table(ring, slots);
    if (status != LMNGR_OK) {
        free(table);
        return status;
    }
    lmngr_nc_ops ops = {.struct_size = sizeof ops,
                        .name = "io_uring",
                        .reg = uring_reg,
                        .dereg = uring_dereg,
                        .destroy = uring_destroy,
                        .max_reg_bytes = LARGEST_BUFFER};
    status = lmngr_nc_create(&ops, table, nc);
    if (status == LMNGR_OK)
        (*nc)->kernel_owned = true;
    else
        uring_destroy(table);
    return status;
}

int lmngr_uring_index(const void *handle)
{
    return (int)(uintptr_t)handle - 1;
}
