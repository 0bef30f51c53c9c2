#include "coll/progress/matching.h"

#include "coll/team/hash.h"
#include <stdlib.h>

/* The bits of a kind of pattern. */
enum { HAS_ANY_TAG = 1, HAS_ANY_RANK = 2 };

/* Programs count their tags, so runs of this many share a stretch of buckets, which keeps a large table in cache. */
enum { RUN_OF_TAGS = 256, FIRST_BUCKETS = 16 };

static uint64_t pattern_of(int peer, int tag)
{
    return (uint64_t)(uint32_t)peer << 32 | (uint32_t)tag;
}

static uint64_t pattern_of_kind(int peer, int tag, unsigned kind)
{
    return pattern_of(kind & HAS_ANY_RANK ? LMCOLL_ANY_RANK : peer, kind & HAS_ANY_TAG ? LMCOLL_ANY_TAG : tag);
}

static unsigned kind_of(uint64_t pattern)
{
    return ((uint32_t)(pattern >> 32) == (uint32_t)LMCOLL_ANY_RANK ? HAS_ANY_RANK : 0) |
           ((uint32_t)pattern == (uint32_t)LMCOLL_ANY_TAG ? HAS_ANY_TAG : 0);
}

/* ---- Tables of queues ---- */

static struct coll_match_entry **buckets_of(struct coll_match_table *table)
{
    return table->buckets ? table->buckets : &table->only_bucket;
}

static size_t hash_of(uint64_t pattern)
{
    return (coll_mix(0, pattern / RUN_OF_TAGS) >> 32) + pattern;
}

/* Where the pattern's oldest entry is linked, or would be. */
static struct coll_match_entry **find_queue(struct coll_match_table *table, uint64_t pattern)
{
    struct coll_match_entry **place = &buckets_of(table)[hash_of(pattern) & table->mask];
    while (*place && (*place)->pattern != pattern)
        place = &(*place)->next_queue;
    return place;
}

static void grow(struct coll_match_table *table)
{
    size_t mask = table->buckets ? 4 * table->mask + 3 : FIRST_BUCKETS - 1;
    struct coll_match_entry **buckets = calloc(mask + 1, sizeof(void *));
    if (!buckets)
        return;
    for (size_t i = 0; i <= table->mask; i++) {
        for (struct coll_match_entry *queue = buckets_of(table)[i], *next; queue; queue = next) {
            struct coll_match_entry **bucket = &buckets[hash_of(queue->pattern) & mask];
            next = queue->next_queue;
            queue->next_queue = *bucket;
            *bucket = queue;
        }
    }
    free(table->buckets);
    table->buckets = buckets;
    table->mask = mask;
}

static void append(struct coll_match_table *table, struct coll_match_entry *entry, uint64_t pattern)
{
    struct coll_match_entry **place = find_queue(table, pattern), *oldest = *place;
    if (oldest) {
        *entry = (struct coll_match_entry){pattern, oldest->older, oldest, NULL};
        oldest->older->newer = entry;
        oldest->older = entry;
        return;
    }
    *entry = (struct coll_match_entry){pattern, entry, entry, NULL};
    *place = entry;
    if (2 * table->queues++ > table->mask)
        grow(table);
}

static void remove_entry(struct coll_match_table *table, struct coll_match_entry *entry)
{
    struct coll_match_entry **place = find_queue(table, entry->pattern);
    if (entry->newer == entry) {
        *place = entry->next_queue;
        table->queues--;
        return;
    }
    entry->older->newer = entry->newer;
    entry->newer->older = entry->older;
    if (*place == entry) {
        entry->newer->next_queue = entry->next_queue;
        *place = entry->newer;
    }
}

/* ---- Receives ---- */

void coll_add_receive(struct coll_matcher *matcher, struct coll_posted_receive *receive, int peer, int tag)
{
    receive->serial = matcher->serial++;
    append(&matcher->receives, &receive->entry, pattern_of(peer, tag));
    matcher->receives_of_kind[kind_of(receive->entry.pattern)]++;
}

struct coll_posted_receive *coll_find_receive(struct coll_matcher *matcher, int peer, int tag)
{
    struct coll_posted_receive *oldest = NULL;
    for (unsigned kind = 0; kind < COLL_PATTERNS; kind++) {
        if (matcher->receives_of_kind[kind] == 0)
            continue;
        struct coll_posted_receive *receive =
            (struct coll_posted_receive *)*find_queue(&matcher->receives, pattern_of_kind(peer, tag, kind));
        if (receive && (!oldest || receive->serial < oldest->serial))
            oldest = receive;
    }
    return oldest;
}

void coll_remove_receive(struct coll_matcher *matcher, struct coll_posted_receive *receive)
{
    matcher->receives_of_kind[kind_of(receive->entry.pattern)]--;
    remove_entry(&matcher->receives, &receive->entry);
}

void coll_remove_receives(struct coll_matcher *matcher, void (*visit)(struct coll_posted_receive *, void *), void *arg)
{
    struct coll_match_table *table = &matcher->receives;
    for (size_t i = 0; table->queues > 0; i++) {
        for (struct coll_posted_receive *receive; (receive = (struct coll_posted_receive *)buckets_of(table)[i]);) {
            coll_remove_receive(matcher, receive);
            visit(receive, arg);
        }
    }
}

/* ---- Unexpected messages ---- */

void coll_add_unexpected(struct coll_matcher *matcher, struct coll_unexpected *message)
{
    for (unsigned kind = 0; kind < COLL_PATTERNS; kind++)
        append(&matcher->unexpected, &message->entries[kind], pattern_of_kind(message->peer, message->tag, kind));
}

struct coll_unexpected *coll_take_unexpected(struct coll_matcher *matcher, int peer, int tag)
{
    struct coll_match_table *table = &matcher->unexpected;
    struct coll_match_entry *entry = table->queues > 0 ? *find_queue(table, pattern_of(peer, tag)) : NULL;
    if (!entry)
        return NULL;
    struct coll_unexpected *message = (struct coll_unexpected *)(entry - kind_of(entry->pattern));
    for (unsigned kind = 0; kind < COLL_PATTERNS; kind++)
        remove_entry(table, &message->entries[kind]);
    return message;
}

void coll_matcher_free(struct coll_matcher *matcher)
{
    for (struct coll_unexpected *message; (message = coll_take_unexpected(matcher, LMCOLL_ANY_RANK, LMCOLL_ANY_TAG));)
        free(message);
    free(matcher->receives.buckets);
    free(matcher->unexpected.buckets);
}
