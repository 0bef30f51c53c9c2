/* Making and finding channels. */
#include "bcol/shm/ring.h"

#include "bcol/shm/areas.h"

static const struct shm_line no_line;

void bcol_shm_sender_init(struct shm_sender *sender, struct shm_channel channel, struct shm_reader *readers, int count)
{
    *sender = (struct shm_sender){.sent = 1, .readers = readers, .reader_count = count, .channel = channel};
}

void bcol_shm_receiver_init(struct shm_receiver *receiver, struct shm_channel channel, int index)
{
    *receiver = (struct shm_receiver){.next = &no_line, .taken = SHM_FIRST_COUNT, .channel = channel, .index = index};
}

static size_t channel_len(struct shm_channel channel)
{
    return ((size_t)channel.acks + channel.depth) * LMI_CACHE_LINE;
}

static lmngr_status make_channel(struct shm_port *port, struct shm_sender *sender)
{
    struct shm_extent *extent;
    BCOL_TRY(bcol_shm_port_extent(port, channel_len(sender->channel), &extent));
    struct shm_ack *acks = memset(extent->at, 0, extent->len);
    for (struct shm_reader *reader = sender->readers; reader < sender->readers + sender->reader_count; reader++) {
        reader->ack = &acks[reader->index];
        atomic_init(&reader->ack->taken, (uint32_t)SHM_FIRST_COUNT);
    }
    sender->ring = (struct shm_line *)(void *)(acks + sender->channel.acks);
    sender->ring_mask = sender->channel.depth - 1;
    sender->sent = sender->acknowledged = SHM_FIRST_COUNT;
    sender->next = &sender->ring[(sender->sent + 1) & sender->ring_mask];
    sender->first_asleep = sender->readers->asleep;
    sender->next_made = port->senders;
    port->senders = sender;
    /* Pairs with bcol_shm_find_channel(). */
    atomic_store_explicit(&port->area->channels[sender->channel.slot], (uint32_t)(extent->offset / LMI_CACHE_LINE),
                          memory_order_release);
    return LMNGR_OK;
}

lmngr_status bcol_shm_find_channel(struct shm_link *link, struct shm_receiver *receiver)
{
    BCOL_TRY(shm_area_ready(link));
    uint64_t place = atomic_load_explicit(&link->area->channels[receiver->channel.slot], memory_order_acquire);
    if (place == 0)
        return LMNGR_PENDING;
    struct shm_ack *acks =
        (void *)shm_segment_at(&link->port->endpoint->segment, place * LMI_CACHE_LINE, channel_len(receiver->channel));
    if (!acks)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "cannot reach rank %d's channel: %s", link->peer->rank, lmngr_last_error());
    receiver->ring = (const struct shm_line *)(void *)(acks + receiver->channel.acks);
    receiver->ring_mask = receiver->channel.depth - 1;
    receiver->next = &receiver->ring[(receiver->taken + 1) & receiver->ring_mask];
    receiver->ack = &acks[receiver->index];
    return LMNGR_OK;
}

void bcol_shm_read_acks(struct shm_sender *sender)
{
    uint32_t most_behind = 0;
    for (int i = 0; i < sender->reader_count; i++) {
        /* Pairs with shm_take(). */
        uint32_t behind =
            (uint32_t)sender->sent - atomic_load_explicit(&sender->readers[i].ack->taken, memory_order_acquire);
        most_behind = behind > most_behind ? behind : most_behind;
    }
    if (most_behind < sender->sent - sender->acknowledged)
        sender->acknowledged = sender->sent - most_behind;
}

lmngr_status bcol_shm_make_room(struct shm_port *port, struct shm_sender *sender)
{
    if (!sender->ring)
        return make_channel(port, sender);
    return shm_is_taken(sender, sender->sent - sender->ring_mask) ? LMNGR_OK : LMNGR_PENDING;
}

lmngr_status bcol_shm_bad_line(const struct shm_link *link)
{
    return LMI_FAIL(LMNGR_ERR_PEER, "a message from rank %d is damaged, or lies in memory that cannot be mapped",
                    link->peer->rank);
}
