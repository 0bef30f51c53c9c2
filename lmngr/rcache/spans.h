/* Who needs which pages watched. Spans may overlap, and a page is watched at least until its last span goes. */
#ifndef LMI_SPANS_H
#define LMI_SPANS_H

#include "lmngr/core/ranges.h"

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

/* LMI_WATCHED if every release of this memory would raise an event. Sets the range of the mappings that hold it. */
enum lmi_verdict lmi_span_check(uintptr_t start, uintptr_t end, struct lmi_range *mappings);

/* For a user of the monitor. Watches the mappings of a range that has passed the check, and keeps all of `needed`
 * watched: the rest of that must be so already. */
enum lmi_verdict lmi_span_add(struct lmi_span *span, const struct lmi_range *needed, const struct lmi_range *checked,
                              const struct lmi_range *mappings);

/* Does nothing to a zeroed span, or to one added before a fork. */
void lmi_span_remove(struct lmi_span *span);

/* True if watching keeps so many mappings from merging that more could starve the program of them. */
bool lmi_spans_crowded(void);

#endif
