/* A hash table that grows when it can, so that entering never fails. */
#include "bcol/net/state.h"

#include <stdlib.h>

enum { FIRST_BUCKETS = 64 };

#define OWNER(entry, type) ((entry) ? (type *)(void *)((char *)(entry)-offsetof(type, entry)) : NULL)

bool bcol_net_table_open(struct table *table)
{
    table->buckets = calloc(FIRST_BUCKETS, sizeof(struct table_entry *));
    table->bucket_count = table->buckets ? FIRST_BUCKETS : 0;
    return table->buckets;
}

static struct table_entry **place_of(const struct table *table, uint64_t number, uint64_t peer_id)
{
    struct table_entry **place = &table->buckets[(number + peer_id) & (table->bucket_count - 1)];
    while (*place && ((*place)->number != number || (*place)->peer_id != peer_id))
        place = &(*place)->next;
    return place;
}

struct net_port *bcol_net_find_port(const struct table *table, uint64_t number)
{
    struct table_entry *entry = *place_of(table, number, NO_PEER);
    return OWNER(entry, struct net_port);
}

struct net_link *bcol_net_find_link(const struct table *table, uint64_t number, const struct net_peer *peer)
{
    struct table_entry *entry = *place_of(table, number, net_peer_address(peer)->id);
    return OWNER(entry, struct net_link);
}

static void append(const struct table *table, struct table_entry *entry)
{
    entry->next = NULL;
    *place_of(table, entry->number, entry->peer_id) = entry;
}

static void grow(struct table *table)
{
    struct table larger = {calloc(2 * table->bucket_count, sizeof(struct table_entry *)), 2 * table->bucket_count,
                           table->count};
    if (!larger.buckets)
        return;
    for (size_t i = 0; i < table->bucket_count; i++) {
        for (struct table_entry *entry = table->buckets[i], *next; entry; entry = next) {
            next = entry->next;
            append(&larger, entry);
        }
    }
    free(table->buckets);
    *table = larger;
}

void bcol_net_enter(struct table *table, struct table_entry *entry)
{
    if (++table->count > table->bucket_count)
        grow(table);
    append(table, entry);
}

void bcol_net_remove(struct table *table, const struct table_entry *entry)
{
    *place_of(table, entry->number, entry->peer_id) = entry->next;
    table->count--;
}
