/* FNV-1a, for telling whether ranks hold the same value without sending all of it. */
#ifndef COLL_HASH_H
#define COLL_HASH_H

#include <stddef.h>
#include <stdint.h>

#define COLL_HASH_START UINT64_C(0xcbf29ce484222325)

static inline uint64_t coll_hash(uint64_t hash, const void *bytes, size_t len)
{
    for (size_t i = 0; i < len; i++)
        hash = (hash ^ ((const unsigned char *)bytes)[i]) * UINT64_C(0x100000001b3);
    return hash;
}

/* The same for a whole word at a time. Its high bits are the best. */
static inline uint64_t coll_mix(uint64_t hash, uint64_t word)
{
    return ((hash ^ hash >> 29) + word + 1) * UINT64_C(0x9e3779b97f4a7c15);
}

/* Makes all the bits of such a hash equally good. */
static inline uint64_t coll_finish_hash(uint64_t hash)
{
    hash = (hash ^ hash >> 32) * UINT64_C(0xd6e8feb86659fd93);
    return hash ^ hash >> 32;
}

#endif
