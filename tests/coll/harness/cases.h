/* A test program's list of cases. Each runs in a process of its own, so it may set options and limits. */
#ifndef HARNESS_CASES_H
#define HARNESS_CASES_H

#include "mix.h"
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct test_case {
    const char *name;
    void (*run)(void);
};

/* clang-format off */
#define CASE(function) {#function, function}
/* clang-format on */

/* Runs the cases whose names contain an argument, or all. Returns the program's exit status. */
int run_cases(int argc, char **argv, const struct test_case *cases, size_t count);

/* Ends a case that this machine cannot run. */
_Noreturn void skip_case(const char *reason);

void set_option(const char *name, const char *value);

/* Checks that the team's notes have the words, or lack them. */
void require_note(lmcoll_team *team, const char *words, bool present);

/* Each of the 16 collectives, with blocks or vectors of `len` bytes. */
void run_each(lmcoll_team *team, int rank, int size, size_t len, int passes);

/* The job on one node, on nodes of 2 and 1 in turn, and with a node for each rank. */
void run_on_layouts(struct job job, rank_body *body);

/* A collective on `len` bytes that is in flight. Finishing it waits, checks and frees. */
struct posted {
    struct trial *trial;
    lmcoll_request *request;
};
struct posted post_trial(lmcoll_team *team, struct rank *self, lmcoll_collective collective, size_t len);
void finish_trial(struct posted posted);

/* Sleeps, without calling the library, until the counter reaches `count`. */
void await_count(atomic_int *counter, int count);

/* A random mix, after which the team is destroyed. */
void run_mix(struct rank *self, lmcoll_team *team, size_t rounds, size_t most_bytes);

#endif
