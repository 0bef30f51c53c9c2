/* The options that govern collectives, read once when a first team is made. */
#ifndef COLL_SETTINGS_H
#define COLL_SETTINGS_H

#include "bcol/algorithms/table.h"

/* In the order of LMNGR_WAIT's words. */
enum { COLL_WAIT_AUTO, COLL_WAIT_SPIN, COLL_WAIT_YIELD, COLL_WAIT_SLEEP };

enum { COLL_NOT_FORCED = BCOL_METHOD_COUNT };

struct coll_settings {
    size_t transports, radix, reproducible, check, simd, shm_copy, progress_thread, wait, stall_warning_ms, timeout_ms;
    uint8_t forced[BCOL_COLLECTIVE_COUNT]; /* an enum bcol_method, or COLL_NOT_FORCED */
};

lmngr_status coll_read_settings(struct coll_settings *settings);

#endif
