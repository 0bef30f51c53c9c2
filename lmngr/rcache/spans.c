#include "lmngr/rcache/spans.h"

#include "lmngr/rcache/mappings.h"
#include "lmngr/rcache/monitor.h"
#include "lmngr/rcache/releases.h"
#include <errno.h>

static struct {
    pthread_mutex_t lock; /* held across the ioctls, which never wait for the monitor */
    struct lmi_ranges set;
    _Atomic long islands; /* runs of watched pages; each adds up to two mappings */
    _Atomic long most_islands;
} spans = {.lock = PTHREAD_MUTEX_INITIALIZER};

static void forget_in_child(void)
{
    pthread_mutex_init(&spans.lock, NULL);
    spans.set.root = NULL;
    spans.islands = 0;
}

static void init(void)
{
    spans.most_islands = (long)(lmi_max_map_count() / 4);
    pthread_atfork(NULL, NULL, forget_in_child);
}

/* Visits the parts of the range that no span covers, and returns how many islands covering them would add. */
static long visit_gaps(const struct lmi_range *range, void (*visit)(uintptr_t start, uintptr_t end))
{
    long islands = 0;
    for (uintptr_t at = range->start; at < range->end;) {
        const struct lmi_range *next = lmi_ranges_next(&spans.set, at, range->end, NULL);
        uintptr_t gap_end = next ? next->start : range->end;
        if (gap_end > at) {
            islands += 1 - (lmi_ranges_at(&spans.set, at - 1) != NULL) - (lmi_ranges_at(&spans.set, gap_end) != NULL);
            if (visit)
                visit(at, gap_end);
        }
        at = next ? next->end : range->end;
    }
    return islands;
}

enum lmi_verdict lmi_span_check(uintptr_t start, uintptr_t end)
{
    bool known;
    if (lmi_is_private(start, end, &known))
        return LMI_WATCHED;
    return known ? LMI_NOT_PRIVATE : LMI_WATCH_FAILED;
}

static enum lmi_verdict watch(struct lmi_span *span)
{
    long islands = visit_gaps(&span->range, NULL);
    if (islands > 0 && lmi_spans_crowded())
        return LMI_WATCH_FAILED;
    /* Even what other spans cover, since that may have been mapped anew. */
    int error = lmi_monitor_watch(span->range.start, span->range.end);
    if (error)
        return error == EBUSY ? LMI_OTHER_OWNER : LMI_WATCH_FAILED;
    lmi_ranges_insert(&spans.set, &span->range);
    spans.islands += islands;
    span->epoch = lmi_fork_epoch();
    return LMI_WATCHED;
}

enum lmi_verdict lmi_span_add(struct lmi_span *span, uintptr_t start, uintptr_t end)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, init);
    span->range.start = lmi_page_down(start);
    span->range.end = lmi_page_up(end);
    pthread_mutex_lock(&spans.lock);
    enum lmi_verdict verdict = watch(span);
    pthread_mutex_unlock(&spans.lock);
    return verdict;
}

void lmi_span_remove(struct lmi_span *span)
{
    if (span->epoch != lmi_fork_epoch())
        return;
    pthread_mutex_lock(&spans.lock);
    lmi_ranges_remove(&spans.set, &span->range);
    spans.islands -= visit_gaps(&span->range, lmi_monitor_unwatch);
    pthread_mutex_unlock(&spans.lock);
    span->epoch = 0;
}

bool lmi_spans_crowded(void)
{
    return spans.islands > spans.most_islands;
}
