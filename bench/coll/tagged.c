/* Tagged messages through <lmngr/coll.h>: a halo exchange beside the host's, and the cost of having many in flight. */
#include "bench.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

static lmcoll_team *team;

static void finish_all(lmcoll_request **started, long count)
{
    for (long i = 0; i < count; i++) {
        check(lmcoll_request_wait(started[i]));
        check(lmcoll_request_free(started[i]));
    }
}

/* ---- A halo: block i goes to neighbour i with the tag i, and so comes from there with the opposite direction's ----
 */

enum { TIMED_SINGLY_ABOVE = 4096 };

static void exchange_by_lmngr(size_t len)
{
    lmcoll_request *requests[4 * MOST_DIMENSIONS];
    for (int i = 0; i < neighbor_count; i++)
        check(lmcoll_post_recv(team, ours.out + (size_t)i * len, len, neighbors[i], i ^ 1, &requests[i]));
    for (int i = 0; i < neighbor_count; i++)
        check(lmcoll_post_send(team, ours.in + (size_t)i * len, len, neighbors[i], i, &requests[neighbor_count + i]));
    finish_all(requests, 2L * neighbor_count);
}

static void exchange_by_host(size_t len)
{
    MPI_Request requests[4 * MOST_DIMENSIONS];
    MPI_Status statuses[4 * MOST_DIMENSIONS];
    for (int i = 0; i < neighbor_count; i++)
        host.Irecv(host.out + (size_t)i * len, (int)len, MPI_BYTE, neighbors[i], i ^ 1, host.world, &requests[i]);
    for (int i = 0; i < neighbor_count; i++)
        host.Isend(host.in + (size_t)i * len, (int)len, MPI_BYTE, neighbors[i], i, host.world,
                   &requests[neighbor_count + i]);
    host.Waitall(2 * neighbor_count, requests, statuses);
}

static unsigned char stamp(long step, int sender, int block)
{
    return (unsigned char)(step + 3L * sender + 64L * block);
}

/* As a program would, it writes every line that it sends and reads every line that it receives. Long exchanges are
 * lined up by a barrier and timed one by one, without that work. */
static uint64_t halo_batch(struct contender *self, long calls)
{
    const struct side *side = self->side ? self->side : &ours;
    size_t len = (size_t)self->cell->count;
    host.Barrier(host.world);
    uint64_t spent = 0, start = lmi_now_ns();
    for (long call = 0; call < calls; call++, self->step++) {
        for (int i = 0; i < neighbor_count; i++)
            for (size_t at = 0; at < len; at += LMI_CACHE_LINE)
                side->in[(size_t)i * len + at] = stamp(self->step, rank, i);
        if (len > TIMED_SINGLY_ABOVE) {
            host.Barrier(host.world);
            start = lmi_now_ns();
        }
        (side == &host ? exchange_by_host : exchange_by_lmngr)(len);
        if (len > TIMED_SINGLY_ABOVE)
            spent += lmi_now_ns() - start;
        for (int i = 0; i < neighbor_count; i++)
            for (size_t at = 0; at < len; at += LMI_CACHE_LINE)
                self->wrong |= side->out[(size_t)i * len + at] != stamp(self->step, neighbors[i], i ^ 1);
    }
    return len > TIMED_SINGLY_ABOVE ? spent : lmi_now_ns() - start;
}

int run_halo(const struct options *options)
{
    team = native_team(LMCOLL_TEAM_TAGGED);
    sides_allocate((size_t)neighbor_count * options->max_bytes, options->alloc_mem);
    if (rank == 0)
        puts(options->csv ? "bytes,lmngr_us,host_us,speedup"
                          : "# Size       Avg Latency(us)  Host Latency(us)  Speed-up");
    double worst = INFINITY;
    for (size_t len = options->min_bytes; len <= options->max_bytes; len *= options->factor) {
        const struct cell cell = {.collective = BCAST, .count = (int)len};
        struct contender pair[] = {{.batch = halo_batch, .cell = &cell},
                                   {.batch = halo_batch, .cell = &cell, .side = &host}};
        race(pair, 2, options);
        if (on_any_rank(pair->wrong))
            quit(EXIT_FAILURE, "a halo exchange of %zu bytes gave a wrong result", len);
        double speedup = pair[1].avg_us / pair->avg_us;
        worst = fmin(worst, speedup);
        if (rank == 0)
            printf(options->csv ? "%zu,%.3f,%.3f,%.3f\n" : "%-10zu%18.3f%18.3f%10.2f\n", len, pair->avg_us,
                   pair[1].avg_us, speedup);
    }
    if (rank == 0)
        printf(options->csv ? "worst,,,%.3f\n" : "\n# The least speed-up: %.2f\n", worst);
    sides_free(options->alloc_mem);
    check(lmcoll_team_destroy(team));
    return EXIT_SUCCESS;
}

