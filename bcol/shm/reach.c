#include "bcol/shm/reach.h"

#include "lmngr/nc/shm_link.h"
#include <errno.h>
#include <string.h>
#include <sys/uio.h>

/* A collective must go on watching its clock, and has other ways to the bytes. */
enum { LONGEST_ATTACH_MS = 500 };

struct shm_place bcol_shm_place_of(const void *data, size_t len)
{
    lmngr_shm_key key;
    size_t offset;
    if (lmngr_shm_find(data, len, &key, &offset) != LMNGR_OK)
        return (struct shm_place){.address = (uintptr_t)data};
    return (struct shm_place){(uintptr_t)data, key.id, key.len, offset};
}

/* The entry that has the region, or else the idle one that was used longest ago. */
static struct shm_mapping *find_mapping(struct shm_peer *peer, const struct shm_place *place)
{
    struct shm_mapping *oldest = NULL;
    for (struct shm_mapping *entry = peer->mappings; entry < peer->mappings + SHM_MAPPINGS; entry++) {
        if (entry->base && entry->key.id == place->region_id && entry->key.len == place->region_len)
            return entry;
        if (entry->users == 0 && (!oldest || entry->last_used < oldest->last_used))
            oldest = entry;
    }
    return oldest;
}

static void attach(const struct shm_peer *peer, const struct shm_place *place, struct shm_mapping *entry)
{
    if (entry->base)
        lmngr_shm_detach(&entry->key, entry->base);
    entry->key = peer->address.areas;
    entry->key.id = place->region_id;
    entry->key.len = place->region_len;
    void *base;
    entry->base = lmi_shm_attach_within(&entry->key, LONGEST_ATTACH_MS, &base) == LMNGR_OK ? base : NULL;
}

char *bcol_shm_map(struct shm_endpoint *endpoint, struct shm_peer *peer, const struct shm_place *place, size_t len,
                   struct shm_mapping **mapping)
{
    if (place->region_offset > place->region_len || len > place->region_len - place->region_offset)
        return NULL;
    pthread_mutex_lock(&endpoint->lock);
    struct shm_mapping *entry = find_mapping(peer, place);
    if (entry && (!entry->base || entry->key.id != place->region_id || entry->key.len != place->region_len))
        attach(peer, place, entry);
    char *mapped = entry && entry->base ? entry->base + place->region_offset : NULL;
    if (mapped) {
        entry->users++;
        entry->last_used = ++endpoint->mapping_clock;
        *mapping = entry;
    }
    pthread_mutex_unlock(&endpoint->lock);
    return mapped;
}

void bcol_shm_unmap(struct shm_endpoint *endpoint, struct shm_mapping *mapping)
{
    pthread_mutex_lock(&endpoint->lock);
    mapping->users--;
    pthread_mutex_unlock(&endpoint->lock);
}

/* The kernel moves a little under 2 GiB a call. */
enum { LARGEST_CALL = 1 << 30 };

/* The peer's random token comes in the same call as the data, so both are from one process. */
static bool read_with_token(const struct shm_peer *peer, void *out, uint64_t address, size_t len)
{
    uint64_t token[2];
    const struct iovec local[] = {{token, sizeof token}, {out, len}};
    const struct iovec remote[] = {{(void *)peer->address.token_address, sizeof token}, {(void *)address, len}};
    errno = ESRCH;
    return process_vm_readv((pid_t)peer->address.pid, local, 2, remote, 2, 0) == (ssize_t)(sizeof token + len) &&
           memcmp(token, peer->address.areas.owner, sizeof token) == 0;
}

bool bcol_shm_read_peer(struct shm_peer *peer, void *out, uint64_t address, size_t len)
{
    if (atomic_load_explicit(&peer->unreadable, memory_order_relaxed))
        return false;
    size_t done = 0;
    do {
        size_t piece = lmi_min(len - done, LARGEST_CALL);
        if (!read_with_token(peer, (char *)out + done, address + done, piece)) {
            atomic_store_explicit(&peer->unreadable, true, memory_order_relaxed);
            return false;
        }
        done += piece;
    } while (done < len);
    return true;
}

bool bcol_shm_write_peer(struct shm_peer *peer, uint64_t address, const void *in, size_t len)
{
    char nothing;
    if (!bcol_shm_read_peer(peer, &nothing, address, 0))
        return false;
    for (size_t done = 0; done < len; done += LARGEST_CALL) {
        size_t piece = lmi_min(len - done, LARGEST_CALL);
        const struct iovec local = {(char *)in + done, piece}, remote = {(void *)(address + done), piece};
        if (process_vm_writev((pid_t)peer->address.pid, &local, 1, &remote, 1, 0) != (ssize_t)piece)
            return false;
    }
    return true;
}
