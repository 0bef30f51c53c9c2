/* Batches alternate between the contenders, so that a slow spell of the machine falls on all alike. */
#include "bench.h"

#include <stdlib.h>

enum { SMALL_BYTES = 4096, MEDIUM_BYTES = 64 << 10 };

static size_t bytes_of(const struct cell *cell)
{
    return (size_t)cell->count * collective_unit(cell->collective);
}

/* The root moves with each call, so that no rank runs ahead. For small messages the clock would cost as much as the
 * call, so the whole batch is timed; large calls are lined up by a barrier and timed one by one. */
static uint64_t collective_batch(struct contender *self, long calls)
{
    bool singly = bytes_of(self->cell) > SMALL_BYTES, has_data = self->cell->count > 0;
    int root = (int)(self->step % ranks);
    self->side->Barrier(self->side->world);
    uint64_t spent = 0, start = lmi_now_ns();
    for (long i = 0; i < calls; i++) {
        if (has_data)
            cell_touch(self->cell, self->side, root, self->step + i);
        if (singly) {
            self->side->Barrier(self->side->world);
            start = lmi_now_ns();
        }
        if (self->call)
            self->call(self, root);
        else
            cell_call(self->cell, self->side, root);
        if (singly)
            spent += lmi_now_ns() - start;
        root = root + 1 < ranks ? root + 1 : 0;
    }
    self->step += calls;
    return singly ? spent : lmi_now_ns() - start;
}

struct contender contender_for(const struct cell *cell, const struct side *side, bool validate)
{
    return (struct contender){.batch = collective_batch, .cell = cell, .side = side, .validate = validate};
}

static int by_value(const void *a, const void *b)
{
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

static void summarise(struct contender *contender, int batches)
{
    double *us = contender->batch_us;
    qsort(us, (size_t)batches, sizeof *us, by_value);
    double median = (us[(batches - 1) / 2] + us[batches / 2]) / 2;
    host.Allreduce(&median, &contender->min_us, 1, MPI_DOUBLE, MPI_MIN, host.world);
    host.Allreduce(&median, &contender->max_us, 1, MPI_DOUBLE, MPI_MAX, host.world);
    host.Allreduce(&median, &contender->avg_us, 1, MPI_DOUBLE, MPI_SUM, host.world);
    contender->avg_us /= ranks;
}

static long default_iterations(size_t bytes)
{
    return BATCHES * (bytes <= SMALL_BYTES ? 1000L : bytes <= MEDIUM_BYTES ? 64L : 8L);
}

long race(struct contender *contenders, int count, const struct options *options)
{
    long iterations = options->iterations > 0 ? options->iterations : default_iterations(bytes_of(contenders->cell));
    long warmup = options->warmup >= 0 ? options->warmup : iterations / 3;
    int batches = iterations < BATCHES ? (int)iterations : BATCHES;
    for (int i = 0; i < count; i++)
        contenders[i].batch(&contenders[i], warmup);
    for (int batch = 0; batch < batches; batch++) {
        long calls = iterations / batches + (batch < iterations % batches);
        for (int turn = 0; turn < count; turn++) {
            struct contender *next = &contenders[(batch + turn) % count];
            next->batch_us[batch] = (double)next->batch(next, calls) / 1e3 / (double)calls;
            if (next->side == &ours && (next->validate || batch == batches - 1))
                next->wrong |= !cell_is_right(next->cell, next->side, batch % ranks);
        }
    }
    for (int i = 0; i < count; i++) {
        summarise(&contenders[i], batches);
        if (contenders[i].side != &ours)
            continue;
        const struct cell *cell = contenders[i].cell;
        const char *name = collective_name(cell->collective, cell->form);
        refuse_if_forwarded(name, cell->form);
        if (contenders[i].wrong && !contenders[i].validate)
            quit(EXIT_FAILURE, "%s of %zu bytes gave a wrong result", name, bytes_of(cell));
    }
    return iterations;
}
