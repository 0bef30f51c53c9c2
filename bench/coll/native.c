/* The three forms of a short allreduce through <lmngr/coll.h>. MPI only introduces the ranks. */
#include "bench.h"

#include <lmngr/coll.h>
#include <stdio.h>
#include <stdlib.h>

static lmcoll_team *team;
static lmcoll_request *persistent;
static double input, sum;
static const lmcoll_args args = {sizeof args, LMCOLL_ALLREDUCE,      .send = &input,  .recv = &sum,
                                 .count = 1,  .type = LMCOLL_DOUBLE, .op = LMCOLL_SUM};

static void check(lmngr_status status)
{
    if (status == LMNGR_OK)
        return;
    fprintf(stderr, "lmcoll-bench: %s\n", lmngr_last_error());
    MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
}

static lmngr_status allgather(void *arg, const void *send, void *recv, size_t len, void **request)
{
    (void)arg;
    (void)request;
    host.Allgather(send, (int)len, MPI_BYTE, recv, (int)len, MPI_BYTE, host.world);
    return LMNGR_OK;
}

static void call_blocking(void)
{
    check(lmcoll_allreduce(team, &input, &sum, 1, LMCOLL_DOUBLE, LMCOLL_SUM));
}

static void call_nonblocking(void)
{
    lmcoll_request *request;
    check(lmcoll_post(team, &args, &request));
    check(lmcoll_request_wait(request));
    check(lmcoll_request_free(request));
}

static void call_persistent(void)
{
    check(lmcoll_request_start(persistent));
    check(lmcoll_request_wait(persistent));
}

static uint64_t native_batch(struct contender *self, long calls)
{
    static void (*const forms[FORM_COUNT])(void) = {call_blocking, call_nonblocking, call_persistent};
    check(lmcoll_barrier(team));
    uint64_t start = lmi_now_ns();
    for (long i = 0; i < calls; i++) {
        input = (double)self->step++;
        forms[self->cell->form]();
        self->wrong |= sum != input * ranks;
    }
    return lmi_now_ns() - start;
}

int run_native(const struct options *options)
{
    static const char *const names[FORM_COUNT] = {"blocking", "nonblocking", "persistent"};
    const lmcoll_bootstrap bootstrap = {sizeof bootstrap, .allgather_start = allgather};
    const lmcoll_team_params params = {sizeof params, rank, ranks, .bootstrap = &bootstrap,
                                       .flags = LMCOLL_TEAM_NO_THREAD};
    if (lmcoll_team_create(&params, &team) != LMNGR_OK)
        quit(EXIT_FAILURE, "%s", lmngr_last_error());
    check(lmcoll_request_create(team, &args, &persistent));
    struct cell cells[FORM_COUNT];
    struct contender contenders[FORM_COUNT];
    for (enum form form = 0; form < FORM_COUNT; form++) {
        cells[form] = (struct cell){.collective = ALLREDUCE, .form = form};
        contenders[form] = (struct contender){.batch = native_batch, .cell = &cells[form]};
    }
    race(contenders, FORM_COUNT, options);
    check(lmcoll_request_free(persistent));
    check(lmcoll_team_destroy(team));
    for (enum form form = 0; form < FORM_COUNT; form++)
        if (on_any_rank(contenders[form].wrong))
            quit(EXIT_FAILURE, "the %s allreduce gave a wrong result", names[form]);
    if (rank == 0)
        print_ratios(contenders, names, FORM_COUNT, "Ratio to blocking", options->csv);
    return EXIT_SUCCESS;
}