/* ---- Many in flight, from rank 0 to rank 1 ---- */

enum { FEW = 1000, MANY = 100000 };

/* In all but the last, every receive is posted before the first send. */
enum pattern { IN_ORDER, REVERSED, WILDCARDS, UNEXPECTED, PATTERNS };

struct flight {
    struct cell cell;
    enum pattern pattern;
    int count;
};

static lmcoll_request *requests[MANY];
static int values[MANY];

static void post_receives(const struct flight *flight)
{
    for (int turn = 0; turn < flight->count; turn++) {
        int i = flight->pattern == REVERSED || flight->pattern == UNEXPECTED ? flight->count - 1 - turn : turn;
        bool is_open = flight->pattern == WILDCARDS;
        values[i] = -1;
        check(lmcoll_post_recv(team, &values[i], sizeof *values, is_open && i % 2 ? LMCOLL_ANY_RANK : 0,
                               is_open && i % 4 > 1 ? LMCOLL_ANY_TAG : i, &requests[turn]));
        /* The last message comes only after all the others, which have no receives yet. */
        if (flight->pattern == UNEXPECTED && turn == 0)
            check(lmcoll_request_wait(requests[0]));
    }
}

static void fly(struct contender *self, const struct flight *flight)
{
    if (rank == 1)
        post_receives(flight);
    if (flight->pattern != UNEXPECTED)
        check(lmcoll_barrier(team));
    for (int i = 0; rank == 0 && i < flight->count; i++) {
        values[i] = i;
        check(lmcoll_post_send(team, &values[i], sizeof *values, 1, i, &requests[i]));
    }
    finish_all(requests, rank <= 1 ? flight->count : 0);
    for (int i = 0; rank == 1 && i < flight->count; i++)
        self->wrong |= values[i] != i;
    check(lmcoll_barrier(team));
}

/* A call is MANY messages, in as many flights as that takes. The time is that of one message. */
static uint64_t flight_batch(struct contender *self, long calls)
{
    const struct flight *flight = (const struct flight *)self->cell;
    uint64_t start = lmi_now_ns();
    for (long flights = calls * (MANY / flight->count); flights > 0; flights--)
        fly(self, flight);
    return (lmi_now_ns() - start) / MANY;
}

int run_in_flight(const struct options *options)
{
    static const char *const names[PATTERNS] = {"in_order", "reversed", "wildcards", "unexpected"};
    struct options few_calls = *options;
    few_calls.iterations = options->iterations > 0 ? options->iterations : BATCHES;
    team = native_team(LMCOLL_TEAM_TAGGED);
    if (rank == 0)
        puts(options->csv ? "receives,few_us,many_us,ratio"
                          : "# Receives     1,000 in flight(us)   100,000 in flight(us)     Ratio");
    for (enum pattern pattern = 0; pattern < PATTERNS; pattern++) {
        const struct flight few = {.pattern = pattern, .count = FEW}, many = {.pattern = pattern, .count = MANY};
        struct contender pair[] = {{.batch = flight_batch, .cell = &few.cell},
                                   {.batch = flight_batch, .cell = &many.cell}};
        race(pair, 2, &few_calls);
        if (on_any_rank(pair[0].wrong || pair[1].wrong))
            quit(EXIT_FAILURE, "a tagged message went to the wrong receive");
        if (rank == 0)
            printf(options->csv ? "%s,%.3f,%.3f,%.3f\n" : "%-12s%22.3f%24.3f%10.2f\n", names[pattern], pair[0].avg_us,
                   pair[1].avg_us, pair[1].avg_us / pair[0].avg_us);
    }
    check(lmcoll_team_destroy(team));
    return EXIT_SUCCESS;
}
