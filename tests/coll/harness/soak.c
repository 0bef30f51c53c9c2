#include "soak.h"

#include "usage.h"
#include <malloc.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

enum { ROUNDS_PER_LAP = 100, WARM_UP_LAPS = 3, SECONDS_PER_REPORT = 60 };

/* A rank maps its peers' pools and shared buffers as it first reads them, up to a bound of 128 parts of buffers. */
enum { MAPPINGS_PER_PEER = 8 };

/* Some stops outlast the interval at which peers ask whether a rank is alive. */
void soak_interrupt(const struct job *job, const pid_t *pids)
{
    static uint64_t calls;
    uint64_t seed = scramble(job->seed, calls++);
    pid_t pid = pids[draw(&seed, (size_t)job->ranks)];
    if (!pid || !one_in(&seed, 20))
        return;
    kill(pid, SIGSTOP);
    usleep((useconds_t)draw(&seed, one_in(&seed, 40) ? 300000 : 5000));
    kill(pid, SIGCONT);
}

void soak_run(struct mix *mix, size_t rounds, size_t seconds)
{
    struct usage warm = {0};
    double start = seconds_now(), reported = start;
    /* Scratch, and the pages of pools, queues and shared buffers, are bounded but are touched only in time. */
    size_t slack = (size_t)mix->self->size * (2 * MIB + 8 * mix->most_bytes);
    for (size_t lap = 1, more = true; more; lap++) {
        for (size_t round = 0; round < ROUNDS_PER_LAP; round++)
            mix_round(mix);
        double now = seconds_now();
        more = lap <= WARM_UP_LAPS || lap * ROUNDS_PER_LAP < rounds || now - start < (double)seconds;
        MUST(lmcoll_bcast(mix->teams[0].team, &more, sizeof more, 0));
        malloc_trim(0);
        struct usage usage = usage_now();
        if (lap <= WARM_UP_LAPS) {
            warm = usage;
            warm.mappings += MAPPINGS_PER_PEER * (size_t)(mix->self->size - 1);
        }
        usage_require_flat(&warm, slack);
        REQUIRE(usage.heap <= warm.heap + MIB + 4 * mix->most_bytes, "the heap grew from %zu to %zu KiB",
                warm.heap / KIB, usage.heap / KIB);
        if (mix->self->rank != 0 || (more && lap != WARM_UP_LAPS && now - reported < SECONDS_PER_REPORT))
            continue;
        reported = now;
        printf("%5.0f s: %u collectives drawn, %zu KiB resident, %zu KiB of heap, %zu descriptors, %zu mappings\n",
               now - start, mix->drawn, usage.resident / KIB, usage.heap / KIB, usage.descriptors, usage.mappings);
        fflush(stdout);
    }
}
