/* The options that govern collectives, read once when a first team is made. */
#ifndef COLL_SETTINGS_H
#define COLL_SETTINGS_H

#include "bcol/algorithms.h"

/* In the order of the options' words. */
enum { COLL_SHM = 1, COLL_VERBS = 2, COLL_P2P = 4 };
enum { COLL_COPY_AUTO, COLL_COPY_STAGED, COLL_COPY_SINGLE };
enum { COLL_WAIT_AUTO, COLL_WAIT_SPIN, COLL_WAIT_YIELD, COLL_WAIT_SLEEP };

enum { COLL_NOT_FORCED = BCOL_METHOD_COUNT };

struct coll_settings {
    size_t transports, radix, reproducible, check, simd, shm_copy, allow_ptrace, wait, stall_warning_ms, timeout_ms;
    uint8_t forced[BCOL_COLLECTIVE_COUNT]; /* an enum bcol_method, or COLL_NOT_FORCED */
    bool any_forced;
};

lmngr_status coll_read_settings(struct coll_settings *settings);

#endif
