/* Maps the parts of peers' shared buffers that are used, and keeps a bounded number of them. */
#include "net/local/local.h"

#include "lmngr/nc/shm_link.h"
#include <stdlib.h>

enum {
    /* The caller must go on watching its clock, and has other ways to the bytes. */
    LONGEST_ATTACH_MS = 500,
    RETRY_AFTER_NS = 1000000000,
    GRAIN = 2 << 20,
    MOST_MAPPED_BYTES = 256 << 20,
    /* A mapping used within so many lookups is not evicted, so that a large working set does not thrash. */
    RECENT_LOOKUPS = 1024
};

struct net_local_mapping {
    lmngr_shm_key key;
    size_t start, end; /* in the region */
    char *at;
    unsigned users;
    uint64_t last_used;
    struct net_local_mapping *next;
};

struct net_local_buffer net_local_describe(const void *data, size_t len)
{
    lmngr_shm_key key;
    size_t offset;
    if (lmngr_shm_find(data, len, &key, &offset) != LMNGR_OK)
        return (struct net_local_buffer){.address = (uintptr_t)data};
    return (struct net_local_buffer){(uintptr_t)data, key.id, key.len, offset};
}

lmngr_status net_local_attach(struct net_local_peer *peer, const lmngr_shm_key *key, size_t offset, size_t len,
                              size_t timeout_ms, void **at)
{
    uint64_t unanswered_ns = peer->unanswered_ns;
    if (unanswered_ns != 0 && lmi_now_ns() - unanswered_ns < RETRY_AFTER_NS)
        return LMNGR_ERR_TIMEOUT;
    unsigned limit_ms = (unsigned)lmi_min(timeout_ms ? timeout_ms : SIZE_MAX, LONGEST_ATTACH_MS);
    lmngr_status status = lmi_shm_attach_part(key, offset, len, limit_ms, at);
    if (status == LMNGR_ERR_TIMEOUT)
        peer->unanswered_ns = lmi_now_ns();
    return status;
}

static void evict(struct net_local_cache *cache, struct net_local_mapping **place)
{
    struct net_local_mapping *mapping = *place;
    *place = mapping->next;
    cache->mapped_bytes -= mapping->end - mapping->start;
    lmngr_shm_detach(&mapping->key, mapping->at);
    free(mapping);
}

void net_local_cache_open(struct net_local_cache *cache)
{
    *cache = (struct net_local_cache){.lock = PTHREAD_MUTEX_INITIALIZER};
}

void net_local_cache_close(struct net_local_cache *cache)
{
    for (struct net_local_peer *peer = cache->peers; peer; peer = peer->next_in_cache)
        while (peer->mappings)
            evict(cache, &peer->mappings);
    pthread_mutex_destroy(&cache->lock);
}

/* With the lock. One buffer of any length may be mapped beside a few small ones. */
static bool make_room(struct net_local_cache *cache, size_t len)
{
    for (struct net_local_peer *peer = cache->peers; peer && cache->mapped_bytes + len > MOST_MAPPED_BYTES;
         peer = peer->next_in_cache) {
        for (struct net_local_mapping **place = &peer->mappings; *place;) {
            if ((*place)->users == 0 && cache->lookups - (*place)->last_used > RECENT_LOOKUPS)
                evict(cache, place);
            else
                place = &(*place)->next;
        }
    }
    return cache->mapped_bytes < MOST_MAPPED_BYTES;
}

/* With the lock, which it drops meanwhile. Two threads may map the same part; the spare mapping is evicted in time. */
static struct net_local_mapping *add_mapping(struct net_local_cache *cache, struct net_local_peer *peer,
                                             const struct net_local_buffer *buffer, size_t len, size_t timeout_ms)
{
    struct net_local_mapping wanted = {
        .key = peer->address.key,
        .start = lmi_align_down(buffer->region_offset, GRAIN),
        .end = lmi_min(lmi_align_up(buffer->region_offset + len, GRAIN), buffer->region_len)};
    wanted.key.id = buffer->region_id;
    wanted.key.len = buffer->region_len;
    struct net_local_mapping *mapping = make_room(cache, wanted.end - wanted.start) ? malloc(sizeof *mapping) : NULL;
    if (!mapping)
        return NULL;
    void *at = NULL;
    pthread_mutex_unlock(&cache->lock);
    lmngr_status status = net_local_attach(peer, &wanted.key, wanted.start, wanted.end - wanted.start, timeout_ms, &at);
    pthread_mutex_lock(&cache->lock);
    if (status != LMNGR_OK) {
        free(mapping);
        return NULL;
    }
    if (!peer->is_in_cache) {
        peer->is_in_cache = true;
        peer->next_in_cache = cache->peers;
        cache->peers = peer;
    }
    wanted.at = at;
    wanted.next = peer->mappings;
    *mapping = wanted;
    cache->mapped_bytes += wanted.end - wanted.start;
    return peer->mappings = mapping;
}

static bool holds(const struct net_local_mapping *mapping, const struct net_local_buffer *buffer, size_t len)
{
    return mapping->key.id == buffer->region_id && mapping->start <= buffer->region_offset &&
           buffer->region_offset + len <= mapping->end;
}

char *net_local_map(struct net_local_cache *cache, struct net_local_peer *peer, const struct net_local_buffer *buffer,
                    size_t len, size_t timeout_ms, struct net_local_mapping **mapping)
{
    if (buffer->region_len > PTRDIFF_MAX || buffer->region_offset > buffer->region_len ||
        len > buffer->region_len - buffer->region_offset)
        return NULL;
    pthread_mutex_lock(&cache->lock);
    cache->lookups++;
    struct net_local_mapping *found = peer->mappings;
    while (found && !holds(found, buffer, len))
        found = found->next;
    if (found || (found = add_mapping(cache, peer, buffer, len, timeout_ms))) {
        found->users++;
        found->last_used = cache->lookups;
        *mapping = found;
    }
    pthread_mutex_unlock(&cache->lock);
    return found ? found->at + (buffer->region_offset - found->start) : NULL;
}

void net_local_unmap(struct net_local_cache *cache, struct net_local_mapping *mapping)
{
    pthread_mutex_lock(&cache->lock);
    mapping->users--;
    pthread_mutex_unlock(&cache->lock);
}
