#include "bcol/shm/swapping.h"

/* For all teams. Only pages that messages reach take memory, but ranks map the segment in wide windows. */
enum { MOST_PER_RANK = 32, MOST_PER_NODE = 128 };

void bcol_shm_add_swap_buffer(struct shm_link *link)
{
    struct shm_swapping *swapping = &link->swapping;
    atomic_uint *made = &link->port->endpoint->swap_buffers;
    size_t most = lmi_min(MOST_PER_RANK, MOST_PER_NODE / (size_t)link->port->endpoint->count);
    if (!swapping->is_two_way || swapping->made == SHM_SWAP_BUFFERS ||
        atomic_load_explicit(made, memory_order_relaxed) >= most)
        return;
    struct shm_extent *extent;
    if (atomic_fetch_add(made, 1) >= most || bcol_shm_port_extent(link->port, SHM_SWAP_BYTES, &extent) != LMNGR_OK) {
        atomic_fetch_sub(made, 1);
        return;
    }
    swapping->made++;
    swapping->buffers[swapping->held++] = (struct shm_swap_buffer){extent->at, extent->offset};
}

void bcol_shm_forget_swap_buffers(struct shm_link *link)
{
    if (link->swapping.made > 0)
        atomic_fetch_sub(&link->port->endpoint->swap_buffers, link->swapping.made);
}

void bcol_shm_keep_swap_buffer(struct shm_link *link, unsigned kind)
{
    struct shm_swapping *swapping = &link->swapping;
    swapping->is_two_way = true;
    if (kind != SHM_SWAPPED)
        return;
    uint64_t offset = shm_read_once(&link->in.next->staged.offset);
    char *at = shm_segment_at(&link->port->endpoint->segment, offset, SHM_SWAP_BYTES);
    if (at && swapping->held < LMI_COUNT(swapping->buffers))
        swapping->buffers[swapping->held++] = (struct shm_swap_buffer){at, offset};
}
