/* Matches tagged messages with receives, in constant time however many of either are waiting.
 *
 * A receive's pattern is its peer and its tag, either of which may be a wildcard, so four patterns match a message.
 * Receives wait in one queue for each pattern. An unexpected message waits in all four of its patterns' queues. */
#ifndef COLL_MATCHING_H
#define COLL_MATCHING_H

#include <lmngr/coll.h>

enum { COLL_PATTERNS = 4 };

/* A place in one pattern's queue, which is a circle. The oldest entry also stands for the queue in the table. */
struct coll_match_entry {
    uint64_t pattern;
    struct coll_match_entry *older, *newer;
    struct coll_match_entry *next_queue; /* of the same bucket */
};

struct coll_match_table {
    struct coll_match_entry **buckets, *only_bucket; /* `buckets` is NULL until the table first grows */
    size_t mask, queues;
};

struct coll_posted_receive {
    struct coll_match_entry entry;
    uint64_t serial; /* in the order of the starts */
};

struct coll_unexpected {
    struct coll_match_entry entries[COLL_PATTERNS];
    int peer, tag;
    size_t len;
    char data[];
};

/* All zeros is an empty one. Nothing here fails: without memory to grow, a table only gets slower. */
struct coll_matcher {
    struct coll_match_table receives, unexpected;
    size_t receives_of_kind[COLL_PATTERNS]; /* by the wildcards that they have */
    uint64_t serial;
};

void coll_add_receive(struct coll_matcher *matcher, struct coll_posted_receive *receive, int peer, int tag);
/* The oldest that matches a message, or NULL. */
struct coll_posted_receive *coll_find_receive(struct coll_matcher *matcher, int peer, int tag);
void coll_remove_receive(struct coll_matcher *matcher, struct coll_posted_receive *receive);
/* Removes every receive, and gives it to `visit`. */
void coll_remove_receives(struct coll_matcher *matcher, void (*visit)(struct coll_posted_receive *, void *), void *arg);

/* It takes over the message, which came from malloc(). */
void coll_add_unexpected(struct coll_matcher *matcher, struct coll_unexpected *message);
/* Removes the oldest that a receive matches, for the caller to free. NULL if there is none. */
struct coll_unexpected *coll_take_unexpected(struct coll_matcher *matcher, int peer, int tag);

/* It has no receives. */
void coll_matcher_free(struct coll_matcher *matcher);

#endif
