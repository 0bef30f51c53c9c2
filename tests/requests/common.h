/* What the tests of requests share. */
#ifndef REQUESTS_COMMON_H
#define REQUESTS_COMMON_H

#include "tests/coll/harness/cases.h"

enum { LONG_LEN = 600000, LIMIT_S = 60 };

/* A bootstrap over all ranks that may be pending while they use rank_meet(). */
struct meeting {
    struct circle circle;
    lmcoll_bootstrap bootstrap;
};
void meeting_open(struct meeting *meeting, struct rank *self, int channel);

/* Both make a team of all ranks: a subteam, or with no parent a first team. */
lmcoll_team *post_team(struct rank *self, lmcoll_team *parent, struct meeting *meeting);
lmngr_status create_team(struct rank *self, lmcoll_team *parent, struct meeting *meeting, lmcoll_team **team);
lmngr_status await_team(lmcoll_team *team);

lmcoll_request *post_barrier(lmcoll_team *team);
lmngr_status wait_and_free(lmcoll_request *request);

/* From capture_warnings() on, the library's lines in jobs that start later go to a file, which warnings() reads. */
void capture_warnings(void);
const char *warnings(void);
size_t count_lines(const char *text);

#endif
