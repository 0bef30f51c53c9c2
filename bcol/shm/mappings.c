/* Mapping the parts of peers' shared buffers that messages touch, and keeping a bounded number of them. */
#include "bcol/shm/single_copy.h"

#include "lmngr/nc/shm_link.h"
#include <stdlib.h>

enum {
    /* A collective must go on watching its clock, and has other ways to the bytes. */
    LONGEST_ATTACH_MS = 500,
    MOST_ATTEMPTS = 3,
    GRAIN = 2 << 20,
    MOST_MAPPED_BYTES = 256 << 20,
    /* A mapping used within so many lookups is not given up for another, so that a large working set does not thrash.
     */
    RECENT_LOOKUPS = 1024
};

struct shm_mapping {
    lmngr_shm_key key;
    size_t start, end; /* in the region */
    char *at;
    unsigned users;
    uint64_t last_used;
    struct shm_mapping *next;
};

struct shm_buffer bcol_shm_describe_buffer(const void *data, size_t len)
{
    lmngr_shm_key key;
    size_t offset;
    if (lmngr_shm_find(data, len, &key, &offset) != LMNGR_OK)
        return (struct shm_buffer){.address = (uintptr_t)data};
    return (struct shm_buffer){(uintptr_t)data, key.id, key.len, offset};
}

static size_t detach(struct shm_mapping **place)
{
    struct shm_mapping *mapping = *place;
    size_t len = mapping->end - mapping->start;
    *place = mapping->next;
    lmngr_shm_detach(&mapping->key, mapping->at);
    free(mapping);
    return len;
}

/* One buffer of any length may be mapped beside a few small ones. */
static bool make_room(struct shm_endpoint *endpoint, size_t len)
{
    for (int i = 0; i < endpoint->count && endpoint->mapped_bytes + len > MOST_MAPPED_BYTES; i++) {
        for (struct shm_mapping **place = &endpoint->peers[i].mappings; *place;) {
            if ((*place)->users == 0 && endpoint->mapping_clock - (*place)->last_used > RECENT_LOOKUPS)
                endpoint->mapped_bytes -= detach(place);
            else
                place = &(*place)->next;
        }
    }
    return endpoint->mapped_bytes < MOST_MAPPED_BYTES;
}

static struct shm_mapping *attach(struct shm_endpoint *endpoint, struct shm_peer *peer, const struct shm_buffer *buffer,
                                  size_t len)
{
    struct shm_mapping wanted = {.key = peer->address.beacon,
                                 .start = lmi_align_down(buffer->region_offset, GRAIN),
                                 .end = lmi_min(lmi_align_up(buffer->region_offset + len, GRAIN), buffer->region_len)};
    wanted.key.id = buffer->region_id;
    wanted.key.len = buffer->region_len;
    struct shm_mapping *mapping = make_room(endpoint, wanted.end - wanted.start) ? malloc(sizeof *mapping) : NULL;
    void *at;
    if (!mapping ||
        lmi_shm_attach_part(&wanted.key, wanted.start, wanted.end - wanted.start, LONGEST_ATTACH_MS, &at) != LMNGR_OK) {
        free(mapping);
        return NULL;
    }
    wanted.at = at;
    wanted.next = peer->mappings;
    *mapping = wanted;
    endpoint->mapped_bytes += wanted.end - wanted.start;
    return peer->mappings = mapping;
}

static bool holds(const struct shm_mapping *mapping, const struct shm_buffer *buffer, size_t len)
{
    return mapping->key.id == buffer->region_id && mapping->start <= buffer->region_offset &&
           buffer->region_offset + len <= mapping->end;
}

char *bcol_shm_map(struct shm_endpoint *endpoint, struct shm_peer *peer, const struct shm_buffer *buffer, size_t len,
                   struct shm_mapping **mapping)
{
    if (buffer->region_len > PTRDIFF_MAX || buffer->region_offset > buffer->region_len ||
        len > buffer->region_len - buffer->region_offset)
        return NULL;
    pthread_mutex_lock(&endpoint->lock);
    endpoint->mapping_clock++;
    struct shm_mapping *found = peer->mappings;
    while (found && !holds(found, buffer, len))
        found = found->next;
    if (found || (found = attach(endpoint, peer, buffer, len))) {
        found->users++;
        found->last_used = endpoint->mapping_clock;
        *mapping = found;
    }
    pthread_mutex_unlock(&endpoint->lock);
    return found ? found->at + (buffer->region_offset - found->start) : NULL;
}

void bcol_shm_unmap(struct shm_endpoint *endpoint, struct shm_mapping *mapping)
{
    pthread_mutex_lock(&endpoint->lock);
    mapping->users--;
    pthread_mutex_unlock(&endpoint->lock);
}

bool bcol_shm_map_blocks(struct shm_peer *peer)
{
    void *at;
    char *none = NULL;
    if (!peer->blocks && peer->address.blocks.len > 0 && peer->attempts < MOST_ATTEMPTS) {
        if (lmi_shm_attach_within(&peer->address.blocks, LONGEST_ATTACH_MS, &at) != LMNGR_OK)
            peer->attempts++;
        else if (!atomic_compare_exchange_strong(&peer->blocks, &none, at))
            lmngr_shm_detach(&peer->address.blocks, at);
    }
    return peer->blocks != NULL;
}

void bcol_shm_unmap_peer(struct shm_peer *peer)
{
    if (peer->blocks)
        lmngr_shm_detach(&peer->address.blocks, peer->blocks);
    while (peer->mappings)
        detach(&peer->mappings);
}
