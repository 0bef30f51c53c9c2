#include "lmngr/nc/place.h"
#include "lmngr/rcache/cache.h"

lmngr_status lmi_reg_locate(const lmngr_reg *reg, const lmngr_nc *nc, const void *addr, struct lmi_place *place)
{
    void *handle;
    size_t rest;
    lmngr_status status = lmngr_reg_segment(reg, nc, addr, &handle, &rest);
    if (status != LMNGR_OK)
        return status;
    const struct pin *pin = reg->entry->pins;
    while (pin->nc != nc)
        pin = pin->next;
    uintptr_t at = (uintptr_t)addr;
    *place = (struct lmi_place){.handle = handle,
                                .start = at - (at - reg->entry->place.start) % pin->segment_len,
                                .end = at + rest,
                                .access = reg->entry->access};
    return LMNGR_OK;
}
