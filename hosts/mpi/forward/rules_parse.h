/* The text of LMNGR_FORWARD. docs/report.md has its grammar. */
#ifndef HOSTS_MPI_FORWARD_RULES_PARSE_H
#define HOSTS_MPI_FORWARD_RULES_PARSE_H

#include "hosts/mpi/base/functions.h"
#include "lmngr/core/base.h"

/* What happens to the calls that match no rule. */
enum dropin_forwarding { DROPIN_FORWARD_AUTO, DROPIN_FORWARD_NONE, DROPIN_FORWARD_ALL };

struct dropin_range {
    size_t least, most;
};

struct dropin_rule {
    bool names[DROPIN_FUNCTIONS];
    struct dropin_range bytes, nodes;
};

struct dropin_rules {
    enum dropin_forwarding forwarding;
    bool names[DROPIN_FUNCTIONS]; /* some rule names the function */
    size_t count;
    struct dropin_rule *list; /* to be freed */
};

/* With `reproducible`, no rule names a reduction. A failure leaves *rules alone and says how to mend the text. */
lmngr_status dropin_rules_parse(const char *text, bool reproducible, struct dropin_rules *rules);

bool dropin_rules_include(const struct dropin_rules *rules, int function, size_t bytes, size_t nodes);

/* The same for any spelling and order of the same rules. */
uint64_t dropin_rules_digest(const struct dropin_rules *rules);

#endif
