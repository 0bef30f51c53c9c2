/* Who needs which pages watched. Spans may overlap, and a page is watched at least until its last span goes. */
#ifndef LMI_SPANS_H
#define LMI_SPANS_H

#include "lmngr/rcache/ranges.h"

/* Whether memory is watched, or why it is not. */
enum lmi_verdict {
    LMI_WATCHED,
    LMI_NOT_WANTED,
    LMI_NO_MONITOR,
    LMI_NOT_PRIVATE,
    LMI_OTHER_OWNER,
    LMI_WATCH_FAILED,
    LMI_BUSY,
    LMI_VERDICTS
};

struct lmi_span {
    struct lmi_range range;
    unsigned epoch; /* lmi_fork_epoch() when it was added, or 0 */
};

/* LMI_WATCHED if every release of this memory would raise an event. */
enum lmi_verdict lmi_span_check(uintptr_t start, uintptr_t end);

/* For a user of the monitor. Watches [start, end), which has passed the check, and keeps all of `needed` watched: the
 * rest of that must be so already. Both are rounded out to pages. */
enum lmi_verdict lmi_span_add(struct lmi_span *span, const struct lmi_range *needed, uintptr_t start, uintptr_t end);

/* Does nothing to a zeroed span, or to one added before a fork. */
void lmi_span_remove(struct lmi_span *span);

/* True if watching has split so many mappings that more could starve the program of them. */
bool lmi_spans_crowded(void);

#endif
