/* Overlap as the OSU Micro-Benchmarks define it: start a call, compute for as long as the call takes alone, and wait.
 * The computation is a fixed amount of work, so the time that a progress thread takes from it counts against overlap.
 */
#include "bench.h"

#include <math.h>

static void compute(long work)
{
    volatile uint64_t state = 1;
    uint64_t x = state;
    for (long i = 0; i < work; i++)
        x = x * x + 1;
    state = x;
}

static double work_per_us(void)
{
    enum { WORK = 1 << 16, TRIES = 9 };
    uint64_t shortest_ns = UINT64_MAX;
    for (int i = 0; i < TRIES; i++) {
        uint64_t start = lmi_now_ns();
        compute(WORK);
        shortest_ns = lmi_min(shortest_ns, lmi_now_ns() - start);
    }
    return WORK * 1e3 / (double)shortest_ns;
}

/* Without a request it only computes. */
static void compute_and_test(const struct contender *self, MPI_Request *request)
{
    int is_done = !request;
    for (long piece = 0; piece <= self->test_calls; piece++) {
        if (piece > 0 && !is_done)
            self->side->Test(request, &is_done, MPI_STATUS_IGNORE);
        compute(self->work / (self->test_calls + 1));
    }
}

static void call_and_compute(const struct contender *self, int root)
{
    MPI_Request request = cell_start(self->cell, self->side, root);
    compute_and_test(self, &request);
    self->side->Wait(&request, MPI_STATUS_IGNORE);
}

static uint64_t computing_batch(struct contender *self, long calls)
{
    uint64_t start = lmi_now_ns();
    for (long i = 0; i < calls; i++)
        compute_and_test(self, NULL);
    return lmi_now_ns() - start;
}

void measure_overlap(const struct contender pair[2], const struct options *options, struct overlap overlaps[2])
{
    struct contender contenders[4], *overall = contenders, *computing = contenders + 2;
    double rate = work_per_us();
    for (int i = 0; i < 2; i++) {
        computing[i] = (struct contender){.batch = computing_batch, .cell = pair->cell};
        overall[i] = contender_for(pair->cell, pair[i].side, false);
        overall[i].call = call_and_compute;
        overall[i].work = computing[i].work = (long)(pair[i].avg_us * rate);
        overall[i].test_calls = computing[i].test_calls = options->test_calls;
    }
    race(contenders, LMI_COUNT(contenders), options);
    for (int i = 0; i < 2; i++) {
        double hidden = 1 - (overall[i].avg_us - computing[i].avg_us) / pair[i].avg_us;
        overlaps[i] = (struct overlap){overall[i].avg_us, computing[i].avg_us, 100 * fmin(fmax(hidden, 0), 1)};
    }
}
