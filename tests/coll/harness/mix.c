#include "mix.h"

#include <lmngr/mpool.h>
#include <stdlib.h>
#include <unistd.h>

enum { MOST_IN_FLIGHT = 4, TUNING_PASSES = 24 };

enum form { BLOCKING, SHORT_FORM, NON_BLOCKING, PERSISTENT, LEFT_OUT };

struct flight {
    lmcoll_team *team;
    struct trial *trial;
    enum form form;
    lmcoll_request *request;
};

void mix_open(struct mix *mix, struct rank *self, lmcoll_team *world, size_t most_bytes, bool shared_buffers)
{
    *mix = (struct mix){.self = self, .most_bytes = most_bytes, .seed = self->job->seed};
    for (int i = 0; i < MIX_TEAMS; i++)
        mix->teams[i].size = self->size;
    mix->teams[0] = (struct mix_team){world, self->rank, self->size};
    if (!shared_buffers)
        return;
    MUST(lmngr_mpool_open());
    MUST(lmngr_mpool_create("shared", NULL, &mix->mpool));
    MUST(lmngr_allocator_create(mix->mpool, NULL, &mix->allocator));
}

void mix_close(struct mix *mix)
{
    int order[MIX_TEAMS];
    shuffle(order, MIX_TEAMS, &mix->self->seed);
    for (int i = 0; i < MIX_TEAMS; i++)
        if (mix->teams[order[i]].team)
            MUST(lmcoll_team_destroy(mix->teams[order[i]].team));
    if (!mix->allocator)
        return;
    MUST(lmngr_allocator_destroy(mix->allocator));
    MUST(lmngr_mpool_destroy(mix->mpool));
    MUST(lmngr_mpool_close());
}

static void replace_subteam(struct mix *mix, struct mix_team *slot)
{
    struct rank *self = mix->self;
    if (slot->team)
        MUST(lmcoll_team_destroy(slot->team));
    int ranks[MOST_RANKS];
    shuffle(ranks, self->size, &mix->seed);
    *slot = (struct mix_team){.size = 1 + (int)draw(&mix->seed, (size_t)self->size)};
    while (ranks[slot->rank] != self->rank)
        slot->rank++;
    bool derives = one_in(&mix->seed, 2);
    if (slot->rank >= slot->size)
        return;
    lmngr_status status = derives ? lmcoll_team_derive(mix->teams[0].team, ranks, slot->size, mix->seed, &slot->team)
                                  : LMNGR_ERR_UNSUPPORTED;
    if (status != LMNGR_ERR_UNSUPPORTED)
        MUST(status);
    else
        slot->team = rank_subteam(self, mix->teams[0].team, ranks, slot->size);
}

static lmngr_status run_short_form(lmcoll_team *team, const struct trial *trial)
{
    const lmcoll_args *args = &trial->args;
    size_t len = args->count * trial->unit;
    if (args->user_op)
        return lmcoll_run(team, args);
    switch (args->collective) {
    case LMCOLL_BARRIER:
        return lmcoll_barrier(team);
    case LMCOLL_BCAST:
        return lmcoll_bcast(team, args->recv, len, args->root);
    case LMCOLL_REDUCE:
        return lmcoll_reduce(team, args->send, args->recv, args->count, args->type, args->op, args->root);
    case LMCOLL_ALLREDUCE:
        return lmcoll_allreduce(team, args->send, args->recv, args->count, args->type, args->op);
    case LMCOLL_ALLGATHER:
        return lmcoll_allgather(team, args->send, args->recv, len);
    case LMCOLL_ALLTOALL:
        return lmcoll_alltoall(team, args->send, args->recv, len);
    default:
        return lmcoll_run(team, args);
    }
}

/* False if this rank is not in the team that was drawn. */
static bool prepare(struct mix *mix, struct flight *flight)
{
    const struct mix_team *slot = &mix->teams[one_in(&mix->seed, 3) ? draw(&mix->seed, MIX_TEAMS) : 0];
    int order[COLLECTIVES];
    uint64_t deck = scramble(mix->self->job->seed, mix->drawn / COLLECTIVES), *own = &mix->self->seed;
    shuffle(order, COLLECTIVES, &deck);
    lmcoll_collective collective = (lmcoll_collective)order[mix->drawn++ % COLLECTIVES];
    struct shape shape = shape_draw(collective, slot->size, mix->most_bytes, &mix->seed);
    if (!slot->team)
        return false;
    *flight = (struct flight){slot->team, trial_create(&shape, slot->rank, *own, mix->allocator),
                              (enum form)draw(own, LEFT_OUT), NULL};
    if (flight->trial->is_idle && !getenv("LMNGR_CHECK") && one_in(own, 2))
        flight->form = LEFT_OUT;
    if (flight->form == PERSISTENT)
        MUST(lmcoll_request_create(flight->team, &flight->trial->args, &flight->request));
    return true;
}

static void conclude(struct flight *flight, lmngr_status status)
{
    trial_check(flight->trial, status);
    trial_spoil(flight->trial);
}

static void start(struct flight *flight)
{
    struct trial *trial = flight->trial;
    trial_fill(trial);
    if (flight->form == NON_BLOCKING)
        MUST(lmcoll_post(flight->team, &trial->args, &flight->request));
    else if (flight->form == PERSISTENT)
        MUST(lmcoll_request_start(flight->request));
    else if (flight->form != LEFT_OUT)
        conclude(flight, flight->form == BLOCKING ? lmcoll_run(flight->team, &trial->args)
                                                  : run_short_form(flight->team, trial));
}

static void finish(struct flight *flight, uint64_t *own)
{
    if (!flight->request)
        return;
    lmngr_status status = LMNGR_PENDING;
    for (size_t tests = one_in(own, 2) ? 0 : draw(own, 40); tests > 0 && status == LMNGR_PENDING; tests--)
        status = lmcoll_request_test(flight->request);
    conclude(flight, status == LMNGR_PENDING ? lmcoll_request_wait(flight->request) : status);
    if (flight->form == NON_BLOCKING) {
        MUST(lmcoll_request_free(flight->request));
        flight->request = NULL;
    }
}

static void fly(struct mix *mix, struct flight *flights, int count)
{
    uint64_t *own = &mix->self->seed;
    int order[MOST_IN_FLIGHT];
    for (int i = 0; i < count; i++) {
        if (mix->self->job->delays && one_in(own, 16))
            usleep((useconds_t)draw(own, one_in(own, 16) ? 4000 : 200));
        start(&flights[i]);
    }
    shuffle(order, count, own);
    for (int i = 0; i < count; i++)
        finish(&flights[order[i]], own);
}

void mix_round(struct mix *mix)
{
    if (one_in(&mix->seed, 12))
        replace_subteam(mix, &mix->teams[1 + draw(&mix->seed, MIX_TEAMS - 1)]);
    /* The library tries its ways of copying on calls that come again and again. */
    bool tunes = one_in(&mix->seed, 32);
    size_t passes = tunes ? TUNING_PASSES : one_in(&mix->seed, 4) ? 2 : 1;
    struct flight flights[MOST_IN_FLIGHT];
    int count = 0;
    for (size_t left = tunes ? 1 : 1 + draw(&mix->seed, MOST_IN_FLIGHT); left > 0; left--)
        count += prepare(mix, &flights[count]);
    for (size_t pass = 0; pass < passes; pass++)
        fly(mix, flights, count);
    for (int i = 0; i < count; i++) {
        if (flights[i].request)
            MUST(lmcoll_request_free(flights[i].request));
        trial_destroy(flights[i].trial);
    }
}
