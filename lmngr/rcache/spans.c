/* Watched mappings form islands, and an island is unwatched only as a whole, once its last span has gone. Watching or
 * unwatching part of a mapping would split it. mremap() refuses a range that spans a split. And madvise() lets go of
 * the address space while it waits for the monitor: if its mapping is split meanwhile, Linux 6.1 skips the pages beyond
 * the split, which then are not zeroed. */
#include "lmngr/rcache/spans.h"

#include "lmngr/core/fork.h"
#include "lmngr/rcache/mappings.h"
#include "lmngr/rcache/monitor.h"
#include "lmngr/rcache/releases.h"
#include <errno.h>
#include <stdlib.h>

static struct {
    pthread_mutex_t lock; /* held across the ioctls, which never wait for the monitor, but never across an allocation */
    struct lmi_ranges set;
    struct lmi_ranges islands; /* which never touch; each span lies in one */
    atomic_size_t count;       /* of islands, each of which adds up to two mappings */
    atomic_size_t most;
} spans = {.lock = PTHREAD_MUTEX_INITIALIZER};

static void forget_in_child(void)
{
    pthread_mutex_init(&spans.lock, NULL);
    spans.set.root = spans.islands.root = NULL;
    spans.count = 0;
}

LMI_ON_FORK(LMI_FORK_LEAVES, NULL, NULL, forget_in_child)

static void init(void)
{
    spans.most = lmi_max_map_count() / 4;
}

enum lmi_verdict lmi_span_check(uintptr_t start, uintptr_t end, struct lmi_range *mappings)
{
    bool known;
    *mappings = (struct lmi_range){.start = start, .end = end};
    if (lmi_widen_to_private_mappings(&mappings->start, &mappings->end, &known))
        return LMI_WATCHED;
    return known ? LMI_NOT_PRIVATE : LMI_WATCH_FAILED;
}

static struct lmi_range *island_touching(const struct lmi_range *range)
{
    return lmi_ranges_next(&spans.islands, range->start - 1, range->end + 1, NULL);
}

/* Returns the islands that the new one has swallowed, linked by `left`. */
static struct lmi_range *raise_island(struct lmi_range *island)
{
    struct lmi_range *swallowed = NULL;
    for (struct lmi_range *old; (old = island_touching(island)); swallowed = old) {
        lmi_ranges_remove(&spans.islands, old);
        spans.count--;
        island->start = lmi_min(island->start, old->start);
        island->end = lmi_max(island->end, old->end);
        old->left = swallowed;
    }
    lmi_ranges_insert(&spans.islands, island);
    spans.count++;
    return swallowed;
}

static enum lmi_verdict watch(struct lmi_range *island, const struct lmi_range *pages, const struct lmi_range *mappings)
{
    if (lmi_spans_crowded() && !island_touching(mappings))
        return LMI_WATCH_FAILED;
    /* Even inside an island, since that may have been mapped anew. */
    if (lmi_monitor_watch(mappings->start, mappings->end) == 0) {
        island->start = lmi_min(island->start, mappings->start);
        island->end = lmi_max(island->end, mappings->end);
        return LMI_WATCHED;
    }
    /* Another thread may have replaced the rest of them meanwhile. */
    int error = lmi_monitor_watch(lmi_page_down(pages->start), lmi_page_up(pages->end));
    return !error ? LMI_WATCHED : error == EBUSY ? LMI_OTHER_OWNER : LMI_WATCH_FAILED;
}

enum lmi_verdict lmi_span_add(struct lmi_span *span, const struct lmi_range *needed, const struct lmi_range *checked,
                              const struct lmi_range *mappings)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, init);
    struct lmi_range *spare = malloc(sizeof *spare);
    if (!spare)
        return LMI_WATCH_FAILED;
    *spare = span->range = (struct lmi_range){.start = lmi_page_down(needed->start), .end = lmi_page_up(needed->end)};
    pthread_mutex_lock(&spans.lock);
    enum lmi_verdict verdict = watch(spare, checked, mappings);
    if (verdict == LMI_WATCHED) {
        lmi_ranges_insert(&spans.set, &span->range);
        span->epoch = lmi_fork_epoch();
        spare = raise_island(spare);
    }
    pthread_mutex_unlock(&spans.lock);
    for (struct lmi_range *next; spare; spare = next) {
        next = spare->left;
        free(spare);
    }
    return verdict;
}

void lmi_span_remove(struct lmi_span *span)
{
    if (span->epoch != lmi_fork_epoch())
        return;
    pthread_mutex_lock(&spans.lock);
    lmi_ranges_remove(&spans.set, &span->range);
    struct lmi_range *island = lmi_ranges_at(&spans.islands, span->range.start);
    bool deserted = !lmi_ranges_next(&spans.set, island->start, island->end, NULL);
    if (deserted) {
        lmi_ranges_remove(&spans.islands, island);
        spans.count--;
        lmi_each_private_mapping_within(island->start, island->end, lmi_monitor_unwatch);
    }
    pthread_mutex_unlock(&spans.lock);
    if (deserted)
        free(island);
    span->epoch = 0;
}

bool lmi_spans_crowded(void)
{
    return spans.count > spans.most;
}
