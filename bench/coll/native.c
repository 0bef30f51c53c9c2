/* A short allreduce through <lmngr/coll.h>: in its three forms, and on a team that is made for it alone. */
#include "bench.h"

#include <stdio.h>
#include <stdlib.h>

static lmcoll_team *team;
static lmcoll_request *persistent;
static double input, sum;
static const lmcoll_args args = {sizeof args, LMCOLL_ALLREDUCE,      .send = &input,  .recv = &sum,
                                 .count = 1,  .type = LMCOLL_DOUBLE, .op = LMCOLL_SUM};

void check(lmngr_status status)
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

lmcoll_team *native_team(size_t flags)
{
    const lmcoll_bootstrap bootstrap = {sizeof bootstrap, .allgather_start = allgather};
    const lmcoll_team_params params = {sizeof params, rank, ranks, .bootstrap = &bootstrap,
                                       .flags = LMCOLL_TEAM_NO_THREAD | flags};
    lmcoll_team *created;
    if (lmcoll_team_create(&params, &created) != LMNGR_OK)
        quit(EXIT_FAILURE, "%s", lmngr_last_error());
    return created;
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
    team = native_team(0);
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

static int *all_ranks;

static void sum_on_derived_team(long number)
{
    lmcoll_team *derived;
    check(lmcoll_team_derive(team, all_ranks, ranks, (uint64_t)number, &derived));
    check(lmcoll_allreduce(derived, &input, &sum, 1, LMCOLL_DOUBLE, LMCOLL_SUM));
    check(lmcoll_team_destroy(derived));
}

static void sum_on_duplicate(void)
{
    MPI_Comm duplicate;
    host.Comm_dup(host.world, &duplicate);
    host.Allreduce(&input, &sum, 1, MPI_DOUBLE, MPI_SUM, duplicate);
    host.Comm_free(&duplicate);
}

static uint64_t derive_batch(struct contender *self, long calls)
{
    host.Barrier(host.world);
    uint64_t start = lmi_now_ns();
    for (long i = 0; i < calls; i++) {
        input = (double)self->step++;
        if (self->side == &host)
            sum_on_duplicate();
        else
            sum_on_derived_team(self->step);
        self->wrong |= sum != input * ranks;
    }
    return lmi_now_ns() - start;
}

int run_derive(const struct options *options)
{
    static const char *const names[] = {"host", "lmngr"};
    if (on_any_rank(!(all_ranks = malloc((size_t)ranks * sizeof *all_ranks))))
        quit(EXIT_FAILURE, "no memory for a list of %d ranks", ranks);
    for (int i = 0; i < ranks; i++)
        all_ranks[i] = i;
    team = native_team(0);
    const struct cell cell = {.collective = ALLREDUCE};
    struct contender pair[] = {{.batch = derive_batch, .cell = &cell, .side = &host},
                               {.batch = derive_batch, .cell = &cell}};
    race(pair, 2, options);
    check(lmcoll_team_destroy(team));
    free(all_ranks);
    if (on_any_rank(pair[1].wrong))
        quit(EXIT_FAILURE, "an allreduce on a derived team gave a wrong result");
    if (rank == 0)
        print_ratios(pair, names, 2, "Ratio to the host", options->csv);
    return EXIT_SUCCESS;
}
